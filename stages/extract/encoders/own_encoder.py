"""A user's encoder: a function that builds a module from normalised image batches to vectors."""

import hashlib
from dataclasses import asdict
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.user_code import FileCode, UserCode, blaming_user_code
from wsi_pipeline.stages.extract.encoders.catalogue import IMAGENET, Preprocessing


class OwnEncoder(NamedTuple):
    """A user's module, what it wants of its input, and a hash of that, its code and its tensors.

    `sha256_without_imports` covers only the named file of its code.
    """

    module: nn.Module
    preprocessing: Preprocessing
    sha256: str
    sha256_without_imports: str


def build_own(code: FileCode, state: dict[str, Tensor] | None) -> OwnEncoder:
    """Call the user's function, and load `state` into its module if they gave --weights."""
    build = code.load()
    # Seeded, so that weights which start at random are the same in every process.
    with torch.random.fork_rng(devices=[]), blaming_user_code(f"{code}()"):
        torch.manual_seed(0)
        module = build()
        if not isinstance(module, nn.Module):
            _broken(code, f"it must return a torch.nn.Module, not {type(module).__name__}")
        if state is not None:
            module.load_state_dict(state)
    module = module.float().cpu().eval()
    preprocessing = _stated_preprocessing(code, module)
    hashes = [
        hashlib.sha256(f"{sha256} {asdict(preprocessing)}".encode()) for sha256 in (code.sha256, code.file_sha256)
    ]
    for part in module.modules():
        for name, value in sorted({**vars(part), **part._parameters, **part._buffers}.items()):
            if isinstance(value, Tensor | np.ndarray):
                array = value.detach().cpu().double().numpy() if isinstance(value, Tensor) else value
                content = f"{name} {array.shape}".encode() + array.tobytes()
                for hashed in hashes:
                    hashed.update(content)
    return OwnEncoder(module, preprocessing, *(hashed.hexdigest() for hashed in hashes))


@torch.no_grad()
def try_contract(code: UserCode, module: nn.Module, side: int) -> None:
    """Refuse a module that does not give one finite vector for each image, whatever else is in the batch."""
    images = torch.randn(3, 3, side, side, generator=torch.Generator().manual_seed(0))
    with blaming_user_code(f"Trying {code} on images of {side} pixels"):
        together = module(images.clone())
        alone = module(images[:1].clone())
    for found, count in ((together, 3), (alone, 1)):
        if not isinstance(found, Tensor) or found.ndim != 2 or len(found) != count or not found.numel():
            given = f"shape {list(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
            _broken(code, f"for {count} image(s) it must return a tensor of shape [{count}, width], not {given}")
    if not together.isfinite().all():
        _broken(code, "its features hold NaN or infinity")
    if together.shape[1:] != alone.shape[1:] or (together[0] - alone[0]).norm() > 1e-2 * alone.norm() + 1e-5:
        _broken(code, "an image's features must not depend on chance, or on the other images in its batch")


def _stated_preprocessing(code: UserCode, module: nn.Module) -> Preprocessing:
    def per_channel(name: str, default: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(np.broadcast_to(np.ravel(getattr(module, name, default)).astype(float), 3).tolist())

    try:
        side = int(np.ravel(getattr(module, "input_size", 224))[-1])
        mean = per_channel("mean", IMAGENET[0])
        std = per_channel("std", IMAGENET[1])
        if side < 1 or not min(std) > 0:
            raise ValueError
    except (TypeError, ValueError):
        _broken(code, "input_size must be a number of pixels, and mean and std one or three numbers, std above 0")
    return Preprocessing(resize=side, interpolation="bilinear", normalisation=(mean, std), crop=side)


def _broken(code: UserCode, rule: str) -> NoReturn:
    raise UsageError(f"{code} breaks the encoder contract: {rule}. docs/own-models.md has an example.")
