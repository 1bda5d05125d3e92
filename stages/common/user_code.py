"""Users' own code: finding it without running it, hashing it, and running the very bytes that were hashed."""

import hashlib
import importlib.util
import inspect
import pickle
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import reduce
from importlib import import_module, metadata
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal

from wsi_pipeline.stages.common.errors import PipelineError, UsageError
from wsi_pipeline.stages.common.gpu_errors import is_out_of_memory, spoils_the_process

Kind = Literal["aggregator", "extractor"]
_users_files: set[str] = set()


class UserCode:
    """`name` is what the user calls it, and `sha256` the hash of its file. It carries all that a worker needs."""

    name: str
    sha256: str

    def __str__(self) -> str:
        return self.name

    def recorded(self) -> dict[str, str]:
        """Return what keys cover, and a model keeps."""
        return {"sha256": self.sha256}

    def load(self) -> Any:
        raise NotImplementedError


class FileCode(UserCode):
    def __init__(self, name: str, module: str, attribute: str, path: Path, search: Path | None, version: str) -> None:
        self.name, self.path, self._source = name, path.absolute(), path.read_bytes()
        self._module, self._attribute, self._search = module, attribute, search
        self.sha256 = hashlib.sha256(self._source + version.encode()).hexdigest()

    def load(self) -> Any:
        _users_files.add(str(self.path))
        if self._search and str(self._search) not in sys.path:
            sys.path.append(str(self._search))  # For its own imports. Last, so that it hides nothing.
        with blaming_user_code(f"Importing {self.path}"):
            module = (
                self._run()
                if self.path.suffix == ".py" and self.path.stem != "__init__"
                else import_module(self._module)
            )
        try:
            return reduce(getattr, self._attribute.split("."), module)
        except AttributeError:
            raise UsageError(f"{self.path} defines no {self._attribute}. Check the name after the colon.") from None

    def _run(self) -> ModuleType:
        """A plain import could give an earlier edit, from the bytecode cache or from a worker's memory."""
        if (alias := f"_wsi_user_{self._module.replace('.', '_')}_{self.sha256[:12]}") not in sys.modules:
            sys.modules[alias] = module = ModuleType(alias)
            module.__file__, module.__package__ = str(self.path), self._module.rpartition(".")[0]
            try:
                exec(compile(self._source, self.path, "exec"), vars(module))
            except BaseException:
                del sys.modules[alias]
                raise
        return sys.modules[alias]


class PassedCode(UserCode):
    """A class as it is in the caller's process, where it may have no file, or differ from its file."""

    def __init__(self, kind: type) -> None:
        import cloudpickle

        module, self.name = inspect.getmodule(kind), f"{kind.__module__}:{kind.__name__}"
        self._behaviour = hashlib.sha256(_behaviour(kind, kind.__module__, set()).encode()).hexdigest()
        file = getattr(module, "__file__", None) if kind.__module__ != "__main__" else None
        self.sha256 = hashlib.sha256(Path(file).read_bytes()).hexdigest() if file else self._behaviour
        self._files = {each.__code__.co_filename for each in vars(kind).values() if isinstance(each, FunctionType)}
        self._search = list(sys.path)
        if module:
            cloudpickle.register_pickle_by_value(module)
        try:
            self._pickled = cloudpickle.dumps(kind)
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(f"{self.name} cannot be sent to a worker: {error}. Name it as FILE:CLASS.") from error
        finally:
            if module:
                cloudpickle.unregister_pickle_by_value(module)

    def recorded(self) -> dict[str, str]:
        return super().recorded() | {"behaviour": self._behaviour}

    def load(self) -> Any:
        _users_files.update(self._files)
        sys.path += [folder for folder in self._search if folder not in sys.path]
        return pickle.loads(self._pickled)


def registered(kind: Kind) -> dict[str, metadata.EntryPoint]:
    """Return what installed packages offer, in the entry-point groups wsi_pipeline.aggregators and .extractors."""
    return {each.name: each for each in metadata.entry_points(group=f"wsi_pipeline.{kind}s")}


def locate_code(name: str, kind: Kind) -> FileCode:
    """Find an entry point, or MODULE:NAME in the current folder or else installed."""
    entry = registered(kind).get(name)
    module, _, attribute = (entry.value if entry else name).partition(":")
    module = module.removesuffix(".py")
    if not all(part.isidentifier() for part in (*module.split("."), *attribute.split("."))):
        raise UsageError(f"--{kind} {name}: write it as MODULE:NAME, such as mine:Pool for Pool in mine.py.")
    name, local = name if entry else f"{module}:{attribute}", Path(*module.split("."))
    for path in () if entry else (local.with_suffix(".py"), local / "__init__.py"):
        if path.is_file():
            return FileCode(name, module, attribute, path, Path.cwd(), "")
    with suppress(ModuleNotFoundError, ValueError):
        if (spec := importlib.util.find_spec(module)) and spec.has_location and spec.origin:
            return FileCode(
                name, module, attribute, Path(spec.origin), None, entry.dist.version if entry and entry.dist else ""
            )
    raise UsageError(f"--{kind} {name}: there is no {local}.py in {Path.cwd()}, and no installed module {module}.")


def beside(name: str, sha256: str) -> FileCode | None:
    """Return the file in the current folder itself that a record names, if it has the recorded hash."""
    module, _, attribute = name.partition(":")
    if module.isidentifier() and (path := Path(f"{module}.py")).is_file():
        code = FileCode(name, module, attribute, path, Path.cwd(), "")
        return code if code.sha256 == sha256 else None
    return None


def folder_safe(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)


@contextmanager
def blaming_user_code(doing: str | None = None) -> Iterator[None]:
    """Show the traceback of an error that came through a user's code, or of any error while `doing` something of it."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        first = next((at for at, frame in enumerate(frames) if frame.filename in _users_files), None)
        of_the_device = isinstance(error, MemoryError) or is_out_of_memory(error) or spoils_the_process(error)
        if isinstance(error, PipelineError) or of_the_device or (first is None and not doing):
            raise
        lines = traceback.format_list(frames[2 if first is None else first :]) + traceback.format_exception_only(error)
        shown = "".join(["Traceback (most recent call last):\n", *lines]).rstrip()
        raise UsageError(f"{doing or 'Your code'} raised an error.\n{shown}") from error


def _behaviour(value: Any, home: str, seen: set[int]) -> str:
    """Describe a class by its bytecode and the values that it refers to, as far as its own module goes."""
    if isinstance(value, type | FunctionType) and (value.__module__ != home or id(value) in seen):
        return f"{value.__module__}.{value.__qualname__}"
    parts: list[Any]
    if isinstance(value, type):
        own = {name: each for name, each in vars(value).items() if callable(each) or not name.startswith("__")}
        parts = [value.__bases__, {name: each for name, each in own.items() if name != "_abc_impl"}]
    elif isinstance(value, FunctionType):
        used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        parts = [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, staticmethod | classmethod | property):
        parts = [value.fget if isinstance(value, property) else value.__func__]
    elif isinstance(value, dict | list | tuple | set | frozenset):
        unordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        parts = sorted(value.items(), key=lambda item: repr(item[0])) if isinstance(value, dict) else list(unordered)
    elif hasattr(value, "__wrapped__"):
        parts = [value.__wrapped__]
    elif isinstance(value, ModuleType):
        return value.__name__
    else:  # An array's own text leaves out its middle.
        return repr(value.tolist() if hasattr(value, "tolist") else value)
    if isinstance(value, type | FunctionType):
        seen.add(id(value))
    return f"({','.join(_behaviour(part, home, seen) for part in parts)})"


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))
