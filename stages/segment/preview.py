"""A small picture of a slide with its outlines."""

import cv2
import numpy as np
from numpy.typing import NDArray
from shapely import MultiPolygon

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
    """Return a JPEG of the whole overview, at most `longest` pixels a side: tissue in green, holes in blue.

    `scale` and `origin` place the overview on the slide, as in `trace`.
    """
    full = np.array(overview.shape[1::-1])
    size = np.maximum(1, np.rint(full * min(1, longest / full.max()))).astype(int)
    picture = cv2.cvtColor(cv2.resize(overview, size.tolist(), interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2BGR)
    shells = [piece.exterior for piece in outlines.geoms]
    holes = [hole for piece in outlines.geoms for hole in piece.interiors]
    for rings, colour in ((holes, HOLE_BGR), (shells, OUTLINE_BGR)):
        # Clipping keeps an outline that runs along the picture's edge visible.
        centres = [np.clip((np.array(ring.coords) - origin) / scale * size / full - 0.5, 0, size - 1) for ring in rings]
        lines = [np.rint(points * 2**SUBPIXEL_BITS).astype(np.int32) for points in centres]
        cv2.polylines(picture, lines, True, colour, 1, cv2.LINE_AA, SUBPIXEL_BITS)
    # Chroma subsampling would wash out lines one pixel wide.
    options = [cv2.IMWRITE_JPEG_QUALITY, 85, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    return cv2.imencode(".jpg", picture, options)[1].tobytes()
