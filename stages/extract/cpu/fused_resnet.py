"""ResNet-50's first three stages, rebuilt for inference.

Batch norm is folded into the convolutions and images are channels-last. On x86 the weights are packed once and
oneDNN applies each ReLU and shortcut inside the convolution, which is what compiling gives, without its wait.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from wsi_pipeline.stages.extract.cpu.winograd import WinogradConv

WINOGRAD_CHANNELS = 128  # With fewer, the transforms cost more than they save.


class FusedConv(nn.Module):
    """relu(conv(images) + shortcut), with the ReLU optional."""

    def __init__(self, conv: nn.Conv2d, relu: bool, packed: bool) -> None:
        super().__init__()
        self.conv = conv
        self.relu = relu
        self.geometry = (list(conv.padding), list(conv.stride), [1, 1], 1)  # and dilation and groups, for oneDNN
        self.packs = packed
        self.packed: Tensor | None = None

    def forward(self, images: Tensor, shortcut: Tensor | None = None) -> Tensor:
        if not self.packs:
            output = self.conv(images) if shortcut is None else self.conv(images).add_(shortcut)
            return output.relu_() if self.relu else output
        if self.packed is None:
            # The best layout depends on the image's size. With the wrong one, oneDNN repacks on every call.
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(self.conv.weight, *self.geometry, images.shape)
        operands = (self.packed, self.conv.bias, *self.geometry)
        activation = "relu" if self.relu else "none"
        if shortcut is None:
            return torch.ops.mkldnn._convolution_pointwise(images, *operands, activation, [], "")
        add_in_place = torch.ops.mkldnn._convolution_pointwise_.binary
        return add_in_place(shortcut, images, *operands, "add", 1.0, activation, [], "")


class FusedResNet(nn.Module):
    """Maps normalised images to the mean of the third stage's maps. `resnet` is timm's, with its weights."""

    def __init__(self, resnet: Any, device: torch.device, dtype: torch.dtype, packed: bool = True) -> None:
        super().__init__()
        self.dtype = dtype
        packed = packed and device.type == "cpu" and onednn_runs(dtype)

        def fold(conv: nn.Conv2d, norm: nn.BatchNorm2d, relu: bool = True) -> nn.Module:
            folded = fuse_conv_bn_eval(conv, norm).requires_grad_(False).to(device, dtype)
            folded.weight.data = folded.weight.contiguous(memory_format=torch.channels_last)
            plain_3x3 = (conv.kernel_size, conv.stride) == ((3, 3), (1, 1))
            if packed and dtype == torch.float32 and plain_3x3 and conv.in_channels >= WINOGRAD_CHANNELS:
                return WinogradConv(folded)
            return FusedConv(folded, relu, packed)

        self.stem = fold(resnet.conv1, resnet.bn1)
        self.blocks = [
            (
                fold(block.conv1, block.bn1),
                fold(block.conv2, block.bn2),
                fold(block.conv3, block.bn3),
                fold(block.downsample[0], block.downsample[1], relu=False) if block.downsample else nn.Identity(),
            )
            for block in (*resnet.layer1, *resnet.layer2, *resnet.layer3)
        ]

    def forward(self, images: Tensor) -> Tensor:
        maps = self.stem(images.to(self.dtype).contiguous(memory_format=torch.channels_last))
        maps = halve_by_maximum(maps)
        for narrow, spatial, widen, shortcut in self.blocks:
            maps = widen(spatial(narrow(maps)), shortcut(maps))
        return maps.permute(0, 2, 3, 1).flatten(1, 2).float().mean(1)


def halve_by_maximum(maps: Tensor) -> Tensor:
    """The stem's 3 × 3 max pooling, for even sides. On the CPU, torch's own also finds indices, and takes no bytes."""
    if maps.device.type != "cpu":
        return nn.functional.max_pool2d(maps, 3, 2, 1)
    # After a ReLU, bfloat16 numbers are in the order of their bits, and integers compare faster.
    values = maps.view(torch.int16) if maps.dtype == torch.bfloat16 else maps
    for _ in range(2):
        halved = torch.maximum(values[:, :, 0::2], values[:, :, 1::2])
        halved[:, :, 1:].clamp_(min=values[:, :, 1:-1:2])
        values = halved.transpose(2, 3)
    return values.view(maps.dtype).contiguous(memory_format=torch.channels_last)


def onednn_runs(dtype: torch.dtype) -> bool:
    """Tell whether oneDNN has fast kernels for this type on this processor."""
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
