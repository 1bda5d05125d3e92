"""Orders and neighbours of tiles, from their integer grid cells [N,2] (x, y). No canvas is ever allocated."""

import math

import torch
from torch import Tensor

from wsi_pipeline.stages.aggregate.layers.tables import cached_when_small


def square_side(tiles: int) -> int:
    """Return the side of the smallest square that holds `tiles`."""
    return math.isqrt(tiles - 1) + 1


@cached_when_small
def square_cells(tiles: int, device: torch.device) -> Tensor:
    """Return the cells of a bag without coordinates: a square filled row by row."""
    index = torch.arange(tiles, device=device)
    side = square_side(tiles)
    return torch.stack([index % side, index // side], dim=1)


def _raster_keys(cells: Tensor) -> tuple[Tensor, Tensor]:
    """Number the cells row by row, and return each one's number and the length of a row.

    An empty column keeps a row's end from touching the next row.
    """
    x, y = (cells - cells.amin(0)).unbind(1)
    stride = x.max() + 2
    return y * stride + x, stride


def raster_order(cells: Tensor) -> Tensor:
    """Return the permutation that sorts cells by (y, x)."""
    return _raster_keys(cells)[0].argsort(stable=True)


def hilbert_order(cells: Tensor) -> Tensor:
    """Return the permutation that sorts cells along a Hilbert curve over their bounding square."""
    shifted = cells - cells.amin(0)
    x, y = shifted.unbind(1)
    distance = torch.zeros_like(x)
    for level in reversed(range(int(shifted.max()).bit_length())):
        right, lower = x >> level, y >> level
        distance = 4 * distance + ((3 * right) ^ lower)
        # Descend into the quadrant. The curve's first quadrant is transposed, and its last also mirrored.
        inside = (1 << level) - 1
        mirror = inside * (right > lower)
        x, y = (x & inside) ^ mirror, (y & inside) ^ mirror
        x, y = torch.where(lower == 0, y, x), torch.where(lower == 0, x, y)
    return distance.argsort(stable=True)


def neighbour_table(cells: Tensor) -> Tensor:
    """Return [9,N]: each tile's 3×3 neighbourhood, row by row, with N for an absent cell.

    The cells must be in raster order.
    """
    keys, stride = _raster_keys(cells)
    steps = torch.arange(-1, 2, device=cells.device)
    wanted = keys + (steps[:, None] * stride + steps).view(9, 1)
    found = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
    return found.masked_fill_(keys[found] != wanted, len(keys))


@cached_when_small
def square_neighbour_table(tiles: int, device: torch.device) -> Tensor:
    """Return the neighbour table of a bag without coordinates."""
    return neighbour_table(square_cells(tiles, device))


def fill_square(tiles: Tensor) -> Tensor:
    """Repeat the leading rows of `tiles` [N,E] until their count is a square."""
    missing = square_side(len(tiles)) ** 2 - len(tiles)
    return torch.cat([tiles, tiles[:missing]]) if missing else tiles


def fold_square(weights: Tensor, tiles: int) -> Tensor:
    """Undo `fill_square` for per-row `weights`, adding each repeat's weight to its original's."""
    folded = weights[:tiles].clone()
    folded[: len(weights) - tiles] += weights[tiles:]
    return folded
