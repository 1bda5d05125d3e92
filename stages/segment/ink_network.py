"""Find pen marks with a small U-Net, which sees colour, grain and shape over about 3 mm.

`benchmarks/train_ink.py` trains it. Here it runs in NumPy, so that finding tissue needs no torch.
"""

from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from wsi_pipeline.stages.segment.absorbance import DARK_LEVEL, LOG_OF_LEVEL
from wsi_pipeline.stages.segment.filters import Filters, Plane

WEIGHTS = Path(__file__).with_name("ink.safetensors")
# Every picture is brought to this resolution, so that its grain means the same whatever the scanner's pyramid.
PICTURE_MPP = 20.0
# Bounds time and memory. A whole 75 × 25 mm slide is within it.
MOST_PIXELS = 5_000_000
# Microns. A felt pen draws about 1 mm wide.
WIDEST_STROKE = 2000
# The network halves its input three times.
STRIDE = 8


def describe(picture: NDArray[np.uint8], glass: tuple[float, ...]) -> Plane:
    """Return the network's input [H/2, W/2, 7]: density, two shares of colour, grain, and each channel's ridges."""
    half = (picture.shape[1] // 2, picture.shape[0] // 2)
    logs = np.asarray(cv2.LUT(picture, LOG_OF_LEVEL), np.float32)
    curvature = np.abs(cv2.Laplacian(cv2.transform(logs, np.full((1, 3), 1 / 3)), -1))
    grain = np.log(cv2.resize(curvature, half, interpolation=cv2.INTER_AREA) + 0.03) / 2 + 1
    levels = np.log(np.array(glass, np.float32) + DARK_LEVEL)
    densities = levels - np.asarray(cv2.resize(logs, half, interpolation=cv2.INTER_AREA), np.float32)
    red, green, blue = cv2.split(densities)
    density = np.maximum(red + green + blue, 0) / 3
    # Densities add, so a stroke stands above what lies beside it by the density of the ink alone.
    filters = Filters(2 * PICTURE_MPP)
    ridges = filters.ridges(filters.mean(densities, 200), WIDEST_STROKE)
    return np.dstack([density, (green - red) / (density + 0.3), (green - blue) / (density + 0.3), grain, ridges])


def u_net(described: Any, layer: Callable[[str, Any], Any], doubled: Callable[[Any], Any]) -> Any:
    """Run the network, on NumPy's arrays here and on torch's tensors in training.

    Args:
        described: What `describe` returns.
        layer: Applies the layer of a given name: a convolution and a ReLU. Those named `down` have stride 2.
        doubled: Doubles the height and the width.
    """
    skipped = [layer("first", described)]
    for level in range(3):
        skipped.append(layer(f"across{level}", layer(f"down{level}", skipped[-1])))
    found = layer("bottom", skipped.pop())
    for level in (2, 1):
        found = layer(f"up{level}", doubled(found) + skipped.pop())
    return layer("last", layer("mix", doubled(layer("narrow", found)) + skipped.pop()))


def ink_log_odds(picture: NDArray[np.uint8], glass: tuple[float, ...], mpp: float) -> Plane:
    """Return the log odds that each pixel lies under ink.

    Args:
        picture: An RGB picture [H, W, 3].
        glass: The RGB levels of its bare glass.
        mpp: Its microns a pixel.
    """
    height, width = picture.shape[:2]
    zoom = min(mpp / PICTURE_MPP, (MOST_PIXELS / (height * width)) ** 0.5)
    columns, rows = (max(1, round(side * zoom / 2)) for side in (width, height))
    interpolation = cv2.INTER_AREA if zoom < 1 else cv2.INTER_CUBIC
    resized = cv2.resize(picture, (2 * columns, 2 * rows), interpolation=interpolation)
    margins = [(0, -side % STRIDE) for side in (rows, columns)]
    described = np.pad(describe(np.asarray(resized, np.uint8), glass), [*margins, (0, 0)], mode="symmetric")
    odds = u_net(described, _layer, lambda values: values.repeat(2, axis=0).repeat(2, axis=1))
    return np.asarray(cv2.resize(odds[:rows, :columns, 0], (width, height)), np.float32)


def _layer(name: str, values: Plane) -> Plane:
    """Apply one layer to values [H, W, in], as a matrix product for each position in its kernel."""
    kernel = _weights()[f"{name}.kernel"]  # [side, side, in, out]
    bias = _weights()[f"{name}.bias"]
    side = len(kernel)
    step = 2 if name.startswith("down") else 1
    height, width = values.shape[:2]
    padded = np.pad(values, [(side // 2,) * 2] * 2 + [(0, 0)])
    result = np.full((height // step, width // step, len(bias)), bias)
    for row, column in product(range(side), repeat=2):
        result += padded[row : row + height : step, column : column + width : step] @ kernel[row, column]
    return result if name == "last" else np.maximum(result, 0, out=result)


@cache
def _weights() -> dict[str, Plane]:
    return {name: values.astype(np.float32) for name, values in safetensors.numpy.load_file(WEIGHTS).items()}
