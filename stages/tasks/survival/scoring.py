"""The scores and the calibration of survival: the C-index, scores at fixed times, and survival curves."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np

from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.task.scoring import ExtraRows, Scored, Scorer, ScoringPart, score
from wsi_pipeline.stages.evaluate.predictions import Calibration, Predictions
from wsi_pipeline.stages.evaluate.scores.intervals import summarise
from wsi_pipeline.stages.evaluate.scores.metrics import patients_of, ratio, weighted_auc
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.tasks.survival.outcome import count_events, times_and_events
from wsi_pipeline.stages.tasks.survival.risks import (
    RiskModel,
    by_patient,
    events_of,
    follow_up,
    high_risk,
    log_rank,
    models_with_risks,
    survival_curves,
)

RISK_TIE = 1e-8
EVENTS_PER_BLOCK = 512  # bounds the memory of the C-index's table of pairs
FEWEST_LOCAL_EVENTS = 10


class SurvivalScoring(ScoringPart):
    headline = "c_index"
    headline_title = "C-index"
    site_metrics = ("c_index",)
    shares = frozenset({"c_index"})
    effect_name = "Hazard ratio"
    outputs_are_relative = True

    def scored(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> Scored:
        times, events = times_and_events(samples)
        return Scored(patients_of(samples), times, output, events)

    def scoring_units(self, fold: Scored) -> Scored:
        """Survival is scored by patient, on the mean risk of a patient's rows."""
        if fold.events is None:
            raise ValueError("Cannot score survival without events.")
        _, first, patient_of = np.unique(fold.patients, return_index=True, return_inverse=True)
        if any((column != column[first][patient_of]).any() for column in (fold.truth, events_of(fold))):
            raise ValueError("Cannot score a patient whose rows disagree on time or event.")
        return by_patient(fold)

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        return {"c_index": concordance(fold, weights)}

    def fewest(self, folds: Sequence[Scored], metric: str) -> int:
        return len({patient for fold in folds for patient in fold.patients[events_of(fold)]})

    def extra_rows(self, predictions: Predictions) -> dict[str, ExtraRows]:
        return {
            f"time {horizon:g}": ExtraRows(
                HorizonScorer(horizon), self._at_horizon(predictions, horizon), f"_{horizon:g}"
            )
            for horizon in predictions.parts[0].extras.get("horizons", ())
        }

    def extra_metrics(self, predictions: Predictions) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        for extra in self.extra_rows(predictions).values():
            scores = summarise(extra.scorer, extra.folds, inflation=predictions.inflation)
            metrics |= {name + extra.suffix: summary for name, summary in scores.items()}
        return metrics

    def calibration_scores(self, predictions: Predictions) -> dict[str, float | None]:
        """Events are counted as far as the model's follow-up goes, against the number that its curves expect."""
        folds = predictions.scored(self)
        observed = 0
        expected = 0.0
        high = []
        for part, fold in zip(predictions.scored_parts, folds, strict=True):
            end = follow_up(part.confidence)
            hazards = [
                model.relative_hazards(risks[part.scored_rows]) * model.baseline(np.minimum(fold.truth, end))
                for model, risks in models_with_risks(part)
            ]
            observed += int((events_of(fold) & (fold.truth <= end)).sum())
            expected += float(np.mean(hazards, axis=0).sum())
            high += high_risk(part, fold.output).tolist()
        scores = score(self, Scored.pooled(folds))
        scores["observed_over_expected_events"] = observed / expected if expected else None
        scores["share_at_high_risk"] = float(np.mean(high))
        for horizon in predictions.parts[0].extras.get("horizons", ()):
            rows = Scored.pooled(self._at_horizon(predictions, horizon))
            scores[f"brier_{horizon:g}"] = score(HorizonScorer(horizon), rows)["brier"]
        return scores

    def _at_horizon(self, predictions: Predictions, horizon: float) -> list[Scored]:
        """Return each part's patients as `HorizonScorer` takes them."""
        folds = []
        for part, fold in zip(predictions.scored_parts, predictions.scored(self), strict=True):
            risks = by_patient(fold)
            chances = by_patient(replace(fold, output=survival_curves(part, [horizon])[part.scored_rows, 0]))
            folds.append(replace(risks, output=np.c_[risks.output, chances.output]))
        return folds

    def site_dependence(self, patients: Sequence[Sample], sites: np.ndarray) -> float | None:
        return log_rank(*times_and_events(patients), sites)

    def least_squares_targets(self, classes: Sequence[str], samples: Sequence[Sample]) -> np.ndarray:
        """Gehan's scores, which count the C-index's pairs: those who outlast a patient, less those whom it outlasts."""
        times, events = times_and_events(samples)
        pairs = _outlasts(times, events, np.flatnonzero(events))
        scores = -pairs.sum(axis=1)
        scores[events] += pairs.sum(axis=0)
        return scores[None].astype(float)

    def check_flags(self, evidence: EvidenceSettings, classes: Sequence[str]) -> None:
        super().check_flags(evidence.model_copy(update={"horizons": ()}), classes)

    def check_evidence(self, evidence: EvidenceSettings, cohort: Cohort) -> None:
        self.check_flags(evidence, cohort.classes)
        longest = max((sample.time for sample in cohort.samples if sample.time is not None), default=np.inf)
        for horizon in evidence.horizons:
            if horizon >= longest:
                raise UsageError(
                    f"--horizons {horizon:g}: nobody was followed beyond {longest:g}. "
                    "Give earlier --horizons, in the unit of --time."
                )

    def local_shortage(self, samples: Sequence[Sample], classes: Sequence[str]) -> str | None:
        events = count_events(samples)
        if events >= FEWEST_LOCAL_EVENTS:
            return None
        return f"it takes {FEWEST_LOCAL_EVENTS} events, and there are {events}"

    def fit_calibration(
        self, held_out: Scored, training: Scored | None, evidence: EvidenceSettings, spare: int = 0
    ) -> Calibration:
        assert training
        judges = by_patient(held_out) if len(held_out.truth) else None
        return [asdict(RiskModel.fit(by_patient(training), judges, evidence.horizons))]

    def local_calibration(self, rows: Scored, fold_outputs: np.ndarray, evidence: EvidenceSettings) -> Calibration:
        by_fold = [by_patient(replace(rows, output=risks)) for risks in fold_outputs]
        return [asdict(RiskModel.fit(patients, None, evidence.horizons)) for patients in by_fold]

    def extras_at(self, calibration: Calibration, classes: Sequence[str], evidence: EvidenceSettings) -> dict[str, Any]:
        if not evidence.horizons:
            return {}
        if max(evidence.horizons) > follow_up(calibration):
            raise UsageError(
                f"--horizons {max(evidence.horizons):g}: this model's patients were followed only up to "
                f"{follow_up(calibration):g}. Give earlier --horizons, in the unit of its training table."
            )
        return {"horizons": sorted(evidence.horizons)}

    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        from statsmodels.duration.hazard_regression import PHReg

        times, events = times_and_events(samples)
        fitted = PHReg(times, design, events, ties="efron").fit()
        return fitted.params, fitted.bse


