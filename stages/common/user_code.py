"""Users' own code: finding it without running it, hashing it, and running the very bytes that were hashed."""

import importlib.util
import inspect
import pickle
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from importlib import import_module, metadata
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Literal

from wsi_pipeline.stages.common.code_hashes import ClassInMemory, SourceFile, hash_of, local_imports, local_modules
from wsi_pipeline.stages.common.errors import PipelineError, UsageError
from wsi_pipeline.stages.common.gpu_errors import is_out_of_memory, spoils_the_process

Kind = Literal["aggregator", "extractor"]
_users_files: set[str] = set()


class UserCode:
    """A user's aggregator or encoder, with all that a worker needs to load it. `name` is what the user calls it."""

    name: str
    sha256: str

    def __str__(self) -> str:
        return self.name

    def recorded(self) -> dict[str, str]:
        """Return what keys cover, and a model keeps."""
        return {"sha256": self.sha256}

    def load(self) -> Any:
        """Run the code, and return the class or function."""
        raise NotImplementedError


class FileCode(UserCode):
    """A class or function in a file. The hash covers the file, and those of the user's own that it imports.

    Attributes:
        path: The file.
        imports: The user's own modules that it imports.
        imports_edited_at: When the last of them was changed.
        file_sha256: The hash of the file without them.
    """

    def __init__(self, name: str, target: str, path: Path, search: Path | None = None, version: str = "") -> None:
        """`target` is MODULE:NAME, `search` the folder that holds the module, and `version` that of its package."""
        self.name = name
        self.path = path.absolute()
        self._module, _, self._attribute = target.partition(":")
        self._search = [str(search)] if search else []
        self._source = SourceFile(self.path, path.read_bytes())
        self.imports = local_imports(self._source, self._module, [*sys.path, *self._search])
        self.imports_edited_at = max((file.path.stat().st_mtime for file in self.imports.values()), default=0.0)
        self.file_sha256 = hash_of(self._source.content + version.encode(), {})
        self.sha256 = hash_of(self._source.content + version.encode(), self.imports)

    def load(self) -> Any:
        _users_files.add(str(self.path))
        sys.path += [folder for folder in self._search if folder not in sys.path]  # Last, so that it hides nothing.
        _hashed_modules.serve(self.imports)
        with blaming_user_code(f"Importing {self.path}"):
            module = self._run()
        try:
            return reduce(getattr, self._attribute.split("."), module)
        except AttributeError:
            raise UsageError(f"{self.path} defines no {self._attribute}. Check the name after the colon.") from None

    def _run(self) -> ModuleType:
        """A plain import could give an earlier edit, from the bytecode cache or from a worker's memory."""
        if self.path.suffix != ".py":
            return import_module(self._module)
        if self.path.stem == "__init__":
            if self._search:
                _hashed_modules.serve({self._module: self._source, **self.imports})
            return import_module(self._module)
        alias = f"_wsi_user_{self._module.replace('.', '_')}_{self.sha256[:12]}"
        if alias not in sys.modules:
            module = sys.modules[alias] = ModuleType(alias)
            module.__file__ = str(self.path)
            module.__package__ = self._module.rpartition(".")[0]
            try:
                exec(compile(self._source.content, self.path, "exec"), vars(module))
            except BaseException:
                del sys.modules[alias]
                raise
        return sys.modules[alias]


class PassedCode(UserCode):
    """A class as it is in the caller's process, where it may have no file, or differ from its file."""

    def __init__(self, kind: type) -> None:
        import cloudpickle

        module = inspect.getmodule(kind)
        in_memory = ClassInMemory(kind)
        self.name = f"{kind.__module__}:{kind.__name__}"
        self._search = list(sys.path)
        self._imports = local_modules(in_memory.modules, self._search)
        self._behaviour = hash_of(in_memory.text.encode(), self._imports)
        self.sha256 = self._behaviour
        if kind.__module__ != "__main__" and (file := getattr(module, "__file__", None)):
            self.sha256 = FileCode(self.name, self.name, Path(file)).sha256  # So that it can later be named instead.
        self._files = {item.__code__.co_filename for item in vars(kind).values() if isinstance(item, FunctionType)}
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
        _hashed_modules.serve(self._imports)
        return pickle.loads(self._pickled)


class _HashedModules(MetaPathFinder, Loader):
    """Makes `import` run the very bytes that were hashed, in place of what the disk or a bytecode cache holds now."""

    def __init__(self) -> None:
        self._files: dict[str, SourceFile] = {}

    def serve(self, files: Mapping[str, SourceFile]) -> None:
        """Serve these modules, and no others. If any is new or was edited, all of them are imported anew."""
        if any(self._files.get(name) != file for name, file in files.items()):
            packages = {name.partition(".")[0] for name in (*self._files, *files)}
            for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
                del sys.modules[name]
            self._files = dict(files)
        _users_files.update(str(file.path) for file in files.values())
        if files and self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._files or target:  # A user's own `reload` is meant to read the disk.
            return None
        file = self._files[name].path
        folders = [str(file.parent)] if file.stem == "__init__" else None
        return importlib.util.spec_from_file_location(name, file, loader=self, submodule_search_locations=folders)

    def exec_module(self, module: ModuleType) -> None:
        file = self._files[module.__name__]
        exec(compile(file.content, file.path, "exec"), vars(module))


_hashed_modules = _HashedModules()


def registered(kind: Kind) -> dict[str, metadata.EntryPoint]:
    """Return what installed packages offer, in the entry-point groups wsi_pipeline.aggregators and .extractors."""
    return {entry.name: entry for entry in metadata.entry_points(group=f"wsi_pipeline.{kind}s")}


def locate_code(name: str, kind: Kind) -> FileCode:
    """Find an entry point, or MODULE:NAME in the current folder or else installed."""
    entry = registered(kind).get(name)
    module, _, attribute = (entry.value if entry else name).partition(":")
    module = module.removesuffix(".py")
    if not all(part.isidentifier() for part in (*module.split("."), *attribute.split("."))):
        raise UsageError(f"--{kind} {name}: write it as MODULE:NAME, such as mine:Pool for Pool in mine.py.")
    target = f"{module}:{attribute}"
    local = Path(*module.split("."))
    if not entry:
        name = target
        for path in (local.with_suffix(".py"), local / "__init__.py"):
            if path.is_file():
                return FileCode(name, target, path, search=Path.cwd())
    with suppress(ModuleNotFoundError, ValueError):
        spec = importlib.util.find_spec(module)
        if spec and spec.has_location and spec.origin:
            return FileCode(name, target, Path(spec.origin), version=entry.dist.version if entry and entry.dist else "")
    raise UsageError(f"--{kind} {name}: there is no {local}.py in {Path.cwd()}, and no installed module {module}.")


def beside(name: str, sha256: str) -> FileCode | None:
    """Return the file in the current folder itself that a record names, if it has the recorded hash."""
    module = name.partition(":")[0]
    path = Path(f"{module}.py")
    if not module.isidentifier() or not path.is_file():
        return None
    code = FileCode(name, name, path, search=Path.cwd())
    return code if code.sha256 == sha256 else None


def folder_safe(name: str) -> str:
    """Replace what cannot stand in a folder's name."""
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
