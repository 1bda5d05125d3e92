"""The errors that users see. Each message names the thing, the cause and the remedy."""


class PipelineError(Exception):
    """Parent of every error that wsi-pipeline raises on purpose."""


class UsageError(PipelineError):
    """The call itself is wrong: a flag, a setting, a table or a folder. Exit status 2."""


class Diverged(UsageError):
    """Training's loss is no longer finite."""


class SlideError(PipelineError):
    """One slide cannot be processed. The others go on, and the exit status is 1."""


class StorageError(PipelineError):
    """The output folder cannot be written, or something in it is damaged. Exit status 1."""


def listing(names: list[str], most: int = 10) -> str:
    """Join names for a message, cutting a long list short."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest
