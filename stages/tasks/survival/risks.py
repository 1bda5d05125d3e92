"""Survival curves and risk groups from a model's risks, and the log-rank test."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.predictions import Part

CURVE_POINTS = 24


@dataclass(frozen=True)
class RiskModel:
    """S(t) = exp(−hazard(t) · exp(slope · (risk − cut))). A risk above `cut` is high."""

    cut: float
    slope: float
    times: list[float]
    hazard: list[float]

    @classmethod
    def fit(cls, training: Scored, validation: Scored | None) -> "RiskModel":
        """Cut at the training patients' median, and take Breslow's baseline from them.

        The slope comes from the validation part where there is one: training risks look sharper than they are.
        """
        cut, spread = float(np.median(training.output)), float(training.output.std()) or 1.0
        sample = validation or training
        slope = _cox_slope((sample.output - cut) / spread, sample.truth, _events(sample)) / spread
        times, deaths, at_risk = _life_table(training.truth, _events(training), np.exp(slope * (training.output - cut)))
        return cls(cut, slope, times.tolist(), np.cumsum(deaths / at_risk).tolist())

    def curves(self, risks: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the chance of no event by each time: [risks, times]."""
        hazard = np.array([0.0, *self.hazard])[np.searchsorted(self.times, times, side="right")]
        return np.exp(-np.outer(np.exp(np.clip(self.slope * (risks - self.cut), -50, 50)), hazard))


def risk_models(part: Part) -> list[RiskModel]:
    return [RiskModel(**fields) for fields in part.confidence]


def survival_curves(part: Part, times: ArrayLike) -> np.ndarray:
    """Return [samples, times]. For new slides it is the mean of the folds' curves."""
    pairs = zip(risk_models(part), [part.output] if part.fold_outputs is None else part.fold_outputs, strict=True)
    return np.mean([model.curves(risks, np.asarray(times, float)) for model, risks in pairs], axis=0)


def high_risk(part: Part, risks: np.ndarray) -> np.ndarray:
    return risks > np.mean([model.cut for model in risk_models(part)])


def curve_times(models: list[RiskModel]) -> np.ndarray:
    """Return even steps up to the last event that every model saw. Beyond it a curve says nothing."""
    return np.linspace(0, min(model.times[-1] for model in models), CURVE_POINTS + 1)


def by_patient(rows: Scored) -> Scored:
    """Average the risks of each patient's slides."""
    names, first, owner = np.unique(rows.patients, return_index=True, return_inverse=True)
    return Scored(names, rows.truth[first], np.bincount(owner, rows.output) / np.bincount(owner), _events(rows)[first])


def log_rank(times: np.ndarray, events: np.ndarray, groups: np.ndarray, inflation: float = 1.0) -> float | None:
    """Return the p-value that the groups share one survival curve, or None if nothing can be compared.

    SciPy's test takes two groups, and sites are many. Cross-validated groups need the `inflation` of the variance.
    """
    from scipy.stats import chi2

    members = [groups == name for name in np.unique(groups)]
    steps, deaths, at_risk = _life_table(times, events, np.ones(len(times)))
    shares = np.array([_life_table(times, events, member.astype(float))[2] / at_risk for member in members])
    excess = np.array([(events & member).sum() for member in members]) - shares @ deaths
    spread = deaths * (at_risk - deaths) / np.maximum(at_risk - 1, 1)
    covariance = np.diag(shares @ spread) - (shares * spread) @ shares.T
    freedom = np.linalg.matrix_rank(covariance, tol=1e-9) if len(steps) else 0
    return float(chi2.sf(excess @ np.linalg.pinv(covariance, 1e-9) @ excess / inflation, freedom)) if freedom else None


def _events(rows: Scored) -> np.ndarray:
    return np.asarray(rows.events, bool)


def _life_table(times: np.ndarray, events: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the distinct event times, the events at each, and the weight still at risk there."""
    steps, deaths = np.unique(times[events], return_counts=True)
    order = np.argsort(times)
    return steps, deaths, np.cumsum(weights[order][::-1])[::-1][np.searchsorted(times[order], steps)]


def _cox_slope(risks: np.ndarray, times: np.ndarray, events: np.ndarray) -> float:
    from scipy.optimize import minimize_scalar

    def cost(slope: float) -> float:
        _, deaths, at_risk = _life_table(times, events, np.exp(slope * risks))
        return float(deaths @ np.log(at_risk) - slope * risks[events].sum() + slope**2 / 2)

    # Never negative: a model that the validation part does not bear out gives everyone the same curve.
    return float(minimize_scalar(cost, bounds=(0, 5), method="bounded").x)
