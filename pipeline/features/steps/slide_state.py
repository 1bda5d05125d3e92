"""How far each slide has got with a job's settings, worked out from the results that are stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from wsi_pipeline.features.focus import quality_warnings
from wsi_pipeline.features.keys import Keys, Stage
from wsi_pipeline.features.masking.masks import NO_INCLUDE_FILE, RegionKeys, lacks_include_file, with_files
from wsi_pipeline.features.places import store_place, stored_slides, without_suffix
from wsi_pipeline.features.records import Store, Tiles, Tissue
from wsi_pipeline.features.set_record import Member, SetRecord, Status, read_latest_job, read_set_record
from wsi_pipeline.features.steps.extraction import FeaturesStep
from wsi_pipeline.features.steps.tiles import TilesStep
from wsi_pipeline.features.steps.tissue import TissueStep
from wsi_pipeline.runner.files import read_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job_records import Failure
from wsi_pipeline.runner.step import find

FINISHED = ("done", "no_tissue")
REPLACED = "the slide was replaced, or its resolution changed; run it again"


@dataclass(frozen=True)
class SlideState:
    """How far a slide is.

    Attributes:
        id: The slide's id.
        status: `done`, `partial`, `pending`, `no_tissue` or `failed`.
        tiles: The number of its tiles that its regions keep, once that is known.
        message: Why it failed or has no tiles, or what is left to do.
        warnings: Reasons to look at a finished result.
    """

    id: str
    status: Status
    tiles: int | None = None
    message: str = ""
    warnings: list[str] = field(default_factory=list)


class SlideSteps:
    """The steps that take one version of a slide, with its regions, to its `tissue`, its `tiles` and its `stores`."""

    def __init__(self, folder: OutputFolder, keys: Keys, slide: str, source: str, regions: RegionKeys) -> None:
        self.folder = folder
        self.keys = keys
        self.id = slide
        self.source = source
        self.regions = regions
        self.tissue = TissueStep(folder, keys, slide, source)
        self.tiles = TilesStep(folder, keys, slide, source, regions)
        self.stores = [
            FeaturesStep(folder, keys, slide, source, encoder=encoder, include=regions.get("include"))
            for encoder in range(len(keys.feature_sets))
        ]

    def state(self, until: Stage) -> SlideState:
        """Return the state of the results alone. `state_with_failure` adds a recorded failure."""
        if lacks_include_file(self.regions):
            return SlideState(self.id, "no_tissue", tiles=0, message=NO_INCLUDE_FILE)
        stores = [find(step) for step in self.stores] if until == "extract" else []
        store = stores[0].record if stores and stores[0] and all(stores) else None
        if store and not with_files(self.regions):
            return SlideState(self.id, "done", tiles=store.tiles, warnings=self._warnings(store))

        found = None if until == "segment" else find(self.tiles)
        if not found:
            return self._state_without_tiles(until)
        tiles = found.record
        if tiles.empty:
            return SlideState(self.id, "no_tissue", tiles=0, message=tiles.empty, warnings=tiles.warnings)
        if until != "extract":
            return SlideState(self.id, "done", tiles=tiles.tiles, warnings=tiles.warnings)
        if store:
            return SlideState(self.id, "done", tiles=min(tiles.tiles, store.tiles), warnings=self._warnings(store))
        left = [_what_is_left(step) for step, stored in zip(self.stores, stores, strict=True) if not stored]
        return SlideState(self.id, "partial", tiles=tiles.tiles, message="; ".join(left) or "no features yet")

    def state_with_failure(self, until: Stage) -> SlideState:
        state = self.state(until)
        failure = read_record(self.folder.failures(self.keys.failures) / f"{self.id}.json", Failure)
        if failure is None:
            return state
        is_unreadable = not failure.source  # It then fails, whatever is stored under its id.
        if is_unreadable or (failure.source == self.source and state.status not in FINISHED):
            return SlideState(self.id, "failed", tiles=state.tiles, message=failure.message)
        return state

    def _warnings(self, store: Store) -> list[str]:
        return store.warnings + quality_warnings(self.stores[0].feature_set, self.id, store)

    def _state_without_tiles(self, until: Stage) -> SlideState:
        tissue = find(self.tissue)
        if not tissue:
            was_replaced = self.tissue.place.read_record(Tissue) is not None
            return SlideState(
                self.id, "pending", message=REPLACED if was_replaced else "not begun under these settings"
            )
        if until != "segment":
            earlier = self.tiles.place.read_record(Tiles)
            if earlier and earlier.regions != with_files(self.regions):
                return SlideState(self.id, "partial", message="its regions changed")
            return SlideState(self.id, "partial", message="tissue found; not tiled under these settings")
        found = tissue.record
        if found.empty:
            return SlideState(self.id, "no_tissue", tiles=0, message=found.empty, warnings=found.warnings)
        return SlideState(self.id, "done", warnings=found.warnings)


def listed_slides(folder: OutputFolder, feature_set: str | None = None) -> list[SlideSteps]:
    """Return the steps of a set's slides, or else of the latest job's. Imported bags have none.

    The latest job's slides include those that earlier calls gave its feature set and, after `predict`, the training
    slides of the same settings.
    """
    if feature_set:
        slides = _steps_of_set(folder, feature_set)
    elif latest := read_latest_job(folder):
        slides = {}
        for name in latest.keys.feature_sets[:1]:
            for own in dict.fromkeys([without_suffix(name), name]):
                slides |= _steps_of_set(folder, own)
        slides |= _steps_of(folder, latest.keys, latest.slides)
    else:
        slides = {}
    return [slides[slide] for slide in sorted(slides)]


def member_state(folder: OutputFolder, name: str, record: SetRecord, slide: str) -> SlideState:
    """Return the state of one of a set's slides, whether it was extracted or imported."""
    member = record.slides[slide]
    if member.unsound:
        return SlideState(slide, "pending", message=f"{member.unsound}; run it again")
    if record.keys:
        return _steps_of(folder, record.keys, {slide: member})[slide].state_with_failure("extract")
    if member.status == "pending":
        return SlideState(slide, "pending", message=f"the import into {name} has not finished")
    if member.status == "no_tissue":
        return SlideState(slide, "no_tissue", tiles=0, message="its file holds no tiles")
    if member.status == "failed":
        return SlideState(slide, "failed", message=member.message)
    place = store_place(folder.feature_set(name), slide)
    stored = place.open(Store)
    if stored and stored.is_sound():
        return SlideState(slide, "done", tiles=stored.record.tiles, warnings=stored.record.warnings)
    fault = "damaged" if place.root.exists() else "gone"
    return SlideState(slide, "failed", message=f"its store in {name} is {fault}; import it again")


