"""Drawn pictures that resemble stained tissue, the same on every machine: for checks and calibration."""

import numpy as np
import torch
from torch import Tensor, nn

# Optical density in red, green and blue (Ruifrok and Johnston, 2001).
HAEMATOXYLIN = (0.65, 0.70, 0.29)
EOSIN = (0.07, 0.99, 0.11)
DAB = (0.27, 0.57, 0.78)


def drawn_tiles(count: int, side: int) -> Tensor:
    """Return uint8 [count, side, side, 3]: nuclei on fibres with gaps of glass, in varied stains and scales.

    The int8 encoder is calibrated on these, so a change here changes its features.
    """
    random = np.random.RandomState(0)  # numpy promises never to change this generator's numbers.

    def noise(across: float, down: float) -> Tensor:
        coarse = random.standard_normal((1, 1, int(side / down) + 2, int(side / across) + 2))
        return nn.functional.interpolate(torch.from_numpy(coarse), side, mode="bicubic")[0, 0, :, :, None]

    tiles = []
    for index in range(count):
        grain = random.uniform(2.5, 9)
        strength = random.uniform(0.4, 1.6)
        nuclei = torch.sigmoid(6 * (noise(grain, grain) - random.uniform(0.2, 1.4))) * (1 + 0.3 * noise(1.5, 1.5))
        fibres = 0.55 + 0.25 * noise(*random.permutation([2, 3 * grain])) + 0.1 * noise(1, 1) + 0.15 * noise(30, 30)
        gap = random.uniform(8, 90)
        tissue = torch.sigmoid(12 * (noise(gap, gap) + random.uniform(-0.3, 1.8)))
        counterstain = torch.tensor(DAB if index % 4 == 3 else EOSIN, dtype=torch.float64)
        blue = (nuclei + random.uniform(0, 0.5) * fibres) * torch.tensor(HAEMATOXYLIN, dtype=torch.float64)
        density = (1.4 * blue + fibres * counterstain).clamp(min=0) * tissue * strength
        tiles.append(random.uniform(232, 255) * torch.exp(-density))
    return torch.stack(tiles).round().to(torch.uint8)
