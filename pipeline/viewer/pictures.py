"""Pixels: Deep Zoom tiles, single tiles and previews. Only a slide's own pyramid is read, never its label or macro."""

import io
import threading
from collections import OrderedDict

import numpy as np
import simplejpeg
from PIL import Image

from wsi_pipeline.inputs.scenes import slide_at
from wsi_pipeline.inputs.whereabouts import Whereabouts
from wsi_pipeline.stages.slides.deepzoom import DeepZoom, read_square
from wsi_pipeline.stages.slides.location import Location
from wsi_pipeline.stages.slides.opening import open_slide
from wsi_pipeline.viewer.results import Selection, Unknown
from wsi_pipeline.viewer.slide import SlideResults

OPEN_SLIDES = 3
QUALITY, THUMBNAIL, SQUARE = 88, 192, 256
REMEDY = "To zoom in, start `wsi-pipeline view` again with --slides FOLDER."


class Pictures:
    def __init__(self, whereabouts: Whereabouts) -> None:
        self._whereabouts, self._lock = whereabouts, threading.Lock()
        self._open: OrderedDict[tuple[str, int], tuple[Selection, DeepZoom]] = OrderedDict()

    def file(self, selection: Selection, slide: SlideResults) -> Location:
        """Return the slide's file, or say why there is none."""
        if not slide.scan and not slide.scene:
            raise Unknown("No job has finished reading this slide.")
        if not slide.scan and slide.scene and not slide.scene.in_slide_pixels:
            raise Unknown("These features' positions are not in the slide's pixels. Import them with --slide-mpp.")
        expected = slide.scan.fingerprint if slide.scan else None
        where = self._whereabouts.find(slide.id, expected, selection.roster.paths)
        if found := slide_at(where, expected):
            return found
        if not expected:
            raise Unknown(f"These features were imported, so the slide's file is not known. {REMEDY}")
        fate = "has been replaced by another" if slide_at(where, None) else "is no longer where a job last saw it"
        raise Unknown(f"The slide's file {fate}. {REMEDY}")

    def zoom(self, selection: Selection, name: str) -> DeepZoom:
        """Return one of the few slides that are kept open."""
        key = name, id(selection)
        with self._lock:
            if key not in self._open:
                self._open[key] = selection, DeepZoom(open_slide(self.file(selection, selection.slide(name))))
            self._open.move_to_end(key)
            if len(self._open) > OPEN_SLIDES:
                self._open.popitem(last=False)
            return self._open[key][1]

    def square(self, selection: Selection, name: str, row: int) -> bytes:
        """Return one tile of the grid. Another slide is opened just for it, and displaces none that is being viewed."""
        slide = selection.slide(name)
        if not slide.grid or row >= len(slide.grid[0]):
            raise Unknown(f"{name} has no tile {row}.")
        (x, y), side = slide.grid[0][row].tolist(), slide.grid[1]
        if kept := self._open.get((name, id(selection))):
            return jpeg(read_square(kept[1].slide, x, y, side, SQUARE))
        with open_slide(self.file(selection, slide)) as opened:
            return jpeg(read_square(opened, x, y, side, SQUARE))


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
