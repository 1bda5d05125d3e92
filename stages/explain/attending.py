"""A bag's output and attention, averaged over the models that predicted it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.stages.aggregate.bags import Bag, join_slides
from wsi_pipeline.stages.explain.attention import percentiles
from wsi_pipeline.stages.extract.store import SlideFeatures

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model


@dataclass(frozen=True)
class SlideAttention:
    """Weights sum to 1, and ranks run from 0 to 100, over the whole bag: a patient's slides share them."""

    id: str
    coords: np.ndarray | None
    footprint: int | None
    weights: np.ndarray
    ranks: np.ndarray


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
    weights, cuts = np.mean(attentions, axis=0), np.cumsum([len(slide.features) for slide in slides.values()])[:-1]
    pieces = zip(slides.items(), np.split(weights, cuts), np.split(percentiles(weights), cuts), strict=True)
    each = [SlideAttention(name, slide.coords, slide.footprint, *values) for (name, slide), *values in pieces]
    return Attended(bag, np.mean(outputs, axis=0), weights, each)
