"""3 × 3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray, 2016): a quarter of the multiplications.

With d a 6 × 6 patch of the input and g the filter, a 4 × 4 patch of the output is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A.
The transforms amplify rounding, so this is for float32 only.
"""

import math

import torch
from torch import Tensor, nn

# Interpolation at 0, ±1, ±2 and infinity.
B_T = [[4, 0, -5, 0, 1, 0], [0, -4, -4, 1, 1, 0], [0, 4, -4, -1, 1, 0], [0, -2, -1, 2, 1, 0], [0, 2, -1, -2, 1, 0], [0, 4, 0, -5, 0, 1]]  # fmt: skip  # noqa: E501
G = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # times 24
A_T = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]


class WinogradConv(nn.Module):
    """A stride-1, padding-1 convolution with bias and ReLU, on channels-last images."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        assert conv.bias is not None
        g = torch.tensor(G).double() / 24
        a_t = torch.tensor(A_T).float()
        b_t = torch.tensor(B_T).float()
        self.filters = torch.einsum("ai,ocij,bj->abco", g, conv.weight.double(), g).flatten(0, 1).float().contiguous()
        self.into = torch.kron(b_t, b_t)
        self.out_of = torch.kron(a_t, a_t)
        self.bias = conv.bias

    def forward(self, images: Tensor) -> Tensor:
        batch, channels, height, width = images.shape
        rows, columns = math.ceil(height / 4), math.ceil(width / 4)
        padding = (0, 0, 1, 4 * columns + 1 - width, 1, 4 * rows + 1 - height)
        padded = nn.functional.pad(images.permute(0, 2, 3, 1), padding)
        patches = padded.unfold(1, 6, 4).unfold(2, 6, 4).permute(4, 5, 0, 1, 2, 3).reshape(36, -1)
        products = torch.bmm((self.into @ patches).view(36, -1, channels), self.filters)
        blocks = (self.out_of @ products.view(36, -1)).view(4, 4, batch, rows, columns, -1).permute(2, 3, 0, 4, 1, 5)
        output = torch.add(blocks, self.bias, out=images.new_empty(blocks.shape))
        return output.view(batch, 4 * rows, 4 * columns, -1)[:, :height, :width].relu().permute(0, 3, 1, 2)
