"""What OME-XML says about each image."""

from dataclasses import dataclass
from xml.etree import ElementTree

from wsi_pipeline.stages.slides.slide import Mpp, stated_mpp

MICRONS = {"µm": 1.0, "μm": 1.0, "um": 1.0, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}


@dataclass(frozen=True)
class OmeImage:
    """`page` is the TIFF page at which its pixels begin, or None if that is not in this file."""

    name: str
    mpp: Mpp
    page: int | None


def ome_images(xml: str | bytes, file_name: str = "") -> list[OmeImage]:
    def is_here(data: ElementTree.Element) -> bool:
        file = data.find("{*}UUID")
        return file is None or (
            file.text == root.get("UUID") if root.get("UUID") else file.get("FileName") == file_name
        )

    root, found = ElementTree.fromstring(xml), []
    for image in root.iterfind("{*}Image"):
        for pixels in image.iterfind("{*}Pixels"):
            sizes = (
                float(pixels.get(f"PhysicalSize{axis}", 0))
                * MICRONS.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
                for axis in "XY"
            )
            page = min(
                (int(data.get("IFD", 0)) for data in pixels.iterfind("{*}TiffData") if is_here(data)), default=None
            )
            found.append(OmeImage(image.get("Name", ""), stated_mpp(*sizes), page))
    return found
