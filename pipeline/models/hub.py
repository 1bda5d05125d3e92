"""Fetching a saved model from the Hugging Face Hub, or from its local cache."""

from pathlib import Path

from wsi_pipeline.stages.common.errors import UsageError

HUB_PREFIX = "hf:"
MODEL_FILES = ["model.json", "README.md", "*.safetensors"]  # Any code in the repository is not even downloaded.


def download_model(name: str) -> Path:
    """Return the local folder of hf:OWNER/NAME or hf:OWNER/NAME@REVISION. With no network, the cache is used."""
    from huggingface_hub import errors, snapshot_download

    repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=MODEL_FILES))
    except errors.HFValidationError as error:
        raise UsageError(f"--model {name}: write it as hf:OWNER/NAME, or hf:OWNER/NAME@REVISION.") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise UsageError(
            f"--model {name}: Hugging Face has no such model, or hides it from you. Check the name. "
            "For a private or gated model, get access and log in with `hf auth login`."
        ) from error
    except Exception as error:  # The hub's transports pass on errors of their own, which share no type.
        raise UsageError(
            f"--model {name} is not in the local cache, and Hugging Face did not provide it ({type(error).__name__}). "
            f"For a machine with no network, run `hf download {repository} --local-dir FOLDER` on one that has it, "
            "and give that folder."
        ) from error
