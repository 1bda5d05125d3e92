"""Scanners' own formats, through OpenSlide."""

import errno
import re
import threading
from pathlib import Path

import cv2
import numpy as np
import openslide
from PIL import Image

from wsi_pipeline.stages.slides.formats.tiff.file import StoredPage, find_page, parse_tiff
from wsi_pipeline.stages.slides.remote.byte_files import open_bytes
from wsi_pipeline.stages.slides.remote.retrying import read_through, with_retries
from wsi_pipeline.stages.slides.slide import DamagedPixels, Level, Region, Slide, positive, stated_mpp

CACHE_BYTES = 128 << 20
PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff")  # Each of their levels is one page, shown as it is stored.


class OpenSlideReader(Slide):
    """A slide on a disk. One failed read spoils an OpenSlide handle for good, so each thread has its own."""

    reader = "openslide"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = path
        self._handles: dict[int, openslide.OpenSlide] = {}
        self._cache = openslide.OpenSlideCache(CACHE_BYTES)
        self._known_damage: set[str] = set()
        self._pages: dict[int, StoredPage | None] = {}
        handle = self._handle()
        sizes = zip(handle.level_dimensions, handle.level_downsamples, strict=True)
        self.levels = [Level(width, height, downsample) for (width, height), downsample in sizes]
        properties = {key.removeprefix("openslide."): value for key, value in handle.properties.items()}
        self._vendor = properties["vendor"]
        self.mpp = stated_mpp(properties.get("mpp-x"), properties.get("mpp-y"))
        self.objective = positive(properties.get("objective-power"))
        self.bounds = Region(
            x=int(properties.get("bounds-x") or 0),
            y=int(properties.get("bounds-y") or 0),
            width=int(properties.get("bounds-width") or self.levels[0].width),
            height=int(properties.get("bounds-height") or self.levels[0].height),
        )
        self.background = tuple(bytes.fromhex(properties.get("background-color") or "ffffff"))

    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        scale = self.levels[level].downsample
        corner = (round(x * scale), round(y * scale))
        picture = with_retries(lambda: self._read_rgba(corner, level, (width, height)))
        pixels = np.asarray(picture)
        if cv2.extractChannel(pixels, 3).min() < 255:
            background = Image.new("RGBA", picture.size, (*self.background, 255))
            pixels = np.asarray(Image.alpha_composite(background, picture))
        return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)

    def icc_profile(self) -> bytes | None:
        return self._read_rgba((0, 0), 0, (0, 0)).info.get("icc_profile")

    def stored_page(self, level: int) -> StoredPage | None:
        if self._vendor not in PLAIN_TIFF_VENDORS:
            return None
        if level not in self._pages:
            file = self.resources.enter_context(open_bytes(self._file))
            with parse_tiff(file, self._file.name) as tiff:
                page = find_page(tiff, self.levels[level])
            self._pages[level] = None if page is None else StoredPage(page, file)
        return self._pages[level]

    def close(self) -> None:
        while self._handles:
            _, handle = self._handles.popitem()
            handle.close()
        super().close()

    def _read_rgba(self, corner: tuple[int, int], level: int, size: tuple[int, int]) -> Image.Image:
        """OpenSlide reports a failing disk just as it does bad data. Damage is what fails while the files read."""
        files_read = False
        while True:
            try:
                return self._handle().read_region(corner, level, size)
            except openslide.OpenSlideError as error:
                spoilt = self._handles.pop(threading.get_ident(), None)
                if not spoilt:
                    raise OSError(errno.EIO, f"it no longer opens: {error}") from error
                spoilt.close()
                kind = re.sub(r"0x\w+|\d+", "", str(error))
                if files_read or kind in self._known_damage:
                    self._known_damage.add(kind)
                    raise DamagedPixels(str(error)) from error
            read_through(self._all_files())
            files_read = True

    def _all_files(self) -> set[Path]:
        others = {"dicom": self._file.parent.glob("*.[dD][cC][mM]"), "mirax": self._file.with_suffix("").glob("*.dat")}
        return {self._file, *others.get(self._vendor, ())}

    def _handle(self) -> openslide.OpenSlide:
        thread = threading.get_ident()
        if thread not in self._handles:
            self._handles[thread] = openslide.OpenSlide(self._file)
            self._handles[thread].set_cache(self._cache)
        return self._handles[thread]
