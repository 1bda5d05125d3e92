"""Attention and evidence drawn over a slide. All is placed in level-0 pixels, so that no scale can shift it."""

import math
import textwrap
from dataclasses import dataclass

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

from wsi_pipeline.stages.evaluate.drawing import short

COLOURS, OPACITY = "viridis", 0.6


@dataclass(frozen=True)
class Backdrop:
    """A picture of the slide, and the level-0 rectangle that it covers: x, y, width, height."""

    pixels: np.ndarray
    extent: tuple[float, ...]


@dataclass(frozen=True)
class TileMap:
    """A slide's tiles with their attention percentiles."""

    coords: np.ndarray
    footprint: int
    ranks: np.ndarray
    slide_mpp: float | None = None
    backdrop: Backdrop | None = None


@dataclass(frozen=True)
class EvidenceMap:
    """Each tile's evidence for `name`. The colours end at `strong`, either side of zero."""

    name: str
    unit: str
    values: np.ndarray
    strong: float


def heatmap_figure(
    tiles: TileMap, title: str, regions: shapely.Geometry | None = None, evidence: EvidenceMap | None = None
) -> Figure:
    """Return the slide beside its attention and its evidence, with colour bars and a scale bar."""
    figure, (plain, coloured, *signed) = _panels(tiles, 3 if evidence else 2, 5)
    # matplotlib's own wrapping measures the words as maths, whatever it is told.
    figure.suptitle(textwrap.fill(title, 110), parse_math=False)
    _draw_slide(plain, tiles, regions)
    figure.colorbar(draw_heatmap(coloured, tiles), ax=coloured, shrink=0.7, label="Attention percentile in the bag")
    if evidence:
        squares = draw_heatmap(signed[0], tiles)
        squares.set(array=evidence.values, cmap="RdBu_r", clim=(-evidence.strong, evidence.strong))
        bar = figure.colorbar(squares, ax=signed, shrink=0.7, extend="both")
        bar.set_label(f"Evidence for {short(evidence.name)}\n({evidence.unit})", parse_math=False)
    return figure


def single_heatmap(tiles: TileMap) -> Figure:
    figure, (axes,) = _panels(tiles, 1, 4)
    figure.colorbar(draw_heatmap(axes, tiles), ax=axes, shrink=0.7, label="Attention percentile")
    return figure


def side_by_side(maps: dict[str, TileMap], title: str, regions: shapely.Geometry | None, share: float = 0.1) -> Figure:
    """Return the slide with its marked regions, then each model's top `share` of tiles."""
    first = next(iter(maps.values()))
    figure, panels = _panels(first, len(maps) + 1, 4)
    figure.suptitle(f"{title}: each model's top {share:.0%} of tiles", parse_math=False)
    _draw_slide(panels[0], first, regions)
    for axes, (name, tiles) in zip(panels[1:], maps.items(), strict=True):
        top = np.argsort(-tiles.ranks, kind="stable")[: math.ceil(share * len(tiles.ranks))]
        squares = draw_heatmap(axes, tiles, top if np.ptp(tiles.ranks) else top[:0])
        squares.set(cmap="Blues", clim=(100 - 200 * share, 100), alpha=0.85)
        axes.set_title(name if np.ptp(tiles.ranks) else f"{name} (uniform attention)", parse_math=False)
    figure.colorbar(squares, ax=panels, shrink=0.5, label="Attention percentile in the bag")
    return figure


def draw_heatmap(axes: Axes, tiles: TileMap, rows: np.ndarray | slice = slice(None)) -> PolyCollection:
    _draw_slide(axes, tiles, None)
    corners = tiles.coords[rows, None] + np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * tiles.footprint
    squares = PolyCollection(list(corners), array=tiles.ranks[rows], cmap=COLOURS, clim=(0, 100), linewidths=0)
    squares.set(alpha=OPACITY if tiles.backdrop else 1, antialiased=False)
    axes.add_collection(squares, autolim=False)
    return squares


def _extent(tiles: TileMap) -> tuple[float, ...]:
    if tiles.backdrop:
        return tiles.backdrop.extent
    return (*tiles.coords.min(0), *(np.ptp(tiles.coords, axis=0) + tiles.footprint))


def _panels(tiles: TileMap, count: int, inches: float) -> tuple[Figure, list[Axes]]:
    width, height = _extent(tiles)[2:]
    columns, rows = min(count, 4), -(-count // 4)
    size = (columns * inches + 1, rows * inches * float(np.clip(height / width, 0.45, 1.5)) + 0.6)
    figure = Figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _draw_slide(axes: Axes, tiles: TileMap, regions: shapely.Geometry | None) -> None:
    x, y, width, height = _extent(tiles)
    if tiles.backdrop:
        axes.imshow(tiles.backdrop.pixels, extent=(x, x + width, y + height, y))
    for ring in shapely.get_rings(shapely.get_parts(regions)):
        axes.plot(*shapely.get_coordinates(ring).T, color="#00c853", linewidth=1.5)
    axes.set(xlim=(x, x + width), ylim=(y + height, y), xticks=[], yticks=[], aspect="equal")
    fifth = width * (tiles.slide_mpp or 1) / 5
    decade = 10.0 ** math.floor(math.log10(fifth))
    length = max(step * decade for step in (1, 2, 5) if step * decade <= fifth * 1.001)
    label = f"{length:g} px" if not tiles.slide_mpp else f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    bar = length / (tiles.slide_mpp or 1)
    style = {"size_vertical": height / 150, "fontproperties": FontProperties(size=9), "pad": 0.3, "sep": 3}
    axes.add_artist(AnchoredSizeBar(axes.transData, bar, label, "lower left", **style))
