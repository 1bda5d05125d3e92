"""S4MIL (Fillioux et al., 2023): one diagonal state-space layer over the tiles, then a channel-wise maximum.

Each of the 512 channels is convolved causally with a kernel made of 16 complex modes:

    κ_l = 2 Re Σ_n C_n (exp(ΔA_n) − 1) / A_n · exp(lΔA_n)
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.layers.neighbours import square_side
from wsi_pipeline.stages.aggregate.layers.pooling import log_uniform_steps, stem

WIDTH = 512
MODES = 16
NEGLIGIBLE = -40.0  # exponents stop here, before their products become slow subnormal numbers


class S4D(nn.Module):
    """Maps x [N,512] to κ ∗ x + skip ⊙ x."""

    def __init__(self) -> None:
        super().__init__()
        self.log_step = nn.Parameter(log_uniform_steps(WIDTH).log())
        self.log_damping = nn.Parameter(torch.full((WIDTH * MODES,), math.log(0.5)))  # Re A = −exp(this)
        self.frequency = nn.Parameter(math.pi * torch.arange(MODES).repeat(WIDTH))  # Im A
        self.readout = nn.Parameter(torch.randn(WIDTH, MODES, 2) * 0.5**0.5)  # C, as real and imaginary parts
        self.skip = nn.Parameter(torch.randn(WIDTH))

    def kernel(self, length: int) -> Tensor:
        """Return κ [512,length].

        Writing l = side · i + j splits each power in two, so only 2√length powers of a mode are ever
        made, and a matrix product sums the modes.
        """
        side = square_side(length)
        step = self.log_step.exp()[:, None]
        damping = -self.log_damping.exp().view(WIDTH, MODES)
        frequency = self.frequency.view(WIDTH, MODES)
        fine_lags = torch.arange(max(side, 2), dtype=step.dtype, device=step.device)
        lags = torch.cat([fine_lags, side * fine_lags[: math.ceil(length / side)]])[:, None]
        size = (lags * (step * damping)[:, None]).clamp(min=NEGLIGIBLE).exp()
        angle = lags * (step * frequency)[:, None]
        powers = torch.complex(size * angle.cos(), size * angle.sin())
        fine, coarse = powers.split([len(fine_lags), len(lags) - len(fine_lags)], dim=1)
        weight = 2 * torch.view_as_complex(self.readout) * (fine[:, 1] - 1) / torch.complex(damping, frequency)
        # Re(ab) is the dot product of conj(a) and b as pairs of reals.
        left = torch.view_as_real((weight[:, None] * coarse).conj_physical()).flatten(2)
        return torch.bmm(left, torch.view_as_real(fine).flatten(2).mT).flatten(1)[:, :length]

    def forward(self, x: Tensor) -> Tensor:
        length = len(x)
        size = 1 << (2 * length - 1).bit_length()  # at least 2N, so that the end never wraps to the start
        spectrum = torch.fft.rfft(x.T, n=size) * torch.fft.rfft(self.kernel(length), n=size)
        return x * self.skip + torch.fft.irfft(spectrum, n=size)[:, :length].T


class S4MIL(nn.Module):
    width = WIDTH

    def __init__(self, in_dim: int, *, dropout: float) -> None:
        super().__init__()
        self.stem = stem(in_dim, WIDTH, nn.ReLU(), dropout)
        self.norm = nn.LayerNorm(WIDTH)
        self.s4 = S4D()
        self.mix = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, features: Tensor, cells: Tensor | None) -> tuple[Tensor, Tensor]:
        tiles = F.glu(self.mix(F.gelu(self.s4(self.norm(self.stem(features))))))
        embedding, winners = tiles.max(0)
        return embedding, torch.bincount(winners, minlength=len(tiles)) / WIDTH
