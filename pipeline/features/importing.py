"""Importing a folder of another tool's feature files as a feature set."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsi_pipeline.features.places import store_place, stored_slides
from wsi_pipeline.features.records import Identity, Import, Store
from wsi_pipeline.features.set_choice import candidates, describe_identity
from wsi_pipeline.features.set_record import Member, begin_import, record_imported
from wsi_pipeline.features.steps.imported import ImportStep, bag_keys
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.runner.console import ProgressDisplay, say, shown, warn
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.forgotten import forgotten_among
from wsi_pipeline.runner.job import Counts
from wsi_pipeline.runner.step import ensure, withdraw
from wsi_pipeline.runner.workers.hardware import usable_memory
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import SlideError, UsageError, listing
from wsi_pipeline.stages.extract.interchange.bag import ForeignBag
from wsi_pipeline.stages.extract.interchange.finding import printable
from wsi_pipeline.stages.extract.interchange.reading import lacks_tile_microns, read_bag, too_large_error

UNNAMED = "unnamed, imported as "
"""The start of an unknown encoder's name. Its features match only those that were imported under the same name."""
COPIES_IN_MEMORY = 3  # A bag is read whole, and then checked and converted.
LONGEST_ID = 240  # bytes: a store's name, with its suffix, must fit in 255


@dataclass(frozen=True)
class ImportOptions:
    """What the user says of the files: the set's name, and whatever the files themselves may leave out."""

    name: str
    encoder: str | None = None
    slide_mpp: float | None = None
    tile_microns: float | None = None

    def check(self, files: dict[str, Path]) -> None:
        """Refuse a tile size that is no size, or that none of the files would use."""
        if self.tile_microns is None:
            return
        if not 0 < self.tile_microns < math.inf:
            raise UsageError(f"--tile-microns {self.tile_microns:g}: give a tile's side in microns, such as 256.")
        if not any(map(lacks_tile_microns, files.values())):
            raise UsageError("--tile-microns is for STAMP 1's files, and there are none here. Leave it out.")


class Importer:
    """One import into one feature set, whose folder is `path`."""

    def __init__(self, folder: OutputFolder, options: ImportOptions, files: dict[str, Path]) -> None:
        self._folder = folder
        self._options = options
        forgotten = forgotten_among(folder, files)
        self._files = {slide: file for slide, file in files.items() if slide not in forgotten}
        self._max_bytes = usable_memory() / COPIES_IN_MEMORY
        self._feature_set = f"{options.name}-{digest('import', options.name)}"
        stored = candidates(folder).get(self._feature_set)
        self._identity = stored.identity if stored else None
        self._identity_confirmed = False  # by a file of this import
        self._identity_changed = False
        self._displaced: list[str] = []
        self.path = folder.feature_set(self._feature_set)
        self.counts = Counts()
        self._written = 0

    def run(self) -> list[SlideState]:
        """Store each slide's file, say what happened, and return the slides' states."""
        begin_import(self._folder, self._feature_set, list(self._files))
        states = []
        try:
            with ProgressDisplay("Import", len(self._files), quiet=True) as display:
                for slide, file in self._files.items():
                    state = self._import_file(slide, file)
                    states.append(state)
                    display.finish(slide, state.message or f"{state.tiles} tiles", state.status == "failed")
        finally:
            outcomes = {state.id: Member(status=state.status, message=state.message) for state in states}
            record_imported(self._folder, self._feature_set, outcomes)
        done = [state.id for state in states if state.status == "done"]
        empty = [state.id for state in states if state.status == "no_tissue"]
        failed = {state.id: state.message for state in states if state.status == "failed"}

        for warning in dict.fromkeys(warning for state in states for warning in state.warnings):
            warn(warning)
        _warn_of(empty, "files hold no tiles, and are left out")
        _warn_of(self._displaced, "bags of an earlier import are replaced or withdrawn")
        _warn_of(sorted(set(stored_slides(self.path)) - set(done)), "bags of an earlier import stay in the set")
        cached = len(done) - self._written
        self.counts = Counts(computed=self._written, cached=cached, failed=len(failed))
        say(f"Bags: {self._written} imported, {cached} cached, {len(failed)} failed, in {shown(self.path)}")
        return states

    def _import_file(self, slide: str, file: Path) -> SlideState:
        """Store one file's bag. A file that is now empty or broken withdraws the bag that it gave before."""
        if len(slide.encode()) > LONGEST_ID:
            return _failed(slide, f"its name is longer than {LONGEST_ID} bytes. Rename the file.")
        try:
            return self._import_bag(self._read(slide, file))
        except MemoryError:
            failure = too_large_error(file)
        except SlideError as error:
            failure = error
        self._withdraw(slide)
        return _failed(slide, str(failure))

    def _read(self, slide: str, file: Path) -> ForeignBag:
        bag = read_bag(slide, file, self._options.slide_mpp, self._options.tile_microns, self._max_bytes)
        if bag.coords is not None and len(np.unique(bag.coords, axis=0)) < len(bag.coords):
            raise SlideError("two of its tiles have the same coordinates. Remove the repeated rows.")
        return bag

    def _import_bag(self, bag: ForeignBag) -> SlideState:
        if not len(bag.features):
            self._withdraw(bag.id)
            return SlideState(bag.id, "no_tissue", tiles=0)
        identity = self._identity_of(bag)
        if self._identity and identity != self._identity:
            if not self._describes_the_set_anew(bag):
                return self._refuse_misfit(bag.id, identity, self._identity)
            self._identity_changed = True
        self._store(bag, identity)
        self._identity = identity
        self._identity_confirmed = True
        return SlideState(bag.id, "done", tiles=len(bag.features), warnings=list(bag.warnings))

    def _describes_the_set_anew(self, bag: ForeignBag) -> bool:
        """Tell whether these are the stored features with another account of their encoder or their tiles.

        The set then takes the new account, provided that this import has a file for every bag in it.
        """
        if self._identity_confirmed or not self._files.keys() >= set(stored_slides(self.path)):
            return False
        stored = store_place(self.path, bag.id).open(Store)
        if not stored or not stored.is_sound(thorough=True):
            return False
        return np.array_equal(stored.record.layout.decode(stored.read, None).features, bag.features)

    def _refuse_misfit(self, slide: str, own: Import, of_set: Identity) -> SlideState:
        if self._identity_changed:  # Its earlier bag no longer fits either.
            self._withdraw(slide)
        misfit = f"it has {describe_identity(own)}, but the set has {describe_identity(of_set)}."
        return _failed(slide, f"{misfit} Import it --as another name.")

    def _store(self, bag: ForeignBag, identity: Import) -> None:
        fingerprint, source = bag_keys(bag)
        step = ImportStep(self._folder, self._feature_set, bag.id, source, identity)
        earlier = step.place.read_record(Store)
        if ensure(step, bag, fingerprint).fresh:
            self._written += 1
        if earlier and not step.accepts(earlier):
            self._displaced.append(bag.id)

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


def _failed(slide: str, message: str) -> SlideState:
    return SlideState(slide, "failed", message=printable(message))


def _warn_of(slides: list[str], what: str) -> None:
    if slides:
        warn(f"{len(slides)} {what}: {listing(slides)}")
