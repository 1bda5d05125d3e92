"""Whether the hospital alone gives the label away."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task import Task

SHUFFLES = 999
SIGNIFICANT = 0.01


def site_dependence(task: Task, samples: Sequence[Sample]) -> float | None:
    """Return the p-value that patients' labels are unrelated to their sites, or None with under two sites."""
    patients = list({sample.patient: sample for sample in samples if sample.site}.values())
    names, sites = np.unique([sample.site or "" for sample in patients], return_inverse=True)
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
