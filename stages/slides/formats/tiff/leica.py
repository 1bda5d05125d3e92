"""The scans of a Leica SCN file, for files such as the Versa's, whose overview OpenSlide takes for a scan."""

import math
from collections import defaultdict
from functools import partial
from xml.etree.ElementTree import Element, fromstring

import tifffile

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.mosaic import Mosaic, Point
from wsi_pipeline.stages.slides.formats.scans import check_one_resolution, choose_scans
from wsi_pipeline.stages.slides.formats.stored_image import Layer, StoredImage
from wsi_pipeline.stages.slides.formats.tiff.tiles import tiff_layer
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile
from wsi_pipeline.stages.slides.slide import Mpp, not_one_plane, positive


def place_leica_scans(slide: Mosaic, tiff: tifffile.TiffFile, file: ByteFile) -> None:
    """Put each scan where it lies on the glass, which is how OpenSlide counts pixels too."""
    (collection,) = fromstring(tiff.pages.first.description).iterfind("{*}collection")
    elements = dict(enumerate(collection.findall("{*}image"), 1))
    images = []
    for number, element in elements.items():
        pixels = next(element.iterfind("{*}pixels"))
        width = int(pixels.attrib["sizeX"])
        mpp = _nanometres(element, "sizeX") / width / 1000
        image = StoredImage(
            number=number,
            name=element.get("name", ""),
            width=width,
            height=int(pixels.attrib["sizeY"]),
            mpp=Mpp(mpp, mpp),
            layers=partial(_layers, element, tiff, file),
        )
        images.append(image)
    scans = choose_scans(images).scans
    check_one_resolution(scans)
    pixel = min(_nanometres(elements[scan.number], "sizeX") / scan.width for scan in scans)
    corners = [
        Point(int(_nanometres(element, "offsetX") / pixel), int(_nanometres(element, "offsetY") / pixel))
        for element in (elements[scan.number] for scan in scans)
    ]
    far_corner = Point(*(math.ceil(int(collection.attrib[size]) / pixel) for size in ("sizeX", "sizeY")))
    slide.place_scans(scans, corners, far_corner)
    slide.objective = positive(elements[scans[0].number].findtext(".//{*}objective"))


def _nanometres(image: Element, measure: str) -> float:
    """Return one measure of the place on the glass that an image shows."""
    return float(next(image.iterfind("{*}view")).attrib[measure])


def _layers(image: Element, tiff: tifffile.TiffFile, file: ByteFile) -> list[Layer]:
    if "fluor" in image.findtext(".//{*}illuminationSource", "").lower():
        raise SlideError("it is a fluorescence scan. Only 8-bit RGB brightfield slides are supported.")
    planes = sorted(image.iterfind("{*}pixels/{*}dimension"), key=lambda plane: int(plane.get("c", 0)))
    if len({plane.get("z", "0") for plane in planes}) > 1:
        raise not_one_plane("ZYX")
    pages_by_level = defaultdict(list)
    for plane in planes:
        pages_by_level[int(plane.get("r", 0))].append(tiff.pages[int(plane.attrib["ifd"])].aspage())
    return [tiff_layer(pages_by_level[level], file) for level in sorted(pages_by_level)]
