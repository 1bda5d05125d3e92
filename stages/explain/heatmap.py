"""Attention and evidence drawn over a slide. Everything is placed in level-0 pixels, so that no scale can shift it."""

import math
import textwrap
from dataclasses import dataclass

import cv2
import matplotlib
import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar
from PIL import Image, ImageDraw

from wsi_pipeline.stages.aggregate.grid import grid_step
from wsi_pipeline.stages.evaluate.drawing import short
from wsi_pipeline.stages.explain.attention import UNIT_SQUARE
from wsi_pipeline.stages.explain.pixels import Backdrop

ATTENTION_COLOURS = "viridis"
EVIDENCE_COLOURS = "RdBu_r"
ATTENTION_LABEL = "Attention percentile in the bag"
OPACITY = 0.6
PANELS_IN_A_ROW = 4
TOP_SHARE = 0.1
THUMBNAIL_SIDE = 640
BLENDED_SIDE = 2000  # pixels, at most, of the picture in which overlapping tiles are blended
BLENDED_TILE = 16  # and those of one tile in it


@dataclass(frozen=True)
class TileMap:
    """A slide's tiles with their attention percentiles, and what to draw them on."""

    coords: np.ndarray
    footprint: int
    ranks: np.ndarray
    slide_mpp: float | None = None
    backdrop: Backdrop | None = None

    @property
    def extent(self) -> tuple[float, ...]:
        """The level-0 rectangle to show: x, y, width, height."""
        if self.backdrop:
            return self.backdrop.extent
        return (*self.coords.min(axis=0), *(np.ptp(self.coords, axis=0) + self.footprint))

    @property
    def is_uniform(self) -> bool:
        return not np.ptp(self.ranks)

    @property
    def overlap(self) -> bool:
        return grid_step(self.coords, self.footprint) < self.footprint

    def blended(self, values: np.ndarray) -> tuple[np.ndarray, tuple[float, ...]]:
        """Return a picture of the tiles' values, NaN where there is no tile, and its level-0 x, y, width and height.

        A point has the mean of the tiles that cover it, each weighted by how near its middle is.
        """
        corner = self.coords.min(axis=0)
        span = np.ptp(self.coords, axis=0).max() + self.footprint
        side = int(np.clip(BLENDED_SIDE * self.footprint / span, 2, BLENDED_TILE))
        columns, rows = np.rint((self.coords - corner) * side / self.footprint).astype(int).T
        sums = np.zeros((rows.max() + side, columns.max() + side, 2))
        np.add.at(sums, (rows, columns), np.c_[values, np.ones(len(values))])
        tent = 1 - np.abs(2 * (np.arange(side) + 0.5) / side - 1)
        spread = cv2.sepFilter2D(sums, -1, tent, tent, anchor=(side - 1, side - 1), borderType=cv2.BORDER_CONSTANT)
        picture = spread[..., 0] / np.where(spread[..., 1] > 0, spread[..., 1], np.nan)
        return picture, (*corner, *(np.array(picture.shape[::-1]) * self.footprint / side))


@dataclass(frozen=True)
class EvidenceMap:
    """Each tile's evidence for `name`. The colours end at `strong`, either side of zero."""

    name: str
    unit: str
    values: np.ndarray
    strong: float


def heatmap_figure(
    tiles: TileMap,
    title: str,
    warning: str = "",
    regions: shapely.Geometry | None = None,
    evidence: EvidenceMap | None = None,
) -> Figure:
    """Return the slide beside its attention and its evidence, with colour bars and scale bars.

    Args:
        tiles: The slide and its attention.
        title: Says what was predicted.
        warning: Says why not to trust that, if there is a reason.
        regions: Outlined on the plain slide.
        evidence: Gets the third panel.
    """
    figure, panels = _panels(tiles, count=3 if evidence else 2, inches=5)
    # matplotlib's own wrapping measures the words as maths, whatever it is told.
    figure.suptitle(textwrap.fill(title, 110), parse_math=False)
    if warning:
        figure.supxlabel(warning, color="#b3261e", fontweight="bold")
    _draw_slide(panels[0], tiles, regions)
    attention = _draw_values(panels[1], tiles, tiles.ranks, ATTENTION_COLOURS, (0, 100))
    figure.colorbar(attention, ax=panels[1], shrink=0.7, label=ATTENTION_LABEL)
    if evidence:
        drawn = _draw_values(panels[2], tiles, evidence.values, EVIDENCE_COLOURS, (-evidence.strong, evidence.strong))
        bar = figure.colorbar(drawn, ax=panels[2], shrink=0.7, extend="both")
        bar.set_label(f"Evidence for {short(evidence.name)}\n({evidence.unit})", parse_math=False)
    return figure


def side_by_side(maps: dict[str, TileMap], title: str, regions: shapely.Geometry | None) -> Figure:
    """Return the slide with its marked regions, and then the most attended tiles of each model in `maps`."""
    first = next(iter(maps.values()))
    figure, panels = _panels(first, count=len(maps) + 1, inches=4)
    figure.suptitle(f"{title}: each model's top {TOP_SHARE:.0%} of tiles", parse_math=False)
    _draw_slide(panels[0], first, regions)
    for axes, (model, tiles) in zip(panels[1:], maps.items(), strict=True):
        count = 0 if tiles.is_uniform else math.ceil(TOP_SHARE * len(tiles.ranks))
        squares = _draw_tiles(axes, tiles, rows=np.argsort(-tiles.ranks, kind="stable")[:count])
        squares.set(cmap="Blues", clim=(100 - 200 * TOP_SHARE, 100), alpha=0.85)
        axes.set_title(f"{model} (uniform attention)" if tiles.is_uniform else model, parse_math=False)
    figure.colorbar(squares, ax=panels, shrink=0.5, label=ATTENTION_LABEL)
    return figure


