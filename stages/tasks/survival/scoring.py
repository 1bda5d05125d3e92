"""The scores of survival."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.task.scoring import Scored, ScoringPart
from wsi_pipeline.stages.evaluate.predictions import Confidence, Predictions
from wsi_pipeline.stages.evaluate.scores.intervals import summarise
from wsi_pipeline.stages.evaluate.scores.metrics import patients_of
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.tasks.survival.horizons import AtHorizon
from wsi_pipeline.stages.tasks.survival.metrics import concordance
from wsi_pipeline.stages.tasks.survival.outcome import times_and_events
from wsi_pipeline.stages.tasks.survival.risks import (
    RiskModel,
    by_patient,
    log_rank,
    survival_curves,
)

if TYPE_CHECKING:
    pass


class SurvivalScoring(ScoringPart):
    headline = "c_index"
    headline_title = "C-index"
    site_metrics = ("c_index",)
    shares = frozenset({"c_index"})
    effect_name = "Hazard ratio"
    confidence_needs_training = True

    def scored(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> Scored:
        times, events = times_and_events(samples)
        return Scored(patients_of(samples), times, output, events)

    def scoring_units(self, fold: Scored) -> Scored:
        """Survival is scored by patient, on the mean risk of a patient's rows."""
        if fold.events is None:
            raise ValueError("Cannot score survival without events.")
        _, first, owner = np.unique(fold.patients, return_index=True, return_inverse=True)
        if any((column != column[first][owner]).any() for column in (fold.truth, np.asarray(fold.events, bool))):
            raise ValueError("Cannot score a patient whose rows disagree on time or event.")
        return by_patient(fold)

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        return concordance(fold, weights)

    def site_dependence(self, patients: Sequence[Sample], sites: np.ndarray) -> float | None:
        return log_rank(*times_and_events(patients), sites)

    def fit_confidence(self, training: Scored | None, validation: Scored, coverage: float) -> Confidence:
        assert training
        return [asdict(RiskModel.fit(by_patient(training), by_patient(validation) if len(validation.truth) else None))]

    def fewest(self, folds: Sequence[Scored], metric: str) -> int:
        return len({patient for fold in folds for patient in fold.patients[np.asarray(fold.events, bool)]})

    def check_evidence(self, evidence: EvidenceSettings, cohort: Cohort) -> None:
        super().check_evidence(evidence.model_copy(update={"horizons": ()}), cohort)
        longest = max((sample.time for sample in cohort.samples if sample.time is not None), default=np.inf)
        if beyond := [horizon for horizon in evidence.horizons if horizon >= longest]:
            raise UsageError(
                f"--horizons {beyond[0]:g}: nobody was followed beyond {longest:g}. Use the unit of --time."
            )

    def fit_extras(self, held_out: Scored | None, classes: Sequence[str], evidence: EvidenceSettings) -> dict[str, Any]:
        return {"horizons": sorted(evidence.horizons)} if evidence.horizons else {}

    def extra_metrics(self, predictions: Predictions) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        for horizon in predictions.parts[0].extras.get("horizons", ()):
            folds = []
            for part, fold in zip(predictions.scored_parts, predictions.scored(self), strict=True):
                chances = by_patient(replace(fold, output=survival_curves(part, [horizon])[part.scored_rows, 0]))
                folds.append(replace(chances, output=np.c_[by_patient(fold).output, chances.output]))
            scores = summarise(AtHorizon(horizon), folds, inflation=predictions.inflation)
            metrics |= {f"{name}_{horizon:g}": score for name, score in scores.items()}
        return metrics

    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        from statsmodels.duration.hazard_regression import PHReg

        times, events = times_and_events(samples)
        fitted = PHReg(times, design, events, ties="efron").fit()
        return fitted.params, fitted.bse
