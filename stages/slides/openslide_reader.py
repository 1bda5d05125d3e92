"""Slides through OpenSlide."""

import errno
import re
import threading
from pathlib import Path

import cv2
import numpy as np
import openslide
from PIL import Image

from wsi_pipeline.stages.slides.retrying import patiently
from wsi_pipeline.stages.slides.slide import DamagedPixels, Slide

CACHE_BYTES = 128 << 20
READ_BYTES = 8 << 20


class OpenSlideReader(Slide):
    reader = "openslide"

    def __init__(self, path: Path) -> None:
        self.path = path
        # One failed read spoils a handle for good. With a handle each, a thread's damage stays its own.
        self._handles: dict[int, openslide.OpenSlide] = {}
        self._cache = openslide.OpenSlideCache(CACHE_BYTES)
        self._proven_damage: set[str] = set()
        handle = self._handle()
        super().__init__(path, handle)
        self._vendor = handle.properties["openslide.vendor"]
        self.is_plain_tiff = self._vendor in ("aperio", "generic-tiff")

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        scale = self.levels[level].downsample
        region = patiently(lambda: self._region((round(x * scale), round(y * scale)), level, (width, height)))
        pixels = np.asarray(region)
        if cv2.extractChannel(pixels, 3).min() < 255:
            pixels = np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, (*self.background, 255)), region))
        return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].close()

    def _region(self, corner: tuple[int, int], level: int, size: tuple[int, int]) -> Image.Image:
        """OpenSlide reports a failing disk just as it does bad data. Damage is what fails while the files read."""
        files_read = False
        while True:
            try:
                return self._handle().read_region(corner, level, size)
            except openslide.OpenSlideError as error:
                if not (spoilt := self._handles.pop(threading.get_ident(), None)):
                    raise OSError(errno.EIO, f"it no longer opens: {error}") from error
                spoilt.close()
                kind = re.sub(r"0x\w+|\d+", "", str(error))
                if files_read or kind in self._proven_damage:
                    self._proven_damage.add(kind)
                    raise DamagedPixels(str(error)) from error
            self._read_through()
            files_read = True

    def _read_through(self) -> None:
        others = {"dicom": self.path.parent.glob("*.[dD][cC][mM]"), "mirax": self.path.with_suffix("").glob("*.dat")}
        for path in {self.path, *others.get(self._vendor, ())}:
            with path.open("rb", buffering=0) as file:
                while file.read(READ_BYTES):
                    pass

    def _handle(self) -> openslide.OpenSlide:
        thread = threading.get_ident()
        if thread not in self._handles:
            self._handles[thread] = openslide.OpenSlide(self.path)
            self._handles[thread].set_cache(self._cache)
        return self._handles[thread]
