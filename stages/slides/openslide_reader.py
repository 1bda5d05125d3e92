"""Slides through OpenSlide."""

import threading
from pathlib import Path

import cv2
import numpy as np
import openslide
from PIL import Image

from wsi_pipeline.stages.slides.slide import DamagedPixels, Slide

CACHE_BYTES = 128 << 20


class OpenSlideReader(Slide):
    reader = "openslide"

    def __init__(self, path: Path) -> None:
        self.path = path
        # One failed read spoils a handle for good. With a handle each, a thread's damage stays its own.
        self._handles: dict[int, openslide.OpenSlide] = {}
        self._cache = openslide.OpenSlideCache(CACHE_BYTES)
        handle = self._handle()
        super().__init__(path, handle)
        self.is_plain_tiff = handle.properties["openslide.vendor"] in ("aperio", "generic-tiff")

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        scale = self.levels[level].downsample
        handle = self._handle()
        try:
            region = handle.read_region((round(x * scale), round(y * scale)), level, (width, height))
        except openslide.OpenSlideError as error:
            self._handles.pop(threading.get_ident()).close()
            raise DamagedPixels(str(error)) from error
        pixels = np.asarray(region)
        if cv2.extractChannel(pixels, 3).min() < 255:
            pixels = np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, (*self.background, 255)), region))
        return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].close()

    def _handle(self) -> openslide.OpenSlide:
        thread = threading.get_ident()
        if thread not in self._handles:
            self._handles[thread] = openslide.OpenSlide(self.path)
            self._handles[thread].set_cache(self._cache)
        return self._handles[thread]
