"""The scores and the calibration of classifiers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, ClassVar

import numpy as np

from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.task.scoring import ExtraRows, Scored, ScoringPart, score
from wsi_pipeline.stages.evaluate.predictions import Calibration, Confidence, Part, Predictions
from wsi_pipeline.stages.evaluate.scores.metrics import patients_of, ratio, weighted_auc
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.evaluate.sites import shuffle_test
from wsi_pipeline.stages.tasks.classification.calibration import (
    ClassCalibration,
    ClassConfidence,
    Reliability,
    log_odds,
)
from wsi_pipeline.stages.tasks.classification.operating_point import (
    FlagScorer,
    OperatingPoint,
    flag_scores,
    flagged_rows,
    positive_index,
)
from wsi_pipeline.stages.tasks.classification.outcome import patients_by_class

FEWEST_LOCAL_CASES = 5  # of each class


class ClassificationScoring(ScoringPart):
    headline = "auc"
    headline_title = "AUC"
    site_metrics: ClassVar[tuple[str, ...]] = ("auc", "accuracy")
    shares = frozenset({"auc", "accuracy", "balanced_accuracy", "f1"})
    effect_name = "Odds ratio"
    output_ndim = 2

    def scored(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> Scored:
        return Scored(patients_of(samples), np.array([classes.index(sample.label) for sample in samples], int), output)

    def calibrated(self, rows: Scored, confidence: Confidence) -> Scored:
        return replace(rows, calls=calibrated_chances(rows.output, confidence).argmax(1))

    def scoring_units(self, fold: Scored) -> Scored:
        classes = fold.output.shape[1]
        if not np.isin(fold.truth, np.arange(classes)).all():
            raise ValueError(f"Cannot score a truth that is not one of the {classes} class indices.")
        return fold if fold.calls is not None else replace(fold, calls=self.uncalibrated_calls(fold.output))

    def uncalibrated_calls(self, output: np.ndarray) -> np.ndarray:
        """Return the class that each row predicts while there is no calibration, as during training."""
        return output.argmax(1)

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        aucs = [
            weighted_auc(fold.truth == index, fold.output[:, index], weights)
            for index in ranked_classes(fold.output.shape[1])
        ]
        return {"auc": np.mean(aucs, axis=0)} | call_metrics(fold, weights)

    def fewest(self, folds: Sequence[Scored], metric: str) -> int:
        cases = {case for fold in folds for case in zip(fold.truth, fold.patients, strict=True)}
        if metric == "accuracy":
            return len(cases)
        return min(Counter(truth for truth, _ in cases).values())

    def extra_rows(self, predictions: Predictions) -> dict[str, ExtraRows]:
        point = predictions.parts[0].extras
        if not point:
            return {}
        return {
            f"the threshold for {point['positive']}": ExtraRows(
                FlagScorer(), [Scored.pooled(flagged_rows(predictions))]
            )
        }

    def extra_metrics(self, predictions: Predictions) -> dict[str, Any]:
        return flag_scores(predictions) if predictions.parts[0].extras else {}

    def confidence_scores(self, predictions: Predictions) -> dict[str, Any]:
        parts = predictions.scored_parts
        rows = Scored.pooled(predictions.scored(self))
        positive = positive_index(parts[0], predictions.classes)
        sets = np.concatenate(
            [ClassConfidence(**part.confidence[0]).sets(part.output[part.scored_rows]) for part in parts]
        )
        covered = sets[np.arange(len(sets)), rows.truth]
        patient_of = np.unique(rows.patients, return_inverse=True)[1]
        return {
            "calibration_error": {
                "raw": Reliability.of(rows.output, rows.truth, positive).error,
                "calibrated": Reliability.of(pooled_chances(predictions), rows.truth, positive).error,
            },
            "coverage_asked": predictions.coverage,
            "coverage": float(np.mean(np.bincount(patient_of, covered) / np.bincount(patient_of))),
            "mean_set_size": float(sets.sum(1).mean()),
        }

    def calibration_scores(self, predictions: Predictions) -> dict[str, float | None]:
        scores = score(self, Scored.pooled(predictions.scored(self)))
        if predictions.parts[0].extras:
            scores |= score(FlagScorer(), Scored.pooled(flagged_rows(predictions)))
        confidence = self.confidence_scores(predictions)
        return scores | {
            "calibration_error": confidence["calibration_error"]["calibrated"],
            "coverage": confidence["coverage"],
            "mean_set_size": confidence["mean_set_size"],
        }

    def site_dependence(self, patients: Sequence[Sample], sites: np.ndarray) -> float | None:
        labels = np.array([sample.label for sample in patients])
        return shuffle_test((labels == np.unique(labels)[:, None]).astype(float), sites)

    def least_squares_targets(self, classes: Sequence[str], samples: Sequence[Sample]) -> np.ndarray:
        labels = np.array([sample.label for sample in samples])
        return np.array([labels == classes[index] for index in ranked_classes(len(classes))], float)

    def check_flags(self, evidence: EvidenceSettings, classes: Sequence[str]) -> None:
        super().check_flags(EvidenceSettings(horizons=evidence.horizons), classes)
        OperatingPoint.asked(evidence, classes)

    def check_evidence(self, evidence: EvidenceSettings, cohort: Cohort) -> None:
        self.check_flags(evidence, cohort.classes)
        if shortage := self.threshold_shortage(cohort.samples, cohort.classes, evidence):
            raise UsageError(f"Too few cases: {shortage}. Ask for less.")

    def threshold_shortage(
        self, samples: Sequence[Sample], classes: Sequence[str], evidence: EvidenceSettings
    ) -> str | None:
        point = OperatingPoint.asked(evidence, classes)
        return point.shortage(samples) if point else None

    def local_shortage(self, samples: Sequence[Sample], classes: Sequence[str]) -> str | None:
        counts = patients_by_class(samples)
        rare = [f"{name} has {counts[name]}" for name in classes if counts[name] < FEWEST_LOCAL_CASES]
        return f"it takes {FEWEST_LOCAL_CASES} patients of each class, and {listing(rare)}" if rare else None

    def fit_calibration(
        self, held_out: Scored, training: Scored | None, evidence: EvidenceSettings, spare: int = 0
    ) -> Calibration:
        return [asdict(ClassCalibration.fit(held_out, evidence, spare))]

    def ensemble_calibration(
        self, calibrations: Sequence[Calibration], held_out: Scored, evidence: EvidenceSettings
    ) -> Calibration:
        return self.fit_calibration(held_out, None, evidence)

    def local_calibration(self, rows: Scored, fold_outputs: np.ndarray, evidence: EvidenceSettings) -> Calibration:
        return self.fit_calibration(rows, None, evidence)

    def confidence_at(self, calibration: Calibration, evidence: EvidenceSettings) -> Confidence:
        return [asdict(ClassCalibration.restore(calibration[0]).confidence_at(evidence.coverage))]

    def extras_at(self, calibration: Calibration, classes: Sequence[str], evidence: EvidenceSettings) -> dict[str, Any]:
        point = OperatingPoint.asked(evidence, classes)
        if not point:
            return {}
        threshold = point.threshold(ClassCalibration.restore(calibration[0]), classes)
        return {"positive": point.positive, "threshold": threshold}

    def contrasts(self, part: Part, classes: Sequence[str]) -> dict[str, np.ndarray]:
        """Each class against the rest, on the log odds."""
        scores = log_odds(part.output.clip(1e-9, 1 - 1e-9))
        shown = ranked_classes(len(classes), positive_index(part, classes))
        return {classes[index]: scores[:, index] for index in shown}

    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        from statsmodels.discrete.discrete_model import Logit

        truth = np.array([sample.label == contrast for sample in samples], float)
        fitted = Logit(truth, np.c_[design, np.ones(len(design))]).fit(disp=False)
        return fitted.params, fitted.bse


def ranked_classes(count: int, positive: int | None = None) -> list[int]:
    """Return the classes that are each set against the rest: the `positive` one, the second of two, or else all."""
    if positive is not None:
        return [positive]
    return [1] if count == 2 else list(range(count))


def calibrated_chances(output: np.ndarray, confidence: Confidence) -> np.ndarray:
    """Return the calibrated probabilities. The likeliest class by these is the prediction."""
    return ClassConfidence(**confidence[0]).probabilities(output) if confidence else output


def pooled_chances(predictions: Predictions) -> np.ndarray:
    """Return the calibrated probabilities of all scored rows."""
    parts = predictions.scored_parts
    return np.concatenate([calibrated_chances(part.output[part.scored_rows], part.confidence) for part in parts])


def call_metrics(fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Return the metrics of the predicted classes, for each row of `weights`."""
    indices = np.arange(fold.output.shape[1])
    actual = fold.truth[:, None] == indices
    predicted = np.asarray(fold.calls)[:, None] == indices
    support = weights @ actual
    hits = weights @ (actual & predicted)
    f1_denominator = np.where(support > 0, support + weights @ predicted, 0)
    return {
        "accuracy": ratio(hits.sum(axis=1), support.sum(axis=1)),
        "balanced_accuracy": ratio(hits, support).mean(axis=1),
        "f1": ratio(2 * hits, f1_denominator).mean(axis=1),
    }
