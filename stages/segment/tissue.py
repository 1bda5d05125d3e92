"""Tell tissue from glass and artefacts in a slide's overview."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_pipeline.stages.errors import SlideError
from wsi_pipeline.stages.segment.settings import SegmentSettings


@dataclass(frozen=True)
class TissueMask:
    """The tissue of one overview, with the reasons why a person should look at it."""

    mask: NDArray[np.bool_]
    artefact_fraction: float = 0.0
    warnings: tuple[str, ...] = ()


def find_tissue(overview: NDArray[np.uint8], mpp: float, settings: SegmentSettings) -> TissueMask:
    """Find the tissue in an RGB overview [H, W, 3] of `mpp` microns a pixel."""
    if settings.method == "all":
        return TissueMask(np.ones(overview.shape[:2], bool))
    if np.median(overview.max(axis=2)) < 50:
        raise SlideError("the background is black, as in a fluorescence scan; only brightfield slides are supported")
    smooth = cv2.blur(overview, (5, 5))
    return TissueMask(np.ptp(smooth, axis=2) > 15)
