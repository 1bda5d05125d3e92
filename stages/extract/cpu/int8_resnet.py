"""ResNet-50's first three stages in 8-bit integers, on oneDNN.

Activations are bytes with a scale for each channel. Weights have seven bits, because x86 processors without VNNI add
pairs of products in 16 bits, which eight would overflow: this way every processor gives the same features. The scales
come from drawn tiles, in float64 so that they too are the same everywhere, and never from a user's slides.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from wsi_pipeline.stages.extract.cpu.fused_resnet import halve_by_maximum
from wsi_pipeline.stages.extract.encoders.catalogue import Normalisation
from wsi_pipeline.stages.extract.encoders.drawn_tiles import drawn_tiles

CALIBRATION_TILES = 16
CALIBRATION_SIDE = 112
LARGEST_WEIGHT = 63
HEADROOM = 1.2  # above the largest activation that calibration saw
SIGNED_ZERO = 128


class Int8Conv:
    """A convolution from bytes at the scales `before` to bytes at `after`. `seen` is its calibration input."""

    def __init__(self, conv: nn.Conv2d, seen: Tensor, before: Tensor, after: Tensor) -> None:
        assert conv.bias is not None
        weight = conv.weight * before[:, None, None]
        step = weight.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-12) / LARGEST_WEIGHT
        # Rounding the running sum carries each error to the next tap, so that it cancels on smooth inputs.
        sums = (weight / step).flatten(2).cumsum(2).round()
        rounded = sums.diff(dim=2, prepend=torch.zeros_like(sums[..., :1])).view_as(weight)
        mean_error = (weight - rounded * step).sum((2, 3)) @ (seen.mean((0, 2, 3)) / before)
        self.weight = rounded.to(torch.int8)
        self.scales = (step.flatten() / after).float()
        self.bias = ((conv.bias + mean_error) / after).float()
        self.stride = list(conv.stride)
        self.padding = list(conv.padding)
        self._zeros = torch.zeros(len(after), dtype=torch.int64)
        self._packed: Tensor | None = None

    def __call__(self, maps: Tensor) -> Tensor:
        return torch.ops.onednn.qconv2d_pointwise(*self._operands(maps), *self._rest(), 1.0, 0, None, "relu", [], "")

    def signed(self, maps: Tensor, scale: float) -> Tensor:
        """Return the output without a ReLU, as bytes around SIGNED_ZERO."""
        convolve = torch.ops.onednn.qconv2d_pointwise
        return convolve(*self._operands(maps), *self._rest(), scale, SIGNED_ZERO, None, "none", [], "")

    def onto(self, maps: Tensor, shortcut: Tensor, scale: float = 1.0, zero: int = 0) -> Tensor:
        """Return relu(output + shortcut), in the shortcut's place."""
        addition: tuple[object, ...] = (1.0, 0, None, scale, zero, "sum", 1.0, "relu", [], "")
        return torch.ops.onednn.qconv2d_pointwise.binary(*self._operands(maps), shortcut, *self._rest(), *addition)

    def _operands(self, maps: Tensor) -> tuple[Any, ...]:
        """Return oneDNN's first arguments: the input and the weights, each with its scale and zero point."""
        if self._packed is None:
            geometry = (*self._rest()[1:], list(maps.shape))
            self._packed = torch.ops.onednn.qconv_prepack(self.weight, self.scales, 1.0, 0, *geometry)
        return maps, 1.0, 0, self._packed, self.scales, self._zeros

    def _rest(self) -> tuple[Any, ...]:
        """Return oneDNN's next arguments: bias, stride, padding, dilation and groups."""
        return self.bias, self.stride, self.padding, [1, 1], 1


