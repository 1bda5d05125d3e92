"""The interface that every slide reader gives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.remote.location import Location

if TYPE_CHECKING:
    from tifffile import TiffPage

    from wsi_pipeline.stages.slides.remote.byte_files import ByteFile

DECODE_ERRORS = (ValueError, RuntimeError, OSError, SyntaxError)  # Pillow raises the last for a bad header

Mpp = tuple[float, float] | None


class DamagedPixels(SlideError):
    """A stored tile under the requested region cannot be decoded. The slide stays usable."""


@dataclass(frozen=True)
class Level:
    width: int
    height: int
    downsample: float


class Slide(ABC):
    """An open brightfield slide. Reading is safe from several threads. What is put on `closing` closes with it."""

    reader: str
    levels: list[Level]
    bounds: tuple[int, int, int, int]
    mpp: Mpp = None
    objective: float | None = None
    background: tuple[int, ...] = (255, 255, 255)
    warnings: tuple[str, ...] = ()

    def __init__(self, path: Location) -> None:
        self.path, self.closing = path, ExitStack()

    @abstractmethod
    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        """Return RGB [height, width, 3], all in the level's own pixels. Absent pixels are the background."""

    def stored_page(self, level: int) -> "tuple[TiffPage, ByteFile] | None":
        """If the level is one TIFF page with no offset, return it and its file, for the direct read."""
        return None

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Close what has been opened so far, if the rest fails."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.closing.close()

    def blank(self, width: int, height: int) -> np.ndarray:
        pixels = np.empty((height, width, 3), np.uint8)
        pixels[:] = np.tile(np.array(self.background, np.uint8), (width, 1))
        return pixels

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def positive(value: Any) -> float | None:
    number = float(value or 0)
    return number if math.isfinite(number) and number > 0 else None


def stated_mpp(across: Any, down: Any) -> Mpp:
    """Return the resolution that two values of a header give. The second may be missing."""
    return (x, positive(down) or x) if (x := positive(across)) else None


def not_brightfield(channels: int, dtype: object) -> SlideError:
    return SlideError(
        f"it holds {channels} channel(s) of {dtype}, like a fluorescence or greyscale image. "
        "Only 8-bit RGB brightfield slides are supported."
    )


def not_one_plane(axes: str) -> SlideError:
    return SlideError(f"it is a stack of images (axes {axes}). Export the one plane that you want.")
