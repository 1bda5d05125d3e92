"""An encoder with no weights: the mean colour of each quarter of a tile. Use it as `--extractor colour_encoder:build`.

If a model does well on these twelve numbers, it may be reading the stain and not the tissue.
"""

from torch import nn


def build() -> nn.Module:
    module = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
    module.input_size = 64
    return module
