"""`clean`: free disk in an output folder."""

from pathlib import Path
from typing import Unpack

from wsi_pipeline.models.cleaning import find_removable, remove_files
from wsi_pipeline.runner.console import say, size, table
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job import running_jobs
from wsi_pipeline.settings.config import Config, Overrides, build_settings, given_values, read_configs
from wsi_pipeline.settings.keyword_types import CleanFlags
from wsi_pipeline.settings.keywords import takes_flags
from wsi_pipeline.stages.common.errors import UsageError


@takes_flags
def clean(
    *, yes: bool = False, config: Config = None, settings: Overrides = None, **flags: Unpack[CleanFlags]
) -> list[Path]:
    """List the files that can go and, with `yes`, remove them. Features and runs go only when a flag names them.

    Args:
        yes: Remove the files. Without it they are only listed.
        config: Config files, of which only `out` counts here.
        settings: Settings by name, as for `--set`.

    Returns:
        The files that were listed.
    """
    # A config file's `features` and `name` are there for training, and must not choose what is deleted.
    configured = {name: value for name, value in read_configs(config).items() if name == "out"}
    chosen = build_settings(configured, given_values(settings, flags))
    folder = OutputFolder(chosen.out)
    folder.require()
    folder.prepare()
    with folder.lock("notes"):  # No job can start while this is held.
        running = running_jobs(folder)
        if running:
            raise UsageError(f"A job is running in {folder.root}, on {running[0].host}. Clean when it has ended.")
        groups = find_removable(folder, chosen)
        sizes = [group.size() for group in groups]
        rows = [[group.folder, size(taken), group.why] for group, taken in zip(groups, sizes, strict=True)]
        print(table(["path", "size", "why"], rows) if rows else "Nothing to clean.")
        files = [file for group in groups for file in group.files]
        total = size(sum(sizes))
        if yes:
            remove_files(files, folder.root)
    if files:
        say(f"Removed {total}." if yes else f"Nothing was removed. Add --yes to free {total}.")
    return files
