"""Write what is generated from the commands and the settings: `python docs/make_reference.py`.

That is reference.md, and the types of the Python functions' keywords.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from wsi_pipeline.cli.commands import app
from wsi_pipeline.settings.config import recipes
from wsi_pipeline.settings.flags import COMMAND_FLAGS, SettingFlag, flags_of
from wsi_pipeline.settings.sections import FIELDS

PAGE = Path(__file__).with_name("reference.md")
KEYWORD_TYPES = Path(__file__).parents[1] / "pipeline/settings/keyword_types.py"
KEYWORDS_OPENING = '''"""The keywords of each public function, for editors and type checkers.

`python docs/make_reference.py` writes this file from the settings that are marked with `Flag`. Do not edit it.
"""

from collections.abc import Sequence
from typing import Literal, TypedDict

from wsi_pipeline.settings.config import PathLike
'''
OPENING = """# Reference

This page lists every [command](#commands), [flag](#shared-flags) and [setting](#settings).
`python docs/make_reference.py` writes it from the code, so make corrections there.
"""
SETTINGS = """## Settings

Change a setting with `--set train.epochs=20`, or in a [config file](first-cohort.md#keep-your-settings-in-a-file).
The section's name can be left out, as in `--set epochs=20`. The value `none` unsets a setting.
`wsi-pipeline settings` prints this list with the values that apply in the current folder.
"""
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def reference() -> str:
    commands: dict[str, Any] = typer.main.get_command(app).commands  # type: ignore[attr-defined]
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    parts = [OPENING, "## Commands\n"]
    for name, command in commands.items():
        flags = defaultdict(dict)
        for parameter in command.params:
            flags[parameter.rich_help_panel][f"`{_usage(parameter)}`"] = parameter.help or ""
        own = flags.pop(None, {})
        shared = ", ".join(f"[{group}](#{group.lower().replace(' ', '-')}-flags)" for group in flags)
        parts.append(f"### `{name}`\n\n{command.help}\n")
        if shared:
            parts.append(f"It takes these shared flags: {shared}.\n")
        if own:
            parts.append(_table(["Argument", "Meaning"], own.items()))
        for group, rows in flags.items():
            groups[group] |= rows
    parts.append("## Shared flags\n")
    parts += [f"### {group} flags\n\n{_table(['Flag', 'Meaning'], rows.items())}" for group, rows in groups.items()]

    sections = defaultdict(list)
    for name, field in FIELDS.items():
        sections[name.rpartition(".")[0]].append([f"`{name}`", _default(field), _allowed(field), field.description])
    parts.append(SETTINGS)
    for section, settings in sections.items():
        title = f"`[{section}]`" if section else "Outside any section"
        parts.append(f"### {title}\n\n{_table(['Setting', 'Default', 'Allowed', 'Meaning'], settings)}")
    names = ", ".join(f"`{name}`" for name in recipes())
    return "\n".join([*parts, f"## Recipes\n\n`--config` takes these [recipes](training.md) by name: {names}.\n"])


def keyword_types() -> str:
    """Return the source of a TypedDict for each public function."""
    source = KEYWORDS_OPENING
    for command in COMMAND_FLAGS:
        source += f"\n\nclass {command.title().replace('_', '')}Flags(TypedDict, total=False):\n"
        source += "".join(f"    {flag.name}: {_keyword_type(flag)} | None\n" for flag in flags_of(command))
    return source


def _keyword_type(flag: SettingFlag) -> str:
    single = "PathLike" if flag.mark.placeholder in ("FILE", "NAME|PATH") else _type_name(flag.field.annotation)
    if flag.is_comma_separated:
        return f"str | Sequence[{single}]"
    return f"{single} | Sequence[{single}]" if flag.repeats else single


def _type_name(kind: Any) -> str:
    """Name the type of one value, looking inside an optional, a tuple or a constrained type."""
    if get_origin(kind) is Literal:
        return f"Literal[{', '.join(map(json.dumps, get_args(kind)))}]"
    if get_args(kind):
        return _type_name(get_args(kind)[0])
    return {Path: "PathLike", Any: "str | type"}.get(kind) or kind.__name__


def _usage(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return parameter.metavar or parameter.name.upper()
    names = ", ".join([*parameter.opts, *parameter.secondary_opts])
    return names if parameter.is_flag else f"{names} {parameter.metavar or parameter.name.upper()}"


def _default(field: FieldInfo) -> str:
    value = field.get_default(call_default_factory=True)
    return "unset" if value in (None, (), {}) else f"`{json.dumps(value, default=str)}`"


def _allowed(field: FieldInfo) -> str:
    kinds = [field.annotation, *get_args(field.annotation)]
    choices = [f"`{value}`" for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
    rules = [(sign, getattr(rule, name, None)) for rule in field.metadata for name, sign in BOUNDS.items()]
    return ", ".join(choices + [f"{sign} {bound}" for sign, bound in rules if bound is not None])


def _table(header: list[str], rows: Any) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(_cell, line))} |\n" for line in lines)


def _cell(text: str | None) -> str:
    # Outside code, Markdown would take <id> for a tag.
    pieces = (text or "").replace("|", "\\|").split("`")
    return "`".join(piece if number % 2 else piece.replace("<", "&lt;") for number, piece in enumerate(pieces))


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
    KEYWORD_TYPES.write_text(keyword_types(), encoding="utf-8")
