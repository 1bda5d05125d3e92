"""Attention: where in a bag its models looked, for the whole bag and slide by slide."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.evaluate.predictions import Row

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model

UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])


class BagAttention(NamedTuple):
    """The models' mean output for a bag, and their mean attention [tiles], which sums to 1."""

    output: np.ndarray
    weights: np.ndarray


class TileLayout(NamedTuple):
    """How many tiles a slide gives to its bag and, where that is known, their corners [tiles, 2] and their side."""

    tiles: int
    coords: np.ndarray | None
    footprint: int | None


@dataclass(frozen=True)
class SlideAttention:
    """One slide's share of its bag's attention and evidence.

    Attributes:
        id: The slide's.
        coords: The tiles' corners, if they are known.
        footprint: The side of a tile, in the units of `coords`.
        weights: Each tile's attention. It sums to 1 over the bag, and so over all of a patient's slides.
        ranks: Each tile's percentile of attention in the bag.
        evidence: Each tile's evidence, by class, or for "risk" or "value".
    """

    id: str
    coords: np.ndarray | None
    footprint: int | None
    weights: np.ndarray
    ranks: np.ndarray
    evidence: Mapping[str, np.ndarray] = field(default_factory=dict)

    def table(self) -> list[Row]:
        """Return a row for each tile, with its position, attention and evidence."""
        corners = [(None, None)] * len(self.weights) if self.coords is None else self.coords.tolist()
        measurements = self._by_tile({"attention": self.weights})
        return [{"x": x, "y": y} | values for (x, y), values in zip(corners, measurements, strict=True)]

    def geojson(self, origin: tuple[int, int]) -> dict[str, Any]:
        """Return the tiles as QuPath objects. QuPath counts from `origin`, the corner of the slide's scanned area."""
        assert self.coords is not None and self.footprint
        ring = UNIT_SQUARE * self.footprint - np.array(origin)
        measurements = self._by_tile({"attention": self.weights, "attention percentile": self.ranks})
        features = [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [(corner + ring).tolist()]},
                "properties": {"objectType": "tile", "measurements": values},
            }
            for corner, values in zip(self.coords, measurements, strict=True)
        ]
        return {"type": "FeatureCollection", "origin": list(origin), "features": features}

    def _by_tile(self, columns: dict[str, np.ndarray]) -> list[Row]:
        """Return these columns, and then those of the evidence, as a row for each tile."""
        columns = columns | {f"evidence_{name}": values for name, values in self.evidence.items()}
        rows = np.column_stack(list(columns.values())).tolist()
        return [dict(zip(columns, row, strict=True)) for row in rows]


def attend(models: "Sequence[Model]", bag: Bag) -> BagAttention:
    """Pass a bag through the models that predict it, and average their outputs and their attention."""
    outputs, attentions = zip(*(model.attend(bag) for model in models), strict=True)
    return BagAttention(output=np.mean(outputs, axis=0), weights=np.mean(attentions, axis=0))


def split_by_slide(
    layouts: Mapping[str, TileLayout], weights: np.ndarray, evidence: Mapping[str, np.ndarray]
) -> dict[str, SlideAttention]:
    """Share out a bag's values among its slides.

    Args:
        layouts: Each slide's tiles, in the order in which they make up the bag.
        weights: The attention of each of the bag's tiles.
        evidence: The evidence of each of the bag's tiles, by what it is for.
    """
    ranks = percentiles(weights)
    slides = {}
    start = 0
    for slide, layout in layouts.items():
        rows = slice(start, start + layout.tiles)
        slides[slide] = SlideAttention(
            id=slide,
            coords=layout.coords,
            footprint=layout.footprint,
            weights=weights[rows],
            ranks=ranks[rows],
            evidence={name: values[rows] for name, values in evidence.items()},
        )
        start = rows.stop
    return slides


def percentiles(attention: np.ndarray) -> np.ndarray:
    """Return each tile's rank from 0 to 100. Equal weights share a rank, so uniform attention is 50 throughout."""
    from scipy.stats import rankdata

    return 100 * (rankdata(attention) - 0.5) / len(attention)