def heatmap_thumbnail(tiles: TileMap, evidence: np.ndarray | None = None) -> Image.Image:
    """Return a small picture of the attention on the slide, or of `evidence` from -1 to 1.

    It has no axes, and so costs far less than a figure.
    """
    left, top, width, height = tiles.extent
    scale = THUMBNAIL_SIDE / max(width, height)
    size = (math.ceil(width * scale), math.ceil(height * scale))
    image = tiles.backdrop.image().resize(size) if tiles.backdrop else Image.new("RGB", size, "white")
    if tiles.backdrop and tiles.is_uniform and evidence is None:
        return image

    coloured = image.copy()
    if tiles.overlap:
        ranks, (x, y, across, down) = tiles.blended(tiles.ranks)
        layer = Image.fromarray(matplotlib.colormaps[ATTENTION_COLOURS](ranks / 100, bytes=True))
        layer = layer.resize((math.ceil(across * scale), math.ceil(down * scale)))
        coloured.paste(layer, (round((x - left) * scale), round((y - top) * scale)), mask=layer)
        return Image.blend(image, coloured, OPACITY if tiles.backdrop else 1)

    starts = np.round((tiles.coords - (left, top)) * scale)
    ends = np.round((tiles.coords + tiles.footprint - (left, top)) * scale) - 1
    boxes = np.c_[starts, np.maximum(starts, ends)].tolist()
    palette = matplotlib.colormaps[ATTENTION_COLOURS if evidence is None else EVIDENCE_COLOURS]
    shades = tiles.ranks / 100 if evidence is None else (evidence + 1) / 2
    colours = palette(shades, bytes=True)[:, :3].tolist()
    canvas = ImageDraw.Draw(coloured)
    for box, colour in zip(boxes, colours, strict=True):
        canvas.rectangle(box, fill=tuple(colour))
    return Image.blend(image, coloured, OPACITY if tiles.backdrop else 1)


def _panels(tiles: TileMap, count: int, inches: float) -> tuple[Figure, list[Axes]]:
    _, _, width, height = tiles.extent
    columns = min(count, PANELS_IN_A_ROW)
    rows = math.ceil(count / PANELS_IN_A_ROW)
    panel_height = inches * float(np.clip(height / width, 0.45, 1.5))
    figure = Figure(figsize=(columns * inches + 1, rows * panel_height + 0.6), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _draw_values(
    axes: Axes, tiles: TileMap, values: np.ndarray, colours: str, limits: tuple[float, float]
) -> ScalarMappable:
    """Draw the slide with a value for each tile, as squares or, where tiles overlap, as one smooth picture."""
    if not tiles.overlap:
        squares = _draw_tiles(axes, tiles)
        squares.set(array=values, cmap=colours, clim=limits)
        return squares
    picture, (x, y, width, height) = tiles.blended(values)
    opacity = OPACITY if tiles.backdrop else 1
    drawn = axes.imshow(picture, colours, clim=limits, alpha=opacity, extent=(x, x + width, y + height, y), zorder=1)
    _draw_slide(axes, tiles, regions=None)
    return drawn


def _draw_tiles(axes: Axes, tiles: TileMap, rows: np.ndarray | slice = slice(None)) -> PolyCollection:
    """Draw the slide with these of its tiles, coloured by attention, and return the squares."""
    _draw_slide(axes, tiles, regions=None)
    corners = tiles.coords[rows, None] + UNIT_SQUARE[:4] * tiles.footprint
    squares = PolyCollection(list(corners), array=tiles.ranks[rows], cmap=ATTENTION_COLOURS, clim=(0, 100))
    squares.set(alpha=OPACITY if tiles.backdrop else 1, antialiased=False, linewidth=0)
    axes.add_collection(squares, autolim=False)
    return squares


def _draw_slide(axes: Axes, tiles: TileMap, regions: shapely.Geometry | None) -> None:
    x, y, width, height = tiles.extent
    if tiles.backdrop:
        axes.imshow(tiles.backdrop.pixels, extent=(x, x + width, y + height, y))
    for ring in shapely.get_rings(shapely.get_parts(regions)):
        axes.plot(*shapely.get_coordinates(ring).T, color="#00c853", linewidth=1.5)
    axes.set(xlim=(x, x + width), ylim=(y + height, y), xticks=[], yticks=[], aspect="equal")

    pixels, label = scale_bar(width, tiles.slide_mpp)
    font = FontProperties(size=9)
    bar = AnchoredSizeBar(
        axes.transData, pixels, label, "lower left", size_vertical=height / 150, fontproperties=font, pad=0.3, sep=3
    )
    axes.add_artist(bar)


def scale_bar(width: float, mpp: float | None) -> tuple[float, str]:
    """Return a bar's length in level-0 pixels, and its label: a round length of up to a fifth of `width`."""
    limit = width * (mpp or 1) / 5
    decade = 10.0 ** math.floor(math.log10(limit))
    length = max(step * decade for step in (1, 2, 5) if step * decade <= limit * 1.001)
    if not mpp:
        return length, f"{length:g} px"
    return length / mpp, f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
