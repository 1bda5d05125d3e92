"""PNG and JPEG pictures. Their dots per inch are a printer's, so the user gives the resolution."""

from pathlib import Path

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.grid import Grid
from wsi_pipeline.stages.slides.formats.mosaic import Mosaic
from wsi_pipeline.stages.slides.formats.stored_image import Layer, StoredImage
from wsi_pipeline.stages.slides.slide import not_brightfield, not_one_plane


class PictureReader(Mosaic):
    reader = "pillow"

    def __init__(self, path: Path, png: bool) -> None:
        super().__init__(path)
        # Not Image.open, whose limit on pixels is not ours.
        with (PngImagePlugin.PngImageFile if png else JpegImagePlugin.JpegImageFile)(path) as picture:
            if picture.mode == "CMYK":
                raise SlideError("it is stored as CMYK. Export it as 8-bit RGB.")
            if picture.mode not in ("RGB", "RGBA", "P"):
                raise not_brightfield(1, f"{picture.format} mode {picture.mode}")
            if getattr(picture, "n_frames", 1) > 1:
                raise not_one_plane("TYX")
            layer = Layer(Grid(*picture.size, *picture.size), lambda _: np.asarray(_on_white(picture)))
            self.show([StoredImage(1, "", *picture.size, None, lambda: [layer])])
            self.read(0, 0, 0, 1, 1)  # It is one stored tile, decoded now and kept.


def _on_white(picture: Image.Image) -> Image.Image:
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    white, picture = Image.new("RGB", picture.size, "white"), picture.convert("RGBA")
    white.paste(picture, mask=picture)
    return white
