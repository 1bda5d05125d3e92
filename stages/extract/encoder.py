"""A loaded encoder on its device, tuned, and checked against the plain float32 model."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wsi_pipeline.stages.common.errors import SlideError, UsageError
from wsi_pipeline.stages.common.gpu_errors import is_out_of_memory, spoils_the_process
from wsi_pipeline.stages.extract.encoders.backbones import Backbone
from wsi_pipeline.stages.extract.encoders.catalogue import EncoderSpec, Preprocessing
from wsi_pipeline.stages.extract.encoders.drawn_tiles import drawn_tiles
from wsi_pipeline.stages.extract.matched_resize import ReducedTiles
from wsi_pipeline.stages.extract.tuning import Network, has_bfloat16, plain_network, tuned_network

LEAST_COSINE = 0.995  # of a tuned network's features to the plain one's
LEAST_COSINE_RESIZED = 0.9995  # of a tile that was resized on the device to one that was resized before
PROBE_SIDE = 512
LARGEST_RESIZED_ON_DEVICE = 768  # Larger tiles take longer to copy than to resize.
BATCHES_TO_RECOVER = 50
log = logging.getLogger(__name__)


class Encoder:
    """Maps uint8 images [batch, side, side, 3] to float32 features. On the CPU, threads may share one.

    Args:
        load: Builds the backbone. It is called again if the tuned form fails its check.
        device: A torch device.
        precision: A value of --precision.
        compiled: Whether to use torch.compile.

    Attributes:
        fell_back: What was wrong with the tuned form, if the encoder runs in plain float32 instead.
        batch_limit: The largest batch that the device has had memory for, once it has run out.
    """

    def __init__(
        self, load: Callable[[], Backbone], device: str, precision: str = "auto", compiled: bool = False
    ) -> None:
        use_true_float32()
        torch.backends.cudnn.benchmark = False  # Every slide ends on a batch of a new size.
        backbone = load()
        self.device = torch.device(device)
        self.spec = backbone.spec
        self.preprocessing = backbone.preprocessing
        self.precision = native_precision(self.device, self.spec) if precision == "auto" else precision
        self.accelerated = self.device.type != "cpu"
        self.batch_limit: int | None = None
        self._batches_within_limit = 0
        # torch.cpu has streams and events that do nothing, so one path serves every device.
        self._queues: Any = torch.cuda if self.device.type == "cuda" else torch.cpu
        self._copies = self._queues.Stream()

        tile = drawn_tiles(1, PROBE_SIDE)
        probe = resize_tiles(tile, self.preprocessing)
        self._network: Network = plain_network(backbone, self.device)
        expected = self(probe)
        self.width = expected.shape[1]
        if not np.isfinite(expected).all() or self.spec.width not in (None, self.width):
            raise UsageError(f"These weights do not give the features of {self.spec.name}. Check --weights.")
        self.fell_back = self._tune(backbone, compiled, probe, expected)
        if self.fell_back:
            if self.precision == "int8":  # Its features are a set of their own, so nothing else may stand in.
                raise UsageError(f"{self.spec.name} in int8 {self.fell_back} on this machine. Leave --precision out.")
            log.warning(f"{self.spec.name} runs in plain float32: its tuned {self.precision} form {self.fell_back}")
            self._network = plain_network(load(), self.device)
            self.precision = "float32"
        self._resizes = self.accelerated and self._resizes_alike(tile, probe)

    def __call__(self, images: Tensor, resized: bool = True) -> np.ndarray:
        return self.start(images, resized)()

    def resizes(self, side: int) -> bool:
        """Tell whether tiles of this size are better resized on the device."""
        return self._resizes and self.preprocessing.resize < side <= LARGEST_RESIZED_ON_DEVICE

    @torch.inference_mode()
    def start(
        self, images: Tensor, resized: bool = True, reduced: ReducedTiles | None = None
    ) -> Callable[[], np.ndarray]:
        """Queue a batch on the device, and return what waits for its features. `images` must last until then.

        Tiles that are not yet `resized` are resized there, in the way of `reduced` if they are from a reduced decode.
        """
        while True:
            at_once = min(self.batch_limit or len(images), len(images))
            try:
                result = self._queue(images, resized, reduced)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if at_once == 1:
                    raise SlideError(f"{self.device} has no memory for even one tile. Is another job on it?") from error
            else:
                self._recover(len(images))
                return result
            self.batch_limit = at_once // 2
            self._batches_within_limit = 0
            self._queues.synchronize()
            torch.cuda.empty_cache()  # cuBLAS and cuDNN cannot use what torch has reserved.

    def _queue(self, images: Tensor, resized: bool, reduced: ReducedTiles | None) -> Callable[[], np.ndarray]:
        cuda = self.device.type == "cuda"
        parts = []
        outputs = []
        at_once = self.batch_limit or len(images)
        for number, part in enumerate(images.split(at_once)):
            with self._queues.stream(self._copies):
                parts.append(part.to(self.device, non_blocking=cuda))
            self._queues.current_stream().wait_stream(self._copies)
            if resized:
                ready = parts[-1]
            elif reduced:
                ready = reduced.part(number * at_once, at_once).resize(parts[-1], self.preprocessing)
            else:
                ready = resize_tiles(parts[-1].float(), self.preprocessing)
            outputs.append(self._network(ready).float())
        features = torch.cat(outputs).to("cpu", non_blocking=cuda)
        done = torch.cuda.Event(blocking=True) if cuda else self._queues.Event()  # Waiting then takes no core.
        done.record()

        def result() -> np.ndarray:
            done.synchronize()
            parts.clear()  # Only now may the copy stream reuse their memory.
            return features.numpy().copy()

        return result

    def _recover(self, batch: int) -> None:
        """Try a larger batch again now and then: whatever took the memory may have gone."""
        if self.batch_limit and self.batch_limit < batch:
            self._batches_within_limit += 1
            if self._batches_within_limit >= BATCHES_TO_RECOVER:
                self.batch_limit *= 2
                self._batches_within_limit = 0

    def _tune(self, backbone: Backbone, compiled: bool, probe: Tensor, expected: np.ndarray) -> str | None:
        """Switch to the fast form, and say what is wrong with it, if anything."""
        try:
            self._network = tuned_network(backbone, self.device, self.precision, compiled)
            cosine = _cosine(self(probe), expected)
        except (RuntimeError, AttributeError) as error:
            if spoils_the_process(error):
                raise
            return f"failed ({error})"
        return None if cosine >= LEAST_COSINE else f"gives other features (cosine {cosine:.4f})"

    def _resizes_alike(self, tile: Tensor, probe: Tensor) -> bool:
        with suppress(NotImplementedError):
            return _cosine(self(tile, resized=False), self(probe)) >= LEAST_COSINE_RESIZED
        return False


def use_true_float32() -> None:
    """Stop cuDNN and cuBLAS from rounding float32 to TF32's ten bits, as cuDNN does by default."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False


def native_precision(device: torch.device, spec: EncoderSpec) -> str:
    """Return the fastest precision that suits the encoder and that the hardware computes natively."""
    if device.type == "cuda":
        return spec.half if has_bfloat16(device) else "float16"
    return "bfloat16" if has_bfloat16(device) else "float32"


def resize_tiles(tiles: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Return square RGB tiles as the uint8 input [tiles, crop, crop, 3]. torch's filter is Pillow's, vectorised."""
    images = nn.functional.interpolate(
        tiles.permute(0, 3, 1, 2), preprocessing.resize, mode=preprocessing.interpolation, antialias=True
    )
    start = round((preprocessing.resize - preprocessing.crop) / 2)
    images = images.permute(0, 2, 3, 1)[:, start : start + preprocessing.crop, start : start + preprocessing.crop]
    return images.round().clamp_(0, 255).to(torch.uint8) if images.is_floating_point() else images


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float(torch.cosine_similarity(torch.from_numpy(a), torch.from_numpy(b)).min())
