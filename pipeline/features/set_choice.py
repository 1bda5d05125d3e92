"""Which stored feature set a call means."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from wsi_pipeline.features.linked_sets import is_a_path, link_set
from wsi_pipeline.features.places import extractor_of, store_at, stored_slides
from wsi_pipeline.features.records import ExtractedStore, Identity, Import, Store
from wsi_pipeline.features.set_record import SetRecord, read_set_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Json
from wsi_pipeline.settings.sections import Upstream
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.extract.encoders.catalogue import find_encoder
from wsi_pipeline.stages.segment.settings import FINDER_VERSION

IN_THE_IDENTITY = ("tile.size", "tile.mpp")


@dataclass
class Candidate:
    """A folder under features/, as far as one of its stores shows what it holds."""

    folder: OutputFolder
    name: str
    example: Store

    @cached_property
    def record(self) -> SetRecord | None:
        return read_set_record(self.folder, self.name)

    @property
    def identity(self) -> Identity:
        return self.example.identity

    @property
    def has_older_outlines(self) -> bool:
        return isinstance(self.example, ExtractedStore) and self.example.tissue_finder < FINDER_VERSION

    @property
    def for_prediction(self) -> bool:
        return bool(self.record and self.record.for_prediction)

    def beyond_identity(self) -> Json:
        """Return what else may tell it from another set."""
        finder = self.example.tissue_finder if isinstance(self.example, ExtractedStore) else None
        return made_with(self.example.settings, finder) | {
            "slides": len(stored_slides(self.folder.feature_set(self.name))),
            "made by": "predict" if self.for_prediction else None,
        }


def candidates(folder: OutputFolder) -> dict[str, Candidate]:
    """Return each set that has a store."""
    found = (_candidate(folder, path.name) for path in sorted((folder.root / "features").glob("*/")))
    return {candidate.name: candidate for candidate in found if candidate}


def _candidate(folder: OutputFolder, name: str) -> Candidate | None:
    records = (store_at(store).read_record(Store) for store in folder.feature_set(name).glob("*.zarr"))
    example = next(filter(None, records), None)
    return Candidate(folder, name, example) if example else None


def _from_elsewhere(folder: OutputFolder, path: Path, settings: Upstream, fitting: Identity | None) -> Candidate:
    """Return the set at a path, or the one that fits in the output folder there."""
    if (path / "features").is_dir():
        theirs = OutputFolder(path)
        path = theirs.feature_set(choose_set(theirs, None, settings, fitting).name)
    candidate = _candidate(folder, link_set(folder, path))
    if not candidate:
        raise UsageError(f"--features {path}: none of its stores can be read. Check their permissions.")
    return candidate


def choose_set(
    folder: OutputFolder,
    named: str | None,
    settings: Upstream,
    fitting: Identity | None = None,
    to_remove: bool = False,
) -> Candidate:
    """Return the one set that a call can mean, or refuse with the choices.

    Args:
        folder: The output folder.
        named: The value of --features: a set's full name, its extractor, the name that it was imported as, or a path.
        settings: The call's settings. Those that were given, such as --extractor, narrow the choice.
        fitting: The features of the model that is to be applied. Sets like them are preferred.
        to_remove: Whether the set is to be deleted. No set is then preferred to another.
    """
    if named and (is_a_path(named) or folder.is_linked(named)):
        if to_remove:
            raise UsageError(f"--features {named}: `clean` never removes a set by its path. Give its --out and name.")
        path = Path(named).expanduser() if is_a_path(named) else folder.feature_set(named)
        return _from_elsewhere(folder, path, settings, fitting)
    stored = candidates(folder)
    if not stored:
        raise UsageError(
            f"{folder.root} holds no features. Make them with `run` or `import`, check --out, or give --features PATH."
        )
    if named and named in stored:
        return stored[named]
    asked = _asked_for(settings)
    found = [candidate for candidate in stored.values() if _fits(candidate, named, asked)]
    found = [candidate for candidate in found if candidate.identity == fitting] or found
    if not to_remove:
        found = _without_superseded(found)
    if len(found) == 1:
        return found[0]
    problem = "Several feature sets fit" if found else f"No feature set fits {named or 'these settings'}"
    if named and "," in named:
        problem += ", and only `compare` takes several"
    choices = found or list(stored.values())
    lines = []
    for choice in choices:
        alike = {other.name: other.beyond_identity() for other in choices if other.identity == choice.identity}
        words = filter(None, (describe_identity(choice.identity), tell_apart(alike)[choice.name]))
        lines.append(f"\n  {choice.name}  ({', '.join(words)})")
    raise UsageError(f"{problem}. Choose one with --features:{''.join(lines)}")


def describe_identity(identity: Identity) -> str:
    return ", ".join(_fact_text(key, value) for key, value in identity if value)


def made_with(settings: Mapping[str, Json], tissue_finder: int | None) -> Json:
    """Return how a set's tiles were chosen, as far as its identity does not say."""
    facts: Json = {"tissue finder": tissue_finder}
    for section in ("segment", "tile"):
        facts |= {f"{section}.{name}": value for name, value in settings.get(section, {}).items()}
    return {name: value for name, value in facts.items() if name not in IN_THE_IDENTITY}


