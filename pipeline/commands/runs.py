"""`runs`: an output folder's runs, and what differs between two of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from wsi_pipeline.models.differences import Difference, Setup, differences
from wsi_pipeline.models.run_list import FIRST_COLUMNS, SCORE_COLUMNS, list_runs
from wsi_pipeline.models.runs import open_run
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.config import Config, Overrides, load_settings
from wsi_pipeline.settings.keyword_types import RunsFlags
from wsi_pipeline.settings.keywords import takes_flags
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import UsageError

if TYPE_CHECKING:
    import pandas


@takes_flags
def runs(
    *names: str, config: Config = None, settings: Overrides = None, **flags: Unpack[RunsFlags]
) -> "pandas.DataFrame":
    """Return a row for each run, the best validation score first.

    Args:
        names: Two runs, by name or by path. There is then a row for each setting, slide, label and fold that differs.
        config: Config files, of which only `out` counts here.
        settings: Settings by name, as for `--set`.
    """
    import pandas

    rows = run_rows(load_settings(config, settings, flags), names)
    if rows:
        return pandas.DataFrame(rows)
    return pandas.DataFrame(columns=Difference._fields if names else [*FIRST_COLUMNS, *SCORE_COLUMNS])


def run_rows(settings: Settings, names: Sequence[str]) -> list[dict[str, Any]]:
    """Return the rows of `runs` without pandas, which takes longer to import than hundreds of runs to list."""
    folder = OutputFolder(settings.out)
    folder.require()
    if not names:
        return list_runs(folder)
    if len(names) != 2:
        raise UsageError("Name two runs to see what differs between them, or none to list them all.")
    first, second = (_setup_of(folder, name) for name in names)
    return [difference._asdict() for difference in differences(first, second)]


def _setup_of(folder: OutputFolder, name: str) -> Setup:
    """Return what went into a run. A name with a slash is the path of a run, which may be in another output folder."""
    if "/" in name:
        path = Path(name).absolute()
        if path.parent.name != "runs" or not path.is_dir():
            raise UsageError(f"{name} is no run. Give a run's name, or its folder, such as wsi-out/runs/deltamil.")
        folder = OutputFolder(path.parents[1])
        name = path.name
    return Setup.of_record(open_run(folder, name).record)
