"""An open slide: the interface that the reader of every format gives."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.remote.location import Location

if TYPE_CHECKING:
    from wsi_pipeline.stages.slides.formats.tiff.file import StoredPage

DECODE_ERRORS = (ValueError, RuntimeError, OSError, SyntaxError)  # Pillow raises the last for a bad header


class DamagedPixels(SlideError):
    """A stored tile under the requested region cannot be decoded. The rest of the slide stays usable."""


class Mpp(NamedTuple):
    """Microns per pixel, across and down."""

    x: float
    y: float


class Region(NamedTuple):
    """A rectangle of pixels, by its top-left corner and its size."""

    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True)
class Level:
    """A level of a slide's pyramid. Each of its pixels spans `downsample` pixels of level 0."""

    width: int
    height: int
    downsample: float


class Slide(ABC):
    """An open brightfield slide. Several threads may read it at once.

    Attributes:
        reader: the name of the library that reads it.
        levels: its pyramid, finest first.
        bounds: the scanned area, in pixels of level 0.
        mpp: the resolution that the file states, if any.
        objective: the objective's power that the file states, if any.
        background: the colour of whatever was not scanned.
        warnings: what the user should know about how it was read.
        resources: whatever is put on this stack is closed with the slide.
    """

    reader: str
    levels: list[Level]
    bounds: Region
    mpp: Mpp | None = None
    objective: float | None = None
    background: tuple[int, ...] = (255, 255, 255)
    warnings: tuple[str, ...] = ()

    def __init__(self, path: Location) -> None:
        self.path = path
        self.resources = ExitStack()

    @abstractmethod
    def read(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        """Return RGB [height, width, 3], all in the level's own pixels. Absent pixels are the background."""

    def icc_profile(self) -> bytes | None:
        """Return the colour profile that the file embeds, if any."""
        return None

    def stored_page(self, level: int) -> "StoredPage | None":
        """Return the TIFF page that holds a level just as it is shown, if there is one, for the direct read."""
        return None

    def blank(self, width: int, height: int) -> np.ndarray:
        """Return a picture in the background colour."""
        pixels = np.empty((height, width, 3), np.uint8)
        pixels[:] = np.tile(np.array(self.background, np.uint8), (width, 1))
        return pixels

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """Close what has been opened so far, if the rest of the opening fails."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def positive(value: Any) -> float | None:
    """Return a header's value as a positive number, or None."""
    number = float(value or 0)
    return number if math.isfinite(number) and number > 0 else None


def stated_mpp(across: Any, down: Any = None) -> Mpp | None:
    """Return the resolution that a header's values give. Without the second, pixels are square."""
    x = positive(across)
    return Mpp(x, positive(down) or x) if x else None


def not_brightfield(channels: int, dtype: object) -> SlideError:
    return SlideError(
        f"it holds {channels} channel(s) of {dtype}, like a fluorescence or greyscale image. "
        "Only 8-bit RGB brightfield slides are supported."
    )


def not_one_plane(axes: str) -> SlideError:
    return SlideError(f"it is a stack of images (axes {axes}). Export the one plane that you want.")
