"""DICOM series that OpenSlide refuses, such as those in YBR_FULL, through pydicom."""

from collections.abc import Sequence
from functools import partial
from typing import IO, Any

import numpy as np
import simplejpeg
from pydicom import encaps, uid
from pydicom.pixels import as_pixel_options, get_decoder

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.find.dicom_series import read_header
from wsi_pipeline.stages.slides.formats.codecs import ADOBE_RGB
from wsi_pipeline.stages.slides.formats.grid import Grid
from wsi_pipeline.stages.slides.formats.mosaic import Mosaic
from wsi_pipeline.stages.slides.formats.stored_image import Layer, StoredImage
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile, Span, open_bytes
from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.stages.slides.slide import DamagedPixels, not_brightfield, not_one_plane, stated_mpp

BEFORE_PIXELS, ELEMENT_BYTES, ITEM_BYTES = 0x7FE00009, 12, 8


class DicomReader(Mosaic):
    reader = "pydicom"

    def __init__(self, path: Location, series: Sequence[Location]) -> None:
        super().__init__(path)
        with self.opening():
            volumes = []
            for part in series:
                with (file := self.closing.enter_context(open_bytes(part))).stream() as stream:
                    header = read_header(stream, BEFORE_PIXELS)
                    if header.SOPClassUID != uid.VLWholeSlideMicroscopyImageStorage:
                        raise SlideError(f"it is not a slide, but DICOM of the kind {header.SOPClassUID.name!r}.")
                    if "VOLUME" in header.ImageType:
                        volumes.append((_layer(header, _frames(header, stream, file.size), file), header))
            if not volumes:
                raise SlideError("this DICOM series holds only labels and overviews. Copy the rest of its files.")
            volumes.sort(key=lambda volume: -volume[0].grid.width)
            layers, finest = [layer for layer, _ in volumes], volumes[0][1]
            if len({layer.grid.width for layer in layers}) < len(layers):
                raise SlideError("this DICOM series has several images of one size. Export the one that you want.")
            down, across = finest.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].get("PixelSpacing", (0, 0))
            mpp, grid = stated_mpp(across * 1000, down * 1000), layers[0].grid
            self.show([StoredImage(1, "", grid.width, grid.height, mpp, partial(list, layers))])


def _frames(header: Any, stream: IO[bytes], end: int) -> list[Span]:
    """Return where each frame lies in the file. The stream is at the pixels' element."""
    count, start = int(header.get("NumberOfFrames", 1)), stream.tell() + ELEMENT_BYTES
    if not header.file_meta.TransferSyntaxUID.is_encapsulated:
        size, start = header.Rows * header.Columns * 3, start - 4 * header.file_meta.TransferSyntaxUID.is_implicit_VR
        return [(start + frame * size, size) for frame in range(min(count, end // size))]
    stream.seek(start)
    encaps.parse_basic_offsets(stream)
    items = encaps.parse_fragments(stream)[1]
    if len(items) != count:
        cause = "is cut short. Copy it again" if len(items) < count else "splits its frames. Export it again"
        raise SlideError(f"a DICOM file with {count} frames in {len(items)} pieces {cause}.")
    stream.seek(items[-1] + 4)
    ends = [*items[1:], items[-1] + ITEM_BYTES + int.from_bytes(stream.read(4), "little")]
    return [(item + ITEM_BYTES, stop - item - ITEM_BYTES) for item, stop in zip(items, ends, strict=True)]


def _layer(header: Any, frames: list[Span], file: ByteFile) -> Layer:
    if (header.SamplesPerPixel, header.BitsAllocated) != (3, 8):
        raise not_brightfield(header.SamplesPerPixel, f"{header.BitsAllocated} bits")
    grid = Grid(header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows, header.Columns, header.Rows)
    places = _places(header, grid, len(frames))
    syntax, options = (
        header.file_meta.TransferSyntaxUID,
        as_pixel_options(header, number_of_frames=1, pixel_keyword="PixelData"),
    )
    options.pop("extended_offsets", None)
    if syntax != uid.JPEGBaseline8Bit and not get_decoder(syntax).is_available:
        raise SlideError(f"no installed reader supports DICOM in {syntax.name}. Export it with JPEG.")

    def decode(index: int) -> np.ndarray | None:
        if index not in places:
            return None
        offset, size = frames[places[index]]
        if len(data := file.read(offset, size)) < size:
            raise DamagedPixels("the file is cut short")
        if syntax != uid.JPEGBaseline8Bit:
            frame = encaps.encapsulate([data]) if syntax.is_encapsulated else data
            return get_decoder(syntax).as_array(frame, **options)[0]
        # A JPEG's own markers outrank the header: converters copy RGB tiles into files that they call YBR_FULL.
        marker = ADOBE_RGB * (header.PhotometricInterpretation == "RGB")
        return simplejpeg.decode_jpeg(data[:2] + marker + data[2:], strict=True)

    return Layer(grid, decode)


def _places(header: Any, grid: Grid, frames: int) -> dict[int, int]:
    """Return the frame of each stored tile."""
    groups = header.get("PerFrameFunctionalGroupsSequence", ())
    spots = [group.PlanePositionSlideSequence[0] for group in groups if "PlanePositionSlideSequence" in group]
    corners = [
        (at.ColumnPositionInTotalImagePixelMatrix - 1, at.RowPositionInTotalImagePixelMatrix - 1) for at in spots
    ]
    if any(x % grid.tile_width or y % grid.tile_height for x, y in corners):
        raise SlideError("its DICOM frames do not lie on a grid. Export it as TILED_FULL.")
    indices = [y // grid.tile_height * grid.columns + x // grid.tile_width for x, y in corners] or range(grid.count)
    if frames > len(set(indices)):
        raise not_one_plane("ZYX")
    if frames < len(indices):
        raise SlideError("a DICOM file holds only part of its image. Copy it again, or export each level as one file.")
    return {index: frame for frame, index in enumerate(indices)}