def concordance(fold: Scored, weights: np.ndarray) -> np.ndarray:
    """Return Harrell's index for each row of `weights`.

    An event pairs with every later patient, and with those who were censored at its own time.
    """
    times = fold.truth
    events = events_of(fold)
    counts = weights.astype(np.float32)  # Sums of halves stay exact up to eight million patients.
    concordant = np.zeros(len(weights))
    comparable = np.zeros(len(weights))
    with_event = np.flatnonzero(events)
    for start in range(0, len(with_event), EVENTS_PER_BLOCK):
        block = with_event[start : start + EVENTS_PER_BLOCK]
        pairs = _outlasts(times, events, block)
        lead = fold.output[block] - fold.output[:, None]
        credit = pairs * np.where(np.abs(lead) <= RISK_TIE, 0.5, lead > 0)
        concordant += (weights[:, block] * (counts @ credit.astype(np.float32))).sum(axis=1)
        comparable += (weights[:, block] * (counts @ pairs.astype(np.float32))).sum(axis=1)
    return ratio(concordant, comparable)


def _outlasts(times: np.ndarray, events: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return [patients, others]: whether a patient is known to be free of the event at another's time."""
    return (times[:, None] > times[others]) | ((times[:, None] == times[others]) & ~events[:, None])


@dataclass
class HorizonScorer(Scorer):
    """Uno's cumulative AUC and Graf's Brier score at one time.

    Patients are weighted by the inverse chance of still being followed. The output's two columns are the risk, and
    the chance of no event by the horizon.
    """

    horizon: float
    limits = MappingProxyType({"brier": (0, 1)})
    shares = frozenset({"auc"})
    output_ndim = 2

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        from scipy.stats import CensoredData, ecdf

        events = events_of(fold)
        outlived = fold.truth > self.horizon
        risks, chances = fold.output.T
        still_followed = ecdf(CensoredData.right_censored(fold.truth, events)).sf
        followed = still_followed.evaluate(np.minimum(fold.truth, self.horizon))
        known = weights * np.divide(events | outlived, followed, out=np.zeros(len(events)), where=followed > 0)
        total = weights.sum(1) if outlived.any() else np.zeros(len(weights))
        return {"auc": weighted_auc(~outlived, risks, known), "brier": ratio(known @ (outlived - chances) ** 2, total)}

    def fewest(self, folds: Sequence[Scored], metric: str) -> int:
        rows = Scored.pooled(folds)
        outlived = rows.truth > self.horizon
        return min(len(set(rows.patients[outlived])), len(set(rows.patients[events_of(rows) & ~outlived])))
