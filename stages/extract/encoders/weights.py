"""Finding and reading an encoder's weights: the user's file, the Hugging Face cache, or a download.

No other model and no random weights ever stand in, and no code in a pickle is ever run.
"""

import errno
import hashlib
import importlib.metadata
import importlib.util
import json
import pickle
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

from wsi_pipeline.stages.common.errors import DiskError, UsageError
from wsi_pipeline.stages.common.extras import install_command
from wsi_pipeline.stages.common.user_code import FileCode, locate_code
from wsi_pipeline.stages.extract.encoders.catalogue import EncoderSpec, pretrained_config

if TYPE_CHECKING:
    from torch import Tensor

WEIGHT_FILES: tuple[str, ...] = ("model.safetensors", "pytorch_model.bin")
CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS)


class WeightsNotHere(UsageError):
    """The weights are not in the cache, and the caller asked for no download."""


@dataclass(frozen=True)
class Weights:
    """An encoder's weights on this machine.

    Attributes:
        sha256: The hash of the file. For a user's encoder, that of its code and of the tensors that it ends up with.
        given: Whether the user named the file.
        code: The function that builds a user's encoder.
        sha256_without_imports: Where that function's file imports others of the user's, the hash without those.
    """

    spec: EncoderSpec
    path: Path
    sha256: str
    given: bool
    code: FileCode | None = None
    sha256_without_imports: str | None = None

    @property
    def imports_edited_at(self) -> float:
        """When a local file that a user's encoder imports was last changed."""
        return self.code.imports_edited_at if self.code else 0


def locate_weights(spec: EncoderSpec, given: Path | None = None, download: bool = True) -> Weights:
    """Return an encoder's weights with their hash.

    Args:
        spec: The encoder.
        given: The user's file of weights, or the folder that holds it.
        download: Whether to fetch weights that the cache lacks. If not, they raise WeightsNotHere.
    """
    if spec.library == "own":
        return _own(spec, _local(given) if given else None)
    if spec.library == "transformers" and not importlib.util.find_spec("transformers"):
        raise UsageError(f"{spec.name} needs the transformers library: {install_command('transformers')}")
    files = WEIGHT_FILES
    path = _local(given) if given else _cached(spec.repo, files)
    if path is None and spec.name.startswith("timm:") and not spec.architecture.startswith("hf-hub:"):
        repo, unusual_file = _timm_source(spec.architecture)
        spec = replace(spec, repo=repo)
        if unusual_file:
            files = _with_safe_twin(unusual_file)
        path = _cached(repo, files)
    if path is None and download:
        path = _download(spec, files)
    if path is None:
        raise WeightsNotHere(f"The weights of {spec.name} are not here yet. Run `wsi-pipeline download {spec.name}`.")
    if spec.library == "transformers" and not path.with_name("config.json").is_file():
        raise UsageError(f"{spec.name} needs the config.json of https://huggingface.co/{spec.repo} beside {path}.")
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    return Weights(spec, path.absolute(), sha256, given=given is not None)


def read_state(path: Path, spec: EncoderSpec) -> "dict[str, Tensor]":
    """Return the tensors in a file of weights, by name."""
    import safetensors.torch
    import torch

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
    """Return the error for a file that does not hold this encoder's weights."""
    right = f"the file from https://huggingface.co/{spec.repo}" if spec.repo else "its state dict"
    return UsageError(f"{path} does not load as {spec.name}: {cause}. Check --extractor, and give --weights {right}.")


def _own(spec: EncoderSpec, given: Path | None) -> Weights:
    """Build and try a user's encoder. Its weights may come from anywhere, so only that tells what they are."""
    from wsi_pipeline.stages.extract.encoders.own_encoder import build_own, try_contract

    code = locate_code(spec.name, "extractor")
    built = build_own(code, read_state(given, spec) if given else None)
    try_contract(code, built.module, built.preprocessing.crop)
    return Weights(
        spec,
        (given or code.path).absolute(),
        built.sha256,
        given=given is not None,
        code=code,
        sha256_without_imports=built.sha256_without_imports if code.imports else None,
    )


