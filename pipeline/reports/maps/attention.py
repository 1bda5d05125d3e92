"""A bag's attention and evidence as tables, heatmaps, QuPath files and top tiles. For a comparison, side by side."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import shapely

from wsi_pipeline.models.derived import DerivedStep
from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.reports.maps.attending import Attender
from wsi_pipeline.reports.maps.evidence import EvidenceStep
from wsi_pipeline.reports.maps.scenes import Scene
from wsi_pipeline.reports.records import MapsRecord
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.drawing import picture
from wsi_pipeline.stages.evaluate.predictions import Part, Row
from wsi_pipeline.stages.explain.annotations import score_regions
from wsi_pipeline.stages.explain.attending import SlideAttention
from wsi_pipeline.stages.explain.attention import attention_geojson
from wsi_pipeline.stages.explain.heatmap import EvidenceMap, heatmap_figure, side_by_side
from wsi_pipeline.stages.explain.verdicts import verdict


@dataclass(frozen=True)
class MapsStep(DerivedStep[MapsRecord]):
    """`regions` are those that the user marked, by slide."""

    part: Part
    sample: Sample
    scenes: Mapping[str, Scene]
    regions: Mapping[str, shapely.Geometry]
    kind = MapsRecord

    def accepts(self, record: MapsRecord) -> bool:
        """MapsRecord that were drawn on the slides themselves stay when the files have gone."""
        return super().accepts(record) and set(self._blank().at_hand) <= set(record.at_hand)

    def _blank(self) -> MapsRecord:
        at_hand = [slide for slide, scene in self.scenes.items() if scene.file]
        return MapsRecord(key=self.key, at_hand=at_hand, region_scores=[], notes=[])


@dataclass(frozen=True)
class AttentionStep(MapsStep):
    run: ScoredRun

    def fill(self, partial: Path, attender: Attender) -> MapsRecord:
        step = EvidenceStep.of(self.run, self.part, self.sample, attender.saved.key)
        found, record, task, classes = ensure(step, attender), self._blank(), self.run.task, self.run.record.classes
        output = np.array(found.record.output)
        said = verdict(task, self.part, output, classes) + ", from the slides alone" * bool(self.part.alone)
        shown = task.presenting.evidence_to_show(output, classes, self.part.extras)
        for attention in step.slides(found).values():
            scene, regions = self.scenes[attention.id], self.regions.get(attention.id)
            notes = [self._draw(partial, attention, f"{scene.id}: {said}", shown)]
            if not attention.evidence:
                notes.append("The aggregator gives no finite answer for a tile by itself, so there is no evidence")
            write_atomic(partial / "attention" / f"{scene.id}.csv", write_csv(_rows(attention)))
            if regions is not None and scene.in_slide_pixels and (score := score_regions(attention, regions)):
                record.region_scores.append({"slide_id": scene.id, **asdict(score)})
            elif regions is not None:
                notes.append("The marked regions lie on no tile, and are not scored")
            record.notes += [(note, scene.id) for note in notes if note]
        return record

    def _draw(self, partial: Path, attention: SlideAttention, title: str, shown: str) -> str | None:
        """Write the pictures, and say which of them there cannot be."""
        scene = self.scenes[attention.id]
        if not (tiles := scene.tile_map(attention)):
            return "No tile positions, so only the table is written"
        task, evidence = self.run.task, None
        if (values := attention.evidence.get(shown)) is not None:
            strong = task.presenting.strong_evidence(self.run.predictions) or float(np.abs(values).max()) or 1
            evidence = EvidenceMap(shown, task.presenting.evidence_unit, values, strong)
        figure = heatmap_figure(tiles, title, self.regions.get(scene.id), evidence)
        write_atomic(partial / "attention" / f"{scene.id}.png", picture(figure))
        if scene.in_slide_pixels:
            objects = attention_geojson(
                tiles.coords,
                tiles.footprint,
                attention.weights,
                tiles.ranks,
                scene.origin,
                attention.evidence_columns(),
            )
            write_atomic(partial / "attention" / f"{scene.id}.geojson", json.dumps(objects))
        for name, content in scene.top_tiles(attention):
            write_atomic(partial / "top-tiles" / scene.id / name, content)
        return None if scene.file else "The slide's file is not at hand, so there are no tile pictures (try --slides)"


class SideBySideStep(MapsStep):
    def fill(self, partial: Path, attenders: Mapping[str, Attender]) -> MapsRecord:
        attended = {model: attender.attend(self.part, self.sample) for model, attender in attenders.items()}
        for position, (slide, scene) in enumerate(self.scenes.items()):
            maps = {
                model: tiles for model, each in attended.items() if (tiles := scene.tile_map(each.slides[position]))
            }
            if maps:
                figure = side_by_side(maps, slide, self.regions.get(slide))
                write_atomic(partial / "attention" / f"{slide}.png", picture(figure))
        return self._blank()


def _rows(attention: SlideAttention) -> list[Row]:
    places = [(None, None)] * len(attention.weights) if attention.coords is None else attention.coords.tolist()
    columns = {"attention": attention.weights} | attention.evidence_columns()
    values = np.column_stack([*columns.values()]).tolist()
    return [dict(zip(("x", "y", *columns), (*at, *row), strict=True)) for at, row in zip(places, values, strict=True)]
