"""PNG and JPEG pictures, through Pillow."""

from pathlib import Path

import numpy as np
from PIL import Image, JpegImagePlugin, PngImagePlugin

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.mosaic import Mosaic
from wsi_pipeline.stages.slides.formats.stored_image import Grid, Layer, StoredImage
from wsi_pipeline.stages.slides.geometry import is_plausible, microns_per
from wsi_pipeline.stages.slides.slide import Mpp, not_brightfield, not_one_plane, positive, stated_mpp

# A region that OpenSlide saved carries the scanner's colour profile, of 13 MB for a GT 450. Pillow's limit is 1 MB.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 64 << 20)


class PictureReader(Mosaic):
    """A picture, as a slide with one stored tile."""

    reader = "pillow"

    def __init__(self, path: Path, is_png: bool) -> None:
        super().__init__(path)
        # Not Image.open, whose limit on pixels is not ours.
        open_picture = PngImagePlugin.PngImageFile if is_png else JpegImagePlugin.JpegImageFile
        with open_picture(path) as picture:
            if picture.mode == "CMYK":
                raise SlideError("it is stored as CMYK. Export it as 8-bit RGB.")
            if picture.mode not in ("RGB", "RGBA", "P"):
                raise not_brightfield(1, f"{picture.format} mode {picture.mode}")
            if getattr(picture, "n_frames", 1) > 1:
                raise not_one_plane("TYX")
            self._profile = picture.info.get("icc_profile")
            width, height = picture.size
            layer = Layer(Grid(width, height, width, height), lambda _: np.asarray(_on_white(picture)))
            self.place_images([StoredImage(1, "", width, height, _resolution(picture), layers=lambda: [layer])])
            self.read(0, 0, 0, 1, 1)  # The tile is decoded while the file is open, and stays in the cache.

    def icc_profile(self) -> bytes | None:
        return self._profile


def _resolution(picture: Image.Image) -> Mpp | None:
    """Return what the dots per inch give, if a scanner could have that. Usually they are a printer's 72 or 300."""
    dots = [positive(value) for value in picture.info.get("dpi", (0, 0))]
    mpp = stated_mpp(*(microns_per("inch") / value if value else None for value in dots))
    return mpp if mpp and is_plausible(mpp.x) else None


def _on_white(picture: Image.Image) -> Image.Image:
    if not picture.has_transparency_data:
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    with_alpha = picture.convert("RGBA")
    white = Image.new("RGB", picture.size, "white")
    white.paste(with_alpha, mask=with_alpha)
    return white