class Int8Stage:
    """Bottleneck blocks that share one scale for their residual stream."""

    def __init__(self, blocks: Any, seen: Tensor, before: Tensor) -> None:
        folded = [[_fold(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in (1, 2, 3)] for block in blocks]
        projection = _fold(*blocks[0].downsample)
        projected = projection(seen)
        streams = [seen]
        inner: list[tuple[Tensor, Tensor]] = []
        for narrow, spatial, widen in folded:
            narrowed = narrow(streams[-1]).relu()
            mixed = spatial(narrowed).relu()
            streams.append((widen(mixed) + (streams[-1] if inner else projected)).relu())
            inner.append((narrowed, mixed))
        self.seen = streams[-1]
        self.scales = _scales(torch.cat(streams[1:]))
        self._projection = Int8Conv(projection, seen, before, self.scales)
        self._projected_scale = float((projected.abs().amax((0, 2, 3)) / self.scales).quantile(0.98)) / 127
        self._blocks = [
            (
                Int8Conv(narrow, stream, before if stream is seen else self.scales, _scales(narrowed)),
                Int8Conv(spatial, narrowed, _scales(narrowed), _scales(mixed)),
                Int8Conv(widen, mixed, _scales(mixed), self.scales),
            )
            for (narrow, spatial, widen), stream, (narrowed, mixed) in zip(folded, streams[:-1], inner, strict=True)
        ]

    def __call__(self, maps: Tensor) -> Tensor:
        (narrow, spatial, widen), *rest = self._blocks
        shortcut = self._projection.signed(maps, self._projected_scale)
        maps = widen.onto(spatial(narrow(maps)), shortcut, self._projected_scale, SIGNED_ZERO)
        for narrow, spatial, widen in rest:
            maps = widen.onto(spatial(narrow(maps)), maps)
        return maps


class Int8ResNet:
    """Takes the uint8 images [batch, side, side, 3] themselves: normalising is folded into the first layer."""

    def __init__(self, resnet: Any, normalisation: Normalisation) -> None:
        mean, std = torch.tensor(normalisation, dtype=torch.float64) * 255
        stem = _fold(resnet.conv1, resnet.bn1)
        pixels = drawn_tiles(CALIBRATION_TILES, CALIBRATION_SIDE)
        seen = stem(((pixels - mean) / std).permute(0, 3, 1, 2)).relu()
        assert stem.bias is not None
        stem.bias -= stem.weight.sum((2, 3)) @ (mean / std)
        scales = _scales(seen)
        self._stem = Int8Conv(stem, (pixels / std).permute(0, 3, 1, 2), 1 / std, scales)
        # Zero padding after normalising is the mean colour before it.
        self._margin = int(resnet.conv1.padding[0])
        self._mean_colour = mean.round().to(torch.uint8)
        self._stem.padding = [0, 0]
        self._stages = []
        seen = halve_by_maximum(seen)
        for blocks in (resnet.layer1, resnet.layer2, resnet.layer3):
            stage = Int8Stage(blocks, seen, scales)
            self._stages.append(stage)
            seen = stage.seen
            scales = stage.scales
        self._scales = scales.float()

    def __call__(self, images: Tensor) -> Tensor:
        margin = self._margin
        side = images.shape[1] + 2 * margin
        padded = self._mean_colour.repeat(side).expand(len(images), side, -1).contiguous().view(-1, side, side, 3)
        padded[:, margin:-margin, margin:-margin] = images
        maps = halve_by_maximum(self._stem(padded.permute(0, 3, 1, 2)))
        for stage in self._stages:
            maps = stage(maps)
        return maps.permute(0, 2, 3, 1).flatten(1, 2).float().mean(1) * self._scales


def _fold(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> nn.Conv2d:
    return fuse_conv_bn_eval(conv.double(), norm.double()).requires_grad_(False)


def _scales(seen: Tensor) -> Tensor:
    """Return what one step of each channel's byte stands for.

    A channel's range lies midway, geometrically, between its own peak and the layer's, since real tissue can excite
    a channel that drawn tiles do not.
    """
    peaks = seen.amax((0, 2, 3))
    top = peaks.max().clamp(min=1e-12)
    return HEADROOM * top * (peaks / top).clamp(min=0.05).sqrt() / 255
