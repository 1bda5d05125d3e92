"""Tiles that look alike to the encoder."""

import numpy as np

ROWS_AT_ONCE = 4096


def nearest_tiles(features: np.ndarray, wanted: np.ndarray, count: int) -> list[tuple[int, float]]:
    """Return the rows that are nearest to a feature vector, nearest first, each with its cosine similarity."""
    pieces = np.split(features, range(ROWS_AT_ONCE, len(features), ROWS_AT_ONCE))
    cosines = np.concatenate([_unit(piece) @ _unit(wanted) for piece in pieces])
    return [(row, float(cosines[row])) for row in np.argsort(-cosines, kind="stable")[:count].tolist()]


def _unit(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
