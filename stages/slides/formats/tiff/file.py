"""The structure of a TIFF file: parsing it, where a page's stored tiles lie, and whether the file is whole."""

import logging
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import tifffile

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.stored_image import Grid
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile, Span
from wsi_pipeline.stages.slides.slide import DamagedPixels, Level

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
ESSENTIAL_TAGS = (270, 273, 279, 324, 325, 330, 347)  # the description, the places of tiles and levels, JPEG's tables
SAMPLED_TILES = 4

Page = tifffile.TiffPage | tifffile.TiffFrame

# tifffile logs damage and carries on. What matters of that is checked here, and reaches the user as a SlideError.
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


class StoredPage(NamedTuple):
    """A page, and the file from which its tiles are read."""

    page: tifffile.TiffPage
    file: ByteFile


@dataclass(frozen=True)
class TiffLayout(Grid):
    """Where a page's stored tiles lie, in the picture and in the file. A tile of size 0 was never stored."""

    offsets: Sequence[int]
    sizes: Sequence[int]

    @classmethod
    def of(cls, page: Page) -> Self:
        key = page.keyframe
        assert key is not None
        layout = cls(
            width=key.imagewidth,
            height=key.imagelength,
            tile_width=key.tilewidth if key.is_tiled else key.imagewidth,
            tile_height=key.tilelength if key.is_tiled else min(key.rowsperstrip or key.imagelength, key.imagelength),
            offsets=page.dataoffsets,
            sizes=page.databytecounts,
        )
        needed = layout.count * key.shaped[0]  # Each colour may have a plane of tiles to itself.
        if min(len(layout.offsets), len(layout.sizes)) < needed:
            raise SlideError(
                f"the file declares a size of {layout.width} × {layout.height} pixels, which takes {needed} stored "
                f"tiles, but lists {len(layout.offsets)}. Its header is damaged: export or copy the slide again."
            )
        return layout

    def span(self, index: int) -> Span:
        return Span(self.offsets[index], self.sizes[index])

    def read(self, file: ByteFile, index: int) -> bytes:
        """Return a stored tile's bytes."""
        data = file.read(self.offsets[index], self.sizes[index])
        if len(data) < self.sizes[index]:
            raise DamagedPixels("the file is cut short")
        return data

    def sample_indices(self) -> list[int]:
        """Choose a few stored tiles, from the largest, which holds the most tissue, to the smallest, which is glass."""
        sizes = np.asarray(self.sizes[: self.count])
        by_size = np.argsort(sizes, kind="stable")[::-1][: np.count_nonzero(sizes)]
        ranks = np.linspace(0, len(by_size) - 1, min(SAMPLED_TILES, len(by_size))).astype(int)
        return by_size[ranks].tolist()


@contextmanager
def parse_tiff(file: ByteFile, name: str) -> Iterator[tifffile.TiffFile]:
    """Lend the parsed file. Its pages stay usable afterwards. Other files that its OME-XML names are never opened."""
    with file.stream() as stream:
        yield tifffile.TiffFile(stream, name=name, _multifile=False)


def find_page(tiff: tifffile.TiffFile, level: Level) -> tifffile.TiffPage | None:
    """Return the first page of a level's size."""
    pages = (series.keyframe for pyramid in tiff.series for series in pyramid.levels)
    return next((page for page in pages if (page.imagewidth, page.imagelength) == (level.width, level.height)), None)


def check_whole(tiff: tifffile.TiffFile, file: ByteFile) -> None:
    if is_cut_short(tiff, file):
        raise SlideError("the file is damaged: it is cut short. Let its copy finish, or copy it again.")


def is_cut_short(tiff: tifffile.TiffFile, file: ByteFile) -> bool:
    """Tell whether any image lies beyond the end of the file. tifffile would pass over it."""
    header_bytes = 8 if tiff.is_bigtiff else 4
    (first,) = struct.unpack(tiff.tiff.offsetformat, file.read(header_bytes, tiff.tiff.offsetsize))
    if _directories_are_cut_short(tiff, first):
        return True
    for page in tiff.pages:
        levels = page.subifds or ()
        if any(_directories_are_cut_short(tiff, offset) for offset in levels):
            return True
        for part in [page, *(page.aspage().pages or ())] if levels else [page]:
            ends = (offset + size for offset, size in zip(part.dataoffsets, part.databytecounts, strict=False) if size)
            if max(ends, default=0) > file.size:
                return True
    return False


def _directories_are_cut_short(tiff: tifffile.TiffFile, offset: int) -> bool:
    """Follow a chain of image directories, and tell whether one, or a value that it needs, is beyond the end."""
    layout = tiff.tiff
    stream = tiff.filehandle
    seen = set()
    while offset and offset not in seen:
        seen.add(offset)
        if offset + layout.tagnosize > stream.size:
            return True
        stream.seek(offset)
        (tags,) = struct.unpack(layout.tagnoformat, stream.read(layout.tagnosize))
        if stream.tell() + tags * layout.tagsize + layout.offsetsize > stream.size:
            return True
        for _ in range(tags):
            code, kind, count, value = struct.unpack(layout.tagheaderformat, stream.read(layout.tagsize))
            size = count * struct.calcsize(tifffile.TIFF.DATA_FORMATS.get(kind, "1B"))
            start = int.from_bytes(value, "little" if tiff.byteorder == "<" else "big")
            if code in ESSENTIAL_TAGS and size > len(value) and start + size > stream.size:
                return True
        (offset,) = struct.unpack(layout.offsetformat, stream.read(layout.offsetsize))
    return False
