"""`import`: another tool's features as a feature set."""

from pathlib import Path
from typing import Unpack

import numpy as np

from wsi_pipeline.commands.keywords import Resolution, spelled_out
from wsi_pipeline.commands.result import Result
from wsi_pipeline.features.places import stored_slides
from wsi_pipeline.features.records import Import, Store
from wsi_pipeline.features.roster import changing_roster
from wsi_pipeline.features.roster_records import ImportNote
from wsi_pipeline.features.set_choice import describe_identity, stored_sets
from wsi_pipeline.features.steps.imported import ImportStep, bag_keys
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.models.saved_model import UNNAMED
from wsi_pipeline.runner.console import ProgressDisplay, say, shown, warn
from wsi_pipeline.runner.folder import OutputFolder, checked_name
from wsi_pipeline.runner.job import open_job
from wsi_pipeline.runner.records import digest
from wsi_pipeline.runner.step import ensure, withdraw
from wsi_pipeline.settings.config import Config, Overrides, PathLike, load_settings
from wsi_pipeline.stages.common.errors import SlideError, listing
from wsi_pipeline.stages.extract.interchange.bag import ForeignBag
from wsi_pipeline.stages.extract.interchange.finding import find_bags
from wsi_pipeline.stages.extract.interchange.reading import read_bag


@spelled_out
def import_features(
    folder: PathLike,
    name: str,
    *,
    encoder: str | None = None,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[Resolution],
) -> Result:
    """Store the features of CLAM, TRIDENT or STAMP, or plain .pt bags, as the feature set `name`."""
    chosen, files = load_settings(config, settings, flags), find_bags(Path(folder))
    with open_job(chosen, "import") as job, ProgressDisplay("Import", len(files), quiet=True) as display:
        importer = Importer(job.folder, checked_name(name, "--as"), encoder, chosen.slides.slide_mpp)
        path = job.folder.feature_set(importer.feature_set)
        result = Result(job.folder.root, features=[path])
        importer.note(ImportNote())
        for slide, file in files.items():
            result.slides.append(state := importer.take(slide, file))
            display.finish(slide, state.message or f"{state.tiles} tiles", state.status == "failed")
        done, empty = ([s.id for s in result.slides if s.status == status] for status in ("done", "no_tissue"))
        importer.note(ImportNote(finished=True, stored=done, empty=empty, failed=result.failed))
    for warning in dict.fromkeys(warning for state in result.slides for warning in state.warnings):
        warn(warning)
    for what, slides in {
        "files hold no tiles, and are left out": empty,
        "bags of an earlier import are replaced or withdrawn": importer.displaced,
        "bags of an earlier import stay in the set": sorted({*stored_slides(path)} - {*done}),
    }.items():
        if slides:
            warn(f"{len(slides)} {what}: {listing(slides)}")
    cached = len(done) - importer.written
    say(f"Bags: {importer.written} imported, {cached} cached, {len(result.failed)} failed, in {shown(path)}")
    return result


class Importer:
    def __init__(self, folder: OutputFolder, name: str, encoder: str | None, slide_mpp: float | None) -> None:
        self.feature_set, self.written, self.displaced = f"{name}-{digest('import', name)}", 0, list[str]()
        self._folder, self._name, self._encoder, self._slide_mpp = folder, name, encoder, slide_mpp
        self._identity = stored_sets(folder).get(self.feature_set)

    def note(self, note: ImportNote) -> None:
        with changing_roster(self._folder) as roster:
            roster.imports[self.feature_set] = note

    def take(self, slide: str, file: Path) -> SlideState:
        """A file that is now empty or broken withdraws the bag that it gave before."""
        step = ImportStep(self._folder, self.feature_set, slide)
        earlier = step.place.read_record(Store)
        try:
            bag = read_bag(slide, file, self._slide_mpp)
            if bag.coords is not None and len(np.unique(bag.coords, axis=0)) < len(bag.coords):
                raise SlideError("two of its tiles have the same coordinates. Remove the repeated rows.")
            state = SlideState(
                slide, "done" if len(bag.features) else "no_tissue", len(bag.features), "", [*bag.warnings]
            )
        except SlideError as error:
            state = SlideState(slide, "failed", message=str(error))
        if state.status != "done":
            withdraw(step)
        elif misfit := self._misfit(identity := self._identity_of(bag)):
            return SlideState(slide, "failed", message=misfit)
        else:
            self._identity, (fingerprint, source) = identity, bag_keys(bag)
            step = ImportStep(self._folder, self.feature_set, slide, source, identity)
            self.written += ensure(step, bag, fingerprint).fresh
        self.displaced += [slide] * bool(earlier and not step.accepts(earlier))
        return state

    def _identity_of(self, bag: ForeignBag) -> Import:
        """Features whose encoder nobody names are taken to match only those imported under the same name."""
        encoder, width = self._encoder or bag.encoder or UNNAMED + self._name, bag.features.shape[1]
        return Import(imported_from=bag.source, encoder=encoder, tile_size=bag.tile_size, mpp=bag.mpp, width=width)

    def _misfit(self, identity: Import) -> str | None:
        if self._identity is None or self._identity == identity:
            return None
        own, of_set = describe_identity(identity), describe_identity(self._identity)
        return f"it has {own}, but the set has {of_set}. Import it --as another name."
