"""Whether a model can score by recognising the hospital: from the labels, and from the features.

The *site check* needs only each bag's mean feature. It asks how well those name the site, and scores the linear floor
twice: with folds by patient, and with folds in which every tested site is new to the model.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np

from wsi_pipeline.stages.aggregate.bags import Bag, Bags, centre_and_gain
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.aggregate.training.linear_fit import fit_linear
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.cohort.tcga import site_of
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.scores.intervals import inflation_of, summarise
from wsi_pipeline.stages.evaluate.scores.metrics import weighted_auc

SHUFFLES = 999
SIGNIFICANT = 0.01
NAMING_FOLDS = 5  # A site takes part in `site_auc` if it has a patient for each.
NAMING_PENALTIES = np.logspace(-1, 5, 7)
SITE_DRAWS = 3  # Sites are few, so the score depends much on which of them share a fold.
NOT_SCORED = {"mean": None, "ci95": None}

_checked: dict[str, dict[str, Any]] = {}  # The models of a comparison share one check, which takes seconds.


def site_check(
    task: Task, cohort: Cohort, means: np.ndarray, split: SplitSettings, train: TrainSettings
) -> dict[str, Any] | None:
    """Return the section `site_check` of metrics.json, or None where under two sites are known.

    Args:
        task: What is predicted.
        cohort: The training cohort. Bags of no known site are left out.
        means: Each bag's mean feature.
        split: The run's own settings, for the number of folds and their seed.
        train: The run's own settings, as far as `linear` reads them.
    """
    sited = [replace(sample, site=site_of(sample)) for sample in cohort.samples]
    samples = tuple(sample for sample in sited if sample.site)
    means = means[[bool(sample.site) for sample in sited]]
    if len({sample.site for sample in samples}) < 2:
        return None
    cohort = replace(cohort, samples=samples)
    linear = TrainSettings(seed=train.seed, standardise=train.standardise, balance=train.balance)
    key = digest(repr([cohort, split, linear]), sha256(means.tobytes()).hexdigest())
    if key not in _checked:
        _checked[key] = _check(task, cohort, means, split, linear)
    return dict(_checked[key])


def _check(task: Task, cohort: Cohort, means: np.ndarray, split: SplitSettings, train: TrainSettings) -> dict[str, Any]:
    samples = cohort.samples
    sites = len({sample.site for sample in samples})

    def floor_score(grouped: Sequence[Sample], folds: int, draws: int) -> Mapping[str, Any]:
        seed = train.seed if split.split_seed is None else split.split_seed
        drawn = [
            SplitSettings(folds=folds, split_seed=abs(seed) + draw, validation_share=split.validation_share)
            for draw in range(draws)
        ]
        return _floor_score(task, replace(cohort, samples=tuple(grouped)), means, drawn, train)

    by_patient = floor_score([replace(sample, site=None) for sample in samples], split.folds, draws=1)
    by_site = floor_score(samples, min(split.folds, sites), draws=SITE_DRAWS if sites > split.folds else 1)
    return {
        "site_auc": site_auc(samples, means),
        "by_patient": by_patient["mean"],
        "by_site": by_site["mean"],
        "by_patient_ci95": by_patient["ci95"],
        "by_site_ci95": by_site["ci95"],
        "metric": task.scoring.headline,
        "sites": sites,
        "patients": len({sample.patient for sample in samples}),
    }


def site_check_text(task: Task, check: Mapping[str, Any]) -> list[str]:
    """Return a heading for a `site_check`, and a sentence for each of its three findings."""
    title = task.scoring.headline_title
    heading = f"Site check, by a linear model of the slides, on {check['patients']} patients of {check['sites']} sites"
    naming = f"Under two sites have {NAMING_FOLDS} patients, which is too few to see whether the features name them."
    if check["site_auc"] is not None:
        naming = f"The features name a patient's site with an AUC of {check['site_auc']:.3f}, where 0.5 is a guess."
    by_patient = "The patients are too few to score with folds by patient."
    if check["by_patient"] is not None:
        by_patient = f"With folds by patient, the {title} is {check['by_patient']:.3f}."
    by_site = "Folds by site give no score: too few sites have each outcome, so the site may be all that is learnt."
    if check["by_site"] is not None:
        by_site = f"With folds by site, the {title} is {check['by_site']:.3f}."
        if check["by_site"] < (check["by_patient"] or 0):
            by_site += " That is the better guide to another hospital."
    return [heading, naming, by_patient, by_site]


def site_check_table(task: Task, checks: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """Return the site checks of some named feature sets as text, under a head."""
    headline = task.scoring.headline
    table = [
        ["site check, by a linear model", "naming the site, auc", f"folds by patient, {headline}", "folds by site"]
    ]
    for name, check in checks.items():
        scores = (check[finding] for finding in ("site_auc", "by_patient", "by_site"))
        table.append([name, *("undefined" if score is None else f"{score:.3f}" for score in scores)])
    return table


def site_auc(samples: Sequence[Sample], means: np.ndarray) -> float | None:
    """Return how well patients' mean features tell each site from the rest: the mean held-out AUC of a ridge model."""
    _, first, owner = np.unique([sample.unit for sample in samples], return_index=True, return_inverse=True)
    sites = np.array([samples[row].site for row in first])
    named = sorted(site for site, patients in Counter(sites).items() if patients >= NAMING_FOLDS)
    if len(named) < 2:
        return None
    patients = np.random.default_rng(0).permutation(np.flatnonzero(np.isin(sites, named)))
    patients = patients[np.argsort(sites[patients], kind="stable")]
    fold_of = np.arange(len(patients)) % NAMING_FOLDS
    rows = np.stack([means[owner == patient].mean(0, dtype=np.float64) for patient in patients])
    is_from = sites[patients, None] == np.array(named)

    aucs = []
    for fold in range(NAMING_FOLDS):
        tested = fold_of == fold
        centre, gain = centre_and_gain(rows[~tested], within=np.zeros_like(rows))
        scaled = (rows - centre) * gain
        output = scaled[tested] @ _least_squares_ridge(scaled[~tested], is_from[~tested])
        weights = np.ones((1, len(output)))
        aucs += [weighted_auc(truth, own, weights) for truth, own in zip(is_from[tested].T, output.T, strict=True)]
    return float(np.mean(aucs))


