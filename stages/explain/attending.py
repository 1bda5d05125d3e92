"""A bag's output and attention, averaged over the models that predicted it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.stages.aggregate.bags import Bag, join_slides
from wsi_pipeline.stages.explain.attention import percentiles
from wsi_pipeline.stages.extract.store import SlideFeatures

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model


@dataclass(frozen=True)
class SlideAttention:
    """Weights sum to 1, and ranks run from 0 to 100, over the whole bag: a patient's slides share them.

    `evidence` is by class, or for "risk" or "value".
    """

    id: str
    coords: np.ndarray | None
    footprint: int | None
    weights: np.ndarray
    ranks: np.ndarray
    evidence: Mapping[str, np.ndarray] = field(default_factory=dict)

    def evidence_columns(self) -> dict[str, np.ndarray]:
        return {f"evidence_{name}": each for name, each in self.evidence.items()}


@dataclass(frozen=True)
class Attended:
    bag: Bag
    output: np.ndarray
    weights: np.ndarray
    slides: list[SlideAttention]


def attend(models: "Sequence[Model]", slides: Mapping[str, SlideFeatures]) -> Attended:
    """Attend to the one bag that these slides make, in the order given."""
    bag = join_slides(list(slides.values()))
    outputs, attentions = zip(*(model.attend(bag) for model in models), strict=True)
    weights = np.mean(attentions, axis=0)
    layouts = {name: (len(slide.features), slide.coords, slide.footprint) for name, slide in slides.items()}
    return Attended(bag, np.mean(outputs, axis=0), weights, by_slide(layouts, weights, {}))


def by_slide(
    layouts: Mapping[str, tuple[int, np.ndarray | None, int | None]],
    weights: np.ndarray,
    evidence: Mapping[str, np.ndarray],
) -> list[SlideAttention]:
    """Share out a bag's values. `layouts` has each slide's number of tiles, coordinates and footprint, in order."""
    slides, start, ranks = [], 0, percentiles(weights)
    for name, (tiles, coords, footprint) in layouts.items():
        rows, start = slice(start, start + tiles), start + tiles
        own = {subject: values[rows] for subject, values in evidence.items()}
        slides.append(SlideAttention(name, coords, footprint, weights[rows], ranks[rows], own))
    return slides
