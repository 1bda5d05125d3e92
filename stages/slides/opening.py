"""Choosing a reader by what opens the file, whatever it is called."""

import logging
from pathlib import Path

import openslide

from wsi_pipeline.stages.errors import SlideError
from wsi_pipeline.stages.slides.geometry import check_size
from wsi_pipeline.stages.slides.openslide_reader import OpenSlideReader
from wsi_pipeline.stages.slides.retrying import is_passing, patiently
from wsi_pipeline.stages.slides.slide import Slide

# tifffile logs about the same damage that reaches the user as a SlideError.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


def open_slide(path: Path) -> Slide:
    """Open a slide file, or any one file of a DICOM series."""
    return patiently(lambda: _open(path))


def _open(path: Path) -> Slide:
    if not path.stat().st_size:
        raise SlideError("the file is empty. Copy it again.")
    vendor = openslide.OpenSlide.detect_format(path)
    # OpenSlide takes an OME-TIFF for a generic one, and misses its pyramid and resolution.
    readers = (_open_tiff, OpenSlideReader) if vendor in (None, "generic-tiff") else (OpenSlideReader, _open_tiff)
    causes = []
    for reader in readers:
        try:
            slide = reader(path)
        except Exception as error:  # A damaged header can trip a parser in any way.
            if isinstance(error, SlideError | PermissionError) or is_passing(error):
                raise
            causes.append(str(error) or type(error).__name__)
        else:
            check_size(slide.levels[0].width, slide.levels[0].height)
            return slide
    if vendor == "dicom":
        raise SlideError(f"OpenSlide cannot read this DICOM series: {causes[0]}. Export the slide in another encoding.")
    raise SlideError(
        f"neither OpenSlide nor tiffslide can open it ({'; '.join(causes)}). "
        "It is cut short, damaged or in an unsupported format: copy it again, or convert it to OME-TIFF."
    )


def _open_tiff(path: Path) -> Slide:
    from wsi_pipeline.stages.slides.tiff_reader import TiffReader

    return TiffReader(path)
