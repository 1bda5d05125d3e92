"""The pictures of a case's page: its slides' maps, and the tiles that speak most strongly for and against."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from wsi_pipeline.reports.maps.slide_pictures import SlidePictures, in_slide_pixels
from wsi_pipeline.stages.explain.attention import SlideAttention
from wsi_pipeline.stages.explain.heatmap import heatmap_thumbnail, scale_bar
from wsi_pipeline.stages.explain.pixels import as_jpeg

MOST_SLIDES = 6
IN_FAVOUR = "ABCD"  # the letters that mark the strongest tiles
AGAINST = "WXYZ"


class StrongTile(NamedTuple):
    """A tile with its letter on the map. `value` is its evidence or, where there is none, its share of attention."""

    letter: str
    slide: str
    value: float
    corner: list[int]
    picture: bytes | None


class SlideMap(NamedTuple):
    """A slide's pictures, and what is drawn over them. All lengths are in level-0 pixels."""

    slide: str
    extent: tuple[float, ...]
    footprint: int
    plain: bytes | None
    coloured: bytes
    scale_bar: tuple[float, str]


class CaseMaps(NamedTuple):
    """`slides` are those with tile positions. Of very many, they are those with the most attention."""

    slides: list[SlideMap]
    in_favour: list[StrongTile]
    against: list[StrongTile]


def case_maps(
    attention: Mapping[str, SlideAttention], pictures: Mapping[str, SlidePictures], shown: str, strong: float | None
) -> CaseMaps:
    """Draw the evidence for `shown`, with colours that end at `strong`. With no `strong`, draw the attention."""
    values = {slide: own.evidence[shown] if strong else own.weights for slide, own in attention.items()}
    maps = []
    for slide in sorted(attention, key=lambda slide: -attention[slide].weights.sum())[:MOST_SLIDES]:
        if tiles := pictures[slide].tile_map(attention[slide]):
            coloured = heatmap_thumbnail(tiles, values[slide] / strong if strong else None)
            mpp = tiles.slide_mpp if in_slide_pixels(pictures[slide].store) else None
            maps.append(
                SlideMap(
                    slide,
                    extent=tuple(map(float, tiles.extent)),
                    footprint=tiles.footprint,
                    plain=as_jpeg(tiles.backdrop.image()) if tiles.backdrop else None,
                    coloured=as_jpeg(coloured),
                    scale_bar=scale_bar(tiles.extent[2], mpp),
                )
            )

    in_favour = _strongest(values, 1, IN_FAVOUR, attention, pictures)
    return CaseMaps(maps, in_favour, _strongest(values, -1, AGAINST, attention, pictures))


def _strongest(
    values: Mapping[str, np.ndarray],
    sign: int,
    letters: str,
    attention: Mapping[str, SlideAttention],
    pictures: Mapping[str, SlidePictures],
) -> list[StrongTile]:
    """Return the tiles whose values lie furthest to one side of zero, over all slides that have tile positions."""
    candidates = []
    for slide, own in values.items():
        coords = attention[slide].coords
        for row in np.argsort(-sign * own, kind="stable")[: len(letters)]:
            if coords is not None and sign * own[row] > 0:
                candidates.append(StrongTile("", slide, float(own[row]), coords[row].tolist(), None))
    chosen = sorted(candidates, key=lambda tile: -abs(tile.value))[: len(letters)]
    read = {
        slide: iter(pictures[slide].tiles([tile.corner for tile in chosen if tile.slide == slide])) for slide in values
    }
    return [tile._replace(letter=letters[place], picture=next(read[tile.slide])) for place, tile in enumerate(chosen)]
