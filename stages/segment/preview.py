"""A small picture of a slide with its outlines."""

import cv2
import numpy as np
from numpy.typing import NDArray
from shapely import LinearRing, MultiPolygon

OUTLINE_BGR = (40, 190, 0)
HOLE_BGR = (255, 110, 0)
SUBPIXEL_BITS = 4


def draw_preview(
    overview: NDArray[np.uint8],
    outlines: MultiPolygon,
    scale: tuple[float, float],
    origin: tuple[float, float] = (0, 0),
    longest: int = 1024,
) -> bytes:
    """Return a JPEG of the whole overview, with tissue outlined in green and holes in blue.

    Args:
        overview: An RGB picture.
        outlines: The tissue, in level-0 pixels.
        scale: The width and height of an overview pixel, in level-0 pixels.
        origin: The overview's corner, in level-0 pixels.
        longest: The most pixels that either side of the JPEG may have.
    """
    full_size = np.array(overview.shape[1::-1])
    size = np.maximum(1, np.rint(full_size * min(1, longest / full_size.max()))).astype(int)
    picture = cv2.cvtColor(cv2.resize(overview, size.tolist(), interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2BGR)

    def line(ring: LinearRing) -> NDArray[np.int32]:
        points = (np.array(ring.coords) - origin) / scale * size / full_size - 0.5
        # Clipping keeps an outline that runs along the picture's edge visible.
        return np.rint(np.clip(points, 0, size - 1) * 2**SUBPIXEL_BITS).astype(np.int32)

    holes = [line(hole) for piece in outlines.geoms for hole in piece.interiors]
    shells = [line(piece.exterior) for piece in outlines.geoms]
    for lines, colour in ((holes, HOLE_BGR), (shells, OUTLINE_BGR)):
        cv2.polylines(picture, lines, isClosed=True, color=colour, lineType=cv2.LINE_AA, shift=SUBPIXEL_BITS)
    # Chroma subsampling would wash out lines one pixel wide.
    options = [cv2.IMWRITE_JPEG_QUALITY, 85, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    return cv2.imencode(".jpg", picture, options)[1].tobytes()
