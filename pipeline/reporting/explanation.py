"""`explain`: attention files for a run's slides, and the experiments on whether attention matters."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
import shapely

from wsi_pipeline.console import ProgressDisplay, say, warn
from wsi_pipeline.engines.hardware import choose_device
from wsi_pipeline.files import Record, disk_errors, write_atomic
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.job import open_job, shown
from wsi_pipeline.reporting.attending import Attender
from wsi_pipeline.reporting.report import write_report
from wsi_pipeline.reporting.scenes import Scene
from wsi_pipeline.result import Result
from wsi_pipeline.settings import Settings
from wsi_pipeline.slidework.roster import read_roster
from wsi_pipeline.slidework.state import SlideState
from wsi_pipeline.stages.cohort.identifiers import match_slides
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.errors import SlideError, UsageError, listing
from wsi_pipeline.stages.evaluate.drawing import picture
from wsi_pipeline.stages.evaluate.predictions import Part
from wsi_pipeline.stages.explain.annotations import score_regions
from wsi_pipeline.stages.explain.attending import SlideAttention
from wsi_pipeline.stages.explain.attention import attention_geojson
from wsi_pipeline.stages.explain.charts import annotation_chart, retention_chart
from wsi_pipeline.stages.explain.heatmap import heatmap_figure, side_by_side
from wsi_pipeline.stages.explain.retention import retention_rows
from wsi_pipeline.stages.explain.verdicts import verdict
from wsi_pipeline.stages.extract.store import DamagedStore
from wsi_pipeline.stages.segment.geojson import read_regions
from wsi_pipeline.stages.tables import write_csv
from wsi_pipeline.stores import store_attributes
from wsi_pipeline.training.runs import Run, member_runs, open_run


def explain_run(settings: Settings, ids: list[str], annotations: Path | None, retention: bool | None) -> Result:
    """For a comparison, each model's first seed is explained, and the figures show them together."""
    OutputFolder(settings.out).require()
    with open_job(settings, "explain") as job:
        run = open_run(job.folder, settings.name)
        members = {run.name: run}
        if run.record["kind"] == "compare":
            members = {model: runs[0] for model, runs in member_runs(job.folder, run).items()}
        first = next(iter(members.values()))
        samples, marked = _chosen(first, ids), _annotation_files(annotations, list(first.record["stamps"]))
        device = choose_device(settings.jobs.device)
        attenders = {model: Attender(job.folder, member, device) for model, member in members.items()}
        explainer = Explainer(job.folder, run, attenders, marked, read_roster(job.folder)["slides"])

        with job.folder.lock("explain"), ProgressDisplay("Attention", len(samples), quiet=True) as display:
            for part, sample in samples:
                try:
                    job.result.slides += explainer.explain(part, sample)
                    display.finish(sample.id, "explained")
                except (SlideError, DamagedStore) as error:
                    job.result.slides += [SlideState(slide, "failed", message=str(error)) for slide in sample.slides]
                    display.finish(sample.id, f"failed: {error}", failed=True)
        for note, slides in explainer.notes.items():
            warn(f"{note}: {listing(list(dict.fromkeys(slides)), 5)}")
        with job.folder.lock("explain"):
            explainer.write_annotation_scores()
            if (not ids if retention is None else retention) and not job.result.failed:
                explainer.write_retention(asked=bool(retention))
        with job.folder.lock("runs"):
            write_report(job.folder, run)
        done = len(job.result.slides) - len(job.result.failed)
        say(f"Attention: {done} slides explained, {len(job.result.failed)} failed, in {shown(run.path / 'attention')}")
        job.result.runs.append(run.path)
        return job.result


