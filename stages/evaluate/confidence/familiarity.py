"""How far a bag lies from the cohort that a model was trained on."""

from dataclasses import dataclass

import numpy as np

NEIGHBOURS, MOST_REFERENCES = 3, 2000
USUAL_SHARE, MARGIN = 0.98, 1.1


@dataclass(frozen=True)
class Reference:
    """The training bags' mean features. `scale` makes distance 1 the edge of the cohort."""

    signatures: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, signatures: np.ndarray, patients: np.ndarray) -> "Reference":
        """The edge lies a little beyond the distance within which 98% of bags have other patients' bags."""
        rows = np.unique(patients, return_index=True)[1]
        kept = signatures[rows[:: -(-len(rows) // MOST_REFERENCES)]].astype(np.float64)
        variance = kept.var(0)
        scale = 1 / np.sqrt(variance + 0.1 * variance.mean() + 1e-12)
        usual = np.quantile(_nearest(kept * scale, kept * scale, skip=1), USUAL_SHARE, method="higher")
        return cls(kept.astype(np.float32), (scale / max(MARGIN * usual, 1e-6)).astype(np.float32))

    def distances(self, signatures: np.ndarray) -> np.ndarray:
        """Return each bag's mean distance to its nearest training bags. Above 1 is unfamiliar."""
        scale = self.scale.astype(np.float64)
        return _nearest(signatures * scale, self.signatures * scale, skip=0)


def signature(features: np.ndarray) -> np.ndarray:
    return features.mean(0, dtype=np.float32)


def _nearest(points: np.ndarray, references: np.ndarray, skip: int) -> np.ndarray:
    squares = (points**2).sum(1)[:, None] + (references**2).sum(1) - 2 * points @ references.T
    return np.sqrt(np.sort(squares, axis=1)[:, skip : skip + NEIGHBOURS].clip(min=0)).mean(1)
