"""What a user's code consists of, found without running it, so that an edit anywhere in it changes a cache key."""

import ast
import dis
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple


class SourceFile(NamedTuple):
    """A module's file, and its bytes when they were hashed."""

    path: Path
    content: bytes


def local_imports(file: SourceFile, module: str, search: Sequence[str]) -> dict[str, SourceFile]:
    """Return the modules that a file imports, directly or not, and that are the user's own and not installed.

    Args:
        module: The file's own dotted name.
        search: The folders in which to look for modules, in order.
    """
    found = local_modules(_imported_names(file, module), search)
    return {name: other for name, other in found.items() if other.path != file.path}


def local_modules(names: Iterable[str], search: Sequence[str]) -> dict[str, SourceFile]:
    """Return those of these modules that are the user's own, and the ones that they import in turn."""
    found = {}
    waiting = list(names)
    tried = set()
    while waiting:
        name = waiting.pop()
        if name in tried:
            continue
        tried.add(name)
        if "." in name:  # Importing a module runs its package first.
            waiting.append(name.rpartition(".")[0])
        if path := _local_file(name, search):
            found[name] = SourceFile(path, path.read_bytes())
            waiting += _imported_names(found[name], name)
    return dict(sorted(found.items()))


def hash_of(content: bytes, imports: Mapping[str, SourceFile]) -> str:
    """Hash some code with what it imports."""
    hashed = hashlib.sha256(content)
    for name, file in imports.items():
        hashed.update(f"\0{name}\0".encode() + file.content)
    return hashed.hexdigest()


class ClassInMemory:
    """A class that was passed in Python. It may have no file, or differ from its file.

    Attributes:
        text: Its bytecode and the values that it refers to, as far as its own module goes.
        modules: The other modules that it uses.
    """

    def __init__(self, kind: type) -> None:
        self._home = kind.__module__
        self._seen: set[int] = set()
        self.modules: set[str] = set()
        self.text = self._describe(kind)

    def _describe(self, value: Any) -> str:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return value.__name__
        if isinstance(value, type | FunctionType):
            if value.__module__ != self._home:
                self.modules.add(value.__module__)
            if value.__module__ != self._home or id(value) in self._seen:
                return f"{value.__module__}.{value.__qualname__}"
            self._seen.add(id(value))
        parts = self._parts(value)
        if parts is None:  # An array's own text leaves out its middle.
            return repr(value.tolist() if hasattr(value, "tolist") else value)
        return f"({','.join(map(self._describe, parts))})"

    def _parts(self, value: Any) -> list[Any] | None:
        if isinstance(value, type):
            own = {name: item for name, item in vars(value).items() if callable(item) or not name.startswith("__")}
            own.pop("_abc_impl", None)
            return [value.__bases__, own]
        if isinstance(value, FunctionType):
            used = {name: value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__}
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
        if isinstance(value, CodeType):
            self.modules |= {step.argval for step in dis.get_instructions(value) if step.opname == "IMPORT_NAME"}
            return [value.co_code, value.co_names, value.co_consts]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, dict):
            return sorted(value.items(), key=lambda item: repr(item[0]))
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, list | tuple):
            return list(value)
        return [value.__wrapped__] if hasattr(value, "__wrapped__") else None


def _names(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names, inner))


def _imported_names(file: SourceFile, module: str) -> Iterator[str]:
    """Yield whatever may be a module in a file's import statements, also those inside functions."""
    package = module if file.path.stem == "__init__" else module.rpartition(".")[0]
    with suppress(SyntaxError, ValueError):  # Running the file reports it, with its line.
        for node in ast.walk(ast.parse(file.content)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in node.names)


def _local_file(name: str, search: Sequence[str]) -> Path | None:
    """Find a module's source without importing its package."""
    if name.partition(".")[0] in ("", "wsi_pipeline", "__main__", *sys.stdlib_module_names):
        return None
    spec = None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, list(search))
        if not spec:
            return None
        # For a folder without __init__.py, the spec's own list would look for a parent in sys.modules.
        folders = [str(Path(folder, part)) for folder in search if Path(folder, part).is_dir()]
        search = spec.submodule_search_locations or [] if spec.origin else folders
    if not spec or not spec.origin or not spec.origin.endswith(".py"):
        return None
    path = Path(spec.origin).absolute()
    installed = {*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")}
    return None if any(path.is_relative_to(folder) for folder in installed) else path
