"""Pixels: Deep Zoom tiles, single tiles and previews. Only a slide's own pyramid is read, never its label or macro."""

import io
import time
from contextlib import nullcontext
from functools import lru_cache
from weakref import WeakValueDictionary

import numpy as np
import simplejpeg
from PIL import Image

from wsi_pipeline.reports.maps.scenes import slide_at
from wsi_pipeline.reports.maps.whereabouts import Whereabouts
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.reading.deepzoom import DeepZoom, read_square
from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.viewer.results import Selection, Unknown
from wsi_pipeline.viewer.slide import SlideResults

OPEN_SLIDES, TRUSTED_SECONDS = 3, 30
QUALITY, THUMBNAIL, SQUARE = 88, 192, 256
REMEDY = "To zoom in, start the viewer again with --slides FOLDER."


class Pictures:
    """`zoom(selection, name)` keeps the last few slides open."""

    def __init__(self, whereabouts: Whereabouts) -> None:
        self._whereabouts, self._open = whereabouts, WeakValueDictionary[tuple[Selection, str], DeepZoom]()
        self.zoom, self._checked = lru_cache(OPEN_SLIDES)(self._zoom), lru_cache(64)(self._file)

    def file(self, selection: Selection, name: str) -> Location:
        """Return the slide's file, or raise why there is none. In object storage, each check takes many requests."""
        return self._checked(selection, name, time.monotonic() // TRUSTED_SECONDS)

    def square(self, selection: Selection, name: str, tile: int) -> bytes:
        """Return one tile of the grid. Another slide is opened just for it, and displaces none that is being viewed."""
        if not (grid := selection.slide(name).grid) or tile >= len(grid[0]):
            raise Unknown(f"{name} has no tile {tile}.")
        kept, (x, y) = self._open.get((selection, name)), grid[0][tile].tolist()
        with nullcontext(kept.slide) if kept else open_slide(self.file(selection, name)) as slide:
            return jpeg(read_square(slide, x, y, grid[1], SQUARE))

    def _zoom(self, selection: Selection, name: str) -> DeepZoom:
        self._open[selection, name] = zoom = DeepZoom(open_slide(self.file(selection, name)))
        return zoom

    def _file(self, selection: Selection, name: str, period: float) -> Location:
        slide = selection.slide(name)
        if not slide.scan and not slide.scene:
            raise Unknown("No job has been able to read this slide yet.")
        if not slide.scan and slide.scene and not slide.scene.in_slide_pixels:
            raise Unknown("These features' positions are not in the slide's pixels. Import them with --slide-mpp.")
        expected = slide.scan.fingerprint if slide.scan else None
        where = self._whereabouts.find(name, expected, selection.roster.paths)
        if found := slide_at(where, expected):
            return found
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
    picture.thumbnail((THUMBNAIL, THUMBNAIL))
    return jpeg(np.asarray(picture.convert("RGB")))
