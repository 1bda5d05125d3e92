"""Finding an encoder's weights: the user's file, the Hugging Face cache, or a download. Nothing else stands in."""

import hashlib
import importlib.util
from dataclasses import dataclass
from pathlib import Path

from wsi_pipeline.stages.errors import UsageError
from wsi_pipeline.stages.extract.catalogue import EncoderSpec

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class WeightsNotHere(UsageError):
    """The weights are not in the cache, and the caller asked for no download."""


@dataclass(frozen=True)
class Weights:
    spec: EncoderSpec
    path: Path
    sha256: str
    given: bool


def locate_weights(spec: EncoderSpec, given: Path | None = None, download: bool = True) -> Weights:
    """Return the weights and their hash. The network is used only if the cache lacks them."""
    if spec.library == "transformers" and not importlib.util.find_spec("transformers"):
        raise UsageError(f"{spec.name} needs the transformers library: pip install transformers")
    path = _local(given) if given else _cached(spec) or (_download(spec) if download else None)
    if path is None:
        raise WeightsNotHere(f"The weights of {spec.name} are not here yet. Run `wsi-pipeline download {spec.name}`.")
    if spec.library == "transformers" and not path.with_name("config.json").is_file():
        raise UsageError(f"{spec.name} needs the config.json of https://huggingface.co/{spec.repo} beside {path}.")
    with path.open("rb") as file:
        return Weights(spec, path.absolute(), hashlib.file_digest(file, "sha256").hexdigest(), given is not None)


def _local(given: Path) -> Path:
    for path in (given, *(given / name for name in WEIGHT_FILES)):
        if path.is_file():
            return path
    raise UsageError(f"--weights {given}: no such file. Give the encoder's .safetensors, .bin or .pth file.")


def _cached(spec: EncoderSpec) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(spec.repo, name) for name in WEIGHT_FILES)
    return next((Path(path) for path in found if isinstance(path, str)), None)


def _download(spec: EncoderSpec) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        if spec.library == "transformers" or spec.architecture.startswith("hf-hub:"):
            hf_hub_download(spec.repo, "config.json")
        try:
            return Path(hf_hub_download(spec.repo, WEIGHT_FILES[0]))
        except errors.RemoteEntryNotFoundError:
            return Path(hf_hub_download(spec.repo, WEIGHT_FILES[1]))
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
