"""The optional libraries, and what to tell a user who lacks one."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from wsi_pipeline.stages.common.errors import PipelineError, UsageError

# As in pyproject.toml. Messages name the libraries themselves, since that command works with no clone at hand.
EXTRAS = {
    "czi": ["pylibCZIrw>=5"],
    "gcs": ["gcsfs>=2025.3"],
    "gpu": ["fla-core>=0.6.2"],
    "s3": ["s3fs>=2025.3"],
    "slurm": ["dask-jobqueue>=0.9"],
    "tables": ["pyarrow>=21", "pyreadstat>=1.3.8", "python-calamine>=0.12"],
    "tensorboard": ["tensorboard>=2.18"],
    "transformers": ["transformers>=5"],
}


def install_command(extra: str) -> str:
    """Return the shell command that installs an extra."""
    return shlex.join(["pip", "install", *EXTRAS[extra]])


@contextmanager
def needs_extra(extra: str, subject: str, error: type[PipelineError] = UsageError) -> Iterator[None]:
    """Turn a failed import inside the block into an error that says what to install.

    Args:
        extra: a key of `EXTRAS`.
        subject: what needs it, as the start of a sentence, such as "Reading labels.parquet".
        error: the class of error to raise.
    """
    try:
        yield
    except ModuleNotFoundError as missing:
        raise error(f"{subject} needs the optional '{extra}' libraries: {install_command(extra)}") from missing
