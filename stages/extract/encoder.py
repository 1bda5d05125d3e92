"""A loaded encoder on its device, tuned, and checked against the plain float32 model."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from wsi_pipeline.stages.errors import SlideError, UsageError
from wsi_pipeline.stages.extract.backbones import Backbone, load_backbone
from wsi_pipeline.stages.extract.catalogue import Preprocessing
from wsi_pipeline.stages.extract.fused_resnet import FusedResNet
from wsi_pipeline.stages.extract.weights import Weights

LEAST_COSINE = 0.995
log = logging.getLogger(__name__)


class Encoder:
    """Maps uint8 images [batch, side, side, 3] to float32 features. On the CPU, threads may share one."""

    def __init__(self, weights: Weights, device: str, precision: str = "auto") -> None:
        backbone = load_backbone(weights).requires_grad_(False)
        self.device, self.preprocessing = torch.device(device), backbone.preprocessing
        self.precision = native_precision(self.device) if precision == "auto" else precision
        self.batch_limit = 2**16
        mean, std = torch.tensor(self.preprocessing.normalisation, device=self.device) * 255
        self._shift, self._gain = -mean / std, 1 / std
        torch.backends.cudnn.benchmark = False  # Every slide ends on a batch of a new size.

        probe = _probe_image(self.preprocessing.crop)
        self._network: Callable[[Tensor], Tensor] = backbone.to(self.device)
        expected = self(probe)
        self.width = expected.shape[1]
        if not np.isfinite(expected).all() or self.width != (weights.spec.width or self.width):
            raise UsageError(f"{weights.path} does not give the features of {weights.spec.name}. Check --weights.")
        if self.precision == "float32" and weights.spec.pooling != "stage3":
            return
        if problem := self._tune(backbone, probe, expected):
            log.warning(f"{weights.spec.name} runs in plain float32: its tuned {self.precision} form {problem}")
            self._network, self.precision = load_backbone(weights).to(self.device), "float32"

    @torch.inference_mode()
    def __call__(self, images: Tensor) -> np.ndarray:
        while True:
            try:
                return torch.cat([self._encode(part) for part in images.split(self.batch_limit)]).cpu().numpy()
            except torch.OutOfMemoryError as error:
                self.batch_limit = min(self.batch_limit, len(images)) // 2
                if not self.batch_limit:
                    self.batch_limit = 1
                    raise SlideError(f"{self.device} has no memory for even one tile. Is another job on it?") from error

    def _encode(self, images: Tensor) -> Tensor:
        on_device = images.to(self.device, non_blocking=True)
        return self._network(torch.addcmul(self._shift, on_device.float(), self._gain).permute(0, 3, 1, 2)).float()

    def _tune(self, backbone: Backbone, probe: Tensor, expected: np.ndarray) -> str | None:
        """Switch to the fast form, and say what is wrong with it, if anything."""
        dtype = getattr(torch, self.precision)
        try:
            if backbone.spec.pooling == "stage3":
                self._network = FusedResNet(backbone.network, self.device, dtype)
            else:
                self._network = _mixed_precision(backbone, self.device, dtype)
            cosine = float(torch.cosine_similarity(torch.from_numpy(self(probe)), torch.from_numpy(expected)))
        except (RuntimeError, AttributeError) as error:
            return f"failed ({error})"
        return None if cosine >= LEAST_COSINE else f"gives other features (cosine {cosine:.4f})"


def native_precision(device: torch.device) -> str:
    """Return the fastest precision that the hardware computes natively."""
    if device.type == "cuda":
        return "float16"
    return "bfloat16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"


def resize_tile(tile: np.ndarray, preprocessing: Preprocessing) -> Tensor:
    """Return a square RGB tile as the uint8 input [crop, crop, 3]. torch's filter is Pillow's, vectorised."""
    image = torch.from_numpy(tile).unsqueeze(0).permute(0, 3, 1, 2)
    image = nn.functional.interpolate(image, preprocessing.resize, mode=preprocessing.interpolation, antialias=True)
    start = round((preprocessing.resize - preprocessing.crop) / 2)
    return image.permute(0, 2, 3, 1)[0, start : start + preprocessing.crop, start : start + preprocessing.crop]


def _mixed_precision(backbone: Backbone, device: torch.device, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    # Casting once spares autocast doing it for every batch. Norms and the residual stream stay in float32.
    for module in backbone.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.to(dtype)

    def forward(images: Tensor) -> Tensor:
        with torch.autocast(device.type, dtype):
            return backbone(images)

    return forward


def _probe_image(side: int) -> Tensor:
    """Return smooth random blotches between eosin pink and haematoxylin blue."""
    blotches = torch.rand(1, 1, side // 8, side // 8, generator=torch.Generator().manual_seed(0))
    share = nn.functional.interpolate(blotches, side, mode="bilinear")[..., None][0]
    return torch.lerp(torch.tensor([240.0, 190, 215]), torch.tensor([70.0, 40, 130]), share).to(torch.uint8)
