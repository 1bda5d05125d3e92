"""Which stored feature set a call means."""

from wsi_pipeline.features.ink_rule import without_twins
from wsi_pipeline.features.places import store_at
from wsi_pipeline.features.records import Identity, Import, Store
from wsi_pipeline.features.roster import read_roster
from wsi_pipeline.features.roster_records import family
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.sections import Upstream
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.extract.encoders.catalogue import find_encoder


def stored_sets(folder: OutputFolder) -> dict[str, Identity]:
    """Return the identity of each set that has a store."""
    sets = {}
    for path in sorted((folder.root / "features").glob("*/")):
        if store := next(filter(None, (store_at(each).read_record(Store) for each in path.glob("*.zarr"))), None):
            sets[path.name] = store.identity
    return sets


def choose_set(folder: OutputFolder, named: str | None, settings: Upstream, fitting: Identity | None = None) -> str:
    """Return the one set that --features names, that fits a model, or that the given settings leave."""
    sets = stored_sets(folder)
    if not sets:
        raise UsageError(f"{folder.root} holds no features. Make them with `run` or `import`, or check --out.")
    asked = _asked_for(settings)
    if named and named in sets:
        return named
    found = [name for name in _latest_editions(folder, list(sets)) if _fits(name, sets[name], named, asked)]
    found = [name for name in found if sets[name] == fitting] or found
    found = without_twins(folder, read_roster(folder), {name: sets[name] for name in found}, settings)
    if len(found) == 1:
        return found[0]
    choices = "".join(f"\n  {name}  ({describe_identity(sets[name])})" for name in found or sets)
    problem = "Several feature sets fit" if found else f"No feature set fits {named or 'these settings'}"
    raise UsageError(f"{problem}. Choose one with --features:{choices}")


def describe_identity(identity: Identity) -> str:
    return ", ".join(f"{key} {str(value)[:12] if 'sha' in key else value}" for key, value in identity if value)


def _latest_editions(folder: OutputFolder, names: list[str]) -> list[str]:
    """Keep one edition of each set, training's before prediction's. Where the roster cannot tell, keep them all."""
    plans = sorted((each.plan for each in read_roster(folder).enrolments), key=lambda plan: not plan.for_prediction)
    known = [name for plan in plans for name in plan.feature_sets if name in names]
    latest = {family(name): name for name in known}
    return [name for name in names if name not in known or name == latest[family(name)]]


def _asked_for(settings: Upstream) -> dict[str, list[object]]:
    asked: dict[str, list[object]] = {}
    if "extractor" in settings.extract.model_fields_set:
        asked["extractor"] = [find_encoder(name).name for name in settings.extract.extractor]
    for key, section, name in (
        ("tile_size", settings.tile, "size"),
        ("mpp", settings.tile, "mpp"),
        ("read", settings.extract, "read"),
        ("stain", settings.extract, "stain"),
    ):
        if name in section.model_fields_set:
            asked[key] = [getattr(section, name)]
    if "precision" in settings.extract.model_fields_set:
        asked["precision"] = [settings.extract.content().get("precision")]
    return asked


def _fits(name: str, identity: Identity, named: str | None, asked: dict[str, list[object]]) -> bool:
    if named not in (None, name.rpartition("-")[0]):
        return False
    if named and isinstance(identity, Import):
        return True  # Tiling and encoder flags describe this tool's extraction, not another's.
    return all(getattr(identity, key, None) in values for key, values in asked.items())
