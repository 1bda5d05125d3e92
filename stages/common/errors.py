"""The errors that users see. Each message names the thing, the cause and the remedy."""

from collections.abc import Sequence

FEWEST_LISTED = 3
USUAL_NAME_LENGTH = 16


class PipelineError(Exception):
    """Parent of every error that wsi-pipeline raises on purpose."""


class UsageError(PipelineError):
    """The call itself is wrong: a flag, a setting, a table or a folder. Exit status 2."""


class Diverged(UsageError):
    """Training's loss is no longer finite."""


class SlideError(PipelineError):
    """One slide cannot be processed. The others go on, and the exit status is 1."""


class StorageError(PipelineError):
    """Something is wrong with what is stored, or with where. Exit status 1."""


class DiskError(StorageError):
    """The disk itself stopped the job: it is full, or cannot be written or locked. Exit status 3."""


def listing(names: Sequence[str], most: int = 10) -> str:
    """Join names for a message: at most `most` of them, and fewer long ones, such as three TCGA slides."""
    shown = list(names[:most])
    while len(shown) > FEWEST_LISTED and sum(map(len, shown)) > most * USUAL_NAME_LENGTH:
        shown.pop()
    rest = f" and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
    return ", ".join(shown) + rest
