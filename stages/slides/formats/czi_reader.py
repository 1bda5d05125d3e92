"""Zeiss CZI through Zeiss's own library, which draws every scene where it lies on the glass."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.common.extras import needs_extra
from wsi_pipeline.stages.slides.remote.retrying import read_through, with_retries
from wsi_pipeline.stages.slides.slide import (
    DamagedPixels,
    Level,
    Region,
    Slide,
    not_brightfield,
    not_one_plane,
    stated_mpp,
)

LEVEL_STEP = 4
SMALLEST_LEVEL_SIDE = 512


class CziReader(Slide):
    """A CZI file. The library reads at any zoom, so the levels are made up."""

    reader = "pylibCZIrw"

    def __init__(self, path: Path) -> None:
        with needs_extra("czi", "This CZI file", SlideError):
            from pylibCZIrw import czi
        super().__init__(path)
        self._file = path
        self._known_damage: set[str] = set()
        with self.closed_on_error():
            self._czi = self.resources.enter_context(czi.open_czi(str(path)))
            sizes = {axis: stop - start for axis, (start, stop) in self._czi.total_bounding_box_no_pyramid.items()}
            width = sizes.pop("X")
            height = sizes.pop("Y")
            pixel_types = list(self._czi.pixel_types.values())
            if pixel_types != ["Bgr24"]:
                raise not_brightfield(len(pixel_types), pixel_types[0])
            stacked = "".join(axis for axis, size in sizes.items() if size > 1)
            if stacked:
                raise not_one_plane(stacked + "YX")
            self._on_glass = Region(*self._czi.total_bounding_rectangle_no_pyramid)
            self.bounds = Region(0, 0, width, height)
            self.levels = _levels(width, height)
            metadata = ElementTree.fromstring(self._czi.raw_metadata)
            metres = [metadata.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value") for axis in "XY"]
            self.mpp = stated_mpp(*(float(length or 0) * 1e6 for length in metres))

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        scale = int(self.levels[level].downsample)
        region = Region(self._on_glass.x + x * scale, self._on_glass.y + y * scale, width * scale, height * scale)
        bgr = with_retries(lambda: self._read_bgr(region, scale))
        return np.ascontiguousarray(bgr[..., ::-1])

    def _read_bgr(self, region: Region, scale: int) -> np.ndarray:
        """The library reports a failing disk just as it does bad data. Damage is what fails while the file reads."""
        file_reads = False
        while True:
            try:
                return self._czi.read(roi=tuple(region), zoom=1 / scale, background_pixel=(1, 1, 1))
            except RuntimeError as error:
                kind = re.sub(r"\d+", "", str(error))
                if file_reads or kind in self._known_damage:
                    self._known_damage.add(kind)
                    raise DamagedPixels(str(error)) from error
            read_through([self._file])
            file_reads = True


def _levels(width: int, height: int) -> list[Level]:
    levels = [Level(width, height, 1.0)]
    scale = LEVEL_STEP
    while max(width, height) >= scale * SMALLEST_LEVEL_SIDE:
        levels.append(Level(math.ceil(width / scale), math.ceil(height / scale), float(scale)))
        scale *= LEVEL_STEP
    return levels