def _least_squares_ridge(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the weights for centred rows, under the penalty with the least leave-one-out error.

    It has a closed form, which a logistic model of dozens of sites has not.
    """
    left, singular, right = np.linalg.svd(rows, full_matrices=False)
    centred = targets - targets.mean(0)
    projected = left.T @ centred

    def error(penalty: float) -> float:
        shrunk = left * (singular**2 / (singular**2 + penalty))
        leverage = (shrunk * left).sum(1, keepdims=True) + 1 / len(rows)
        return float((((centred - shrunk @ projected) / (1 - leverage)) ** 2).sum())

    penalty = min(NAMING_PENALTIES, key=error)
    return (right.T * (singular / (singular**2 + penalty))) @ projected


def _floor_score(
    task: Task, cohort: Cohort, means: np.ndarray, drawn: Sequence[SplitSettings], train: TrainSettings
) -> Mapping[str, Any]:
    """Cross-validate `linear` on each draw of the folds, and return its mean headline score with the interval."""
    try:
        splits = [split for settings in drawn for split in make_splits(task, cohort, settings, train.seed)[0]]
    except UsageError:  # as when one site has all of a class
        return NOT_SCORED
    bags = Bags(lambda index: Bag(means[index, None]))
    folds = []
    for split in splits:
        model, _ = fit_linear(task, cohort, split, bags, NetworkSettings(aggregator="linear"), train)
        tested = [cohort.samples[index] for index in split.test]
        folds.append(task.scoring.scored(cohort.classes, tested, model.predict(bags.stream(split.test))))
    return summarise(task.scoring, folds, inflation=inflation_of(drawn[0].folds))[task.scoring.headline]


def site_dependence(task: Task, samples: Sequence[Sample]) -> float | None:
    """Return the p-value that patients' labels are unrelated to their sites, or None with under two sites."""
    patients = list({sample.patient: sample for sample in samples if site_of(sample)}.values())
    names, sites = np.unique([site_of(sample) or "" for sample in patients], return_inverse=True)
    if len(names) < 2:
        return None
    return task.scoring.site_dependence(patients, sites)


def shuffle_test(targets: np.ndarray, sites: np.ndarray) -> float:
    """Return the p-value that `targets` [columns, patients] have the same means at every site.

    Sites are often tiny, so this shuffles and does not use a chi-squared table.
    """

    def explained(assignment: np.ndarray) -> float:
        return float(sum((np.bincount(assignment, row) ** 2 / np.bincount(assignment)).sum() for row in targets))

    random = np.random.default_rng(0)
    observed = explained(sites)
    as_extreme = sum(explained(random.permutation(sites)) >= observed - 1e-9 for _ in range(SHUFFLES))
    return (1 + as_extreme) / (SHUFFLES + 1)