def tell_apart(facts: Mapping[str, Json]) -> dict[str, str]:
    """Return, for each named feature set, its values of the `facts` on which the sets differ."""
    keys = dict.fromkeys(key for own in facts.values() for key in own)
    differing = [key for key in keys if len({repr(own.get(key)) for own in facts.values()}) > 1]
    return {
        name: ", ".join(_fact_text(key, own[key]) for key in differing if own.get(key) not in (None, []))
        for name, own in facts.items()
    }


def _fact_text(key: str, value: object) -> str:
    text = " and ".join(map(str, value)) if isinstance(value, list) else str(value)
    return f"{key} {text[:12] if 'sha256' in key else text}"


def _without_superseded(found: list[Candidate]) -> list[Candidate]:
    """Of sets with the same kind of features, prefer training sets, and then those of today's tissue finder."""

    def rank(candidate: Candidate) -> tuple[bool, bool, bool]:
        superseded = bool(candidate.record and candidate.record.superseded)
        return candidate.for_prediction, candidate.has_older_outlines, superseded

    chosen = []
    for candidate in found:
        alike = [other for other in found if other.identity == candidate.identity]
        if rank(candidate) == min(map(rank, alike)):
            chosen.append(candidate)
    if len(chosen) == 1 and not chosen[0].has_older_outlines:
        for other in found:
            if other.identity == chosen[0].identity and rank(other) == (False, True, False):
                _refuse_to_lose_slides(chosen[0], older=other)
    return chosen


def _refuse_to_lose_slides(newer: Candidate, older: Candidate) -> None:
    """A run on a few slides begins a set of today's outlines, which must not pass for the whole cohort."""
    listed = newer.record.slides if newer.record else {}
    missing = [slide for slide in stored_slides(older.folder.feature_set(older.name)) if slide not in listed]
    if missing:
        raise UsageError(
            f"{newer.name} has today's tissue outlines, but lacks {len(missing)} slides that {older.name} has: "
            f"{listing(missing)}. Give them to `run`, which encodes only tiles that are new, "
            "or choose one of the two sets with --features."
        )


def _asked_for(settings: Upstream) -> dict[str, list[object]]:
    """Return the values that the call allows for the overlap and each field of an identity, if it says any."""
    tile = settings.tile
    extract = settings.extract
    asked: dict[str, list[object]] = {}
    if "size" in tile.model_fields_set:
        asked["tile_size"] = [tile.size]
    if "mpp" in tile.model_fields_set:
        asked["mpp"] = [tile.mpp]
    if "overlap" in tile.model_fields_set:
        asked["overlap"] = [tile.overlap]
    if "extractor" in extract.model_fields_set:
        asked["extractor"] = [find_encoder(name).name for name in extract.extractor]
    for name in extract.model_fields_set & {"read", "stain", "colour", "precision"}:
        asked[name] = [extract.content().get(name)]
    return asked


def _fits(candidate: Candidate, named: str | None, asked: dict[str, list[object]]) -> bool:
    if named not in (None, extractor_of(candidate.name)):
        return False
    if named and isinstance(candidate.identity, Import):
        return True  # Tiling and encoder flags describe this tool's extraction, not another's.
    made_with = dict(candidate.identity) | {"overlap": candidate.example.overlap}
    return all(made_with.get(key) in values for key, values in asked.items())
