"""Pixels: Deep Zoom tiles, single tiles and previews. Only a slide's own pyramid is read, never its label or macro."""

import io
import time
from functools import lru_cache
from weakref import WeakValueDictionary

import numpy as np
import simplejpeg
from PIL import Image

from wsi_pipeline.reports.maps.slide_pictures import SlideFinder
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.reading.deepzoom import DeepZoom, read_square
from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.viewer.results import Selection, Unknown
from wsi_pipeline.viewer.slide import SlideResults

OPEN_SLIDES = 3
TRUSTED_SECONDS = 30  # for which a file is not checked again. In object storage, each check takes many requests.
QUALITY = 88
THUMBNAIL_SIDE = 192
SQUARE_SIDE = 256
REMEDY = "To zoom in, start the viewer again with --slides FOLDER."


class Pictures:
    """Reads slides' files. `zoom(selection, name)` returns a slide's pyramid, and keeps the last few open."""

    def __init__(self, finder: SlideFinder) -> None:
        self._finder = finder
        self._open = WeakValueDictionary[tuple[Selection, str], DeepZoom]()
        self._file_in_period = lru_cache(64)(self._find_file)
        self.zoom = lru_cache(OPEN_SLIDES)(self._open_zoom)

    def file(self, selection: Selection, name: str) -> Location:
        """Return the slide's file, or raise an error that says why there is none."""
        return self._file_in_period(selection, name, time.monotonic() // TRUSTED_SECONDS)

    def square(self, selection: Selection, name: str, tile: int) -> bytes:
        """Return one tile of a bag. Another slide is opened just for it, and displaces none that is being viewed."""
        grid = selection.slide(name).tiles
        if not grid or tile >= len(grid.corners):
            raise Unknown(f"{name} has no tile {tile}.")
        x, y = grid.corners[tile].tolist()
        zoom = self._open.get((selection, name))
        if zoom:
            return jpeg(read_square(zoom.slide, x, y, grid.side, SQUARE_SIDE))
        with open_slide(self.file(selection, name)) as slide:
            return jpeg(read_square(slide, x, y, grid.side, SQUARE_SIDE))

    def _open_zoom(self, selection: Selection, name: str) -> DeepZoom:
        zoom = DeepZoom(open_slide(self.file(selection, name)))
        self._open[selection, name] = zoom
        return zoom

    def _find_file(self, selection: Selection, name: str, period: float) -> Location:
        """`period` is only there to make the cache's entries expire."""
        slide = selection.slide(name)
        if not slide.scan and not slide.store:
            raise Unknown("No job has been able to read this slide yet.")
        if not slide.is_in_slide_pixels:
            raise Unknown("These features' positions are not in the slide's pixels. Import them with --slide-mpp.")
        expected = slide.scan.fingerprint if slide.scan else None
        file = self._finder.find(name, expected, selection.last_seen)
        if file:
            return file
        if not expected:
            raise Unknown(f"These features were imported, so the slide's file is not known. {REMEDY}")
        raise Unknown(f"The slide's file has moved or changed since a job read it. {REMEDY}")


def jpeg(pixels: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), QUALITY, colorsubsampling="444")


def preview(slide: SlideResults) -> bytes:
    if not slide.tissue:
        raise Unknown(f"{slide.id} has no stored preview.")
    return slide.tissue.read(".jpg")


def thumbnail(slide: SlideResults) -> bytes:
    picture = Image.open(io.BytesIO(preview(slide)))
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return jpeg(np.asarray(picture.convert("RGB")))
