"""Slides through OpenSlide."""

import errno
import re
import threading
from pathlib import Path

import cv2
import numpy as np
import openslide
import tifffile
from PIL import Image

from wsi_pipeline.stages.slides.formats.tiff_layout import find_page, parsing
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile, open_bytes
from wsi_pipeline.stages.slides.remote.retrying import patiently, read_through
from wsi_pipeline.stages.slides.slide import DamagedPixels, Level, Slide, positive, stated_mpp

CACHE_BYTES = 128 << 20


class OpenSlideReader(Slide):
    reader = "openslide"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = path
        # One failed read spoils a handle for good. With a handle each, a thread's damage stays its own.
        self._handles: dict[int, openslide.OpenSlide] = {}
        self._cache = openslide.OpenSlideCache(CACHE_BYTES)
        self._proven_damage: set[str] = set()
        self._pages: dict[int, tuple[tifffile.TiffPage, ByteFile] | None] = {}
        handle = self._handle()
        sizes = zip(handle.level_dimensions, handle.level_downsamples, strict=True)
        self.levels = [Level(width, height, downsample) for (width, height), downsample in sizes]
        facts = {key.removeprefix("openslide."): value for key, value in handle.properties.items()}
        self.mpp = stated_mpp(facts.get("mpp-x"), facts.get("mpp-y"))
        self.objective, self._vendor = positive(facts.get("objective-power")), facts["vendor"]
        whole = {"x": 0, "y": 0, "width": self.levels[0].width, "height": self.levels[0].height}
        x, y, width, height = (int(facts.get(f"bounds-{part}") or default) for part, default in whole.items())
        self.bounds = (x, y, width, height)
        self.background = tuple(bytes.fromhex(facts.get("background-color") or "ffffff"))

    def stored_page(self, level: int) -> tuple[tifffile.TiffPage, ByteFile] | None:
        if self._vendor not in ("aperio", "generic-tiff"):
            return None
        if level not in self._pages:
            file = self.closing.enter_context(open_bytes(self._file))
            with parsing(file, self._file.name) as tiff:
                page = find_page(tiff, self.levels[level])
            self._pages[level] = None if page is None else (page, file)
        return self._pages[level]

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
        super().close()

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
        others = {"dicom": self._file.parent.glob("*.[dD][cC][mM]"), "mirax": self._file.with_suffix("").glob("*.dat")}
        read_through({self._file, *others.get(self._vendor, ())})

    def _handle(self) -> openslide.OpenSlide:
        thread = threading.get_ident()
        if thread not in self._handles:
            self._handles[thread] = openslide.OpenSlide(self._file)
            self._handles[thread].set_cache(self._cache)
        return self._handles[thread]
