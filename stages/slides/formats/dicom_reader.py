"""DICOM series that OpenSlide refuses, such as those in YBR_FULL, or would show in wrong colours, through pydicom."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np
from pydicom import encaps, uid
from pydicom.pixels import as_pixel_options, get_decoder

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.find.dicom_series import SHARED_GROUPS_TAG, read_header
from wsi_pipeline.stages.slides.formats import codecs
from wsi_pipeline.stages.slides.formats.mosaic import Mosaic
from wsi_pipeline.stages.slides.formats.stored_image import Grid, Layer, StoredImage
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile, Span, open_bytes
from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.stages.slides.slide import DamagedPixels, not_brightfield, not_one_plane, stated_mpp

LAST_TAG_BEFORE_PIXELS = 0x7FE00009
COMPRESSED_PIXELS = b"\xe0\x7f\x10\x00OB\x00\x00\xff\xff\xff\xff"  # the head of their element
ITEM_HEAD_BYTES = 8
SAMPLED_FRAMES = 8
SEARCH_BYTES = 1 << 20


class FrameColours(NamedTuple):
    """What one file's header says of its compressed frames, and whether they truly hold YCbCr."""

    photometric: str
    is_jpeg: bool
    holds_ycbcr: bool

    @property
    def is_mislabelled(self) -> bool:
        return self.holds_ycbcr != _declares_ycbcr(self.photometric)


class _Volume(NamedTuple):
    header: Any
    layer: Layer


class DicomReader(Mosaic):
    """A series of files, each of which is one level."""

    reader = "pydicom"

    def __init__(self, path: Location, series: Sequence[Location]) -> None:
        super().__init__(path)
        with self.closed_on_error():
            volumes = [volume for volume in map(self._open_volume, series) if volume]
            if not volumes:
                raise SlideError("this DICOM series holds only labels and overviews. Copy the rest of its files.")
            volumes.sort(key=lambda volume: -volume.layer.grid.width)
            layers = [volume.layer for volume in volumes]
            if len({layer.grid.width for layer in layers}) < len(layers):
                raise SlideError("this DICOM series has several images of one size. Export the one that you want.")
            self._header = volumes[0].header
            measures = self._header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
            down, across = measures.get("PixelSpacing", (0, 0))
            mpp = stated_mpp(across * 1000, down * 1000)
            grid = layers[0].grid
            self.place_images([StoredImage(1, "", grid.width, grid.height, mpp, layers=lambda: layers)])

    def icc_profile(self) -> bytes | None:
        paths = self._header.get("OpticalPathSequence")
        return paths[0].get("ICCProfile") if paths else None

    def _open_volume(self, path: Location) -> _Volume | None:
        file = self.resources.enter_context(open_bytes(path))
        with file.stream() as stream:
            header = read_header(stream, LAST_TAG_BEFORE_PIXELS)
            if header.SOPClassUID != uid.VLWholeSlideMicroscopyImageStorage:
                raise SlideError(f"it is not a slide, but DICOM of the kind {header.SOPClassUID.name!r}.")
            if "VOLUME" not in header.ImageType:
                return None
            return _Volume(header, _layer(header, _frame_spans(header, stream, file.size), file))


def frame_colours(path: Location) -> FrameColours | None:
    """Look at the first frames of a file, if it is a scan's level in JPEG or JPEG 2000."""
    with open_bytes(path) as file, file.stream() as stream:
        header = read_header(stream, SHARED_GROUPS_TAG)
        syntax = header.file_meta.TransferSyntaxUID
        is_jpeg = syntax == uid.JPEGBaseline8Bit
        if "VOLUME" not in header.ImageType or not (is_jpeg or syntax in uid.JPEG2000TransferSyntaxes):
            return None
        # Searching is far quicker than parsing the position of every frame, which comes first.
        for start in range(stream.tell(), file.size, SEARCH_BYTES):
            found = file.read(start, SEARCH_BYTES + len(COMPRESSED_PIXELS)).find(COMPRESSED_PIXELS)
            if found >= 0:
                stream.seek(start + found + len(COMPRESSED_PIXELS))
                break
        else:
            return None
        encaps.parse_basic_offsets(stream)
        frames = islice(encaps.generate_fragments(stream), SAMPLED_FRAMES)
        holds_ycbcr = codecs.jpeg_holds_ycbcr if is_jpeg else codecs.jpeg_2000_holds_ycbcr
        photometric = header.PhotometricInterpretation
        return FrameColours(photometric, is_jpeg, holds_ycbcr(frames, _declares_ycbcr(photometric)))


def _declares_ycbcr(photometric: str) -> bool:
    """YBR_ICT and YBR_RCT name the transforms of JPEG 2000, which its decoder undoes."""
    return photometric.startswith("YBR_FULL")


