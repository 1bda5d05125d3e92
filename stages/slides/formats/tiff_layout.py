"""Where a TIFF page's stored tiles lie, in the picture and in the file."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import tifffile

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.grid import Grid
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile
from wsi_pipeline.stages.slides.slide import Level

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# tifffile logs about the same damage that reaches the user as a SlideError.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class TiffLayout(Grid):
    offsets: Sequence[int]
    sizes: Sequence[int]

    @classmethod
    def of(cls, page: tifffile.TiffPage | tifffile.TiffFrame) -> "TiffLayout":
        key = page.keyframe
        assert key is not None
        width, height = key.imagewidth, key.imagelength
        tile = (key.tilewidth, key.tilelength) if key.is_tiled else (width, min(key.rowsperstrip or height, height))
        layout = cls(width, height, *tile, page.dataoffsets, page.databytecounts)
        needed = layout.count * key.shaped[0]
        if min(len(layout.offsets), len(layout.sizes)) < needed:
            raise SlideError(
                f"the file declares a size of {width} × {height} pixels, which takes {needed} stored tiles, but lists "
                f"{len(layout.offsets)}. Its header is damaged: export or copy the slide again."
            )
        return layout


@contextmanager
def parsing(file: ByteFile, name: str) -> Iterator[tifffile.TiffFile]:
    """Lend the parsed file. Its pages stay usable afterwards. Other files that its OME-XML names are never opened."""
    with file.stream() as stream:
        yield tifffile.TiffFile(stream, name=name, _multifile=False)


def find_page(tiff: tifffile.TiffFile, level: Level) -> tifffile.TiffPage | None:
    """Return the first page of a level's size."""
    pages = chain.from_iterable((series.keyframe for series in pyramid.levels) for pyramid in tiff.series)
    return next((page for page in pages if (page.imagewidth, page.imagelength) == (level.width, level.height)), None)
