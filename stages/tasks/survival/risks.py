"""Survival curves and risk groups from a model's risks, and the log-rank test."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.confidence.coarse import coarse_median, two_figures
from wsi_pipeline.stages.evaluate.predictions import Confidence, Part

CURVE_STEPS = 24
STEEPEST_SLOPE = 5  # in log hazard for each standard deviation of the risks


@dataclass(frozen=True)
class RiskModel:
    """The chance of no event by time t is exp(−hazard(t) · exp(slope · (risk − cut))).

    Attributes:
        cut: The risk above which a patient's group is high.
        times, hazard: The cumulative baseline hazard on a grid, with straight lines between. No event time is kept.
        follow_up: How long patients were followed. It says nothing of any later time.
    """

    cut: float
    slope: float
    times: list[float]
    hazard: list[float]
    follow_up: float

    @classmethod
    def fit(cls, training: Scored, held_out: Scored | None, horizons: Sequence[float] = ()) -> "RiskModel":
        """Cut at the `training` patients' median risk, and take Breslow's baseline from them.

        The slope comes from the `held_out` patients if there are any, since training risks look sharper than they
        are. The `horizons` are put on the grid, so that they need no interpolation.
        """
        cut = coarse_median(training.output)
        spread = float(training.output.std()) or 1.0
        judges = held_out or training
        slope = _cox_slope((judges.output - cut) / spread, judges.truth, events_of(judges)) / spread
        table = LifeTable.of(training.truth, events_of(training), np.exp(slope * (training.output - cut)))

        last_event = two_figures(float(table.times.max(initial=0)), math.ceil)
        grid = last_event * np.linspace(0, 1, CURVE_STEPS + 1) ** 2  # It is finer early, where most events are.
        times = sorted({*(two_figures(time) for time in grid.tolist()), *horizons})
        cumulative = np.r_[0, np.cumsum(table.deaths / table.at_risk)]
        hazard = cumulative[np.searchsorted(table.times, times, side="right")]
        longest = two_figures(float(max(training.truth.max(), judges.truth.max())), math.floor)
        return cls(cut, slope, times, hazard.tolist(), follow_up=max([longest, *horizons]))

    def relative_hazards(self, risks: np.ndarray) -> np.ndarray:
        return np.exp(np.clip(self.slope * (risks - self.cut), -50, 50))

    def baseline(self, times: ArrayLike) -> np.ndarray:
        """Return the cumulative hazard by each time, of a patient whose risk is `cut`."""
        return np.interp(np.asarray(times, float), self.times, self.hazard, left=0)

    def curves(self, risks: np.ndarray, times: ArrayLike) -> np.ndarray:
        """Return the chance of no event by each time, [risks, times]."""
        return np.exp(-np.outer(self.relative_hazards(risks), self.baseline(times)))


def risk_models(confidence: Confidence) -> list[RiskModel]:
    return [RiskModel(**fields) for fields in confidence]


def follow_up(confidence: Confidence) -> float:
    """Return the latest time of which every one of the models can say something."""
    return min(model.follow_up for model in risk_models(confidence))


def models_with_risks(part: Part) -> list[tuple[RiskModel, np.ndarray]]:
    """Return a fold's model with its risks or, for the ensemble, each fold's."""
    risks = [part.output] if part.fold_outputs is None else part.fold_outputs
    return list(zip(risk_models(part.confidence), risks, strict=True))


def survival_curves(part: Part, times: ArrayLike) -> np.ndarray:
    """Return the chance of no event, [samples, times]. For the ensemble it is the mean of the folds' curves."""
    return np.mean([model.curves(risks, times) for model, risks in models_with_risks(part)], axis=0)


def high_risk(part: Part, risks: np.ndarray) -> np.ndarray:
    return risks > np.mean([model.cut for model in risk_models(part.confidence)])


def curve_times(models: Sequence[RiskModel]) -> np.ndarray:
    """Return even steps up to the last event that every model saw."""
    end = min(min(model.times[-1], model.follow_up) for model in models)
    return np.linspace(0, end, CURVE_STEPS + 1)


def by_patient(rows: Scored) -> Scored:
    """Average the risks of each patient's slides."""
    names, first, patient_of = np.unique(rows.patients, return_index=True, return_inverse=True)
    risks = np.bincount(patient_of, rows.output) / np.bincount(patient_of)
    return Scored(names, rows.truth[first], risks, events_of(rows)[first])


def events_of(rows: Scored) -> np.ndarray:
    return np.asarray(rows.events, bool)


class LifeTable(NamedTuple):
    """The distinct event times, the events at each, and the weight of the patients who are still at risk there."""

    times: np.ndarray
    deaths: np.ndarray
    at_risk: np.ndarray

    @classmethod
    def of(cls, times: np.ndarray, events: np.ndarray, weights: np.ndarray) -> "LifeTable":
        event_times, deaths = np.unique(times[events], return_counts=True)
        order = np.argsort(times)
        remaining = np.cumsum(weights[order][::-1])[::-1]
        return cls(event_times, deaths, remaining[np.searchsorted(times[order], event_times)])


def log_rank(times: np.ndarray, events: np.ndarray, groups: np.ndarray, inflation: float = 1.0) -> float | None:
    """Return the p-value that the groups share one survival curve, or None if nothing can be compared.

    SciPy's test takes two groups, and sites are many. Cross-validated groups need the `inflation` of the variance.
    """
    from scipy.stats import chi2

    if not events.any():
        return None
    members = [groups == name for name in np.unique(groups)]
    _, deaths, at_risk = LifeTable.of(times, events, np.ones(len(times)))
    shares = np.array([LifeTable.of(times, events, member.astype(float)).at_risk / at_risk for member in members])
    excess = np.array([(events & member).sum() for member in members]) - shares @ deaths
    spread = deaths * (at_risk - deaths) / np.maximum(at_risk - 1, 1)
    covariance = np.diag(shares @ spread) - (shares * spread) @ shares.T
    freedom = np.linalg.matrix_rank(covariance, tol=1e-9)
    if not freedom:
        return None
    return float(chi2.sf(excess @ np.linalg.pinv(covariance, 1e-9) @ excess / inflation, freedom))


def _cox_slope(risks: np.ndarray, times: np.ndarray, events: np.ndarray) -> float:
    """Return the likeliest slope under a standard normal prior."""
    from scipy.optimize import minimize_scalar

    def cost(slope: float) -> float:
        table = LifeTable.of(times, events, np.exp(slope * risks))
        return float(table.deaths @ np.log(table.at_risk) - slope * risks[events].sum() + slope**2 / 2)

    # It is never negative: a model that held-out patients do not bear out gives everyone the same curve.
    return float(minimize_scalar(cost, bounds=(0, STEEPEST_SLOPE), method="bounded").x)