def _frame_spans(header: Any, stream: IO[bytes], file_size: int) -> list[Span]:
    """Return where each frame lies in the file. The stream is at the pixels' element."""
    count = int(header.get("NumberOfFrames", 1))
    syntax = header.file_meta.TransferSyntaxUID
    start = stream.tell() + (8 if syntax.is_implicit_VR else 12)
    if not syntax.is_encapsulated:
        size = header.Rows * header.Columns * 3
        return [Span(start + frame * size, size) for frame in range(min(count, file_size // size))]
    stream.seek(start)
    encaps.parse_basic_offsets(stream)
    _, items = encaps.parse_fragments(stream)
    if len(items) != count:
        cause = "is cut short. Copy it again" if len(items) < count else "splits its frames. Export it again"
        raise SlideError(f"a DICOM file with {count} frames in {len(items)} pieces {cause}.")
    stream.seek(items[-1] + 4)
    last_size = int.from_bytes(stream.read(4), "little")
    starts = [item + ITEM_HEAD_BYTES for item in items]
    ends = [*items[1:], starts[-1] + last_size]
    return [Span(start, end - start) for start, end in zip(starts, ends, strict=True)]


def _layer(header: Any, frames: list[Span], file: ByteFile) -> Layer:
    if header.SamplesPerPixel != 3 or header.BitsAllocated != 8:
        raise not_brightfield(header.SamplesPerPixel, f"{header.BitsAllocated} bits")
    grid = Grid(header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows, header.Columns, header.Rows)
    frame_of_tile = _frame_of_each_tile(header, grid, len(frames))
    syntax = header.file_meta.TransferSyntaxUID
    is_ours = syntax == uid.JPEGBaseline8Bit or syntax in uid.JPEG2000TransferSyntaxes
    if not is_ours and not get_decoder(syntax).is_available:
        raise SlideError(f"no installed reader supports DICOM in {syntax.name}. Export it with JPEG.")
    decoder = cache(lambda: _jpeg_decoder(header, frames, file) if is_ours else _pydicom_decoder(header))

    def decode(index: int) -> np.ndarray | None:
        if index not in frame_of_tile:
            return None
        span = frames[frame_of_tile[index]]
        data = file.read(*span)
        if len(data) < span.size:
            raise DamagedPixels("the file is cut short")
        return decoder()(data)

    return Layer(grid, decode)


def _jpeg_decoder(header: Any, frames: list[Span], file: ByteFile) -> Callable[[bytes], np.ndarray]:
    """Return the decoder of frames in JPEG or JPEG 2000."""
    largest_first = sorted(frames, key=lambda span: -span.size)
    samples = [file.read(*span) for span in largest_first[:: max(1, len(frames) // SAMPLED_FRAMES)]]
    is_jpeg = header.file_meta.TransferSyntaxUID == uid.JPEGBaseline8Bit
    choose = codecs.jpeg_decoder if is_jpeg else codecs.jpeg_2000_decoder
    decode = choose(samples, _declares_ycbcr(header.PhotometricInterpretation))
    return lambda frame: decode(frame, 1)


def _pydicom_decoder(header: Any) -> Callable[[bytes], np.ndarray]:
    syntax = header.file_meta.TransferSyntaxUID
    options = as_pixel_options(header, number_of_frames=1, pixel_keyword="PixelData")
    options.pop("extended_offsets", None)

    def decode(frame: bytes) -> np.ndarray:
        pixels, _ = get_decoder(syntax).as_array(
            encaps.encapsulate([frame]) if syntax.is_encapsulated else frame, **options
        )
        return pixels

    return decode


def _frame_of_each_tile(header: Any, grid: Grid, frames: int) -> dict[int, int]:
    """Return the frame that holds each stored tile. A sparse file lists its frames' positions."""
    tiles = []
    for group in header.get("PerFrameFunctionalGroupsSequence", ()):
        if "PlanePositionSlideSequence" in group:
            position = group.PlanePositionSlideSequence[0]
            column, across = divmod(position.ColumnPositionInTotalImagePixelMatrix - 1, grid.tile_width)
            row, down = divmod(position.RowPositionInTotalImagePixelMatrix - 1, grid.tile_height)
            if across or down:
                raise SlideError("its DICOM frames do not lie on a grid. Export it as TILED_FULL.")
            tiles.append(row * grid.columns + column)
    tiles = tiles or list(range(grid.count))
    if frames > len(set(tiles)):
        raise not_one_plane("ZYX")
    if frames < len(tiles):
        raise SlideError("a DICOM file holds only part of its image. Copy it again, or export each level as one file.")
    return {tile: frame for frame, tile in enumerate(tiles)}
