"""An encoder's network in its plain form, and in the fastest form for a device and a precision."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.extract.cpu.fused_resnet import FusedResNet, onednn_runs
from wsi_pipeline.stages.extract.cpu.int8_resnet import Int8ResNet
from wsi_pipeline.stages.extract.encoders.backbones import Backbone

Network = Callable[[Tensor], Tensor]
"""From uint8 images [batch, side, side, 3] on its device to features."""


def has_bfloat16(device: torch.device) -> bool:
    """Tell whether the device computes in bfloat16 natively."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def plain_network(backbone: Backbone, device: torch.device) -> Network:
    """Return the network as its makers built it, in float32."""
    return _normalising(backbone.requires_grad_(False).to(device), backbone, device)


def tuned_network(backbone: Backbone, device: torch.device, precision: str, compiled: bool) -> Network:
    """Return the network's fastest form. The backbone is changed in place: a copy would double the memory."""
    if precision == "int8":
        if device.type != "cpu":
            raise UsageError("--precision int8 is for CPUs. Leave it out, which is faster here, or add --device cpu.")
        return Int8ResNet(backbone.network, backbone.preprocessing.normalisation)
    dtype = getattr(torch, precision)
    if backbone.spec.pooling == "stage3":
        network = FusedResNet(backbone.network, device, dtype, packed=not compiled)
        return _normalising(torch.compile(network, dynamic=True) if compiled else network, backbone, device)

    if backbone.spec.library == "timm" and backbone.spec.pooling == "class":
        backbone.network.blocks[-1] = ClassTokenBlock(backbone.network.blocks[-1])
    for module in backbone.modules():
        if hasattr(module, "fused_attn") and backbone.spec.pooling != "own":
            setattr(module, "fused_attn", True)  # noqa: B010 (timm lets the environment turn it off)
        # Casting once spares autocast doing it for every batch. Norms and the residual stream stay in float32.
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.to(dtype)
    if compiled:
        # The blocks are alike, so compiling them one by one takes a fraction of the time of the whole.
        for block in getattr(backbone.network, "blocks", None) or [backbone]:
            block.compile(dynamic=True)
    elif device.type == "cpu" and onednn_runs(dtype) and backbone.spec.pooling != "own":
        _pack_linear_layers(backbone)

    def mixed_precision(images: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype):
            return backbone(images)

    return _normalising(backbone if dtype == torch.float32 else mixed_precision, backbone, device)


class ClassTokenBlock(nn.Module):
    """A ViT's last block, where only the class token is wanted: the others skip its MLP."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, tokens: Tensor) -> Tensor:
        block = self.block
        token = tokens[:, :1] + block.ls1(block.attn(block.norm1(tokens))[:, :1])
        return token + block.ls2(block.mlp(block.norm2(token)))


class PackedLinear(nn.Module):
    """A linear layer whose weights are laid out for oneDNN once, and not for every batch."""

    USUAL_ROWS = 8 * 197  # a batch of eight tiles, each of 197 tokens

    def __init__(self, linear: nn.Linear, gelu: bool) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight, self.USUAL_ROWS)
        self.bias = linear.bias
        self.activation: tuple[object, ...] = ("gelu", [], "none") if gelu else ("none", [], "")

    def forward(self, rows: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(rows.to(self.packed.dtype), self.packed, self.bias, *self.activation)


def _pack_linear_layers(backbone: Backbone) -> None:
    """Swap each linear layer for a packed one. The first of an MLP takes its GELU along."""
    for parent in [module for module in backbone.modules() if not isinstance(module, nn.Linear)]:
        activation = getattr(parent, "act", None)
        plain_mlp = type(parent).__name__ == "Mlp" and type(activation).__name__ == "GELU"
        for name, child in parent.named_children():
            if isinstance(child, nn.Linear):
                setattr(parent, name, PackedLinear(child, gelu=plain_mlp and name == "fc1"))
        if plain_mlp:
            parent.act = nn.Identity()


def _normalising(network: Callable[[Tensor], Tensor], backbone: Backbone, device: torch.device) -> Network:
    """Put the encoder's normalisation in front of a network."""
    # Along a whole row of pixels, because torch does not vectorise over three channels.
    normalisation = torch.tensor(backbone.preprocessing.normalisation, device=device) * 255
    mean, std = normalisation.repeat(1, backbone.preprocessing.crop)
    shift = -mean / std
    gain = 1 / std

    def forward(images: Tensor) -> Tensor:
        rows = torch.addcmul(shift, images.flatten(2).float(), gain)
        return network(rows.view(images.shape).permute(0, 3, 1, 2))

    return forward
