"""The layers that colour a slide's tiles by something stored, with no model. The page draws all of them alike."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field

import numpy as np

from wsi_pipeline.features.focus import LEAST_FOCUS, find_focus, focus_values
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.viewer.slide import SlideResults


@dataclass(frozen=True)
class Scale:
    """Colours for the numbers from `low` to `high`.

    Attributes:
        stops: Shares of the way, from 0 to 1, each with its red, green, blue and opacity.
        labels: For the left end, the middle and the right end of the legend.
    """

    low: float
    high: float
    stops: list[tuple[float, tuple[int, int, int, float]]]
    labels: tuple[str, str, str]


@dataclass(frozen=True)
class TileLayer:
    """A value for each tile of a slide's bag: a number on a `scale`, or else the index of one of the `categories`.

    Attributes:
        name: Stands for it in the page's address.
        key: The letter that turns it on and off.
        categories: The label and the CSS colour of each.
    """

    name: str
    title: str
    key: str
    values: list[float]
    scale: Scale | None = None
    categories: list[tuple[str, str]] = field(default_factory=list)


FOCUS_SCALE = Scale(
    low=0,
    high=2 * LEAST_FOCUS,
    stops=[(0, (200, 0, 0, 1)), (0.499, (255, 150, 0, 1)), (0.501, (150, 220, 240, 0.6)), (1, (0, 120, 220, 0.6))],
    labels=("blurred", f"{LEAST_FOCUS:g}", "sharp"),
)


def focus_layer(slide: SlideResults) -> TileLayer | None:
    store = slide.store
    stored = find_focus(store.place.root.parent, slide.id, store.record) if store else None
    if not stored:
        return None
    focus = np.nan_to_num(focus_values(stored), nan=LEAST_FOCUS)  # A tile may have been damaged since it was encoded.
    in_bag = focus if slide.mask is None else focus[slide.mask]
    return TileLayer("focus", "Focus", key="f", values=(np.floor(100 * in_bag) / 100).tolist(), scale=FOCUS_SCALE)


TILE_LAYERS: tuple[Callable[[SlideResults], TileLayer | None], ...] = (focus_layer,)


def tile_layers(slide: SlideResults) -> list[Json]:
    """Return the layers that there are for a slide. One that is damaged does not keep the slide from being shown."""
    layers = []
    for layer_of in TILE_LAYERS if slide.tiles else ():
        with suppress(Damaged):
            layers.append(layer_of(slide))
    return [asdict(layer) for layer in layers if layer]
