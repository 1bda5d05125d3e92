"""Importing a folder of another tool's feature files as a feature set."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsi_pipeline.features.places import stored_slides
from wsi_pipeline.features.records import Import, Store
from wsi_pipeline.features.roster import changing_roster
from wsi_pipeline.features.roster_records import ImportNote
from wsi_pipeline.features.set_choice import describe_identity, stored_sets
from wsi_pipeline.features.steps.imported import ImportStep, bag_keys
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.runner.console import ProgressDisplay, say, shown, warn
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import digest
from wsi_pipeline.runner.step import ensure, withdraw
from wsi_pipeline.stages.common.errors import SlideError, listing
from wsi_pipeline.stages.extract.interchange.bag import ForeignBag
from wsi_pipeline.stages.extract.interchange.reading import read_bag

UNNAMED = "unnamed, imported as "
"""The start of an unknown encoder's name. Its features match only those that were imported under the same name."""


@dataclass(frozen=True)
class ImportOptions:
    """What the user says of the files: the set's name, and whatever the files themselves may leave out."""

    name: str
    encoder: str | None = None
    slide_mpp: float | None = None


class Importer:
    """One import into one feature set, whose folder is `path`."""

    def __init__(self, folder: OutputFolder, options: ImportOptions) -> None:
        self._folder = folder
        self._options = options
        self._feature_set = f"{options.name}-{digest('import', options.name)}"
        self._identity = stored_sets(folder).get(self._feature_set)
        self._displaced: list[str] = []
        self.path = folder.feature_set(self._feature_set)
        self.written = 0

    def run(self, files: dict[str, Path]) -> list[SlideState]:
        """Store each slide's file, say what happened, and return the slides' states."""
        self._note(ImportNote())
        states = []
        with ProgressDisplay("Import", len(files), quiet=True) as display:
            for slide, file in files.items():
                state = self._import_file(slide, file)
                states.append(state)
                display.finish(slide, state.message or f"{state.tiles} tiles", state.status == "failed")
        done = [state.id for state in states if state.status == "done"]
        empty = [state.id for state in states if state.status == "no_tissue"]
        failed = {state.id: state.message for state in states if state.status == "failed"}
        self._note(ImportNote(finished=True, stored=done, empty=empty, failed=failed))

        for warning in dict.fromkeys(warning for state in states for warning in state.warnings):
            warn(warning)
        _warn_of(empty, "files hold no tiles, and are left out")
        _warn_of(self._displaced, "bags of an earlier import are replaced or withdrawn")
        _warn_of(sorted(set(stored_slides(self.path)) - set(done)), "bags of an earlier import stay in the set")
        cached = len(done) - self.written
        say(f"Bags: {self.written} imported, {cached} cached, {len(failed)} failed, in {shown(self.path)}")
        return states

    def _note(self, note: ImportNote) -> None:
        with changing_roster(self._folder) as roster:
            roster.imports[self._feature_set] = note

    def _import_file(self, slide: str, file: Path) -> SlideState:
        """Store one file's bag. A file that is now empty or broken withdraws the bag that it gave before."""
        try:
            bag = read_bag(slide, file, self._options.slide_mpp)
            if bag.coords is not None and len(np.unique(bag.coords, axis=0)) < len(bag.coords):
                raise SlideError("two of its tiles have the same coordinates. Remove the repeated rows.")
        except SlideError as error:
            self._withdraw(slide)
            return SlideState(slide, "failed", message=str(error))
        if not len(bag.features):
            self._withdraw(slide)
            return SlideState(slide, "no_tissue", tiles=0, warnings=list(bag.warnings))

        identity = self._identity_of(bag)
        if self._identity and identity != self._identity:
            misfit = f"it has {describe_identity(identity)}, but the set has {describe_identity(self._identity)}."
            return SlideState(slide, "failed", message=f"{misfit} Import it --as another name.")
        self._store(bag, identity)
        return SlideState(slide, "done", tiles=len(bag.features), warnings=list(bag.warnings))

    def _store(self, bag: ForeignBag, identity: Import) -> None:
        fingerprint, source = bag_keys(bag)
        step = ImportStep(self._folder, self._feature_set, bag.id, source, identity)
        earlier = step.place.read_record(Store)
        if ensure(step, bag, fingerprint).fresh:
            self.written += 1
        if earlier and not step.accepts(earlier):
            self._displaced.append(bag.id)
        self._identity = identity

    def _withdraw(self, slide: str) -> None:
        step = ImportStep(self._folder, self._feature_set, slide)
        if step.place.read_record(Store):
            self._displaced.append(slide)
        withdraw(step)

    def _identity_of(self, bag: ForeignBag) -> Import:
        return Import(
            imported_from=bag.source,
            encoder=self._options.encoder or bag.encoder or UNNAMED + self._options.name,
            tile_size=bag.tile_size,
            mpp=bag.mpp,
            width=bag.features.shape[1],
        )


def _warn_of(slides: list[str], what: str) -> None:
    if slides:
        warn(f"{len(slides)} {what}: {listing(slides)}")
