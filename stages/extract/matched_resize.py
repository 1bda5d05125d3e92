"""Resizing tiles that were decoded at a reduced scale, to nearly the pixels that a full decode would give.

Along one axis, the reduced decode is a matrix D and the encoder's resize is a matrix T. If neighbouring pixels are
correlated as C, the best linear estimate of T x from D x is M D x, with M = T C Dᵀ (D C Dᵀ)⁻¹.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from wsi_pipeline.stages.extract.encoders.catalogue import Preprocessing
from wsi_pipeline.stages.slides.reading.reduced_decode import Phase, ReducedDecode

NEIGHBOUR_CORRELATION = 0.9
SMALLEST_WEIGHT = 1e-3
BAND_ROWS = 16
KEPT_MATRICES = 256


@dataclass(frozen=True)
class ReducedTiles:
    """What a matched resize must know of a batch: how its tiles were decoded, and their x and y in level 0."""

    decode: ReducedDecode
    corners: Sequence[Sequence[int]]

    def part(self, first: int, count: int) -> "ReducedTiles":
        return ReducedTiles(self.decode, self.corners[first : first + count])

    def resize(self, tiles: Tensor, preprocessing: Preprocessing) -> Tensor:
        """Return uint8 tiles [tiles, side, side, 3] as the encoder's input [tiles, crop, crop, 3], on their device."""
        across = [self.decode.phase(x, axis=0) for x, _ in self.corners]
        down = [self.decode.phase(y, axis=1) for _, y in self.corners]
        if tiles.device.type == "cpu":
            return _resize_in_bands(tiles, across, down, self.decode, preprocessing)
        rows = torch.stack([_matrix(self.decode, phase, preprocessing, tiles.device) for phase in down])
        columns = torch.stack([_matrix(self.decode, phase, preprocessing, tiles.device) for phase in across])
        planes = rows[:, None] @ tiles.permute(0, 3, 1, 2).float() @ columns[:, None].mT
        return planes.permute(0, 2, 3, 1).round().clamp_(0, 255).to(torch.uint8)


class _Band(NamedTuple):
    """A few rows of a matrix, with only the columns in which they are not zero."""

    rows: slice
    columns: slice
    weights: Tensor


def _resize_in_bands(
    tiles: Tensor, across: list[Phase], down: list[Phase], decode: ReducedDecode, preprocessing: Preprocessing
) -> Tensor:
    """Multiply by the matrices' narrow bands alone, which on a CPU is faster than the whole product."""
    resized = np.empty((len(tiles), preprocessing.crop, preprocessing.crop, 3), np.uint8)
    for number, tile in enumerate(tiles.numpy()):
        shortened = _multiply(_bands(decode, down[number], preprocessing), tile.astype(np.float32))
        turned = _multiply(_bands(decode, across[number], preprocessing), cv2.transpose(shortened))
        resized[number] = cv2.transpose(cv2.convertScaleAbs(np.maximum(turned, 0, out=turned)))  # rounds and clips
    return torch.from_numpy(resized)


def _multiply(bands: list[_Band], picture: np.ndarray) -> np.ndarray:
    """Resize a float32 picture along its first axis."""
    rows = torch.from_numpy(picture).flatten(1)
    product = torch.empty(bands[-1].rows.stop, rows.shape[1])
    for band in bands:
        torch.mm(band.weights, rows[band.columns], out=product[band.rows])
    return product.view(-1, *picture.shape[1:]).numpy()


@lru_cache(KEPT_MATRICES)
def _bands(decode: ReducedDecode, phase: Phase, preprocessing: Preprocessing) -> list[_Band]:
    matrix = _matrix(decode, phase, preprocessing, torch.device("cpu"))
    bands = []
    for first in range(0, len(matrix), BAND_ROWS):
        rows = slice(first, min(first + BAND_ROWS, len(matrix)))
        used = matrix[rows].any(dim=0).nonzero()
        columns = slice(int(used.min()), int(used.max()) + 1)
        bands.append(_Band(rows, columns, matrix[rows, columns].contiguous()))
    return bands


@lru_cache(KEPT_MATRICES)
def _matrix(decode: ReducedDecode, phase: Phase, preprocessing: Preprocessing, device: torch.device) -> Tensor:
    """Return M [crop, side]."""
    reduce, own_columns = decode.matrix(phase)
    positions = np.arange(reduce.shape[1])
    correlation = (NEIGHBOUR_CORRELATION**positions)[np.abs(positions[:, None] - positions)]
    covariance = correlation @ reduce.T  # of each full-size pixel with each decoded one
    wanted = _plain_resize(decode.span, preprocessing) @ covariance[own_columns]
    matrix = np.linalg.solve(reduce @ covariance, wanted.T).T
    matrix[np.abs(matrix) < SMALLEST_WEIGHT] = 0
    matrix /= matrix.sum(axis=1, keepdims=True)
    return torch.from_numpy(matrix.astype(np.float32, order="C")).to(device)


@lru_cache(8)
def _plain_resize(span: int, preprocessing: Preprocessing) -> np.ndarray:
    """Return T [crop, span], by resizing an identity matrix along one axis."""
    size = (preprocessing.resize, span)
    matrix = nn.functional.interpolate(
        torch.eye(span)[None, None], size, mode=preprocessing.interpolation, antialias=True
    )
    start = round((preprocessing.resize - preprocessing.crop) / 2)
    return matrix[0, 0, start : start + preprocessing.crop].numpy()
