"""A bag's attention and evidence as numbers. `explain` writes its files from them, and `view` its layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from wsi_pipeline.features.plans import VERSIONS
from wsi_pipeline.models.derived import RECORDS, DerivedStep
from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.reports.maps.attending import Attender
from wsi_pipeline.reports.maps.scenes import stored_coords
from wsi_pipeline.reports.records import TileScoresRecord
from wsi_pipeline.runner.files import write_array
from wsi_pipeline.runner.records import digest
from wsi_pipeline.runner.stored import Stored
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.evaluate.predictions import Part
from wsi_pipeline.stages.explain.attending import SlideAttention, by_slide


@dataclass(frozen=True)
class EvidenceStep(DerivedStep[TileScoresRecord]):
    """`model` is the saved model's key, which covers a user's code. None takes what any version of that code made."""

    part: Part
    sample: Sample
    model: str | None
    kind = TileScoresRecord

    @classmethod
    def of(cls, run: ScoredRun, part: Part, sample: Sample, model: str | None) -> Self:
        return cls(run.folder, run, f"evidence-{digest(sample.id)}", digest(VERSIONS["explain"]), part, sample, model)

    def accepts(self, record: TileScoresRecord) -> bool:
        return super().accepts(record) and self.model in (None, record.model)

    def fill(self, partial: Path, attender: Attender) -> TileScoresRecord:
        from wsi_pipeline.stages.explain.evidence import tile_evidence

        task, whole = self.run.task, attender.attend(self.part, self.sample)
        evidence = tile_evidence(task, attender.models(self.part), whole.bag, whole.weights)
        columns = np.c_[whole.weights] if evidence is None else np.c_[whole.weights, evidence]
        write_array(partial / RECORDS / f"{self.name}.npy", columns)
        names = [] if evidence is None else task.presenting.evidence_names(self.run.record.classes)
        return TileScoresRecord(key=self.key, model=attender.saved.key, output=whole.output.tolist(), names=names)

    def slides(self, stored: Stored[TileScoresRecord]) -> Mapping[str, SlideAttention]:
        weights, *evidence = stored.array(f"{RECORDS}/{self.name}.npy").T
        stores = {slide: self.run.bags.store(slide) for slide in self.sample.slides}
        layouts = {
            slide: (each.record.tiles, stored_coords(each), each.record.footprint) for slide, each in stores.items()
        }
        found = by_slide(layouts, weights, dict(zip(stored.record.names, evidence, strict=True)))
        return {slide.id: slide for slide in found}
