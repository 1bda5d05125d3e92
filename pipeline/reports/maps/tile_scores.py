"""A bag's attention and evidence as numbers, and the run's scale for their colours.

Both are stored with the run. `explain` draws its files from them, and `view` its layers.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from wsi_pipeline.models.derived import RECORDS, DerivedStep
from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.reports.maps.run_models import PredictedBag, RunModels, predicted_bags, tile_layouts
from wsi_pipeline.reports.records import ColourScaleRecord, TileScoresRecord
from wsi_pipeline.runner.files import write_array
from wsi_pipeline.runner.stored import Damaged, Stored
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.explain.attention import SlideAttention, attend, split_by_slide

SCORES_VERSION = 2  # Raise it when a change to the code alters the numbers.
BAGS_FOR_SCALE = 12
TILES_FOR_SCALE = 1024  # of each of those bags
DEEPEST_IF_NEGATIVE = 0.5  # of the scale


@dataclass(frozen=True)
class TileScoresStep(DerivedStep[TileScoresRecord]):
    """Computes one bag's attention and evidence.

    `model` is the saved model's key, which covers a user's code. None takes what any version of that code made.
    """

    run: ScoredRun
    bag: PredictedBag
    model: str | None
    kind = TileScoresRecord

    @classmethod
    def of(cls, run: ScoredRun, bag: PredictedBag, model: str | None) -> Self:
        name = f"evidence-{digest(bag.sample.id)}"
        return cls(run.folder, run, name=name, basis=digest(SCORES_VERSION), bag=bag, model=model)

    def accepts(self, record: TileScoresRecord) -> bool:
        return super().accepts(record) and self.model in (None, record.model)

    def fill(self, partial: Path, models: RunModels) -> TileScoresRecord:
        from wsi_pipeline.stages.explain.evidence import tile_evidence

        task = self.run.task
        own_models = models.of(self.bag.part)
        tiles = models.load_bag(self.bag.sample)
        output, weights = attend(own_models, tiles)
        evidence = tile_evidence(task, own_models, tiles, weights)
        columns = [weights] if evidence is None else [weights, evidence]
        write_array(partial / self._array_name, np.column_stack(columns))
        names = [] if evidence is None else task.presenting.evidence_names(self.run.record.classes)
        return TileScoresRecord(key=self.key, model=models.saved.key, output=output.tolist(), names=names)

    def by_slide(self, stored: Stored[TileScoresRecord]) -> dict[str, SlideAttention]:
        """Read the step's result, for each of the bag's slides."""
        weights, *columns = stored.array(self._array_name).T
        evidence = dict(zip(stored.record.names, columns, strict=True))
        return split_by_slide(tile_layouts(self.run, self.bag.sample), weights, evidence)

    @property
    def _array_name(self) -> str:
        return f"{RECORDS}/{self.name}.npy"


@dataclass(frozen=True)
class ColourScaleStep(DerivedStep[ColourScaleRecord]):
    """Finds the evidence that gets the deepest colour on all of a run's slides, from a fixed sample of its tiles.

    No one number suits every model: `linear`'s answers for single tiles scatter far more widely than a network's.
    So the scale ends at the strongest tile, and a bag that is predicted negative stays within half of it.
    """

    run: ScoredRun
    model: str | None  # as in TileScoresStep
    kind = ColourScaleRecord

    @classmethod
    def of(cls, run: ScoredRun, model: str | None) -> Self:
        return cls(run.folder, run, name="colour-scale", basis=digest(SCORES_VERSION), model=model)

    def accepts(self, record: ColourScaleRecord) -> bool:
        return super().accepts(record) and self.model in (None, record.model)

    def fill(self, partial: Path, models: RunModels) -> ColourScaleRecord:
        # The task's own value is the least, so that a model which has found nothing looks pale.
        strong = self.run.task.presenting.strong_evidence(self.run.predictions) or 0
        for bag in self._bags():
            with suppress(Damaged):  # A damaged slide fails when it is opened, and need not stop the others.
                strong = max(strong, self._scale_needed(bag, models))
        return ColourScaleRecord(key=self.key, model=models.saved.key, strong=strong or 1)

    def _bags(self) -> list[PredictedBag]:
        """Choose bags evenly, from the lowest prediction to the highest."""
        bags = sorted(predicted_bags(self.run).values(), key=lambda bag: np.ravel(bag.part.output[bag.row])[-1])
        return [bags[index] for index in _evenly(len(bags), BAGS_FOR_SCALE)]

    def _scale_needed(self, bag: PredictedBag, models: RunModels) -> float:
        """Return the least scale on which a sample of the bag's tiles is not coloured too deeply."""
        from wsi_pipeline.stages.explain.evidence import tile_evidence

        presenting = self.run.task.presenting
        own_models = models.of(bag.part)
        whole = models.load_bag(bag.sample)
        tiles = whole.take(_evenly(len(whole.features), TILES_FOR_SCALE))
        evidence = tile_evidence(self.run.task, own_models, tiles, attend(own_models, tiles).weights)
        if evidence is None:
            return 0
        column = presenting.evidence_names(self.run.record.classes).index(evidence_to_show(self.run, bag))
        peak = float(evidence[:, column].max())
        outputs = bag.part.output
        is_positive = presenting.evidence(outputs[[bag.row]], outputs.mean(axis=0))[0, column] > 0
        return peak if is_positive else peak / DEEPEST_IF_NEGATIVE


def evidence_to_show(run: ScoredRun, bag: PredictedBag) -> str:
    """Name the class, or the risk or value, whose evidence a bag's map shows first."""
    return run.task.presenting.evidence_to_show(bag.part.output[bag.row], run.record.classes, bag.part.extras)


def _evenly(count: int, most: int) -> np.ndarray:
    """Return at most `most` evenly spaced indices into `count` things, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
