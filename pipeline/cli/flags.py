"""Command-line options, made from the settings' fields. One that is not given is left for a config file to set."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from wsi_pipeline.settings.flags import COMMAND_FLAGS, SettingFlag, flags_of
from wsi_pipeline.stages.common.errors import UsageError

CONFIG_HELP = "A recipe's name or a TOML file, to lay over wsi-pipeline.toml. May repeat."
SET_HELP = "Any setting. May repeat. `wsi-pipeline settings` lists them."


class StrictCommand(TyperCommand):
    """A command that refuses a repeated flag which holds one value. Left alone, the last would win in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, in_order_given = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(in_order_given).items():
            if count > 1 and not parameter.multiple and not getattr(parameter, "is_flag", False):
                raise UsageError(
                    f"{parameter.opts[0]} is given {count} times, but takes one value. "
                    "Keep one, and run the command again for another."
                )
        return super().parse_args(ctx, args)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of the public function of its name. They reach it as that function's keywords."""
    flags = flags_of(command.__name__)

    @wraps(command)
    def called(*, config: list[str] | None, set: list[str] | None, verbose: bool, **values: Any) -> None:
        for flag in flags:
            value = values.pop(flag.name)
            if value not in (None, False, []):
                values[flag.name] = ",".join(value) if flag.is_comma_separated else value
        command(config=config or None, settings=_assignments(set or []), **values)

    own = [part for part in inspect.signature(command).parameters.values() if part.kind is not part.VAR_KEYWORD]
    single = COMMAND_FLAGS.get(command.__name__, ())
    parameters = [
        *own,
        *(_setting_parameter(flag, grouped=flag.name not in single) for flag in flags),
        _parameter("config", list[str], "FILE", CONFIG_HELP, "General"),
        _parameter("set", list[str], "KEY=VALUE", SET_HELP, "General"),
        _parameter("verbose", bool, "", "Show a traceback with an error.", "General"),
    ]
    called.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    called.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return called


def _setting_parameter(flag: SettingFlag, grouped: bool) -> inspect.Parameter:
    """Values stay text here. The settings check them, as they do a config file's."""
    kind: Any = str
    text = flag.field.description or ""
    default = flag.field.default
    if flag.field.annotation is bool:
        kind = bool
    elif grouped and default not in (None, ()):  # A flag taken singly names what is stored, and has no default.
        text += f" Default: {', '.join(default) if isinstance(default, tuple) else default}."
    if flag.repeats:
        kind = list[str]
    if flag.repeats and not flag.is_comma_separated:
        text += " May repeat."
    return _parameter(flag.name, kind, flag.mark.placeholder, text, flag.mark.group if grouped else None)


def _parameter(name: str, kind: Any, placeholder: str, text: str, group: str | None) -> inspect.Parameter:
    option = typer.Option(
        "--" + name.replace("_", "-"), metavar=placeholder or None, help=text, rich_help_panel=group, show_default=False
    )
    keyword = inspect.Parameter.KEYWORD_ONLY
    if kind is bool:
        return inspect.Parameter(name, keyword, default=False, annotation=Annotated[bool, option])
    return inspect.Parameter(name, keyword, default=None, annotation=Annotated[kind | None, option])


def _assignments(texts: list[str]) -> dict[str, str]:
    """Read the values of `--set`."""
    values: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"--set {text}: write it as KEY=VALUE, such as train.learning_rate=1e-4.")
        if values.setdefault(key, value.strip()) != value.strip():
            raise UsageError(f"--set gives {key} two values. Keep one.")
    return values
