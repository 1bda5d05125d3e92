"""The work of `explain`: choosing a run's bags, writing each one's maps and page, and testing the attention."""

from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any

from wsi_pipeline.features.sources import slide_paths
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.models.runs import ComparisonRun, Run, ScoredRun
from wsi_pipeline.reports.case_page import CASES, PAGE_VERSION, CasePages, CaseStep
from wsi_pipeline.reports.maps.files import AnnotationsStep, AttentionStep, RetentionStep, SideBySideStep
from wsi_pipeline.reports.maps.run_models import PredictedBag, RunModels, predicted_bags
from wsi_pipeline.reports.maps.slide_pictures import SlideFinder, origin_of
from wsi_pipeline.reports.maps.tile_scores import SCORES_VERSION
from wsi_pipeline.runner.console import ProgressDisplay, say, warn
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.stages.cohort.identifiers import match_slides
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import SlideError, UsageError, listing
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.tile.regions.folder import RegionFolder
from wsi_pipeline.stages.tile.regions.reading import read_region_file

MAPS_VERSION = 1  # Raise it when a change to the code alters the pictures.


class Explainer:
    """Explains one run. For a comparison, that is each model's first seed, and the figures show them together."""

    def __init__(self, run: Run[Any], device: str, annotations: PathLike | None, slide_folder: PathLike | None) -> None:
        """`annotations` is a folder of marked regions, and `slide_folder` is where the slides are if they moved."""
        self.run = run
        members = _members(run)
        self._first = next(iter(members.values()))
        self._models = {name: RunModels(member, device) for name, member in members.items()}
        self._bags = {name: predicted_bags(member) for name, member in members.items()}
        self._pages = {name: CasePages(member) for name, member in members.items()}
        self._models_key = digest(SCORES_VERSION, [(own.run.key, own.saved.key) for own in self._models.values()])
        self._marked = _annotation_files(annotations, list(self._first.record.stamps))
        self._finder = SlideFinder(slide_folder)
        self._last_seen = slide_paths(run.folder)
        self._slides_by_note: dict[str, set[str]] = defaultdict(set)
        self._region_scores: list[Row] = []

    def explain(self, ids: list[str]) -> list[SlideState]:
        """Write the maps of these slides or patients, or of all if there are none, and return each slide's state."""
        bags = self._choose_bags(ids)
        states = []
        with ProgressDisplay("Attention", len(bags), quiet=True) as display:
            for bag in bags:
                try:
                    self._write_maps(bag)
                except (SlideError, Damaged) as error:
                    states += [SlideState(slide, "failed", message=str(error)) for slide in bag.sample.slides]
                    display.finish(bag.sample.id, f"failed: {error}", failed=True)
                else:
                    states += [SlideState(slide, "done", self._tiles(slide)) for slide in bag.sample.slides]
                    display.finish(bag.sample.id, "explained")
        for note, slides in self._slides_by_note.items():
            warn(f"{note}: {listing(sorted(slides), 5)}")
        if self._region_scores:
            self._report_regions()
        return states

    def case_folders(self) -> list[Path]:
        """Return where the cases' pages are: with each model."""
        return [models.run.path / CASES for models in self._models.values()]

    def test_retention(self, was_asked_for: bool) -> None:
        if self._first.scored():
            ensure(RetentionStep(self.run.folder, self.run, "retention", self._models_key), self._models)
        elif was_asked_for:
            warn("The retention experiment needs labels to score against, and this run has none.")

    def _choose_bags(self, ids: list[str]) -> list[PredictedBag]:
        bags = next(iter(self._bags.values()))
        bag_of_slide = {slide: name for name, bag in bags.items() for slide in bag.sample.slides}
        slides = match_slides(ids, bag_of_slide, "explain")
        unknown = [name for name in ids if name not in slides and name not in bags]
        if unknown:
            raise UsageError(
                f"{self._first.name} made no prediction for {listing(unknown)}. Its predictions.csv lists the ids."
            )
        chosen = {bag_of_slide[slides[name]] if name in slides else name for name in ids}
        return [bags[name] for name in sorted(chosen or bags)]

    def _write_maps(self, bag: PredictedBag) -> None:
        pictures = {
            slide: self._finder.pictures(self._first.bags, slide, self._last_seen) for slide in bag.sample.slides
        }
        regions = {
            slide: read_region_file(self._marked[slide], origin_of(pictures[slide].store))
            for slide in bag.sample.slides
            if slide in self._marked
        }
        drawing_key = digest(MAPS_VERSION, {slide: area.wkb_hex for slide, area in regions.items()})
        name = f"attention-{digest(bag.sample.id)}"
        for model, models in self._models.items():
            step = AttentionStep(
                self.run.folder,
                models.run,
                name=name,
                basis=digest(SCORES_VERSION, models.saved.key, drawing_key),
                bag=self._bags[model][bag.sample.id],
                pictures=pictures,
                regions=regions,
            )
            maps = ensure(step, models).record
            self._region_scores += [{"model": model} | row for row in maps.region_scores]
            for note, slide in maps.notes:
                self._slides_by_note[note].add(slide)
            self._write_case_page(model, step)
        if isinstance(self.run, ComparisonRun):
            basis = digest(self._models_key, drawing_key)
            together = SideBySideStep(self.run.folder, self.run, name, basis, bag, pictures, regions)
            ensure(together, self._models)

    def _write_case_page(self, model: str, maps: AttentionStep) -> None:
        pages = self._pages[model]
        basis = digest(PAGE_VERSION, maps.basis, pages.words(maps.bag))
        name = f"case-{digest(maps.bag.sample.id)}"
        ensure(CaseStep(maps.folder, maps.run, name, basis, maps.bag, maps.pictures, {}), self._models[model], pages)

    def _tiles(self, slide: str) -> int:
        return self._first.bags.tiles(slide)

    def _report_regions(self) -> None:
        rows = self._region_scores
        ensure(AnnotationsStep(self.run.folder, self.run, "annotations", digest(rows)), rows)
        for model in self._models:
            own_rows = [row for row in rows if row["model"] == model]
            percentile = mean(row["mean_percentile"] for row in own_rows)
            touching = sum(row["top_tile_touches"] for row in own_rows)
            say(
                f"{model}: mean attention percentile in the marked regions {percentile:.1f}; "
                f"the top tile touches one on {touching} of {len(own_rows)} slides."
            )


def _members(run: Run[Any]) -> dict[str, ScoredRun]:
    """Return the runs whose models are explained, by the name that figures give them."""
    if isinstance(run, ComparisonRun):
        members = {model: runs[0] for model, runs in run.members().items()}
        first, *others = (member.record for member in members.values())
        if any((other.features.name, other.stamps) != (first.features.name, first.stamps) for other in others):
            names = listing([member.name for member in members.values()])
            raise UsageError(f"The models of {run.name} were given different bags. Explain one, with --name: {names}")
        return members
    if isinstance(run, ScoredRun):
        return {run.name: run}
    raise UsageError(f"{run.name} holds no predictions of its own to explain. Choose another --name.")


def _annotation_files(folder: PathLike | None, slides: list[str]) -> dict[str, Path]:
    if folder is None:
        return {}
    return RegionFolder.open(Path(folder), slides, flag="--annotations").files
