"""Telling a file's scans from its labels, overviews and reduced copies, by what the file says."""

import math
import re
from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.stored_image import StoredImage
from wsi_pipeline.stages.slides.remote.retrying import Unreachable

ACCESSORY = re.compile(
    r"(^|[\W_])(label|macro|macro mask|overview|thumbnail|preview|barcode)"
    r"([ _-]?image)?([ _-]*\d+|\s+\d+ ?x ?\d+)?$|^map$",
    re.IGNORECASE,
)
SAME_RESOLUTION = 0.02
OVERVIEW_FROM = 4.5  # times as coarse as the finest scan; ×10 beside ×40 is still a scan
PRINTERS_MPP = 20  # 72 or 300 dots an inch is a writer's default, and says nothing
SMALL_SIDE, PADDING = 4096, 1024
WINDOW, LARGEST_COMPARED, GREY_LEVELS_APART = 64, 16, 12


def choose_scans(images: Sequence[StoredImage]) -> tuple[list[StoredImage], list[StoredImage]]:
    """Return the scans in the file's order, and the images that are passed over only for looking like accessories."""
    largest, *smaller = sorted(images, key=lambda image: (-image.width * image.height, not image.coloured))
    candidates = [image for image in smaller if not (image.reduced or _is_named_accessory(image))]
    # A scan may be called "case 7 macro". An overview may be the largest image, but not the only one with a resolution.
    if not _is_named_accessory(largest) or not candidates or (_mpp(largest) and not any(map(_mpp, candidates))):
        candidates.insert(0, largest)
    finest = min(candidates, key=lambda image: (not image.coloured, _mpp(image) or math.inf))
    if not candidates[0].coloured or (_is_small(finest) and not _is_small(candidates[0]) and not _mpp(candidates[0])):
        finest = candidates[0]  # Colour, or a resolution, does not make a label the scan.
    scans, copies, doubtful = [finest], list[StoredImage](), []
    for image in candidates:
        own, main = _mpp(image), _mpp(finest)
        if image is finest or (own and main and own > OVERVIEW_FROM * main):
            continue
        if not image.coloured:
            doubtful.append(image)
        elif any(_is_copy(image, larger, proven=larger in copies) for larger in (*copies[::-1], *scans)):
            copies.append(image)
        elif _is_small(image) and not (own and main) and (main or finest.tiled):
            doubtful.append(image)
        else:
            scans.append(image)
    return sorted(scans, key=lambda image: image.number), doubtful


def check_one_resolution(scans: Sequence[StoredImage]) -> None:
    """Refuse scans that cannot lie on one canvas."""
    stated = [_mpp(scan) or 0 for scan in scans]
    if max(stated) - min(stated) > SAME_RESOLUTION * max(stated):
        raise SlideError(
            f"it holds {len(scans)} scanned images of different resolutions: {', '.join(map(str, scans))}. "
            "Export the one that you want, for example with `bfconvert -series N IN OUT`, where N counts from 0."
        )


def _mpp(image: StoredImage) -> float | None:
    return image.mpp[0] if image.mpp and image.mpp[0] < PRINTERS_MPP else None


def _is_named_accessory(image: StoredImage) -> bool:
    return bool(ACCESSORY.search(image.name.strip()))


def _is_small(image: StoredImage) -> bool:
    return not image.tiled and max(image.width, image.height) <= SMALL_SIDE


def _is_copy(image: StoredImage, larger: StoredImage, proven: bool) -> bool:
    """Tell whether an image is a pyramid level that was stored as an image of its own."""
    factor, own, theirs = larger.width / image.width, _mpp(image), _mpp(larger)
    in_proportion = factor > 1.2 and abs(larger.height / factor - image.height) <= 1 + image.height / image.width
    if not in_proportion:  # Some writers pad each level to whole tiles.
        factor = 2 ** round(math.log2(own / theirs if own and theirs and own > 1.2 * theirs else factor))
        spare = (image.width - larger.width // factor, image.height - larger.height // factor)
        if factor < 2 or not all(0 <= side < PADDING for side in spare):
            return False
    if in_proportion and (proven or factor > LARGEST_COMPARED):
        return True
    # Converters often give every level the scan's resolution, or none, so the pixels have the last word.
    try:
        return factor <= LARGEST_COMPARED and _look_alike(image, larger, factor)
    except Unreachable:
        raise
    except SlideError:
        return in_proportion


def _look_alike(image: StoredImage, larger: StoredImage, factor: float) -> bool:
    def view(of: StoredImage, by: float, x: float, y: float) -> np.ndarray:
        block = max(1, round(side * by / 8))
        pixels = np.full((8 * block, 8 * block, 3), 255, np.uint8)
        of.layers()[0].paint(pixels, round(x * by), round(y * by))
        return pixels.reshape(8, block, 8, block, 3).mean((1, 3))

    side = min(WINDOW, max(1, min(image.width, image.height) // 32) * 8)
    centres = np.array([(2, 2), (1, 1), (3, 1), (1, 3), (3, 3)]) * (larger.width, larger.height) / (4 * factor)
    return all(
        np.abs(view(image, 1, x, y) - view(larger, factor, x, y)).mean() <= GREY_LEVELS_APART
        for x, y in (centres.round() - side // 2).tolist()
    )
