"""The interface that every slide reader gives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from wsi_pipeline.stages.errors import SlideError


class DamagedPixels(SlideError):
    """A stored tile under the requested region cannot be decoded. The slide stays usable."""


@dataclass(frozen=True)
class Level:
    width: int
    height: int
    downsample: float


class Slide(ABC):
    """An open brightfield slide. Reading is safe from several threads."""

    reader: str
    warnings: tuple[str, ...] = ()
    is_plain_tiff: bool
    """Whether each level is one TIFF page with no offset, so that its stored tiles can be read directly."""

    def __init__(self, path: Path, handle: Any) -> None:
        self.path = path
        self.levels = [
            Level(width, height, float(downsample))
            for (width, height), downsample in zip(handle.level_dimensions, handle.level_downsamples, strict=True)
        ]
        facts: Mapping[str, Any] = {
            key.removeprefix(f"{self.reader}."): value for key, value in handle.properties.items()
        }
        mpp_x, mpp_y = _positive(facts.get("mpp-x")), _positive(facts.get("mpp-y"))
        self.mpp = (mpp_x, mpp_y or mpp_x) if mpp_x else None
        self.objective = _positive(facts.get("objective-power"))
        whole = {"x": 0, "y": 0, "width": self.levels[0].width, "height": self.levels[0].height}
        x, y, width, height = (int(facts.get(f"bounds-{part}") or default) for part, default in whole.items())
        self.bounds = (x, y, width, height)
        self.background = tuple(bytes.fromhex(facts.get("background-color") or "ffffff"))

    @abstractmethod
    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        """Return RGB [height, width, 3], all in the level's own pixels. Absent pixels are the background."""

    @abstractmethod
    def close(self) -> None: ...

    def blank(self, width: int, height: int) -> np.ndarray:
        pixels = np.empty((height, width, 3), np.uint8)
        pixels[:] = np.tile(np.array(self.background, np.uint8), (width, 1))
        return pixels

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _positive(value: Any) -> float | None:
    number = float(value or 0)
    return number if math.isfinite(number) and number > 0 else None
