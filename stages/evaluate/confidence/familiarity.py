"""How far a bag lies from the cohort that a model knows, judged by the bag's mean feature.

The cohort is summed up as a Gaussian with a few principal components (probabilistic PCA), and the distance is
Mahalanobis's. The summary has the same size for any cohort, and holds no patient's features.
"""

from dataclasses import dataclass, replace

import numpy as np

MOST_COMPONENTS = 32
PATIENTS_A_COMPONENT = 5
FOLDS = 10
USUAL_SHARE = 0.98
MARGIN = 1.1
NEAREST_CENTRES = 3


@dataclass(frozen=True)
class Reference:
    """A cohort's summary. Distance 1 is the cohort's edge.

    Attributes:
        centres: The points that distances are taken from, [centres, width]. `fit` gives one, the cohort's mean.
        scale: What each channel is multiplied by, [width].
        components: The directions in which the cohort varies most, [components, width]. Each one's squared length
            is the share of a difference along it that is forgiven.
    """

    centres: np.ndarray
    scale: np.ndarray
    components: np.ndarray

    @classmethod
    def fit(cls, mean_features: np.ndarray, patients: np.ndarray) -> "Reference":
        """Sum up the bags' `mean_features`, one bag a patient.

        The edge lies a little beyond the distance within which 98% of the patients lie from a summary of others.
        """
        points = mean_features[np.unique(patients, return_index=True)[1]].astype(np.float64)
        fold_of = np.arange(len(points)) % FOLDS
        held_out = [
            cls.gaussian(points[fold_of != fold]).distances(points[fold_of == fold])
            for fold in np.unique(fold_of)
            if len(points) > 1
        ]
        usual = np.quantile(np.concatenate(held_out), USUAL_SHARE, method="higher") if held_out else 0.0
        whole = cls.gaussian(points)
        return replace(whole, scale=(whole.scale / max(MARGIN * usual, 1e-6)).astype(np.float32))

    @classmethod
    def gaussian(cls, points: np.ndarray) -> "Reference":
        count, width = points.shape
        variance = points.var(0)
        # A channel that hardly varies must not decide alone.
        scale = 1 / np.sqrt(variance + 0.1 * variance.mean() + 1e-12)
        _, singular, directions = np.linalg.svd((points - points.mean(0)) * scale, full_matrices=False)
        kept = min(MOST_COMPONENTS, count // PATIENTS_A_COMPONENT, width // 2)
        residual = (singular[kept:] ** 2).sum() / (width - kept) + 1e-6 * count
        forgiven = 1 - np.sqrt(residual / np.maximum(singular[:kept] ** 2, residual))
        components = np.zeros((MOST_COMPONENTS, width), np.float32)
        components[:kept] = directions[:kept] * np.sqrt(forgiven)[:, None]
        return cls(points.mean(0, keepdims=True).astype(np.float32), scale.astype(np.float32), components)

    def distances(self, mean_features: np.ndarray) -> np.ndarray:
        """Return each bag's distance from the cohort. Above 1 is unfamiliar."""
        from scipy.spatial.distance import cdist

        to_centres = cdist(self._whitened(mean_features), self._whitened(self.centres))
        return np.sort(to_centres, axis=1)[:, :NEAREST_CENTRES].mean(1)

    def _whitened(self, points: np.ndarray) -> np.ndarray:
        scaled = points.astype(np.float64) * self.scale
        return scaled - scaled @ self.components.T @ self.components


def mean_feature(features: np.ndarray) -> np.ndarray:
    """Return the mean of a bag's features [tiles, width]."""
    return features.mean(0, dtype=np.float32)
