"""Covariates alone, and covariates with the slides. Everything here is fitted inside one fold."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from wsi_pipeline.stages.aggregate.ridge import fit_ridge
from wsi_pipeline.stages.cohort.samples import Cohort, Covariate, Sample, Value, one_each
from wsi_pipeline.stages.common.task import Task

COVARIATES_DOUBT, SLIDES_DOUBT = 0.5, 1.0  # prior deviations of the two shares
FARTHEST, GIVES_AWAY, LEAST_SHARE = 6.0, 0.95, 0.01

Blend = tuple[list[float], list[float]]
"""The shares of the covariates' and the slides' logits, and an offset."""


@dataclass(frozen=True)
class Term:
    """A column of the design: a covariate's number, or else whether it equals `level`, which may be None."""

    covariate: int
    is_number: bool
    level: Value
    centre: float = 0.0
    scale: float = 1.0

    def raw(self, samples: Sequence[Sample]) -> np.ndarray:
        """For a number, `level` stands in where it is missing."""
        values = [sample.covariates[self.covariate] for sample in samples]
        return np.array(
            [(self.level if v is None else v) if self.is_number else v == self.level for v in values], float
        )


def fit_terms(samples: Sequence[Sample], covariates: Mapping[int, Covariate]) -> list[Term]:
    """Fill gaps with the median, and mark them: a missing value often says something itself.

    A stage or grade gets a trend and a term for each step, since its steps need not be even.
    """
    terms = []
    for number, covariate in covariates.items():
        known = [value for sample in samples if (value := sample.covariates[number]) is not None]
        if known and isinstance(known[0], float):
            raw = Term(number, True, float(np.median(np.array(known)))).raw(samples)
            terms.append(
                Term(number, True, float(np.median(np.array(known))), float(raw.mean()), float(raw.std()) or 1.0)
            )
        for level in [
            *sorted(set(known) if covariate.kind != "number" else (), key=str),
            *[None] * (len(known) < len(samples)),
        ]:
            terms.append(Term(number, False, level, float(Term(number, False, level).raw(samples).mean()), 0.5))
    return terms


def design(terms: Sequence[Term], samples: Sequence[Sample]) -> np.ndarray:
    columns = [(term.raw(samples) - term.centre) / term.scale for term in terms] or [np.zeros(len(samples))]
    return np.stack(columns, axis=1).clip(-FARTHEST, FARTHEST)


@dataclass(frozen=True)
class Combiner:
    """Blends a ridge model of the covariates with the network.

    The covariates `alone` are blended too, with no share for the slides, or mere rescaling would pass for a gain.
    The network's output is first moved by `centre` and `scale`, where folds' outputs have no common scale.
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
    def restore(cls, fields: Mapping[str, Any]) -> "Combiner":
        return cls(**{**fields, "terms": [Term(**term) for term in fields["terms"]]})

    @classmethod
    def fit(
        cls,
        task: Task,
        cohort: Cohort,
        fitting: Sequence[int],
        honest: Mapping[int, np.ndarray],
        moved: tuple[float, float],
        balanced: bool,
    ) -> tuple["Combiner", np.ndarray]:
        """Return it, with its outputs for the `honest` rows: moved outputs of networks that never saw them."""
        from scipy.optimize import minimize

        samples, rows = [cohort.samples[index] for index in fitting], np.searchsorted(fitting, list(honest)).tolist()
        family, terms = (
            task.objective.fit_family(cohort.classes, samples, balanced),
            fit_terms(samples, dict(enumerate(cohort.covariates))),
        )
        ridge = fit_ridge(task, family, design(terms, samples), samples)
        sources = np.stack([ridge.held_out[rows], family.link(np.array(list(honest.values())))])
        loss, means = family.loss([samples[row] for row in rows]), sources.mean(1, keepdims=True)
        spread = max(float((sources[1] - means[1]).std()), 1e-9)
        scaled, doubt = (
            (sources - means) / np.array([1, spread])[:, None, None],
            np.array([COVARIATES_DOUBT, SLIDES_DOUBT]),
        )

        def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
            value, slopes = loss(np.tensordot(values[:2], scaled, 1) + values[2:])
            away = (values[:2] - (1, 0)) / doubt
            return value + (away**2).sum() / 2, np.r_[(scaled * slopes).sum((1, 2)) + away / doubt, slopes.sum(0)]

        def blend(most_slides: float | None) -> Blend:
            # No share is negative: a part that does worse than chance here is left out, not turned round.
            bounds = [(LEAST_SHARE, None), (0, most_slides)] + [(-20, 20)] * family.outputs
            found = minimize(cost, np.r_[1, 0, np.zeros(family.outputs)], jac=True, bounds=bounds).x
            shares = found[:2] / (1, spread)
            return shares.tolist(), (found[2:] - np.tensordot(shares, means[:, 0], 1)).tolist()

        fitted = cls(asdict(family), terms, ridge.weights.tolist(), ridge.bias.tolist(), *moved, blend(None), blend(0))
        return fitted, family.predict(_blended(fitted.both, sources))

    def outputs(self, task: Task, samples: Sequence[Sample], slides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the combined output, and that of the covariates alone."""
        family = task.objective.family()(**self.family)
        clinical = design(self.terms, samples) @ np.array(self.weights) + self.bias
        sources = np.stack([clinical, family.link((slides - self.centre) / self.scale)])
        return family.predict(_blended(self.both, sources)), family.predict(_blended(self.alone, sources))


def _blended(blend: Blend, sources: np.ndarray) -> np.ndarray:
    return np.tensordot(blend[0], sources, 1) + blend[1]


def giveaways(task: Task, cohort: Cohort) -> list[str]:
    """Warn of each covariate that alone all but fixes the outcome, or whether a patient had the event."""
    found, samples = [], one_each(cohort.samples)
    for number, covariate in enumerate(cohort.covariates):
        rows, family = (
            design(fit_terms(samples, {number: covariate}), samples),
            task.objective.fit_family(cohort.classes, samples, True),
        )
        score = task.scoring.headline_score(
            cohort.classes, samples, family.predict(fit_ridge(task, family, rows, samples).held_out)
        )
        strata, basis = task.outcome.strata(samples, 2), np.c_[rows, np.ones(len(rows))]
        members = (strata[:, None] == np.unique(strata)).astype(float)
        unexplained = (members - basis @ np.linalg.lstsq(basis, members)[0]).var(0).sum()
        if (score or 0) >= GIVES_AWAY or unexplained < 0.15 * members.var(0).sum():
            found.append(
                f"The covariate '{covariate.name}' gives away the outcome. If it is not known when the slide is taken, "
                "or is the outcome under another name, leave it out."
            )
    return found