def imported_sets(folder: OutputFolder) -> dict[str, SetRecord]:
    """Return the records of the sets that no job here extracted: imported ones, and stores that were copied here."""
    records = {}
    for path in sorted(folder.root.glob("features/*/")):
        record = read_set_record(folder, path.name)
        if record is None:
            record = SetRecord(slides={slide: Member(status="done") for slide in stored_slides(path)})
        if record.keys is None:
            records[path.name] = record
    return records


def folder_states(folder: OutputFolder) -> list[SlideState]:
    """Return the states of the latest job's slides, or else of the imported ones. A bad import always shows."""
    states = {steps.id: steps.state_with_failure("extract") for steps in listed_slides(folder)}
    has_slides = bool(states)
    for name, record in imported_sets(folder).items():
        for slide in record.slides:
            state = member_state(folder, name, record, slide)
            if state.status not in FINISHED:
                states[slide] = state
            elif not has_slides:
                states.setdefault(slide, state)
    return [states[slide] for slide in sorted(states)]


def _steps_of_set(folder: OutputFolder, name: str) -> dict[str, SlideSteps]:
    record = read_set_record(folder, name)
    return _steps_of(folder, record.keys, record.slides) if record and record.keys else {}


def _steps_of(folder: OutputFolder, keys: Keys, members: Mapping[str, Member]) -> dict[str, SlideSteps]:
    steps = {}
    for slide, member in members.items():
        source = "" if member.replaced or member.unsound else member.source  # No stored result has an empty source.
        steps[slide] = SlideSteps(folder, keys, slide, source, member.regions)
    return steps


def _what_is_left(step: FeaturesStep) -> str:
    name = step.feature_set.name
    progress = step.progress()
    if progress:
        return f"{progress.done} of {progress.total} tiles encoded for {name}"
    if not step.place.root.exists():
        return f"no features in {name} yet"
    other = step.place.read_record(Store)
    if other is None or step.accepts(other):
        return f"its store in {name} is damaged"
    if step.is_of_this_version(other.source, other.fallback_mpp):
        return f"its store in {name} holds only the tiles of other --include regions"
    return f"its store in {name} is outdated"