def _timm_source(model: str) -> tuple[str, str | None]:
    """Return a timm model's repository, and its file if that has an unusual name.

    The answer is noted beside the cache, which saves the next run importing timm.
    """
    from huggingface_hub import constants

    notes = Path(constants.HF_ASSETS_CACHE, "wsi-pipeline", f"timm-{importlib.metadata.version('timm')}")
    note = notes / f"{quote(model, safe='')}.json"
    with suppress(OSError, ValueError):
        repo, file = json.loads(note.read_bytes())
        return repo, file
    config = pretrained_config(model)
    if not config.hf_hub_id:
        remedy = f"Download {config.url} and give it" if config.url else "Give a file of your own"
        raise UsageError(f"The weights of timm:{model} are not on Hugging Face. {remedy} with --weights FILE.")
    with suppress(OSError):  # A shared cache may be read-only.
        notes.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps([config.hf_hub_id, config.hf_hub_filename]))
    return config.hf_hub_id, config.hf_hub_filename


def _local(given: Path) -> Path:
    for path in (given, *(given / name for name in WEIGHT_FILES)):
        if path.is_file():
            return path
    raise UsageError(f"--weights {given}: no such file. Give the encoder's .safetensors, .bin or .pth file.")


def _with_safe_twin(file: str) -> tuple[str, ...]:
    """Return the names to try, as timm does: open_clip_pytorch_model.bin has open_clip_model.safetensors."""
    twin = file.replace("pytorch_model.bin", "model.bin").removesuffix(".bin") + ".safetensors"
    return (twin, file) if file.endswith(".bin") else (file,)


def _cached(repo: str, files: tuple[str, ...]) -> Path | None:
    """Return the first of these files that the Hugging Face cache holds.

    The Hub ignores case and its cache does not: TRIDENT's UNI is under MahmoodLab/uni. Our spelling goes first.
    """
    from huggingface_hub import constants, try_to_load_from_cache

    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))
    held = [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]
    spellings = [repo, *(other for other in held if other.lower() == repo.lower())]
    found = (try_to_load_from_cache(spelling, name) for spelling in spellings for name in files)
    return next((Path(path) for path in found if isinstance(path, str)), None)


def _download(spec: EncoderSpec, files: tuple[str, ...]) -> Path:
    from huggingface_hub import constants, errors, hf_hub_download

    try:
        if spec.library == "transformers" or spec.architecture.startswith("hf-hub:"):
            hf_hub_download(spec.repo, "config.json")
        try:
            return Path(hf_hub_download(spec.repo, files[0]))
        except errors.RemoteEntryNotFoundError:
            return Path(hf_hub_download(spec.repo, files[-1]))
    except errors.GatedRepoError as error:
        raise _unavailable(spec, "your account has no access to them") from error
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError, errors.HFValidationError) as error:
        raise _unavailable(spec, "Hugging Face has no such model, or hides it from you") from error
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        raise _unavailable(spec, "they are not in the local cache, and Hugging Face did not provide them") from error
    except Exception as error:  # The hub's two transports pass on errors of their own, which share no type.
        if isinstance(error, OSError) and error.errno in CANNOT_WRITE:
            raise DiskError(
                f"Cannot write the weights of {spec.name} to {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Free some space there, or set HF_HOME to another folder."
            ) from error
        raise UsageError(
            f"The download of the weights of {spec.name} broke off ({type(error).__name__}: {error}). "
            "Run the command again, or give a local copy with --weights FILE."
        ) from error


def _unavailable(spec: EncoderSpec, cause: str) -> UsageError:
    page = f"https://huggingface.co/{spec.repo}"
    access = f"Request access at {page}, then log in with `hf auth login`." if spec.gated else f"They are at {page}."
    return UsageError(
        f"Cannot get the weights of {spec.name}: {cause}. {access} For a node with no network, run "
        f"`wsi-pipeline download {spec.name}` on one that has it, or give a local copy with --weights FILE."
    )
