"""Two experiments on whether attention matters.

Retention predicts again from only the most attended, the least attended or a random share of each bag's tiles. The
other asks how much attention falls on regions that someone has marked.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import shapely

from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.scoring import ScoringPart
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions, Row
from wsi_pipeline.stages.evaluate.scores.intervals import summarise
from wsi_pipeline.stages.explain.attention import SlideAttention, attend

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model

Strategy = Literal["top", "random", "bottom"]
STRATEGIES: tuple[Strategy, ...] = ("top", "random", "bottom")
SHARES = (0.01, 0.05, 0.1, 0.25, 0.5, 1.0)


def retention_rows(
    scoring: ScoringPart,
    predictions: Predictions,
    models_of: "Callable[[Part], Sequence[Model]]",
    bag_of: Callable[[Sample], Bag],
    on_done: Callable[[Sample], None],
) -> list[Row]:
    """Return each metric's mean over folds, for each strategy and share. Kept tiles keep their positions.

    Args:
        scoring: The task's metrics.
        predictions: Those from the whole bags.
        models_of: Returns the models that predicted a part.
        bag_of: Loads a sample's bag.
        on_done: Is called when a sample has been predicted in every way.
    """
    folds = defaultdict(list)
    for part in predictions.alone("slides").scored_parts:
        models = models_of(part)
        outputs = {(strategy, share): part.output.copy() for strategy in STRATEGIES for share in SHARES}
        for row in part.scored_rows:
            sample = part.samples[row]
            bag = bag_of(sample)
            weights = attend(models, bag).weights
            rng = np.random.default_rng(zlib.crc32(sample.id.encode()))
            for (strategy, share), output in outputs.items():
                if share < 1:
                    smaller = bag.take(retained(weights, share, strategy, rng))
                    output[row] = np.mean([model.predict([smaller])[0] for model in models], axis=0)
            on_done(sample)
        for condition, output in outputs.items():
            folds[condition].append(replace(part, output=output).scored(scoring, predictions.classes))

    rows = []
    for (strategy, share), scored in folds.items():
        means = {name: metric["mean"] for name, metric in summarise(scoring, scored, draws=1).items()}
        rows.append({"strategy": strategy, "share": share} | means)
    return rows


def retained(attention: np.ndarray, share: float, strategy: Strategy, rng: np.random.Generator) -> np.ndarray:
    """Return the rows of the most attended, least attended or random `share` of tiles, rounded up."""
    # Shuffling first breaks ties at random. Stored order would favour the top of the slide.
    order = rng.permutation(len(attention))
    if strategy == "top":
        order = order[np.argsort(-attention[order], kind="stable")]
    elif strategy == "bottom":
        order = order[np.argsort(attention[order], kind="stable")]
    count = math.ceil(share * len(attention) - 1e-9)
    return np.sort(order[:count])


@dataclass(frozen=True)
class RegionScore:
    """How a slide's attention agrees with its marked regions."""

    tiles_inside: int
    share_of_tiles: float
    mean_percentile: float
    top_tile_touches: int  # 1 or 0


def score_regions(attention: SlideAttention, regions: shapely.Geometry) -> RegionScore | None:
    """Score regions that are in the units of the tiles' coordinates. Return None if they lie on no tile."""
    side = attention.footprint
    if attention.coords is None or not side:
        return None
    inside = tiles_in(regions, attention.coords, side)
    if not inside.any():
        return None
    x, y = attention.coords[attention.weights.argmax()]
    return RegionScore(
        tiles_inside=int(inside.sum()),
        share_of_tiles=float(inside.mean()),
        mean_percentile=float(attention.ranks[inside].mean()),
        top_tile_touches=int(regions.intersects(shapely.box(x, y, x + side, y + side))),
    )


def tiles_in(regions: shapely.Geometry, coords: np.ndarray, footprint: int) -> np.ndarray:
    """Tell which tiles have their centre in the regions or, for a region too small for that, touch it."""
    x, y = coords.T
    squares = shapely.STRtree(shapely.box(x, y, x + footprint, y + footprint))
    inside = np.zeros(len(coords), bool)
    for region in shapely.get_parts(regions):
        touching = squares.query(region, "intersects")
        centred = touching[shapely.contains_xy(region, x[touching] + footprint / 2, y[touching] + footprint / 2)]
        inside[centred if len(centred) else touching] = True
    return inside
