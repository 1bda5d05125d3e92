"""Gathering a call's settings. Later sources win: config files, a model's own settings, `--set`, flags."""

import difflib
import os
import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from wsi_pipeline.settings.flags import FLAGS
from wsi_pipeline.settings.sections import FIELDS, SECTIONS, Modelling, Settings, Upstream
from wsi_pipeline.stages.aggregate.networks.settings import BUILT_IN
from wsi_pipeline.stages.common.errors import UsageError

PROJECT_FILE = Path("wsi-pipeline.toml")
LARGEST_CONFIG = 1 << 20
RECIPE_SECTIONS = (set(Modelling.model_fields) - {"labels"}) | {"compare", "name", "jobs", "slurm"}
"""A config file that sets nothing else says how to work, and not on what. It is a recipe of the user's own."""

PathLike = str | os.PathLike[str]
Config = PathLike | Sequence[PathLike] | None
Overrides = Mapping[str, Any] | None
Values = dict[str, Any]
"""Settings by their full dotted names."""

SHORT_NAMES = {name.rpartition(".")[2]: name for name in FIELDS if not name.endswith(".file")} | {
    flag.name: flag.setting for flag in FLAGS
}
"""A setting is also known without its section, and by the name of its flag."""


def load_settings(config: Config, settings: Overrides, flags: Mapping[str, Any]) -> Settings:
    """Return the settings of a call, from the `config`, `settings` and other keywords of a public function."""
    return build_settings(read_configs(config), given_values(settings, flags))


def read_configs(config: Config) -> Values:
    """Read the project's file, and then the files and recipes that `config` names, in order.

    Recipes are laid over the project's file. A file that describes another project is read in its place. An empty
    list, or `none` at the head of the list, leaves the project's file out.
    """
    if config is None:
        sources: list[PathLike] = []
    else:
        sources = [config] if isinstance(config, str | os.PathLike) else list(config)
        if not sources or sources[0] == "none":
            return _merged([_read_config(source) for source in sources[1:]])

    layers = [_read_config(source) for source in sources]
    values = _merged(layers)
    if not PROJECT_FILE.is_file():
        return values
    project = _read_config(PROJECT_FILE)
    projects = [source for source, layer in zip(sources, layers, strict=True) if _is_a_project(source, layer)]
    if not projects:
        return project | values
    if project.get("labels.exclude_slides") and "labels.exclude_slides" not in values:
        raise UsageError(
            f"--config {projects[0]} takes the place of {PROJECT_FILE}, so the slides that it excludes would be used. "
            f"To read both, put --config {PROJECT_FILE} first. To do without it, put --config none first."
        )
    return values


def given_values(settings: Overrides, flags: Mapping[str, Any]) -> Values:
    """Return what a call itself sets. A flag that is None was not given."""
    present = {name: value for name, value in flags.items() if value is not None}
    return flatten(settings or {}, "--set") | flatten(present, "The call")


def flatten(tree: Mapping[str, Any], origin: str, bare: bool = True) -> Values:
    """Turn nested sections, dotted names and flag names into full dotted names.

    An unknown name is taken for an option of a user's aggregator if it is `network.NAME` or, with `bare`, just NAME.
    """
    values: Values = {}
    for key, value in tree.items():
        name = key.strip().lower().replace("-", "_")
        if isinstance(value, Mapping) and name in SECTIONS:
            found = flatten({f"{name}.{inner}": item for inner, item in value.items()}, origin, bare)
        else:
            found = {_full_name(name, origin, bare): value}
        repeated = sorted(values.keys() & found.keys())
        if repeated:
            raise UsageError(f"{origin} sets {repeated[0]} twice, under different names. Keep one.")
        values |= found
    return values


