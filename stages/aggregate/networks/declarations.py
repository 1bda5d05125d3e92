"""What an aggregator says about itself, read from its source: keys and settings must not wait for torch to load.

Its options are the keyword-only parameters of its `__init__`, each with a literal default and one of `OPTION_TYPES`
or a `Literal`. Its class may set `uses_positions`, and `only_with` for an option that depends on another's value.
"""

import ast
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

Rate = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1)]
OPTION_TYPES = {"bool": bool, "int": int, "float": float, "str": str, "Rate": Rate, "Count": Count}


@dataclass(frozen=True)
class Declaration:
    options: dict[str, tuple[Any, Any]]  # type and default
    uses_positions: bool
    only_with: dict[str, dict[str, Any]]


def read_declaration(source: str) -> Declaration:
    """Read the class that a module binds to `AGGREGATOR`."""
    module = ast.parse(source).body
    name = ast.unparse(_assigned(module)["AGGREGATOR"])
    (body,) = (node.body for node in module if isinstance(node, ast.ClassDef) and node.name == name)
    (init,) = (node.args for node in body if isinstance(node, ast.FunctionDef) and node.name == "__init__")
    options = {
        option.arg: (_type(option), ast.literal_eval(default) if default else ...)
        for option, default in zip(init.kwonlyargs, init.kw_defaults, strict=True)
    }
    stated = _assigned(body)
    return Declaration(
        options,
        ast.literal_eval(stated.get("uses_positions", "False")),
        ast.literal_eval(stated.get("only_with", "{}")),
    )


def _assigned(body: list[ast.stmt]) -> dict[str, ast.expr]:
    plain = {ast.unparse(node.targets[0]): node.value for node in body if isinstance(node, ast.Assign)}
    return plain | {ast.unparse(n.target): n.value for n in body if isinstance(n, ast.AnnAssign) and n.value}


def _type(option: ast.arg) -> Any:
    match option.annotation:
        case ast.Name(name) if name in OPTION_TYPES:
            return OPTION_TYPES[name]
        case ast.Subscript(ast.Name("Literal"), choices):
            return Literal[ast.literal_eval(choices)]
    raise TypeError(f"The option {option.arg} must be annotated with a Literal or one of {', '.join(OPTION_TYPES)}.")
