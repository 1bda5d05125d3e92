"""`explain` and `report`: what is derived from a finished run."""

from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Unpack

from wsi_pipeline.commands.result import Result
from wsi_pipeline.features.plans import VERSIONS
from wsi_pipeline.features.roster import read_roster
from wsi_pipeline.features.sources import Slides, listed
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.models.runs import ComparisonRun, Run, ScoredRun, open_run
from wsi_pipeline.reports.maps.attending import Attender
from wsi_pipeline.reports.report import ensure_report
from wsi_pipeline.runner.console import ProgressDisplay, say, shown, warn
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job import open_job
from wsi_pipeline.runner.records import digest
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.settings.config import Config, Overrides, PathLike, load_settings
from wsi_pipeline.settings.keyword_types import ExplainFlags, ReportFlags
from wsi_pipeline.settings.keywords import shows_flags
from wsi_pipeline.stages.cohort.identifiers import match_slides
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.errors import SlideError, UsageError, listing
from wsi_pipeline.stages.evaluate.predictions import Part, Row
from wsi_pipeline.stages.segment.region_files import files_by_slide, only_regions, read_region_file


@shows_flags
def report(*, config: Config = None, settings: Overrides = None, **flags: Unpack[ReportFlags]) -> Path:
    """Write a run's report.html again, with whatever `explain` has added."""
    chosen = load_settings(config, settings, flags)
    OutputFolder(chosen.out).require()
    with open_job(chosen, "report") as job:
        return chosen.out / ensure_report(
            open_run(job.folder, chosen.name, chosen.network.aggregator), anew=True
        ).relative_to(job.folder.root)


@shows_flags
def explain(
    slides: Slides = (),
    *,
    annotations: PathLike | None = None,
    retention: bool | None = None,
    slide_folder: PathLike | None = None,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[ExplainFlags],
) -> Result:
    """Write attention and evidence for these slide ids, or for all of a run's, and test whether attention matters.

    `slide_folder` is the command's `--slides`: where the slides are now, if they have moved.
    """
    chosen, ids = load_settings(config, settings, flags), list(map(str, listed(slides)))
    OutputFolder(chosen.out).require()
    with open_job(chosen, "explain") as job:
        run = open_run(job.folder, chosen.name, chosen.network.aggregator)
        explainer = Explainer(run, chosen.jobs.device, annotations, slide_folder)
        result, bags = Result(job.folder.root), _chosen(explainer.first, ids)
        with ProgressDisplay("Attention", len(bags), quiet=True) as display:
            for part, sample in bags:
                try:
                    result.slides += explainer.explain(part, sample)
                    display.finish(sample.id, "explained")
                except (SlideError, Damaged) as error:
                    result.slides += [SlideState(slide, "failed", message=str(error)) for slide in sample.slides]
                    display.finish(sample.id, f"failed: {error}", failed=True)
        for note, names in explainer.notes.items():
            warn(f"{note}: {listing(list(dict.fromkeys(names)), 5)}")
        explainer.score_regions()
        if (not ids if retention is None else retention) and not result.failed:
            explainer.test_retention(asked=bool(retention))
        result.runs.append(ensure_report(explainer.run).parent)
        done, where = len(result.slides) - len(result.failed), shown(result.runs[0] / "attention")
        say(f"Attention: {done} slides explained, {len(result.failed)} failed, in {where}")
        return result


