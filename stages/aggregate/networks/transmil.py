"""TransMIL (Shao et al., 2021): two Nyström attention layers around a convolutional position layer.

The tiles [N,512] are repeated up to a square count and follow a class token, whose last state is the embedding.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.layers.neighbours import fill_square, fold_square, square_side
from wsi_pipeline.stages.aggregate.layers.nystrom import NystromAttention
from wsi_pipeline.stages.aggregate.layers.pooling import stem

WIDTH = 512
ATTENTION_DROPOUT = 0.1
LARGEST_QUICK_SIDE = 16  # On larger squares, `_Depthwise7x7` is no faster than torch's own.


class _Depthwise7x7(torch.autograd.Function):
    """Both gradients are forward convolutions, which a CPU runs several times as fast as torch's backward."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, kernel: Tensor) -> Tensor:
        ctx.save_for_backward(image, kernel)
        return F.conv2d(image, kernel, padding=3, groups=WIDTH)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        image, kernel = ctx.saved_tensors
        grad_image = F.conv2d(grad, kernel.flip(2, 3), padding=3, groups=WIDTH)
        return grad_image, F.conv2d(image, grad.transpose(0, 1), padding=3, groups=WIDTH).transpose(0, 1)


class PositionLayer(nn.Module):
    """Add depthwise 7×7, 5×5 and 3×3 convolutions to a square of tiles [side²,512]."""

    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(WIDTH, WIDTH, size, padding="same", groups=WIDTH) for size in (7, 5, 3))

    def forward(self, tiles: Tensor) -> Tensor:
        large, medium, small = (self.get_parameter(f"convs.{i}.weight") for i in range(3))
        bias = sum(self.get_parameter(f"convs.{i}.bias") for i in range(3))
        # The sum of the three convolutions is one convolution by the sum of their kernels.
        kernel = large + F.pad(medium + F.pad(small, (1,) * 4), (1,) * 4)
        side = square_side(len(tiles))
        image = tiles.view(1, side, side, WIDTH).permute(0, 3, 1, 2)
        if tiles.device.type == "cpu" and side <= LARGEST_QUICK_SIDE:
            spread = _Depthwise7x7.apply(image, kernel)
        else:
            spread = F.conv2d(image, kernel, padding=3, groups=WIDTH)
        return tiles + spread.permute(0, 2, 3, 1).reshape(-1, WIDTH) + bias


class TransMIL(nn.Module):
    width = WIDTH
    branch_ends = ("first.out", "second.out", "position")

    def __init__(self, in_dim: int, *, dropout: float) -> None:
        super().__init__()
        self.stem = stem(in_dim, WIDTH, nn.ReLU(), dropout)
        self.class_token = nn.Parameter(torch.randn(1, WIDTH))
        self.first_norm = nn.LayerNorm(WIDTH)
        self.first = NystromAttention(WIDTH, ATTENTION_DROPOUT)
        self.position = PositionLayer()
        self.second_norm = nn.LayerNorm(WIDTH)
        self.second = NystromAttention(WIDTH, ATTENTION_DROPOUT)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, features: Tensor, cells: Tensor | None) -> tuple[Tensor, Tensor]:
        tokens = torch.cat([self.class_token, fill_square(self.stem(features))])
        token, tiles = (tokens + self.first(self.first_norm(tokens))).split([1, len(tokens) - 1])
        attended, rows = self.second.first_token(self.second_norm(torch.cat([token, self.position(tiles)])))
        embedding = self.norm(token[0] + attended)
        # The approximation can go negative. The floor leaves something to normalise even if all of it does.
        attention = fold_square(rows.detach().mean(0)[1:].clamp(min=1e-30), len(features))
        return embedding, attention / attention.sum()
