"""The C-index, for every resample at once."""

import numpy as np

from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.scores.metrics import ratio

RISK_TIE = 1e-8
EVENTS_PER_BLOCK = 512  # bounds the memory of the C-index's table of pairs


def concordance(fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
    """Harrell's index. An event pairs with every later patient, and with those censored at its own time."""
    times, risks, events = fold.truth, fold.output, np.asarray(fold.events)
    counts = weights.astype(np.float32)  # sums of halves stay exact up to eight million patients
    concordant, comparable = np.zeros(len(weights)), np.zeros(len(weights))
    with_event = np.flatnonzero(events)
    for start in range(0, len(with_event), EVENTS_PER_BLOCK):
        block = with_event[start : start + EVENTS_PER_BLOCK]
        pairs = (times[:, None] > times[block]) | ((times[:, None] == times[block]) & ~events[:, None])
        lead = risks[block] - risks[:, None]
        credit = pairs * np.where(np.abs(lead) <= RISK_TIE, 0.5, lead > 0)
        concordant += (weights[:, block] * (counts @ credit.astype(np.float32))).sum(axis=1)
        comparable += (weights[:, block] * (counts @ pairs.astype(np.float32))).sum(axis=1)
    return {"c_index": ratio(concordant, comparable)}
