"""A model of the covariates alone, and its blend with the slides. Everything here is fitted inside one fold."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from wsi_pipeline.stages.aggregate.family import Family
from wsi_pipeline.stages.aggregate.ridge import fit_ridge
from wsi_pipeline.stages.cohort.samples import Cohort, Covariate, Sample, Value, one_each
from wsi_pipeline.stages.cohort.splits.stratify import deal_patients
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.confidence.coarse import coarse_median

# The priors of a blend. The slides' share is for each standard deviation of their logits.
EXPECTED_SHARES = np.array([1.0, 0.0])  # of the covariates and of the slides
SHARE_DEVIATIONS = np.array([0.5, 1.0])
OFFSET_DEVIATION = 0.5
LEAST_COVARIATE_SHARE = 0.01
BLEND_FOLDS = 5

FARTHEST_DEVIATIONS = 6.0
GIVEAWAY_SCORE = 0.95
GIVEAWAY_UNEXPLAINED = 0.15


class OutputScale(NamedTuple):
    """The mean and deviation of a model's outputs, where those have no scale of their own."""

    centre: float
    scale: float

    def take_off(self, output: np.ndarray) -> np.ndarray:
        return (output - self.centre) / self.scale


class Blend(NamedTuple):
    """The shares of the covariates' and the slides' logits, and an offset for each logit."""

    shares: list[float]
    offset: list[float]

    def logits(self, sources: np.ndarray) -> np.ndarray:
        """Blend `sources` [2, samples, outputs]."""
        return np.tensordot(self.shares, sources, 1) + self.offset


@dataclass(frozen=True)
class Term:
    """A column of the design matrix.

    It is a covariate's number, with `level` in place of a missing one. Or else it says whether the covariate equals
    `level`, which may be None.
    """

    covariate: int
    is_number: bool
    level: Value
    centre: float = 0.0
    scale: float = 1.0

    def raw(self, samples: Sequence[Sample]) -> np.ndarray:
        """Return the column before it is centred and scaled."""
        values = [sample.covariates[self.covariate] for sample in samples]
        if self.is_number:
            return np.array([self.level if value is None else value for value in values], float)
        return np.array([value == self.level for value in values], float)


def fit_terms(samples: Sequence[Sample], covariates: Mapping[int, Covariate]) -> list[Term]:
    """Return the terms of some covariates, which are given by their place among a sample's.

    Gaps are filled with the median and marked, since a missing value often says something itself. A stage or grade
    gets a trend and a term for each step, since its steps need not be even.
    """
    terms = []
    for place, covariate in covariates.items():
        known = [sample.covariates[place] for sample in samples if sample.covariates[place] is not None]
        if known and isinstance(known[0], float):
            median = coarse_median(np.array(known))
            column = Term(place, True, median).raw(samples)
            terms.append(Term(place, True, median, centre=float(column.mean()), scale=float(column.std()) or 1.0))
        levels = [] if covariate.kind == "number" else sorted(set(known), key=str)
        if len(known) < len(samples):
            levels.append(None)
        for level in levels:
            column = Term(place, False, level).raw(samples)
            terms.append(Term(place, False, level, centre=float(column.mean()), scale=0.5))
    return terms


def design(terms: Sequence[Term], samples: Sequence[Sample]) -> np.ndarray:
    """Return the standardised design matrix, [samples, terms]."""
    columns = [(term.raw(samples) - term.centre) / term.scale for term in terms] or [np.zeros(len(samples))]
    return np.stack(columns, axis=1).clip(-FARTHEST_DEVIATIONS, FARTHEST_DEVIATIONS)


