"""What the output folder holds, by run and by slide. An id from a request is only ever looked up here."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path

from wsi_pipeline.features.places import store_place
from wsi_pipeline.features.records import Store
from wsi_pipeline.features.set_record import SetRecord
from wsi_pipeline.features.sources import slide_paths
from wsi_pipeline.features.steps.slide_state import SlideState, imported_sets, listed_slides, member_state
from wsi_pipeline.models.run_records import ComparisonRecord, RunRecord, ScoredRecord
from wsi_pipeline.models.runs import ScoredRun, open_run, run_places
from wsi_pipeline.reports.maps.run_models import PredictedBag, RunModels, predicted_bags
from wsi_pipeline.reports.maps.slide_pictures import SlideFinder
from wsi_pipeline.reports.predictions import slides_left_out
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.viewer.slide import SlideResults

SlideReaders = dict[str, Callable[[], SlideResults]]
"""For each slide, a function that reads its results as they are now."""


class Unknown(UsageError):
    """A request names a run, slide or tile that there is not."""


@dataclass(frozen=True)
class RunEntry:
    """A run in the list of runs."""

    name: str
    key: str
    kind: str
    predicts: bool
    written: int  # the time of its record, in nanoseconds
    members: dict[str, str]  # the names and keys of a comparison's runs

    def compares(self, other: "RunEntry") -> bool:
        """Tell whether a run is one of this comparison's. Its name is not enough, as a later run may have taken it."""
        return self.members.get(other.name) == other.key


class Selection:
    """The slides that the table lists: those of one run or, with no run, those of the latest job and of any imports."""

    def __init__(self, folder: OutputFolder, run: ScoredRun | None, device: str) -> None:
        self.folder = folder
        self.run = run
        self.models = RunModels(run, device) if run else None
        self.strong_evidence: float | None = None  # the end of the run's colour scale, once it is known
        self.last_seen = slide_paths(folder)
        self._readers = self._of_run(run) if run else self._imported() | self._listed(None)
        self.ids = sorted(self._readers)

    def slide(self, name: str) -> SlideResults:
        if name not in self._readers:
            where = f"in {self.run.name}" if self.run else "here"
            raise Unknown(f"There is no slide called {name!r} {where}.")
        return self._readers[name]()

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    @cached_property
    def bags(self) -> dict[str, PredictedBag]:
        """The bag that each predicted slide is in."""
        bags = predicted_bags(self.run).values() if self.run else ()
        return {slide: bag for bag in bags for slide in bag.sample.slides}

    def _listed(self, feature_set: str | None) -> SlideReaders:
        return {steps.id: partial(SlideResults.listed, steps) for steps in listed_slides(self.folder, feature_set)}

    def _imported(self, only: str | None = None) -> SlideReaders:
        readers: SlideReaders = {}
        for name, record in imported_sets(self.folder).items():
            if only in (None, name):
                readers |= {slide: partial(self._in_set, name, record, slide) for slide in record.slides}
        return readers

    def _of_run(self, run: ScoredRun) -> SlideReaders:
        """A run also shows the slides that it could not use, so that it can be seen why."""
        features = run.record.features.name
        unused = {slide for slides in slides_left_out(run.record.flow).values() for slide in slides}
        others = self._imported(features) | self._listed(features) if unused else {}
        used = {slide: partial(self._in_run, run, slide) for slide in run.record.stamps}
        return {slide: others[slide] for slide in unused & others.keys()} | used

    def _in_set(self, name: str, record: SetRecord, slide: str) -> SlideResults:
        state = member_state(self.folder, name, record, slide)
        store = store_place(self.folder.feature_set(name), slide).open(Store) if state.status == "done" else None
        return SlideResults(self.folder, state, given_store=store)

    def _in_run(self, run: ScoredRun, slide: str) -> SlideResults:
        try:
            return SlideResults.stored(self.folder, slide, run.bags.store(slide), run.bags.mask(slide))
        except Damaged as error:
            return SlideResults(self.folder, SlideState(slide, "failed", message=str(error)))


class Results:
    """An output folder's runs and slides. They are read again only when a job has written, or a run has changed."""

    def __init__(self, settings: Settings, slide_folder: PathLike | None) -> None:
        self.settings = settings
        self.folder = OutputFolder(settings.out.absolute())
        self.folder.require()
        self.finder = SlideFinder(slide_folder)
        self._lock = threading.Lock()
        self._entry = lru_cache(4096)(self._read_entry)
        self._selection = lru_cache(3)(self._select)
        if settings.name:
            open_run(self.folder, settings.name)  # A mistyped --name is refused at once.

    def version(self) -> str:
        """Return a key that changes with the jobs' notes and with the set of runs."""
        return version_of(self.folder.jobs, self.folder.runs)

    def runs(self) -> dict[str, RunEntry]:
        records = [place.file(place.record) for place in run_places(self.folder)]
        entries = [self._entry(path, _modified(path)) for path in records]
        return {entry.name: entry for entry in entries if entry}

    def run_to_show(self, name: str | None) -> str:
        """Return the run that stands for a name: itself, or a comparison's first model.

        With no name it is the one that `--name` gave, or else the latest. If no run holds predictions, it is empty.
        """
        runs = self.runs()
        if name and name not in runs:
            raise Unknown(f"There is no run called {name!r}. Choose one under Run.")
        chosen = runs.get(name or self.settings.name or "")
        if chosen and chosen.predicts:
            return chosen.name
        if chosen:
            for member in chosen.members:
                if member in runs and chosen.compares(runs[member]):
                    return member
        predicting = [run for run in runs.values() if run.predicts]
        return max(predicting, key=lambda run: run.written).name if predicting else ""

    def selection(self, run: str) -> Selection:
        """Return a run's slides. An empty name is no run."""
        with self._lock:
            return self._selection(run, self.version())

    def _select(self, name: str, version: str) -> Selection:
        """`version` is only there to make the cache's entries expire."""
        shown = self.run_to_show(name) if name else ""
        run = open_run(self.folder, shown, self.settings.network.aggregator) if shown else None
        return Selection(self.folder, run if isinstance(run, ScoredRun) else None, self.settings.jobs.device)

    def _read_entry(self, path: Path, modified: int) -> RunEntry | None:
        try:
            record = RunRecord.parse(path.read_bytes(), path)
        except FileNotFoundError:  # A retraining may move it at any time.
            return None
        if not record:
            return None
        compared = record.members if isinstance(record, ComparisonRecord) else {}
        return RunEntry(
            name=path.parent.name,
            key=record.key,
            kind=record.kind,
            predicts=isinstance(record, ScoredRecord),
            written=modified,
            members={name: key for runs in compared.values() for name, key in runs.items()},
        )


def version_of(*paths: Path) -> str:
    """Return a key that changes when one of these files does, or when a file is written into one of these folders."""
    return digest([_modified(path) for path in paths])


def _modified(path: Path) -> int:
    with suppress(FileNotFoundError, NotADirectoryError):
        return path.stat().st_mtime_ns
    return 0
