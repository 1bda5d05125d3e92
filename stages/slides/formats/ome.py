"""What OME metadata says about an image: its name, its resolution and the order of its colours."""

from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from wsi_pipeline.stages.slides.geometry import microns_per
from wsi_pipeline.stages.slides.slide import Mpp, stated_mpp

RED_GREEN_BLUE = ["FF0000", "00FF00", "0000FF"]


@dataclass(frozen=True)
class OmeImage:
    """An image of OME-XML.

    `page` is the TIFF page at which its pixels begin, or None if that is in another file. `order` has the channels
    that are red, green and blue.
    """

    name: str
    mpp: Mpp | None
    page: int | None
    order: tuple[int, ...]


def ome_images(xml: str | bytes, file_name: str = "") -> list[OmeImage]:
    """Return the images that a document describes. `file_name` is the file that it was read from."""
    root = ElementTree.fromstring(xml)

    def is_in_this_file(data: ElementTree.Element) -> bool:
        file = data.find("{*}UUID")
        if file is None:
            return True
        return file.text == root.get("UUID") if root.get("UUID") else file.get("FileName") == file_name

    images = []
    for image in root.iterfind("{*}Image"):
        for pixels in image.iterfind("{*}Pixels"):
            pages = [int(data.get("IFD", 0)) for data in pixels.iterfind("{*}TiffData") if is_in_this_file(data)]
            images.append(
                OmeImage(
                    name=image.get("Name", ""),
                    mpp=stated_mpp(_pixel_size(pixels, "X"), _pixel_size(pixels, "Y")),
                    page=min(pages, default=None),
                    order=channel_order([_colour(channel) for channel in pixels.iterfind("{*}Channel")]),
                )
            )
    return images


def channel_order(colours: Sequence[str]) -> tuple[int, ...]:
    """Return the channels that are red, green and blue, given each channel's display colour as RRGGBB."""
    first_three = [colour.upper().removeprefix("#") for colour in colours[:3]]
    if sorted(first_three) != sorted(RED_GREEN_BLUE):
        return (0, 1, 2)
    return tuple(first_three.index(colour) for colour in RED_GREEN_BLUE)


def _pixel_size(pixels: ElementTree.Element, axis: str) -> float:
    return float(pixels.get(f"PhysicalSize{axis}", 0)) * microns_per(pixels.get(f"PhysicalSize{axis}Unit", "µm"))


def _colour(channel: ElementTree.Element) -> str:
    """Return RRGGBB. OME-XML packs red, green, blue and alpha into a signed integer."""
    packed = channel.get("Color", "")
    return f"{int(packed) & 0xFFFFFFFF:08X}"[:6] if packed.removeprefix("-").isdigit() else ""
