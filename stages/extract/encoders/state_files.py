"""Reading a file of weights. No code in a pickle is ever run."""

import pickle
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.extract.encoders.catalogue import EncoderSpec


def read_state(path: Path, spec: EncoderSpec) -> dict[str, Tensor]:
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise misfit(path, spec, "it is cut short, or is not a file of plain tensors") from error
    if not isinstance(state, dict):
        raise misfit(path, spec, "it is not a state dict")
    return state


def misfit(path: Path, spec: EncoderSpec, cause: str) -> UsageError:
    right = f"the file from https://huggingface.co/{spec.repo}" if spec.repo else "its state dict"
    return UsageError(f"{path} does not load as {spec.name}: {cause}. Check --extractor, and give --weights {right}.")
