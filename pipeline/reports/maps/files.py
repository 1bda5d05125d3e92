"""The steps that write `explain`'s files: each bag's tables and pictures, and the two experiments on attention."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import shapely

from wsi_pipeline.models.derived import DerivedStep
from wsi_pipeline.models.run_records import Derived
from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.reports.maps.run_models import PredictedBag, RunModels
from wsi_pipeline.reports.maps.slide_pictures import SlidePictures, in_slide_pixels, origin_of
from wsi_pipeline.reports.maps.tile_scores import ColourScaleStep, TileScoresStep, evidence_to_show
from wsi_pipeline.reports.records import MapsRecord
from wsi_pipeline.runner.console import ProgressDisplay
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.drawing import picture
from wsi_pipeline.stages.evaluate.predictions import SLIDES, Row
from wsi_pipeline.stages.explain.attention import SlideAttention
from wsi_pipeline.stages.explain.charts import annotation_chart, retention_chart
from wsi_pipeline.stages.explain.experiments import retention_rows, score_regions
from wsi_pipeline.stages.explain.heatmap import EvidenceMap, heatmap_figure, side_by_side

NO_EVIDENCE = "The aggregator gives no finite answer for a tile by itself, so there is no evidence"
NO_POSITIONS = "No tile positions, so only the table is written"
NO_FILE = "The slide's file is not at hand, so there are no tile pictures (try --slides)"
REGIONS_OFF_TILES = "The marked regions lie on no tile, and are not scored"
UNFAMILIAR = "Unfamiliar: this is unlike the training slides, so do not trust the prediction or the maps."


@dataclass(frozen=True)
class MapsStep(DerivedStep[MapsRecord]):
    """What the steps for one bag share. `pictures` and the user's marked `regions` are by slide."""

    bag: PredictedBag
    pictures: Mapping[str, SlidePictures]
    regions: Mapping[str, shapely.Geometry]
    kind = MapsRecord

    def accepts(self, record: MapsRecord) -> bool:
        """Maps are drawn again when a slide's file has turned up, and stay when one has gone."""
        return super().accepts(record) and set(self._at_hand()) <= set(record.at_hand)

    def _at_hand(self) -> list[str]:
        return [slide for slide, pictures in self.pictures.items() if pictures.file]

    def _new_record(self) -> MapsRecord:
        return MapsRecord(key=self.key, at_hand=self._at_hand(), region_scores=[], notes=[])


@dataclass(frozen=True)
class AttentionStep(MapsStep):
    """Writes a table, a heatmap, a QuPath file and the top tiles for each of a bag's slides."""

    run: ScoredRun

    def fill(self, partial: Path, models: RunModels) -> MapsRecord:
        scores_step = TileScoresStep.of(self.run, self.bag, models.saved.key)
        scores = ensure(scores_step, models)
        verdict = self._verdict(np.array(scores.record.output))
        record = self._new_record()
        for slide, attention in scores_step.by_slide(scores).items():
            write_atomic(partial / "attention" / f"{slide}.csv", write_csv(attention.table()))
            notes = self._draw(partial, attention, f"{slide}: {verdict}", models)
            if not attention.evidence:
                notes.append(NO_EVIDENCE)
            if slide in self.regions:
                is_placed = in_slide_pixels(self.pictures[slide].store)
                score = score_regions(attention, self.regions[slide]) if is_placed else None
                if score:
                    record.region_scores.append({"slide_id": slide, **asdict(score)})
                else:
                    notes.append(REGIONS_OFF_TILES)
            record.notes += [(note, slide) for note in notes]
        return record

    def _verdict(self, output: np.ndarray) -> str:
        part = self.bag.part
        predicted = self.run.task.presenting.verdict(output, self.run.record.classes, part.of_source(SLIDES).confidence)
        model = "the saved model" if part.fold is None else f"fold {part.name}, which held it out"
        return f"{predicted}, by {model}, from the slides alone" if part.alone else f"{predicted}, by {model}"

    def _draw(self, partial: Path, attention: SlideAttention, title: str, models: RunModels) -> list[str]:
        """Write a slide's pictures, and return notes on those that there cannot be."""
        slide = attention.id
        pictures = self.pictures[slide]
        tiles = pictures.tile_map(attention)
        if not tiles:
            return [NO_POSITIONS]
        figure = heatmap_figure(
            tiles,
            title=title,
            warning=UNFAMILIAR if is_unfamiliar(self.bag) else "",
            regions=self.regions.get(slide),
            evidence=self._evidence_map(attention, models),
        )
        write_atomic(partial / "attention" / f"{slide}.png", picture(figure))
        if in_slide_pixels(pictures.store):
            objects = attention.geojson(origin_of(pictures.store))
            write_atomic(partial / "attention" / f"{slide}.geojson", json.dumps(objects))
        for name, content in pictures.top_tiles(attention):
            write_atomic(partial / "top-tiles" / slide / name, content)
        return [] if pictures.file else [NO_FILE]

    def _evidence_map(self, attention: SlideAttention, models: RunModels) -> EvidenceMap | None:
        if not attention.evidence:
            return None
        name = evidence_to_show(self.run, self.bag)
        scale = ensure(ColourScaleStep.of(self.run, models.saved.key), models)
        return EvidenceMap(name, self.run.task.presenting.evidence_unit, attention.evidence[name], scale.record.strong)


def is_unfamiliar(bag: PredictedBag) -> bool:
    flags = bag.part.columns.get("unfamiliar")
    return bool(flags and flags[bag.row])


class SideBySideStep(MapsStep):
    """Writes, for each of a bag's slides, one picture of the top tiles of every model in a comparison."""

    def fill(self, partial: Path, compared: Mapping[str, RunModels]) -> MapsRecord:
        attention = {name: models.attention(self.bag) for name, models in compared.items()}
        for slide, pictures in self.pictures.items():
            maps = {name: pictures.tile_map(by_slide[slide]) for name, by_slide in attention.items()}
            placed = {name: tiles for name, tiles in maps.items() if tiles}
            if placed:
                figure = side_by_side(placed, slide, self.regions.get(slide))
                write_atomic(partial / "attention" / f"{slide}.png", picture(figure))
        return self._new_record()


class RetentionStep(DerivedStep[Derived]):
    """Writes retention.csv and its chart, for one model or for those of a comparison."""

    kind = Derived

    def fill(self, partial: Path, compared: Mapping[str, RunModels]) -> Derived:
        bags = sum(len(part.scored_rows) for models in compared.values() for part in models.run.predictions.parts)
        scoring = self.run.task.scoring
        rows = []
        with ProgressDisplay("Retention", bags, quiet=True) as display:
            for name, models in compared.items():
                own_rows = retention_rows(
                    scoring,
                    models.run.predictions,
                    models_of=models.of,
                    bag_of=models.load_bag,
                    on_done=lambda sample: display.finish(sample.id, "predicted again"),
                )
                rows += [{"model": name} | row for row in own_rows]
        write_atomic(partial / "retention.csv", write_csv(rows))
        write_atomic(partial / "retention.png", picture(retention_chart(rows, scoring.headline)))
        return Derived(key=self.key)


class AnnotationsStep(DerivedStep[Derived]):
    """Writes annotations.csv and its chart: the attention in the regions that the user marked."""

    kind = Derived

    def fill(self, partial: Path, rows: Sequence[Row]) -> Derived:
        write_atomic(partial / "annotations.csv", write_csv(rows))
        write_atomic(partial / "annotations.png", picture(annotation_chart(rows)))
        return Derived(key=self.key)
