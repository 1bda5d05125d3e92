"""A public function's flags: shown in its signature for `help()` and notebooks, and checked when it is called."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar, get_args

from wsi_pipeline.settings.config import given_values
from wsi_pipeline.settings.effects import check_command

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def takes_flags(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Spell out a function's `**flags: Unpack[...]`, and refuse a setting that it never reads.

    A setting that is no flag is still taken by its own name.
    """
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()

    @wraps(function)
    def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        arguments = signature.bind(*args, **kwargs).arguments
        check_command(function.__name__, given_values(arguments.get("settings"), arguments.get(rest.name, {})))
        return function(*args, **kwargs)

    (typed_dict,) = get_args(rest.annotation)
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in typed_dict.__annotations__.items()
    ]
    checked.__signature__ = signature.replace(parameters=[*own, *flags, rest.replace(annotation=Any)])  # type: ignore[attr-defined]
    return checked
