"""Showing a public function's flags in its signature, for `help()` and notebooks."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, get_args

Function = TypeVar("Function", bound=Callable[..., Any])


def shows_flags(function: Function) -> Function:
    """Spell out a function's `**flags: Unpack[...]`. Any other setting is still taken by its own name."""
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    (typed_dict,) = get_args(rest.annotation)
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in typed_dict.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=[*own, *flags, rest.replace(annotation=Any)])  # type: ignore[attr-defined]
    return function