class Explainer:
    """For a comparison, each model's first seed is explained, and the figures show them together."""

    def __init__(self, run: Run, device: str, annotations: PathLike | None, slide_folder: PathLike | None) -> None:
        from wsi_pipeline.reports.maps.whereabouts import Whereabouts

        if isinstance(run, ComparisonRun):
            members = {model: runs[0] for model, runs in run.members().items()}
        elif isinstance(run, ScoredRun):
            members = {run.name: run}
        else:
            raise UsageError(f"{run.name} holds no predictions of its own to explain. Choose another --name.")
        self.run, self.first, self.notes = run, next(iter(members.values())), defaultdict[str, list[str]](list)
        self._attenders = {model: Attender(member, device) for model, member in members.items()}
        self._basis = digest(VERSIONS["explain"], [(each.run.key, each.saved.key) for each in self._attenders.values()])
        self._marked = _annotation_files(annotations, list(self.first.record.stamps))
        self._paths, self._region_rows = read_roster(run.folder).paths, list[Row]()
        self._whereabouts = Whereabouts(slide_folder)

    def explain(self, part: Part, sample: Sample) -> list[SlideState]:
        from wsi_pipeline.reports.maps.attention import AttentionStep, SideBySideStep

        folder, stores = self.run.folder, {slide: self.first.bags.store(slide).record for slide in sample.slides}
        scenes = {slide: self._whereabouts.scene(folder, slide, each, self._paths) for slide, each in stores.items()}
        regions = {
            slide: read_region_file(self._marked[slide], scenes[slide].origin)
            for slide in scenes
            if slide in self._marked
        }
        name, drawn = f"attention-{digest(sample.id)}", {slide: shape.wkb_hex for slide, shape in regions.items()}
        for model, attender in self._attenders.items():
            own = attender.run.predictions.parts[part.fold or 0]
            step = AttentionStep(
                folder,
                attender.run,
                name,
                digest(VERSIONS["explain"], attender.saved.key, drawn),
                own,
                sample,
                scenes,
                regions,
            )
            maps = ensure(step, attender).record
            self._region_rows += [{"model": model} | row for row in maps.region_scores]
            for note, slide in maps.notes:
                self.notes[note].append(slide)
        if isinstance(self.run, ComparisonRun):
            ensure(
                SideBySideStep(folder, self.run, name, digest(self._basis, drawn), part, sample, scenes, regions),
                self._attenders,
            )
        return [SlideState(slide, "done", store.tiles) for slide, store in stores.items()]

    def score_regions(self) -> None:
        from wsi_pipeline.reports.maps.experiments import AnnotationsStep

        if rows := self._region_rows:
            ensure(AnnotationsStep(self.run.folder, self.run, "annotations", digest(rows)), rows)
            for model in self._attenders:
                own = [row for row in rows if row["model"] == model]
                rank = mean(row["mean_percentile"] for row in own)
                say(
                    f"{model}: mean attention percentile in the marked regions {rank:.1f}; "
                    f"the top tile touches one on {sum(row['top_tile_touches'] for row in own)} of {len(own)} slides."
                )

    def test_retention(self, asked: bool) -> None:
        from wsi_pipeline.reports.maps.experiments import RetentionStep

        if self.first.scored():
            ensure(RetentionStep(self.run.folder, self.run, "retention", self._basis), self._attenders)
        elif asked:
            warn("The retention experiment needs labels to score against, and this run has none.")


def _chosen(run: ScoredRun, ids: list[str]) -> list[tuple[Part, Sample]]:
    """Return the bags of these slides or patients. One that several folds held out takes the first."""
    held_out = {sample.id: (part, sample) for part in reversed(run.predictions.parts) for sample in part.samples}
    slides = {slide: name for name, (_, sample) in held_out.items() for slide in sample.slides}
    matched = match_slides(ids, slides, "explain")
    if unknown := [name for name in ids if name not in matched and name not in held_out]:
        raise UsageError(f"{run.name} made no prediction for {listing(unknown)}. Its predictions.csv lists the ids.")
    names = {slides[matched[name]] if name in matched else name for name in ids} or set(held_out)
    return [held_out[name] for name in sorted(names)]


def _annotation_files(folder: PathLike | None, slides: list[str]) -> dict[str, Path]:
    if folder is None:
        return {}
    files, found = files_by_slide(Path(folder)), defaultdict[str, set[Path]](set)
    for name, slide in match_slides(files, slides, str(folder)).items():
        found[slide].update(files[name])
    if not found:
        raise UsageError(f"--annotations {folder} has no file for this run's slides, such as {slides[0]}.geojson.")
    chosen = {slide: only_regions(sorted(each)) for slide, each in found.items()}
    if rivals := [file.name for each in chosen.values() if len(each) > 1 for file in each]:
        raise UsageError(f"--annotations {folder} has several files for one slide: {listing(rivals)}. Keep one there.")
    return {slide: each[0] for slide, each in chosen.items() if each}
