"""OME-TIFF and plain TIFF through tifffile, and scanners' TIFFs that OpenSlide cannot read or would misread."""

import re

import tifffile

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.mosaic import Mosaic
from wsi_pipeline.stages.slides.formats.tiff.file import StoredPage, check_whole, parse_tiff
from wsi_pipeline.stages.slides.formats.tiff.images import ome_of_series, tiff_images
from wsi_pipeline.stages.slides.formats.tiff.leica import place_leica_scans
from wsi_pipeline.stages.slides.formats.tiff.tiles import RGB_ORDER
from wsi_pipeline.stages.slides.remote.byte_files import open_bytes
from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.stages.slides.slide import positive, stated_mpp

NDPI_OBJECTIVE_TAG = 65421
XMP_TAG = 700
VENTANA_OVERLAP = re.compile(rb"""<TileJointInfo[^>]*\bOverlap[XY]=["']-?[0.]*[1-9]""")
TRESTLE_OVERLAP = re.compile(r"OverlapsXY=[ 0]*[1-9]")


class TiffReader(Mosaic):
    """A TIFF file on a disk or behind range requests."""

    reader = "tifffile"

    def __init__(self, path: Location) -> None:
        super().__init__(path)
        self._pages: list[tifffile.TiffPage] = []
        with self.closed_on_error():
            self._file = self.resources.enter_context(open_bytes(path))
            with parse_tiff(self._file, path.name) as tiff:
                check_whole(tiff, self._file)
                if needs_stitching(tiff):
                    raise SlideError(
                        "its stored tiles overlap and need stitching, and OpenSlide cannot do that for this file, "
                        "as for a Ventana BIF with LEFT joints. Export it stitched with the scanner's software, or "
                        "convert it to OME-TIFF with Bio-Formats."
                    )
                if tiff.is_scn:
                    place_leica_scans(self, tiff, self._file)
                else:
                    self._place_series(tiff)

    def stored_page(self, level: int) -> StoredPage | None:
        return StoredPage(self._pages[level], self._file) if self._pages else None

    def icc_profile(self) -> bytes | None:
        # Parsed again, since a profile may be many megabytes and is seldom wanted.
        with parse_tiff(self._file, self.path.name) as tiff:
            scan = [] if tiff.is_scn else [tiff.series[self.scans[0].number - 1].keyframe]
            return next(filter(None, (page.iccprofile for page in [*scan, tiff.pages.first])), None)

    def _place_series(self, tiff: tifffile.TiffFile) -> None:
        images = tiff_images(tiff, self._file)
        self.place_images(images[:1] if has_one_scan(tiff) else images)
        number = self.scans[0].number
        ome = ome_of_series(tiff)[number - 1]
        if len(self.scans) == 1 and not (tiff.is_ndpi or tiff.is_bif) and (not ome or ome.order == RGB_ORDER):
            self._pages = [level.keyframe for level in tiff.series[number - 1].levels]
        if tiff.is_svs:
            self.mpp = stated_mpp(aperio_value(tiff, "MPP")) or self.mpp
            self.objective = positive(aperio_value(tiff, "AppMag"))
        else:
            self.objective = positive(tiff.pages.first.tags.valueof(NDPI_OBJECTIVE_TAG))


def has_one_scan(tiff: tifffile.TiffFile) -> bool:
    """Tell whether it is a scanner's own format, in which tifffile knows the scan and puts it first."""
    return tiff.is_svs or tiff.is_ndpi or tiff.is_bif or tiff.is_philips


def needs_stitching(tiff: tifffile.TiffFile) -> bool:
    """Tell whether the stored tiles are a camera's overlapping frames, as Ventana and Trestle store them."""
    if tiff.ome_metadata:  # A converter has stitched them, and may have copied the scanner's notes.
        return False
    for page in tiff.pages:
        xmp = page.aspage().tags.valueof(XMP_TAG, b"")
        if VENTANA_OVERLAP.search(xmp.encode() if isinstance(xmp, str) else bytes(xmp)):
            return True
    first = tiff.pages.first
    return first.software.startswith("MedScan") and bool(TRESTLE_OVERLAP.search(first.description))


def aperio_value(tiff: tifffile.TiffFile, key: str) -> str | None:
    """Return a number of an Aperio description, such as `|MPP = 0.499`. Some locales write a decimal comma."""
    values = re.findall(rf"\|\s*{key}\s*=\s*(\d*[.,]?\d+)\s*(?=\||$)", tiff.pages.first.description)
    return values[-1].replace(",", ".") if values else None
