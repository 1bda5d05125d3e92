"""The scores of classification."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.common.task.scoring import Scored, ScoringPart
from wsi_pipeline.stages.evaluate.predictions import Confidence, Part, Predictions
from wsi_pipeline.stages.evaluate.scores.metrics import patients_of
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.evaluate.sites import shuffle_test
from wsi_pipeline.stages.tasks.classification.calibration import Calibration, calibration_error
from wsi_pipeline.stages.tasks.classification.metrics import call_metrics, mean_auc
from wsi_pipeline.stages.tasks.classification.working_point import fit_threshold, flag_scores, positive_class

if TYPE_CHECKING:
    pass


class ClassificationScoring(ScoringPart):
    headline = "auc"
    headline_title = "AUC"
    site_metrics: ClassVar[tuple[str, ...]] = ("auc", "accuracy")
    shares = frozenset({"auc", "accuracy", "balanced_accuracy", "f1"})
    effect_name = "Odds ratio"
    output_ndim = 2

    def scored(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> Scored:
        return Scored(patients_of(samples), np.array([classes.index(sample.label) for sample in samples], int), output)

    def scoring_units(self, fold: Scored) -> Scored:
        if not np.isin(fold.truth, np.arange(fold.output.shape[1])).all():
            raise ValueError(f"Cannot score a truth that is not one of the {fold.output.shape[1]} class indices.")
        return fold

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        return {"auc": mean_auc(fold, weights)} | call_metrics(fold, self.calls(fold.output), weights)

    def calls(self, output: np.ndarray) -> np.ndarray:
        """Return the index of the class that is predicted."""
        return output.argmax(-1)

    def fewest(self, folds: Sequence[Scored], metric: str) -> int:
        pairs = {pair for fold in folds for pair in zip(fold.truth, fold.patients, strict=True)}
        return len(pairs) if metric == "accuracy" else min(Counter(truth for truth, _ in pairs).values())

    def check_evidence(self, evidence: EvidenceSettings, cohort: Cohort) -> None:
        super().check_evidence(EvidenceSettings(horizons=evidence.horizons), cohort)
        positive_class(evidence, cohort.classes)

    def fit_extras(self, held_out: Scored | None, classes: Sequence[str], evidence: EvidenceSettings) -> dict[str, Any]:
        if not (positive := positive_class(evidence, classes)) or not held_out:
            return {}
        return {"positive": positive, "threshold": fit_threshold(held_out, classes.index(positive), evidence)}

    def extra_metrics(self, predictions: Predictions) -> dict[str, Any]:
        return flag_scores(predictions, predictions.scored(self)) if predictions.parts[0].extras else {}

    def contrasts(self, output: np.ndarray, classes: Sequence[str], extras: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Each class against the rest, on the log odds. Two classes need only one."""
        chances = output.clip(1e-9, 1 - 1e-9)
        names = [extras["positive"]] if extras else classes[len(classes) == 2 :]
        return {name: np.log(chances / (1 - chances))[:, classes.index(name)] for name in names}

    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        from statsmodels.discrete.discrete_model import Logit

        truth = np.array([sample.label == contrast for sample in samples], float)
        fitted = Logit(truth, np.c_[design, np.ones(len(design))]).fit(disp=False)
        return fitted.params, fitted.bse

    def site_dependence(self, patients: Sequence[Sample], sites: np.ndarray) -> float | None:
        labels = np.array([sample.label for sample in patients])
        return shuffle_test((labels == np.unique(labels)[:, None]).astype(float), sites)

    def fit_confidence(self, training: Scored | None, validation: Scored, coverage: float) -> Confidence:
        return [asdict(Calibration.fit(validation.output, validation.truth, validation.patients, coverage))]

    def kept_for_new_slides(self, held_out: Sequence[Scored]) -> dict[str, Any]:
        rows = {
            name: np.concatenate([getattr(fold, name) for fold in held_out]) for name in ("output", "truth", "patients")
        }
        rows["patients"] = np.unique(rows["patients"], return_inverse=True)[1]
        return {name: values.tolist() for name, values in rows.items()}

    def ensemble_confidence(
        self, folds: Sequence[Confidence], kept: Mapping[str, Any] | None, coverage: float
    ) -> Confidence:
        """New slides are calibrated on all of the held-out predictions, at the coverage asked for then."""
        return self.fit_confidence(None, self.kept_rows(kept), coverage)

    def kept_rows(self, kept: Mapping[str, Any] | None) -> Scored:
        assert kept
        return Scored(*(np.array(kept[name]) for name in ("patients", "truth", "output")))

    def confidence_scores(self, predictions: Predictions) -> dict[str, Any]:
        folds = [(calibration_of(part), part.scored(self, predictions.classes)) for part in predictions.scored_parts]
        truth, raw = (
            np.concatenate([fold.truth for _, fold in folds]),
            np.concatenate([fold.output for _, fold in folds]),
        )
        sets = np.concatenate([calibration.sets(fold.output) for calibration, fold in folds])
        calibrated = np.concatenate([calibration.probabilities(fold.output) for calibration, fold in folds])
        owner = np.unique(np.concatenate([fold.patients for _, fold in folds]), return_inverse=True)[1]
        return {
            "calibration_error": {
                "raw": calibration_error(raw, truth),
                "calibrated": calibration_error(calibrated, truth),
            },
            "coverage_asked": predictions.coverage,
            "coverage": float(np.mean(np.bincount(owner, sets[np.arange(len(truth)), truth]) / np.bincount(owner))),
            "mean_set_size": float(sets.sum(1).mean()),
        }


def calibration_of(part: Part) -> Calibration:
    return Calibration(**part.confidence[0])
