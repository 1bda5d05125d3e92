"""Whether the hospital alone gives the label away."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.aggregate.cohort.samples import Sample, TaskName
from wsi_pipeline.stages.explain.survival import log_rank

SHUFFLES, SIGNIFICANT = 999, 0.01


def site_dependence(task: TaskName, samples: Sequence[Sample]) -> float | None:
    """Return the p-value that patients' labels are unrelated to their sites, or None with under two sites.

    Sites are often tiny, so classes and values are tested by shuffling and not by a chi-squared table.
    """
    patients = list({sample.patient: sample for sample in samples if sample.site}.values())
    names, sites = np.unique([sample.site or "" for sample in patients], return_inverse=True)
    if len(names) < 2:
        return None
    if task == "survival":
        times, events = np.array([sample.time for sample in patients]), np.array([sample.event for sample in patients])
        return log_rank(times, events, sites)
    if task == "regression":
        targets = np.array([[sample.value for sample in patients]], float)
    else:
        labels = np.array([sample.label for sample in patients])
        targets = (labels == np.unique(labels)[:, None]).astype(float)

    def explained(assignment: np.ndarray) -> float:
        return float(sum((np.bincount(assignment, row) ** 2 / np.bincount(assignment)).sum() for row in targets))

    rng, observed = np.random.default_rng(0), explained(sites)
    return (1 + sum(explained(rng.permutation(sites)) >= observed - 1e-9 for _ in range(SHUFFLES))) / (SHUFFLES + 1)
