"""A depthwise 3×3 convolution over the tile grid, through a table of neighbours."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

BLOCK = 128  # tiles whose nine neighbours are gathered at one time, which keeps them in a CPU's cache
CONTRAST = 2.0  # the gain of a filter that starts as one


def _gathered(tiles: Tensor, pad_token: Tensor, weight: Tensor, neighbours: Tensor) -> Tensor:
    padded = torch.cat([tiles, pad_token[None]])
    return torch.cat([_around(padded, block).mul_(weight[:, None]).sum(0) for block in _blocks(neighbours, 1)])


class _Gathered(torch.autograd.Function):
    """Being neighbours is mutual, so the backward pass gathers too. Autograd would keep and scatter nine copies."""

    @staticmethod
    def forward(ctx: Any, tiles: Tensor, pad_token: Tensor, weight: Tensor, neighbours: Tensor) -> Tensor:
        ctx.save_for_backward(tiles, pad_token, weight, neighbours)
        return _gathered(tiles, pad_token, weight, neighbours)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        tiles, pad_token, weight, neighbours = ctx.saved_tensors
        absent = (neighbours == len(tiles)).to(grad.dtype) @ grad
        padded = F.pad(grad, (0, 0, 0, 1))
        grad_weight = absent * pad_token
        grad_tiles = []
        for block, own in zip(_blocks(neighbours.flip(0), 1), _blocks(tiles, 0), strict=True):
            around = _around(padded, block)
            grad_weight += (around * own).sum(1)
            grad_tiles.append(around.mul_(weight[:, None]).sum(0))
        return torch.cat(grad_tiles), (absent * weight).sum(0), grad_weight, None


def _blocks(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.split(BLOCK if x.is_cpu else 128 * BLOCK, dim)


def _around(padded: Tensor, neighbours: Tensor) -> Tensor:
    """Return the rows [9,B,C] that a block of the table [9,B] names."""
    return padded.index_select(0, neighbours.flatten()).unflatten(0, neighbours.shape)


class LocalConv(nn.Module):
    """Takes tiles [N,C] and their neighbour table [9,N]. Absent cells hold a learned token."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(9, channels).uniform_(-1 / 3, 1 / 3))
        self.bias = nn.Parameter(torch.empty(channels).uniform_(-1 / 3, 1 / 3))
        self.pad_token = nn.Parameter(torch.zeros(channels))

    @torch.no_grad()
    def start_as_contrast(self) -> None:
        """Make each channel say how a tile differs from the mean of its eight neighbours.

        On a grid that is turned and flipped at random, most of a random filter gives only noise.
        """
        self.weight.fill_(-CONTRAST / 8)
        self.weight[4] = CONTRAST

    def forward(self, tiles: Tensor, neighbours: Tensor) -> Tensor:
        convolve = _Gathered.apply if torch.is_grad_enabled() else _gathered
        return convolve(tiles, self.pad_token, self.weight, neighbours) + self.bias
