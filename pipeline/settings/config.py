"""Settings from their sources. Later ones win: config files, a model's own settings, `--set`, flags."""

import difflib
import os
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from wsi_pipeline.settings.sections import ALIASES, Settings, Upstream
from wsi_pipeline.stages.aggregate.networks.settings import BUILT_IN
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.settings import StageSettings

DEFAULT_CONFIG = Path("wsi-pipeline.toml")
LARGEST_CONFIG = 1 << 20

PathLike = str | os.PathLike[str]
Config = PathLike | Sequence[PathLike] | None
Overrides = Mapping[str, Any] | None
Values = dict[str, Any]
"""Settings by their full dotted names."""

SECTIONS = {
    name: type(field.default)
    for name, field in Settings.model_fields.items()
    if isinstance(field.default, StageSettings)
}
FIELDS = {name: field for name, field in Settings.model_fields.items() if name not in SECTIONS} | {
    f"{section}.{name}": field for section, kind in SECTIONS.items() for name, field in kind.model_fields.items()
}
SHORT_NAMES = {name.rpartition(".")[2]: name for name in FIELDS if not name.endswith(".file")} | ALIASES


def read_configs(config: Config) -> Values:
    """Read files and recipes in order; `NAME:PRESET` adds one of a recipe's presets."""
    if config is None:
        config = [DEFAULT_CONFIG] if DEFAULT_CONFIG.is_file() else []
    values: Values = {}
    for source in [config] if isinstance(config, str | os.PathLike) else config:
        name, _, preset = (str(source), "", "") if Path(source).is_file() else str(source).partition(":")
        tree = _read_toml(name)
        presets = tree.pop("presets", {})
        if preset and preset not in presets:
            raise UsageError(f"{name} has no preset {preset!r}. It has: {', '.join(presets) or 'none'}.")
        values |= flatten(tree, name, bare=False) | flatten(presets.get(preset, {}), name, bare=False)
    return values


def flatten(tree: Mapping[str, Any], origin: str, bare: bool = True) -> Values:
    """Turn nested sections, dotted names and flag names into full dotted names.

    An unknown name may be an option of a user's aggregator: as `network.NAME` or, if allowed, `bare`.
    """
    values: Values = {}
    for key, value in tree.items():
        name = key.strip().lower().replace("-", "_")
        if isinstance(value, Mapping) and name in SECTIONS:
            found = flatten({f"{name}.{inner}": item for inner, item in value.items()}, origin, bare)
        else:
            found = {_full_name(name, origin, bare): value}
        if repeated := sorted(values.keys() & found.keys()):
            raise UsageError(f"{origin} sets {repeated[0]} twice, under different names. Keep one.")
        values |= found
    return values


def build_settings(*layers: Values) -> Settings:
    tree: dict[str, Any] = {}
    for name, value in {name: value for layer in layers for name, value in layer.items()}.items():
        optional = name in FIELDS and type(None) in get_args(FIELDS[name].annotation)
        if optional and isinstance(value, str) and value.lower() in ("", "none"):
            value = None
        section, _, field = name.partition(".")
        tree[section] = {**(tree.get(section) or {}), field: value} if field else value
    try:
        settings = Settings(**tree)
    except ValidationError as error:
        problems = [
            ("" if isinstance(item["input"], dict) else f"{'.'.join(map(str, item['loc'][:2]))} = {item['input']!r}: ")
            + item["msg"].removeprefix("Value error, ")
            for item in error.errors()
        ]
        raise UsageError("; ".join(problems)) from None
    variants = [
        flatten(each, "a variant").get("network.aggregator", "all") for each in settings.compare.variants.values()
    ]
    chosen = {*(layer.get("network.aggregator", "all") for layer in layers), *settings.compare.aggregators, *variants}
    if settings.network.model_extra and chosen <= {*BUILT_IN, "all"}:
        raise _unknown(next(iter(settings.network.model_extra)))
    return settings


def given_values(settings: Overrides, flags: Mapping[str, Any]) -> Values:
    """Return what a call itself sets. A flag that is None was not given."""
    present = {name: value for name, value in flags.items() if value is not None}
    return flatten(settings or {}, "--set") | flatten(present, "The call")


def load_settings(config: Config, settings: Overrides, flags: Mapping[str, Any]) -> Settings:
    return build_settings(read_configs(config), given_values(settings, flags))


def changed(settings: Settings, overrides: Mapping[str, Any], origin: str) -> Settings:
    return build_settings(flatten(settings.model_dump(exclude_unset=True), "settings"), flatten(overrides, origin))


def recipes() -> list[str]:
    files = resources.files("wsi_pipeline.workflows").iterdir()
    return sorted(file.name.removesuffix(".toml") for file in files if file.name.endswith(".toml"))


def _full_name(name: str, origin: str, bare: bool) -> str:
    if name in FIELDS or name.startswith(("slurm.", "tune.")):
        return name
    if name in SHORT_NAMES:
        return SHORT_NAMES[name]
    section, _, option = name.rpartition(".")
    # Extraction never tries an aggregator, so a slip in one of its settings must be caught here.
    upstream = [short for short, full in SHORT_NAMES.items() if full.partition(".")[0] in Upstream.model_fields]
    slip = difflib.get_close_matches(name, upstream, 1, 0.8)
    own = section in ("network", "aggregator") or (bare and not section and not slip)
    if own and option.isidentifier() and option != "code":
        return f"network.{option}"
    raise _unknown(name, f"{origin}: ")


def _unknown(name: str, where: str = "The settings: ") -> UsageError:
    close = difflib.get_close_matches(name.rpartition(".")[2], SHORT_NAMES, 1)
    hint = f"Did you mean {SHORT_NAMES[close[0]]}?" if close else "`wsi-pipeline settings` lists them."
    return UsageError(f"{where}there is no setting {name!r}. {hint}")


def _read_toml(name: str) -> dict[str, Any]:
    if Path(name).is_file():
        if Path(name).stat().st_size > LARGEST_CONFIG:
            raise UsageError(f"--config {name} is over 1 MB, too large for a config file. Check the name.")
        content = Path(name).read_bytes()
    elif name in recipes():
        content = (resources.files("wsi_pipeline.workflows") / f"{name}.toml").read_bytes()
    else:
        raise UsageError(f"--config {name}: no such file or recipe. The recipes are {', '.join(recipes())}.")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"{name} is not valid TOML in UTF-8: {error}. Correct it and save it as UTF-8.") from None
