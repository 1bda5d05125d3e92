"""OME-TIFF, generic TIFF, and scanners' TIFFs where OpenSlide cannot read them, through tifffile."""

import re

import tifffile

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.leica import place_leica_scans
from wsi_pipeline.stages.slides.formats.mosaic import Mosaic
from wsi_pipeline.stages.slides.formats.ome import ome_images
from wsi_pipeline.stages.slides.formats.scans import choose_scans
from wsi_pipeline.stages.slides.formats.tiff_images import tiff_images
from wsi_pipeline.stages.slides.formats.tiff_layout import parsing
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile, open_bytes
from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.stages.slides.slide import positive, stated_mpp

NDPI_OBJECTIVE, APERIO_YCBCR_J2K = 65421, 33003


class TiffReader(Mosaic):
    reader = "tifffile"

    def __init__(self, path: Location) -> None:
        super().__init__(path)
        self._pages: list[tifffile.TiffPage] = []
        with self.opening():
            self._file = self.closing.enter_context(open_bytes(path))
            with parsing(self._file, path.name) as tiff:
                try:
                    self._inspect(tiff)
                except (SlideError, LookupError) as error:
                    if _is_cut_short(tiff):  # Whatever else seems wrong may follow from that.
                        raise SlideError("the file is damaged: it is cut short. Copy it again.") from error
                    raise
                if _is_cut_short(tiff):
                    self.warnings += ("the file is cut short, so it may have held more images. Copy it again.",)

    def stored_page(self, level: int) -> tuple[tifffile.TiffPage, ByteFile] | None:
        return (self._pages[level], self._file) if self._pages else None

    def _inspect(self, tiff: tifffile.TiffFile) -> None:
        if tiff.is_scn:
            return place_leica_scans(self, tiff, self._file)
        images = tiff_images(tiff, self._file)
        scans = self.show(images[:1] if has_one_scan(tiff) else images)
        if len(scans) == 1 and not (tiff.is_ndpi or tiff.is_bif):
            self._pages = [level.keyframe for level in tiff.series[scans[0].number - 1].levels]
        if tiff.is_svs:
            self.mpp = stated_mpp(_aperio(tiff, "MPP"), None) or self.mpp
        self.objective = positive(
            _aperio(tiff, "AppMag") if tiff.is_svs else tiff.pages.first.tags.valueof(NDPI_OBJECTIVE)
        )
        return None


def scans_beyond_the_first(path: Location) -> bool:
    with open_bytes(path) as file, parsing(file, path.name) as tiff:
        if has_one_scan(tiff) or tiff.is_scn:
            return False
        # In a set of files with an image each, every header lists the first file's image first.
        if tiff.ome_metadata and tiff.series[0].kind != "ome" and len(ome_images(tiff.ome_metadata)) > 1:
            return True
        return len(tiff.series) > 1 and [scan.number for scan in choose_scans(tiff_images(tiff, file))[0]] != [1]


def has_one_scan(tiff: tifffile.TiffFile) -> bool:
    """Tell whether it is a scanner's own format, in which tifffile knows the scan and puts it first."""
    return tiff.is_svs or tiff.is_ndpi or tiff.is_bif or tiff.is_philips


def reads_as_on_disk(tiff: tifffile.TiffFile, file: ByteFile) -> bool:
    """Tell whether this reader gives a remote file the pixels that it has on a disk, where OpenSlide may read it."""
    first = tiff.pages.first
    if not tiff.is_svs:
        maker = f"{first.software} {first.tags.valueof('Make')} {first.description[:6]}"
        return not (has_one_scan(tiff) or tiff.is_scn or tiff.is_avs or re.search("MedScan|Huron|Aperio", maker))
    levels = [level.keyframe for level in tiff.series[0].levels]
    return (
        bool(_aperio(tiff, "MPP"))
        and [page.offset for page in tiff.pages if page.aspage().is_tiled] == [page.offset for page in levels]
        and all(all(page.databytecounts) for page in levels)  # OpenSlide fills missing tiles from other levels.
        and all(_is_subsampled(page, file) for page in levels if page.compression == APERIO_YCBCR_J2K)
    )


def _is_cut_short(tiff: tifffile.TiffFile) -> bool:
    """tifffile passes over a page that lies beyond the end of the file."""
    try:
        last, file = tiff.pages[-1], tiff.filehandle
    except tifffile.TiffFileError:
        return True
    file.seek(tiff.pages.next_page_offset or 0)
    following = int.from_bytes(file.read(tiff.tiff.offsetsize), "little" if tiff.byteorder == "<" else "big")
    return max(following, *map(sum, zip(last.dataoffsets, last.databytecounts, strict=False))) > file.size


def _is_subsampled(page: tifffile.TiffPage, file: ByteFile) -> bool:
    """tifffile knows Aperio's YCbCr only by its subsampled chroma, which this byte of a codestream states."""
    return file.read(page.dataoffsets[0] + 46, 1) == b"\x02"


def _aperio(tiff: tifffile.TiffFile, key: str) -> str | None:
    values = re.findall(rf"\|\s*{key}\s*=\s*(\d*[.,]?\d+)\s*(?=\||$)", tiff.pages.first.description)
    return values[-1].replace(",", ".") if values else None
