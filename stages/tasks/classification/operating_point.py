"""The operating point: a threshold on one class's raw probability, for a stated sensitivity or specificity."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.cohort.spelling import value_key
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.task.scoring import Scored, Scorer, score
from wsi_pipeline.stages.evaluate.confidence.coarse import patients_needed
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions
from wsi_pipeline.stages.evaluate.scores.intervals import summarise
from wsi_pipeline.stages.evaluate.scores.metrics import patients_of, ratio
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.tasks.classification.calibration import ClassCalibration, probability_of


class OperatingPoint(NamedTuple):
    """The class to flag, and the `level` of "sensitivity" or "specificity" that is the `aim`."""

    positive: str
    aim: str
    level: float

    @classmethod
    def asked(cls, evidence: EvidenceSettings, classes: Sequence[str]) -> "OperatingPoint | None":
        """Return the one that the settings ask for, if any."""
        if evidence.positives:
            raise UsageError("--positive repeats only in a screen of several targets. Give one class.")
        level = evidence.sensitivity or evidence.specificity
        if not (evidence.positive or level):
            return None
        if not (evidence.positive and level) or (evidence.sensitivity and evidence.specificity):
            raise UsageError("An operating point takes --positive CLASS, with one of --sensitivity and --specificity.")
        named = [name for name in classes if value_key(name) == value_key(evidence.positive)]
        if not named:
            raise UsageError(f"--positive {evidence.positive}: choose one of the classes {listing(list(classes))}.")
        return cls(named[0], "sensitivity" if evidence.sensitivity else "specificity", level)

    @property
    def _cases(self) -> str:
        return f"patients with {self.positive}" if self.aim == "sensitivity" else f"patients without {self.positive}"

    def shortage(self, samples: Sequence[Sample]) -> str | None:
        """Say why these samples are too few to set its threshold on, if they are."""
        wants_positives = self.aim == "sensitivity"
        cases = {sample.patient for sample in samples if (sample.label == self.positive) == wants_positives}
        needed = patients_needed(self.level)
        if len(cases) >= needed:
            return None
        asked = f"--{self.aim} {self.level:g}"
        return f"{asked} takes {needed} {self._cases} to set its threshold on, and there are {len(cases)}"

    def threshold(self, calibration: ClassCalibration, classes: Sequence[str]) -> float:
        """Return the raw probability from which a bag is flagged."""
        by_class = calibration.present if self.aim == "sensitivity" else calibration.absent
        bounds = by_class[classes.index(self.positive)]
        bound = bounds.at(self.level)
        if bound is None:
            raise UsageError(
                f"--{self.aim} {self.level:g}: this model was calibrated on too few {self._cases} to promise more "
                f"than {bounds.highest_level:g}. Ask for less, or `calibrate` it on more patients."
            )
        return probability_of(bound if self.aim == "sensitivity" else -bound)


def positive_index(part: Part, classes: Sequence[str]) -> int | None:
    """Return the place of the class that a part flags, if it flags one."""
    return classes.index(part.extras["positive"]) if part.extras else None


def flags(part: Part, classes: Sequence[str]) -> np.ndarray:
    """Tell which of a part's rows reach its threshold."""
    return part.output[:, positive_index(part, classes)] >= part.extras["threshold"]


def flagged_rows(predictions: Predictions) -> list[Scored]:
    """Return each part's scored rows. The truth is whether a row is positive, and the output whether it is flagged."""
    folds = []
    for part in predictions.scored_parts:
        samples = [part.samples[row] for row in part.scored_rows]
        is_positive = np.array([sample.label == part.extras["positive"] for sample in samples])
        folds.append(Scored(patients_of(samples), is_positive, flags(part, predictions.classes)[part.scored_rows]))
    return folds


class FlagScorer(Scorer):
    """Each of these metrics is the share of right flags among some of the rows."""

    shares = frozenset({"sensitivity", "specificity", "ppv", "npv"})

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        right = fold.truth == fold.output
        return {name: ratio(weights @ (rows & right), weights @ rows) for name, rows in self._among(fold).items()}

    def fewest(self, folds: Sequence[Scored], metric: str) -> int:
        return len({patient for fold in folds for patient in fold.patients[self._among(fold)[metric]]})

    def _among(self, fold: Scored) -> dict[str, np.ndarray]:
        positive = fold.truth.astype(bool)
        flagged = fold.output.astype(bool)
        return {"sensitivity": positive, "specificity": ~positive, "ppv": flagged, "npv": ~flagged}


def flag_scores(predictions: Predictions) -> dict[str, Any]:
    """Return the metrics at the operating point. Flags mean the same in every fold, so the folds are pooled."""
    folds = flagged_rows(predictions)
    pooled = summarise(FlagScorer(), [Scored.pooled(folds)], inflation=predictions.inflation)
    by_fold = [score(FlagScorer(), fold) for fold in folds]
    return {name: metric | {"folds": [fold[name] for fold in by_fold]} for name, metric in pooled.items()}
