"""The scans of a Leica SCN file, for files such as the Versa's, whose overview OpenSlide takes for a scan."""

import math
from functools import partial
from xml.etree import ElementTree

import tifffile

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.mosaic import Mosaic
from wsi_pipeline.stages.slides.formats.scans import check_one_resolution, choose_scans
from wsi_pipeline.stages.slides.formats.stored_image import Layer, StoredImage
from wsi_pipeline.stages.slides.formats.tiff_images import tiff_layer
from wsi_pipeline.stages.slides.remote.byte_files import ByteFile
from wsi_pipeline.stages.slides.slide import not_one_plane, positive


def place_leica_scans(slide: Mosaic, tiff: tifffile.TiffFile, file: ByteFile) -> None:
    """Put each scan where it lies on the glass, which is how OpenSlide counts pixels too. Views are in nanometres."""
    (collection,) = ElementTree.fromstring(tiff.pages.first.description).iterfind("{*}collection")
    elements, images = collection.findall("{*}image"), []
    views = [{key: float(value) for key, value in next(each.iterfind("{*}view")).items()} for each in elements]
    for number, (element, view) in enumerate(zip(elements, views, strict=True), 1):
        width, height = (int(next(element.iterfind("{*}pixels")).attrib[f"size{axis}"]) for axis in "XY")
        mpp, layers = view["sizeX"] / width / 1000, partial(_layers, element, tiff, file)
        images.append(StoredImage(number, element.get("name", ""), width, height, (mpp, mpp), layers))
    scans = choose_scans(images)[0]
    check_one_resolution(scans)
    nanometres = min(views[scan.number - 1]["sizeX"] / scan.width for scan in scans)
    corners = [
        (int(views[s.number - 1]["offsetX"] / nanometres), int(views[s.number - 1]["offsetY"] / nanometres))
        for s in scans
    ]
    width, height = (math.ceil(int(collection.attrib[f"size{axis}"]) / nanometres) for axis in "XY")
    slide.place(scans, corners, (width, height))
    slide.objective = positive(elements[scans[0].number - 1].findtext(".//{*}objective"))


def _layers(image: ElementTree.Element, tiff: tifffile.TiffFile, file: ByteFile) -> list[Layer]:
    if "fluor" in image.findtext(".//{*}illuminationSource", "").lower():
        raise SlideError("it is a fluorescence scan. Only 8-bit RGB brightfield slides are supported.")
    planes = sorted(image.iterfind("{*}pixels/{*}dimension"), key=lambda plane: int(plane.get("c", 0)))
    if len({plane.get("z", "0") for plane in planes}) > 1:
        raise not_one_plane("ZYX")
    levels: dict[int, list[int]] = {}
    for plane in planes:
        levels.setdefault(int(plane.get("r", 0)), []).append(int(plane.attrib["ifd"]))
    return [tiff_layer([tiff.pages[page].aspage() for page in levels[level]], file) for level in sorted(levels)]
