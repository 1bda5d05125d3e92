"""A slide's steps under one plan, and how far they are."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from wsi_pipeline.features.places import store_place, stored_slides
from wsi_pipeline.features.records import Store, Tissue
from wsi_pipeline.features.roster import forerunner, read_roster
from wsi_pipeline.features.roster_records import ImportNote, Plan, Stage
from wsi_pipeline.features.steps.extraction import FeaturesStep
from wsi_pipeline.features.steps.tiles import TilesStep
from wsi_pipeline.features.steps.tissue import TissueStep
from wsi_pipeline.runner.files import read_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job_records import Failure
from wsi_pipeline.runner.step import find

Status = Literal["done", "partial", "pending", "no_tissue", "failed"]
FINISHED = ("done", "no_tissue")


@dataclass(frozen=True)
class SlideState:
    """`message` says why a slide failed, or what is left to do. `warnings` are about a finished result."""

    id: str
    status: Status
    tiles: int | None = None
    message: str = ""
    warnings: list[str] = field(default_factory=list)


class SlideSteps:
    def __init__(self, folder: OutputFolder, plan: Plan, slide: str, source: str) -> None:
        self.folder, self.plan, self.id, self.source = key = folder, plan, slide, source
        self.tissue, self.tiles = TissueStep(*key), TilesStep(*key)
        self.stores = [FeaturesStep(*key, encoder) for encoder in range(len(plan.feature_sets))]

    def state(self, until: Stage) -> SlideState:
        """Return the state of the results alone. A recorded failure is added by `state_with_failure`."""
        stores = [find(step) for step in self.stores if until == "extract"]
        if all(stores) and (store := next(iter(stores), None)):
            return SlideState(self.id, "done", store.record.tiles, warnings=store.record.warnings)
        tiles = None if until == "segment" else find(self.tiles)
        tissue = None if tiles else find(self.tissue)
        if not (found := tiles or tissue):
            replaced = self.tissue.place.read_record(Tissue)
            why = "the slide, its regions or its resolution changed" if replaced else "not begun under these settings"
            return SlideState(self.id, "pending", message=why)
        if until != "segment" and not tiles:
            return SlideState(self.id, "partial", message="tissue found; not tiled under these settings")
        if found.record.empty:
            return SlideState(self.id, "no_tissue", 0, found.record.empty, found.record.warnings)
        count = tiles.record.tiles if tiles else None
        if until != "extract":
            return SlideState(self.id, "done", count, warnings=found.record.warnings)
        left = [_left(step) for step, store in zip(self.stores, stores, strict=True) if not store]
        return SlideState(self.id, "partial", count, "; ".join(left) or "no features yet")

    def state_with_failure(self, until: Stage) -> SlideState:
        state = self.state(until)
        failure = read_record(self.folder.failures(self.plan.key) / f"{self.id}.json", Failure)
        # An unreadable file has no source, and fails whatever is stored under its id.
        if failure and (not failure.source or (failure.source == self.source and state.status not in FINISHED)):
            return SlideState(self.id, "failed", state.tiles, failure.message)
        return state


def planned_slides(folder: OutputFolder, feature_set: str | None = None) -> list[SlideSteps]:
    """Return the slides of the latest plan that makes a set, or else of the latest job and its training slides."""
    roster, slides = read_roster(folder), {}
    chosen = [each for each in roster.enrolments if feature_set in (None, *each.plan.feature_sets)][-1:]
    if chosen and not feature_set and chosen[0].plan.for_prediction and (before := forerunner(roster, chosen[0].plan)):
        chosen.insert(0, before)
    for each in chosen:
        for slide, (sampled, source) in each.slides.items():
            current = each.plan.for_prediction or roster.fingerprints.get(slide, sampled) == sampled
            slides[slide] = SlideSteps(folder, each.plan, slide, source if current else "")
    return [slides[slide] for slide in sorted(slides)]


def left_behind(folder: OutputFolder, feature_set: str, used: Sequence[str]) -> list[SlideState]:
    """Return the states of the slides that were meant for a set, and have no usable features in it."""
    usable, note = set(used), read_roster(folder).imports.get(feature_set)
    slides = (slide for slide in planned_slides(folder, feature_set) if slide.id not in usable)
    return _not_imported(note) if note else [slide.state_with_failure("extract") for slide in slides]


def folder_states(folder: OutputFolder) -> list[SlideState]:
    """Return each slide's state on the way to features. A folder that was only imported into lists its stores."""
    if slides := planned_slides(folder):
        return [slide.state_with_failure("extract") for slide in slides]
    states = {state.id: state for note in read_roster(folder).imports.values() for state in _not_imported(note)}
    for path in sorted(folder.root.glob("features/*/")):
        for slide in stored_slides(path):
            if (stored := store_place(path, slide).open(Store)) and stored.is_sound():
                states.setdefault(slide, SlideState(slide, "done", stored.record.tiles))
            else:
                states[slide] = SlideState(slide, "failed", message=f"its store in {path.name} is damaged")
    return [states[slide] for slide in sorted(states)]


def _not_imported(note: ImportNote) -> list[SlideState]:
    empty = [SlideState(slide, "no_tissue", 0, "its file holds no tiles") for slide in note.empty]
    return empty + [SlideState(slide, "failed", message=why) for slide, why in note.failed.items()]


def _left(step: FeaturesStep) -> str:
    name = step.feature_set.name
    if progress := step.progress():
        return f"{progress.done} of {progress.total} tiles encoded for {name}"
    if not step.place.root.exists():
        return f"no features in {name} yet"
    other = step.place.read_record(Store)
    return f"its store in {name} is {'outdated' if other and not step.accepts(other) else 'damaged'}"
