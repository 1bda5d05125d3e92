"""Finding an encoder's weights: the user's file, the Hugging Face cache, or a download. Nothing else stands in."""

import hashlib
import importlib.util
from dataclasses import dataclass, replace
from pathlib import Path

from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.user_code import UserCode, locate_code
from wsi_pipeline.stages.extract.encoders.catalogue import EncoderSpec
from wsi_pipeline.stages.extract.encoders.timm_source import hub_source

WEIGHT_FILES: tuple[str, ...] = ("model.safetensors", "pytorch_model.bin")


class WeightsNotHere(UsageError):
    """The weights are not in the cache, and the caller asked for no download."""


@dataclass(frozen=True)
class Weights:
    spec: EncoderSpec
    path: Path
    sha256: str
    given: bool
    code: UserCode | None = None


def locate_weights(spec: EncoderSpec, given: Path | None = None, download: bool = True) -> Weights:
    """Return the weights and their hash. The network is used only if the cache lacks them."""
    if spec.library == "own":
        return _own(spec, given and _local(given))
    if spec.library == "transformers" and not importlib.util.find_spec("transformers"):
        raise UsageError(f"{spec.name} needs the transformers library: pip install transformers")
    files = WEIGHT_FILES
    path = _local(given) if given else _cached(spec.repo, files)
    if path is None and spec.name.startswith("timm:") and not spec.architecture.startswith("hf-hub:"):
        repo, named = hub_source(spec.architecture)
        spec, files = replace(spec, repo=repo), _with_safe_twin(named) if named else files
        path = _cached(repo, files)
    if path is None and download:
        path = _download(spec, files)
    if path is None:
        raise WeightsNotHere(f"The weights of {spec.name} are not here yet. Run `wsi-pipeline download {spec.name}`.")
    if spec.library == "transformers" and not path.with_name("config.json").is_file():
        raise UsageError(f"{spec.name} needs the config.json of https://huggingface.co/{spec.repo} beside {path}.")
    with path.open("rb") as file:
        return Weights(spec, path.absolute(), hashlib.file_digest(file, "sha256").hexdigest(), given is not None)


def _own(spec: EncoderSpec, given: Path | None) -> Weights:
    """Its weights may come from anywhere, so only building it tells what they are."""
    from wsi_pipeline.stages.extract.encoders.own_encoder import build_own, try_contract
    from wsi_pipeline.stages.extract.encoders.state_files import read_state

    code = locate_code(spec.name, "extractor")
    module, preprocessing, sha256 = build_own(code, read_state(given, spec) if given else None)
    try_contract(code, module, preprocessing.crop)
    return Weights(spec, (given or code.path).absolute(), sha256, given is not None, code)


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
    """The Hub ignores case and its cache does not: TRIDENT's UNI is under MahmoodLab/uni. Our spelling goes first."""
    from huggingface_hub import constants, try_to_load_from_cache

    folders = sorted(Path(constants.HF_HUB_CACHE).glob("models--*"))
    held = [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]
    spellings = [repo, *(other for other in held if other.lower() == repo.lower())]
    found = (try_to_load_from_cache(spelling, name) for spelling in spellings for name in files)
    return next((Path(path) for path in found if isinstance(path, str)), None)


def _download(spec: EncoderSpec, files: tuple[str, ...]) -> Path:
    from huggingface_hub import errors, hf_hub_download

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


def _unavailable(spec: EncoderSpec, cause: str) -> UsageError:
    page = f"https://huggingface.co/{spec.repo}"
    access = f"Request access at {page}, then log in with `hf auth login`." if spec.gated else f"They are at {page}."
    return UsageError(
        f"Cannot get the weights of {spec.name}: {cause}. {access} For a node with no network, run "
        f"`wsi-pipeline download {spec.name}` on one that has it, or give a local copy with --weights FILE."
    )
