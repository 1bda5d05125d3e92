"""The check of this machine's slide readers that `doctor` makes, on a file of one known colour."""

import tempfile
from pathlib import Path

import numpy as np

from wsi_pipeline.stages.common.errors import PipelineError
from wsi_pipeline.stages.slides.drawn import write_slide
from wsi_pipeline.stages.slides.formats.openslide_reader import OpenSlideReader
from wsi_pipeline.stages.slides.formats.tiff.reader import TiffReader
from wsi_pipeline.stages.slides.reading.direct import open_plane

COLOUR = (200, 120, 170)


def try_readers() -> None:
    """Raise an error if OpenSlide, tifffile or the direct read gives another colour."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "probe.svs")
        write_slide(path, np.full((512, 512, 3), COLOUR, np.uint8))
        for reader in (OpenSlideReader, TiffReader):
            with reader(path) as slide:
                plane = open_plane(slide, level=0, reduction=2)
                pixels = [slide.read(0, 0, 0, 64, 64), plane.read(0, 0, 64, 64)]
            if plane.method != "direct" or not np.allclose(pixels, COLOUR, atol=4):
                raise PipelineError(f"{slide.reader} gives wrong pixels. Install wsi-pipeline in a new environment.")