@dataclass
class Explainer:
    folder: OutputFolder
    run: Run
    attenders: dict[str, Attender]
    marked: dict[str, Path]
    roster: Record
    annotation_rows: list[Record] = field(default_factory=list)
    notes: dict[str, list[str]] = field(default_factory=dict)

    def explain(self, part: Part, sample: Sample) -> list[SlideState]:
        attended = {model: attender.attend(part, sample) for model, attender in self.attenders.items()}
        states = []
        for position, slide in enumerate(sample.slides):
            attributes = store_attributes(self.folder.store(self.run.record["features"]["name"], slide)) or {}
            scene = Scene(self.folder, slide, attributes, self.roster.get(slide, {}).get("path"))
            regions = read_regions(self.marked[slide], scene.origin) if slide in self.marked else None
            maps = {}
            for model, each in attended.items():
                member, attention = self.attenders[model].run, each.slides[position]
                title = f"{slide}: {verdict(member.task, part, each.output, member.classes)}"
                self._write_files(member, scene, attention, regions, title)
                if regions is not None:
                    self._score_regions(model, scene, attention, regions)
                if self.run.record["kind"] == "compare" and (tiles := scene.tile_map(attention)):
                    maps[model] = tiles
            if maps:
                write_atomic(self.run.path / "attention" / f"{slide}.png", picture(side_by_side(maps, slide, regions)))
            states.append(SlideState(slide, "done", attributes["tiles"]))
        return states

    def write_annotation_scores(self) -> None:
        if rows := self.annotation_rows:
            write_atomic(self.run.path / "annotations.csv", write_csv(rows))
            write_atomic(self.run.path / "annotations.png", picture(annotation_chart(rows)))
            for model in self.attenders:
                own = [row for row in rows if row["model"] == model]
                rank, hits = (
                    np.mean([row["mean_percentile"] for row in own]),
                    sum(row["top_tile_touches"] for row in own),
                )
                say(
                    f"{model}: mean attention percentile in the marked regions {rank:.1f}; "
                    f"the top tile touches one on {hits} of {len(own)} slides."
                )

    def write_retention(self, asked: bool) -> None:
        if not next(iter(self.attenders.values())).run.scored():
            if asked:
                warn("The retention experiment needs labels to score against, and this run has none.")
        elif not (self.run.path / "retention.csv").exists():
            rows = [row for model, attender in self.attenders.items() for row in _retention(attender, model)]
            write_atomic(self.run.path / "retention.png", picture(retention_chart(rows, self.run.task.headline)))
            write_atomic(self.run.path / "retention.csv", write_csv(rows))

    def _write_files(
        self, run: Run, scene: Scene, attention: SlideAttention, regions: shapely.Geometry | None, title: str
    ) -> None:
        def path(suffix: str) -> Path:
            return run.path / "attention" / f"{scene.id}{suffix}"

        coords, pictures = attention.coords, run.path / "top-tiles" / f"{scene.id}"
        # The table is written last, so that it vouches for the rest.
        if (
            path(".csv").exists()
            and regions is None
            and (coords is None or path(".png").exists())
            and (pictures.exists() or not scene.file)
        ):
            return
        with disk_errors(self.folder.root):
            if not (tiles := scene.tile_map(attention)):
                self.notes.setdefault("No tile positions, so only the table is written", []).append(scene.id)
            else:
                write_atomic(path(".png"), picture(heatmap_figure(tiles, title, regions)))
                if scene.in_slide_pixels:
                    objects = attention_geojson(
                        tiles.coords, tiles.footprint, attention.weights, tiles.ranks, scene.origin
                    )
                    write_atomic(path(".geojson"), json.dumps(objects))
                for name, content in scene.top_tiles(attention):
                    write_atomic(pictures / name, content)
                if not scene.file:
                    self.notes.setdefault("The slide's file is not at hand, so there are no tile pictures", []).append(
                        scene.id
                    )
            places = [(None, None)] * len(attention.weights) if coords is None else coords.tolist()
            rows = [
                {"x": x, "y": y, "attention": weight}
                for (x, y), weight in zip(places, attention.weights.tolist(), strict=True)
            ]
            write_atomic(path(".csv"), write_csv(rows))

    def _score_regions(self, model: str, scene: Scene, attention: SlideAttention, regions: shapely.Geometry) -> None:
        if scene.in_slide_pixels and (score := score_regions(attention, regions)):
            self.annotation_rows.append({"model": model, "slide_id": scene.id, **asdict(score)})
        else:
            self.notes.setdefault("The marked regions lie on no tile, and are not scored", []).append(scene.id)


def _retention(attender: Attender, model: str) -> list[Record]:
    run = attender.run
    with ProgressDisplay("Retention", sum(len(part.scored_rows) for part in run.parts), quiet=True) as display:
        rows = retention_rows(
            run.task,
            run.predictions,
            attender.models,
            attender.slides,
            lambda sample: display.finish(sample.id, "predicted again"),
        )
    return [{"model": model} | row for row in rows]


def _chosen(run: Run, ids: list[str]) -> list[tuple[Part, Sample]]:
    """Return the bags of these slides or patients. One that several folds held out takes the first."""
    held_out = {sample.id: (part, sample) for part in reversed(run.parts) for sample in part.samples}
    slides = {slide: name for name, (_, sample) in held_out.items() for slide in sample.slides}
    matched = match_slides(ids, slides, "explain")
    if unknown := [name for name in ids if name not in matched and name not in held_out]:
        raise UsageError(f"{run.name} made no prediction for {listing(unknown)}. Its predictions.csv lists the ids.")
    names = {slides[matched[name]] if name in matched else name for name in ids} or set(held_out)
    return [held_out[name] for name in sorted(names)]


def _annotation_files(folder: Path | None, slides: list[str]) -> dict[str, Path]:
    if folder is None:
        return {}
    files = {path.stem: path for path in sorted(folder.glob("*")) if path.suffix.lower() in (".geojson", ".json")}
    if not (matched := match_slides(files, slides, str(folder))):
        raise UsageError(f"--annotations {folder} has no file for this run's slides, such as {slides[0]}.geojson.")
    return {slide: files[name] for name, slide in matched.items()}
