"""Zeiss CZI through Zeiss's own library, which draws every scene where it lies on the glass."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.remote.retrying import patiently, read_through
from wsi_pipeline.stages.slides.slide import DamagedPixels, Level, Slide, not_brightfield, not_one_plane, stated_mpp

STEP, SMALLEST_SIDE = 4, 512


class CziReader(Slide):
    reader = "pylibCZIrw"

    def __init__(self, path: Path) -> None:
        try:
            from pylibCZIrw import czi
        except ImportError:
            raise SlideError("this CZI file needs an extra package: pip install 'wsi-pipeline[czi]'") from None
        super().__init__(path)
        self._file, self._proven_damage = path, set[str]()
        with self.opening():
            self._czi = self.closing.enter_context(czi.open_czi(str(path)))
            sizes = {axis: stop - start for axis, (start, stop) in self._czi.total_bounding_box_no_pyramid.items()}
            kinds, width, height = list(self._czi.pixel_types.values()), sizes.pop("X"), sizes.pop("Y")
            if kinds != ["Bgr24"]:
                raise not_brightfield(len(kinds), kinds[0])
            if stacked := [axis for axis, size in sizes.items() if size > 1]:
                raise not_one_plane("".join(stacked) + "YX")
            self._left, self._top = self._czi.total_bounding_rectangle_no_pyramid[:2]
            steps = [STEP**n for n in range(8) if not n or max(width, height) >= STEP**n * SMALLEST_SIDE]
            self.levels = [Level(-(-width // by), -(-height // by), float(by)) for by in steps]
            self.bounds, facts = (0, 0, width, height), ElementTree.fromstring(self._czi.raw_metadata)
            metres = (facts.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value") for axis in "XY")
            self.mpp = stated_mpp(*(float(each or 0) * 1e6 for each in metres))

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        by = int(self.levels[level].downsample)
        region = (self._left + x * by, self._top + y * by, width * by, height * by)
        return np.ascontiguousarray(patiently(lambda: self._region(region, by))[..., ::-1])

    def _region(self, region: tuple[int, int, int, int], by: int) -> np.ndarray:
        """Damage is what fails again after the whole file has read."""
        file_read = False
        while True:
            try:
                return self._czi.read(roi=region, zoom=1 / by, background_pixel=(1, 1, 1))
            except RuntimeError as error:
                kind = re.sub(r"\d+", "", str(error))
                if file_read or kind in self._proven_damage:
                    self._proven_damage.add(kind)
                    raise DamagedPixels(str(error)) from error
            read_through([self._file])
            file_read = True