@dataclass(frozen=True)
class Combiner:
    """Blends a ridge model of the covariates with a model of the slides.

    Attributes:
        family: The fields of the task's linear model.
        terms, weights, bias: The ridge model.
        centre, scale: What is taken off the slides' output first.
        both: The blend of the two.
        alone: The same blend with no share for the slides. Without it, mere rescaling would pass for a gain.
    """

    family: dict[str, Any]
    terms: list[Term]
    weights: list[list[float]]
    bias: list[float]
    centre: float
    scale: float
    both: Blend
    alone: Blend

    @classmethod
    def fit(
        cls,
        task: Task,
        cohort: Cohort,
        fitting: Sequence[int],
        held_out: Mapping[int, np.ndarray],
        scale: OutputScale,
        balanced: bool,
    ) -> tuple["Combiner", np.ndarray, np.ndarray]:
        """Fit the ridge model and the blends.

        Args:
            fitting: The samples to fit the ridge model on, in ascending order.
            held_out: For some of those, the output of a model of the slides that was not trained on them.
            scale: That of the slides' outputs.
            balanced: Whether to give every class the same total weight.

        Returns:
            The combiner, and the `held_out` samples' outputs from both and from the covariates alone. Each of those
            comes from a ridge model and a blend that were fitted on other patients, so it can be calibrated on.
        """
        samples = [cohort.samples[index] for index in fitting]
        family = task.objective.fit_family(cohort.classes, samples, balanced)
        terms = fit_terms(samples, dict(enumerate(cohort.covariates)))
        ridge = fit_ridge(task, family, design(terms, samples), samples)

        rows = np.searchsorted(fitting, list(held_out))
        blended_on = [samples[row] for row in rows]
        slides = family.link(scale.take_off(np.array(list(held_out.values()))))
        sources = np.stack([ridge.held_out[rows], slides])
        combiner = cls(
            family=asdict(family),
            terms=terms,
            weights=ridge.weights.tolist(),
            bias=ridge.bias.tolist(),
            centre=scale.centre,
            scale=scale.scale,
            both=_fit_blend(family, sources, blended_on, with_slides=True),
            alone=_fit_blend(family, sources, blended_on, with_slides=False),
        )
        both = _cross_fitted(task, family, sources, blended_on, with_slides=True)
        alone = _cross_fitted(task, family, sources, blended_on, with_slides=False)
        return combiner, family.predict(both), family.predict(alone)

    def outputs(self, task: Task, samples: Sequence[Sample], slides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the combined output and that of the covariates alone, given the output for the `slides`."""
        family = task.objective.family()(**self.family)
        clinical = design(self.terms, samples) @ np.array(self.weights) + self.bias
        sources = np.stack([clinical, family.link(OutputScale(self.centre, self.scale).take_off(slides))])
        return family.predict(self.both.logits(sources)), family.predict(self.alone.logits(sources))


def _fit_blend(family: Family, sources: np.ndarray, samples: Sequence[Sample], with_slides: bool) -> Blend:
    """Maximise the likelihood under priors that keep a few patients from moving far from the covariates' model."""
    from scipy.optimize import minimize

    loss = family.loss(samples)
    means = sources.mean(1)
    centred = sources - means[:, None]
    spreads = np.array([1.0, max(float(centred[1].std()), 1e-9)])
    standard = centred / spreads[:, None, None]
    expected = np.r_[EXPECTED_SHARES, means[0]]
    deviations = np.r_[SHARE_DEVIATIONS, np.full(family.outputs, OFFSET_DEVIATION)]

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        value, slopes = loss(np.tensordot(values[:2], standard, 1) + values[2:])
        surprise = (values - expected) / deviations
        gradient = np.r_[(standard * slopes).sum((1, 2)), slopes.sum(0)]
        return value + (surprise**2).sum() / 2, gradient + surprise / deviations

    # No share is negative: a source that does worse than chance here is left out, not turned round.
    bounds = [(LEAST_COVARIATE_SHARE, None), (0, None if with_slides else 0), *[(None, None)] * family.outputs]
    best = minimize(cost, expected, jac=True, bounds=bounds).x
    shares = best[:2] / spreads
    return Blend(shares.tolist(), (best[2:] - shares @ means).tolist())


def _cross_fitted(
    task: Task, family: Family, sources: np.ndarray, samples: Sequence[Sample], with_slides: bool
) -> np.ndarray:
    """Return each sample's logits from a blend of other patients. A lone patient gets the covariates' logits."""
    logits = sources[0].copy()
    fold_of = deal_patients(task, samples, BLEND_FOLDS)
    for fold in np.unique(fold_of):
        others = np.flatnonzero(fold_of != fold)
        if len(others):
            blend = _fit_blend(family, sources[:, others], [samples[row] for row in others.tolist()], with_slides)
            logits[fold_of == fold] = blend.logits(sources[:, fold_of == fold])
    return logits


def giveaways(task: Task, cohort: Cohort) -> list[str]:
    """Warn of each covariate that alone all but fixes the outcome, or whether a patient had the event."""
    patients = one_each(cohort.samples)
    warnings = []
    for place, covariate in enumerate(cohort.covariates):
        rows = design(fit_terms(patients, {place: covariate}), patients)
        if _predicts_outcome(task, cohort.classes, rows, patients) or _fixes_stratum(task, rows, patients):
            warnings.append(
                f"The covariate '{covariate.name}' gives away the outcome. If it is not known when the slide is taken, "
                "or is the outcome under another name, leave it out."
            )
    return warnings


def _predicts_outcome(task: Task, classes: Sequence[str], rows: np.ndarray, patients: Sequence[Sample]) -> bool:
    family = task.objective.fit_family(classes, patients, True)
    output = family.predict(fit_ridge(task, family, rows, patients).held_out)
    return (task.scoring.headline_score(classes, patients, output) or 0) >= GIVEAWAY_SCORE


def _fixes_stratum(task: Task, rows: np.ndarray, patients: Sequence[Sample]) -> bool:
    strata = task.outcome.strata(patients, 2)
    membership = (strata[:, None] == np.unique(strata)).astype(float)
    basis = np.c_[rows, np.ones(len(rows))]
    residuals = membership - basis @ np.linalg.lstsq(basis, membership)[0]
    return residuals.var(0).sum() < GIVEAWAY_UNEXPLAINED * membership.var(0).sum()
