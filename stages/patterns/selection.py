"""Learning a selection: logistic regression from a few marked slides, and its accuracy on others.

People outline some of what they mean, and seldom all. So a marked slide's other tiles count against the selection only
if they are unlike the examples. How many of them are more of the same is estimated from those that score above the
median example, since half of such tiles would (after Elkan and Noto, KDD 2008).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from wsi_pipeline.stages.patterns.classifier import TileClassifier, standardise
from wsi_pipeline.stages.patterns.examples import Mark

FEWEST_TILES = 3  # of examples, and of tiles that count against them
SAMPLE_TILES = 30_000
PENALTY = 0.01  # on the weights, against the mean loss
FIRST_PENALTY = 1.0  # The first fit must not learn by heart which of two like tiles was outlined.
MOST_ALIKE = 0.9  # of the unmarked tiles


class MarkedTiles(NamedTuple):
    """Some tiles of one slide: their features [tiles, width], and a `Mark` for each."""

    features: np.ndarray
    marks: np.ndarray


class Selection(NamedTuple):
    """`alike` is the share of the unmarked tiles that were taken to be more of the examples' kind."""

    classifier: TileClassifier
    alike: float


def sample_marked(features: np.ndarray, marks: np.ndarray, slides: int) -> MarkedTiles:
    """Return the tiles to learn from, of one of this many marked `slides`."""
    random = np.random.default_rng(0)
    kinds = (Mark.EXAMPLE, Mark.COUNTER_EXAMPLE, Mark.UNMARKED)
    most = max(FEWEST_TILES, SAMPLE_TILES // (len(kinds) * slides))
    rows = np.concatenate([random.permutation(np.flatnonzero(marks == kind))[:most] for kind in kinds])
    return MarkedTiles(features[rows], marks[rows])


def can_learn(slides: Sequence[MarkedTiles]) -> bool:
    examples = sum(int((slide.marks == Mark.EXAMPLE).sum()) for slide in slides)
    others = sum(len(slide.marks) for slide in slides) - examples
    return min(examples, others) >= FEWEST_TILES


def learn_selection(slides: Sequence[MarkedTiles]) -> Selection:
    """Return the classifier whose second class is the examples' kind."""
    features = np.concatenate([slide.features for slide in slides], dtype=np.float32)
    marks = np.concatenate([slide.marks for slide in slides])
    mean, scale = standardise(features)

    first_weights, _ = _fit(features, marks, FIRST_PENALTY)
    alike = _more_of_the_same(features @ first_weights, marks)
    weights, bias = _fit(features[~alike], marks[~alike], PENALTY)

    weights = weights / scale
    classifier = TileClassifier.of(np.stack([0 * weights, weights]), np.array([0, bias - weights @ mean]))
    return Selection(classifier, alike=float(alike.sum() / max(1, (marks == Mark.UNMARKED).sum())))


def scored_tiles(marks: np.ndarray) -> np.ndarray:
    """Return the tiles of a marked slide that a score counts. Unmarked ones do if no counter-example was drawn."""
    against = Mark.COUNTER_EXAMPLE if (marks == Mark.COUNTER_EXAMPLE).any() else Mark.UNMARKED
    return np.isin(marks, (Mark.EXAMPLE, against))


def accuracy(is_example: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    """Compare tiles' marks with their scores, of which those above 0 are selected. What is undefined is None."""
    from sklearn.metrics import roc_auc_score

    selected = scores > 0
    has_both = is_example.any() and not is_example.all()
    return {
        "accuracy": _mean(selected == is_example),
        "sensitivity": _mean(selected[is_example]),
        "specificity": _mean(~selected[~is_example]),
        "precision": _mean(is_example[selected]),
        "auc": float(roc_auc_score(is_example, scores)) if has_both else None,
    }


def _fit(features: np.ndarray, marks: np.ndarray, penalty: float) -> tuple[np.ndarray, float]:
    """The examples weigh as much as the rest, of which counter-examples and unmarked tiles have half each."""
    from sklearn.linear_model import LogisticRegression

    is_example = marks == Mark.EXAMPLE
    weights = 1 / np.bincount(marks)[marks]
    weights[~is_example] /= weights[~is_example].sum()
    # The solver's tolerance suits weights of about 1 a tile.
    model = LogisticRegression(C=1 / (penalty * len(marks)), max_iter=500)
    model.fit(features, is_example, sample_weight=weights / weights.mean())
    return model.coef_[0], float(model.intercept_[0])


def _more_of_the_same(scores: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Return True for the unmarked tiles that are probably of the examples' kind."""
    unmarked = np.flatnonzero(marks == Mark.UNMARKED)
    above_median = int((scores[unmarked] > np.median(scores[marks == Mark.EXAMPLE])).sum())
    count = min(2 * above_median, int(MOST_ALIKE * len(unmarked)))
    alike = np.zeros(len(marks), bool)
    alike[unmarked[np.argsort(-scores[unmarked])[:count]]] = True
    return alike


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
