"""Telling a file's scans from its labels, overviews and reduced copies."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.stored_image import StoredImage
from wsi_pipeline.stages.slides.remote.retrying import Unreachable

ACCESSORY_NAME = re.compile(
    r"(^|[\W_])(label|macro|macro mask|overview|thumbnail|preview|barcode)"
    r"([ _-]?image)?([ _-]*\d+|\s+\d+ ?x ?\d+)?$|^map$",
    re.IGNORECASE,
)
SAME_RESOLUTION = 0.02
OVERVIEW_FROM = 4.5  # times as coarse as the finest scan; ×10 beside ×40 is still a scan
PRINTERS_MPP = 20  # 72 or 300 dots an inch is a writer's default, and says nothing
SMALL_SIDE = 4096
MOST_PADDING = 1024  # pixels by which a writer may pad a level to whole tiles
# Two images are compared in five windows, each averaged to 8 × 8 values.
WINDOW = 64
LARGEST_COMPARED_FACTOR = 16
GREY_LEVELS_APART = 12


class Choice(NamedTuple):
    """A file's scans, in its order, and the images that are passed over only because they look like accessories."""

    scans: list[StoredImage]
    doubtful: list[StoredImage]


def choose_scans(images: Sequence[StoredImage]) -> Choice:
    candidates = _candidates(images)
    main = _main_scan(candidates)
    main_mpp = _mpp(main)
    scans = [main]
    copies: list[StoredImage] = []
    doubtful = []
    for image in candidates:
        mpp = _mpp(image)
        is_overview = mpp and main_mpp and mpp > OVERVIEW_FROM * main_mpp
        if image is main or is_overview:
            continue
        if not image.coloured:
            doubtful.append(image)
        elif any(_is_copy(image, larger, in_a_pyramid=larger in copies) for larger in (*copies[::-1], *scans)):
            copies.append(image)
        elif _is_small(image) and not (mpp and main_mpp) and (main_mpp or main.tiled):
            doubtful.append(image)
        else:
            scans.append(image)
    return Choice(sorted(scans, key=lambda image: image.number), doubtful)


def check_one_resolution(scans: Sequence[StoredImage]) -> None:
    """Refuse scans that cannot lie on one canvas."""
    stated = [_mpp(scan) or 0 for scan in scans]
    if max(stated) - min(stated) > SAME_RESOLUTION * max(stated):
        raise SlideError(
            f"it holds {len(scans)} scanned images of different resolutions: {', '.join(map(str, scans))}. "
            "Export the one that you want, for example with `bfconvert -series N IN OUT`, where N counts from 0."
        )


def _candidates(images: Sequence[StoredImage]) -> list[StoredImage]:
    """Return the images that the file does not call accessories or copies, largest first."""
    largest, *smaller = sorted(images, key=lambda image: (-image.width * image.height, not image.coloured))
    candidates = [image for image in smaller if not (image.reduced or _is_named_accessory(image))]
    # A scan may be called "case 7 macro". An overview may be the largest image, but not the only one with a resolution.
    alone_has_resolution = _mpp(largest) and not any(map(_mpp, candidates))
    if not _is_named_accessory(largest) or not candidates or alone_has_resolution:
        candidates.insert(0, largest)
    return candidates


def _main_scan(candidates: Sequence[StoredImage]) -> StoredImage:
    """Return the finest image in colour. But colour, or a resolution, does not make a small label the scan."""
    largest = candidates[0]
    finest = min(candidates, key=lambda image: (not image.coloured, _mpp(image) or math.inf))
    finest_is_a_label = _is_small(finest) and not _is_small(largest) and not _mpp(largest)
    return largest if finest_is_a_label or not largest.coloured else finest


def _mpp(image: StoredImage) -> float | None:
    return image.mpp[0] if image.mpp and image.mpp[0] < PRINTERS_MPP else None


def _is_named_accessory(image: StoredImage) -> bool:
    return bool(ACCESSORY_NAME.search(image.name.strip()))


def _is_small(image: StoredImage) -> bool:
    return not image.tiled and max(image.width, image.height) <= SMALL_SIDE


def _is_copy(image: StoredImage, larger: StoredImage, in_a_pyramid: bool) -> bool:
    """Tell whether an image is a level of `larger` that was stored as an image of its own.

    `in_a_pyramid` says that `larger` is itself known to be such a level.
    """
    factor = larger.width / image.width
    in_proportion = factor > 1.2 and abs(larger.height / factor - image.height) <= 1 + image.height / image.width
    if not in_proportion:  # Some writers pad each level to whole tiles.
        mpp = _mpp(image)
        larger_mpp = _mpp(larger)
        if mpp and larger_mpp and mpp > 1.2 * larger_mpp:
            factor = mpp / larger_mpp
        factor = 2 ** round(math.log2(factor))
        padding = (image.width - larger.width // factor, image.height - larger.height // factor)
        if factor < 2 or not all(0 <= side < MOST_PADDING for side in padding):
            return False
    if in_proportion and (in_a_pyramid or factor > LARGEST_COMPARED_FACTOR):
        return True
    # Converters often give every level the scan's resolution, or none, so the pixels have the last word.
    try:
        return factor <= LARGEST_COMPARED_FACTOR and _look_alike(image, larger, factor)
    except Unreachable:
        raise
    except SlideError:
        return in_proportion


def _look_alike(image: StoredImage, larger: StoredImage, factor: float) -> bool:
    side = min(WINDOW, max(1, min(image.width, image.height) // 32) * 8)

    def window(source: StoredImage, scale: float, x: float, y: float) -> np.ndarray:
        block = max(1, round(side * scale / 8))
        pixels = np.full((8 * block, 8 * block, 3), 255, np.uint8)
        source.layers()[0].paint(pixels, round(x * scale), round(y * scale))
        return pixels.reshape(8, block, 8, block, 3).mean((1, 3))

    quarters = np.array([(2, 2), (1, 1), (3, 1), (1, 3), (3, 3)])
    centres = quarters * (larger.width, larger.height) / (4 * factor)
    return all(
        np.abs(window(image, 1, x, y) - window(larger, factor, x, y)).mean() <= GREY_LEVELS_APART
        for x, y in (centres.round() - side // 2).tolist()
    )
