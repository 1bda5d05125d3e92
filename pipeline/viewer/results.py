"""What the output folder holds, by run and by slide. An id from a request is only ever looked up here."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path

from wsi_pipeline.features.places import store_place, stored_slides
from wsi_pipeline.features.records import Store
from wsi_pipeline.features.roster import read_roster
from wsi_pipeline.features.steps.slide_state import SlideState, left_behind, planned_slides
from wsi_pipeline.models.run_records import ComparisonRecord, RunRecord
from wsi_pipeline.models.runs import ScoredRun, open_run, run_places
from wsi_pipeline.reports.maps.attending import Attender
from wsi_pipeline.reports.maps.whereabouts import Whereabouts
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import digest
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.evaluate.predictions import Part
from wsi_pipeline.viewer.slide import SlideResults


class Unknown(UsageError):
    """A request names a run, slide or tile that there is not."""


@dataclass(frozen=True)
class RunEntry:
    """`members` are a comparison's runs, with their keys."""

    name: str
    key: str
    kind: str
    written: int
    members: dict[str, str]

    @property
    def predicts(self) -> bool:
        return self.kind in ("train", "predict")

    def compares(self, other: "RunEntry") -> bool:
        """A later run may have taken a member's name."""
        return self.members.get(other.name) == other.key


class Selection:
    """The slides of one run or, with no run, those of the latest job and of any imports."""

    def __init__(self, folder: OutputFolder, run: ScoredRun | None, device: str) -> None:
        self.folder, self.run, self.roster = folder, run, read_roster(folder)
        self.attender = run and Attender(run, device)
        self._sources = self._of_run(run) if run else self._imported() | self._planned(None)
        self.ids = sorted(self._sources)

    def slide(self, name: str) -> SlideResults:
        if name not in self._sources:
            raise Unknown(f"There is no slide called {name!r} {f'in {self.run.name}' if self.run else 'here'}.")
        return self._sources[name]()

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    @cached_property
    def bags(self) -> dict[str, tuple[Part, Sample]]:
        """Each slide's bag. One that several folds held out takes the first, as in `explain`."""
        parts = reversed(self.run.predictions.parts) if self.run else ()
        return {slide: (part, sample) for part in parts for sample in part.samples for slide in sample.slides}

    def _planned(self, feature_set: str | None) -> dict[str, Callable[[], SlideResults]]:
        return {each.id: partial(SlideResults.planned, each) for each in planned_slides(self.folder, feature_set)}

    def _imported(self, only: str | None = None) -> dict[str, Callable[[], SlideResults]]:
        ours = {name for each in self.roster.enrolments for name in each.plan.feature_sets}
        sources: dict[str, Callable[[], SlideResults]] = {}
        for path in sorted(self.folder.root.glob("features/*/")):
            if path.name not in ours and only in (None, path.name):
                stored = stored_slides(path)
                lost = left_behind(self.folder, path.name, stored)
                sources |= {state.id: partial(SlideResults, self.folder, state) for state in lost}
                sources |= {slide: partial(self._in_set, path, slide) for slide in stored}
        return sources

    def _of_run(self, run: ScoredRun) -> dict[str, Callable[[], SlideResults]]:
        """A training also shows the slides that it could not use, so that it can be seen why."""
        flow, features = run.record.flow, run.record.features.name
        unused = {*flow.failed, *flow.no_tissue, *flow.unfinished, *flow.unlabelled, *flow.excluded}
        others = self._imported(features) | self._planned(features) if unused else {}
        used = {slide: partial(self._in_run, run, slide) for slide in run.record.stamps}
        return {slide: others[slide] for slide in unused & others.keys()} | used

    def _in_set(self, feature_set: Path, slide: str) -> SlideResults:
        if (store := store_place(feature_set, slide).open(Store)) and store.is_sound():
            return SlideResults.stored(self.folder, slide, store)
        return SlideResults(self.folder, SlideState(slide, "failed", message="its store is damaged"))

    def _in_run(self, run: ScoredRun, slide: str) -> SlideResults:
        try:
            return SlideResults.stored(self.folder, slide, run.bags.store(slide))
        except Damaged as error:
            return SlideResults(self.folder, SlideState(slide, "failed", message=str(error)))


class Results:
    """Reads the folder again only when a job has begun or ended, or a run has changed."""

    def __init__(self, settings: Settings, slide_folder: PathLike | None) -> None:
        self.settings, self.folder = settings, OutputFolder(settings.out.absolute())
        self.folder.require()
        self.whereabouts, self._lock = Whereabouts(slide_folder), threading.Lock()
        self._entry, self._selection = lru_cache(4096)(self._read_entry), lru_cache(3)(self._select)
        if settings.name:
            open_run(self.folder, settings.name)

    def mark(self) -> str:
        """Return a key that changes with the jobs' notes and with the set of runs."""
        return digest(_changed(self.folder.jobs), _changed(self.folder.runs))

    def runs(self) -> dict[str, RunEntry]:
        records = (place.file(place.record) for place in run_places(self.folder))
        return {entry.name: entry for path in records if (entry := self._entry(path, _changed(path)))}

    def with_predictions(self, name: str | None) -> str:
        """Return the run to show for a name, or first of all. A comparison stands for its first model."""
        runs = self.runs()
        predicting = [each for each in runs.values() if each.predicts]
        if name and name not in runs:
            raise Unknown(f"There is no run called {name!r}. Choose one under Run.")
        if chosen := runs.get(name or self.settings.name or ""):
            members = [name for name in chosen.members if name in runs and chosen.compares(runs[name])]
            if chosen.predicts or members:
                return members[0] if members else chosen.name
        return max(predicting, key=lambda each: each.written).name if predicting else ""

    def selection(self, run: str) -> Selection:
        """An empty name is no run."""
        with self._lock:
            return self._selection(run, self.mark())

    def _select(self, name: str, mark: str) -> Selection:
        run = None
        if name and (name := self.with_predictions(name)):
            run = open_run(self.folder, name, self.settings.network.aggregator)
        return Selection(self.folder, run if isinstance(run, ScoredRun) else None, self.settings.jobs.device)

    def _read_entry(self, path: Path, changed: int) -> RunEntry | None:
        with suppress(FileNotFoundError):  # A retraining may move it at any time.
            if record := RunRecord.parse(path.read_bytes(), path):
                compared = record.members if isinstance(record, ComparisonRecord) else {}
                members = {name: key for runs in compared.values() for name, key in runs.items()}
                return RunEntry(path.parent.name, record.key, record.kind, changed, members)
        return None


def _changed(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return 0