def build_settings(*layers: Values) -> Settings:
    """Merge and check layers of values. Later ones win, and the last is what the call itself sets."""
    tree: dict[str, Any] = {}
    values = _merged(layers)
    if values.get("tune") in ("", "none"):
        values = {name: value for name, value in values.items() if name.partition(".")[0] != "tune"}
    for name, value in values.items():
        optional = name in FIELDS and type(None) in get_args(FIELDS[name].annotation)
        if optional and isinstance(value, str) and value.lower() in ("", "none"):
            value = None
        section, _, field = name.partition(".")
        tree[section] = {**(tree.get(section) or {}), field: value} if field else value
    try:
        settings = Settings(**tree)
    except ValidationError as error:
        raise UsageError("; ".join(map(_describe_problem, error.errors()))) from None
    if settings.network.model_extra and not _names_users_aggregator(settings, layers):
        raise _unknown(next(iter(settings.network.model_extra)))
    settings._set_by_call = frozenset(layers[-1])
    return settings


def changed(settings: Settings, overrides: Mapping[str, Any], origin: str) -> Settings:
    """Return the settings with some of them replaced. `origin` says in an error where the overrides came from."""
    result = build_settings(flatten(settings.model_dump(exclude_unset=True), "settings"), flatten(overrides, origin))
    result._set_by_call = settings.set_by_call  # It is still the same call, whose flags are checked strictly.
    return result


def recipes() -> list[str]:
    """Return the names of the recipes that ship with the package."""
    files = resources.files("wsi_pipeline.workflows").iterdir()
    return sorted(file.name.removesuffix(".toml") for file in files if file.name.endswith(".toml"))


def _merged(layers: Sequence[Values]) -> Values:
    return {name: value for layer in layers for name, value in layer.items()}


def _is_a_project(source: PathLike, values: Values) -> bool:
    is_shipped = not Path(source).is_file() and str(source).partition(":")[0] in recipes()
    return not is_shipped and any(name.partition(".")[0] not in RECIPE_SECTIONS for name in values)


def _describe_problem(problem: Mapping[str, Any]) -> str:
    message = problem["msg"].removeprefix("Value error, ")
    if isinstance(problem["input"], dict):  # It concerns a whole section.
        return message
    return f"{'.'.join(map(str, problem['loc'][:2]))} = {problem['input']!r}: {message}"


def _names_users_aggregator(settings: Settings, layers: Sequence[Values]) -> bool:
    """Tell whether any source names an aggregator of the user's own, to which unknown options may belong."""
    variants = [flatten(variant, "a variant") for variant in settings.compare.variants.values()]
    named = [values["network.aggregator"] for values in (*layers, *variants) if "network.aggregator" in values]
    return any(name not in (*BUILT_IN, "all") for name in (*named, *settings.compare.aggregators))


def _full_name(name: str, origin: str, bare: bool) -> str:
    if name in FIELDS or name.startswith(("slurm.", "tune.")):
        return name
    if name in SHORT_NAMES:
        return SHORT_NAMES[name]
    section, _, option = name.rpartition(".")
    # Extraction never builds an aggregator, so a slip in one of its settings must be caught here.
    upstream = [short for short, full in SHORT_NAMES.items() if full.partition(".")[0] in Upstream.model_fields]
    is_a_slip = bool(difflib.get_close_matches(name, upstream, n=1, cutoff=0.8))
    is_an_option = section in ("network", "aggregator") or (bare and not section and not is_a_slip)
    if is_an_option and option.isidentifier() and option != "code":
        return f"network.{option}"
    raise _unknown(name, origin)


def _unknown(name: str, origin: str = "The settings") -> UsageError:
    close = difflib.get_close_matches(name.rpartition(".")[2], SHORT_NAMES, n=1)
    hint = f"Did you mean {SHORT_NAMES[close[0]]}?" if close else "`wsi-pipeline settings` lists them."
    return UsageError(f"{origin}: there is no setting {name!r}. {hint}")


def _read_config(source: PathLike) -> Values:
    """Read one file or recipe. `NAME:PRESET` adds one of its presets."""
    name, preset = str(source), ""
    if not Path(source).is_file():
        name, _, preset = name.partition(":")
    tree = _read_toml(name)
    presets = tree.pop("presets", {})
    if preset and preset not in presets:
        raise UsageError(f"{name} has no preset {preset!r}. It has: {', '.join(presets) or 'none'}.")
    return flatten(tree, name, bare=False) | flatten(presets.get(preset, {}), name, bare=False)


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
