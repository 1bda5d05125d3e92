"""Marking tiles on a slide's preview, to show which ones are left out or blurred."""

import io

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

SHADE = (30, 30, 30, 150)  # red, green, blue and opacity


def mark_tiles(
    preview: bytes,
    extent: tuple[float, float, float, float],
    coords: ArrayLike,
    footprint: int,
    shade: tuple[int, int, int, int] = SHADE,
    longest: int | None = None,
) -> bytes:
    """Return a JPEG of the preview in which some tiles are shaded.

    Args:
        preview: The picture's file.
        extent: The x, y, width and height of what it shows, in level-0 pixels.
        coords: The top-left corners of the tiles to shade.
        footprint: The side of a tile.
        shade: Their colour.
        longest: The most pixels that either side of the JPEG may have.
    """
    picture = Image.open(io.BytesIO(preview)).convert("RGBA")
    if longest:
        picture.thumbnail((longest, longest))
    scale = np.divide(picture.size, extent[2:])
    shading = Image.new("RGBA", picture.size)
    draw = ImageDraw.Draw(shading)
    for corner in np.reshape(coords, (-1, 2)) - np.array(extent[:2]):
        draw.rectangle([*(corner * scale), *((corner + footprint) * scale)], fill=shade)
    marked = io.BytesIO()
    Image.alpha_composite(picture, shading).convert("RGB").save(marked, "JPEG", quality=85, subsampling=0)
    return marked.getvalue()
