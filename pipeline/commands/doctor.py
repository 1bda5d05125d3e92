"""`doctor`: check the installation by using it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

from wsi_pipeline.commands.run import run
from wsi_pipeline.reports.diagnosis import Check, diagnose
from wsi_pipeline.settings.config import Config, PathLike, load_settings
from wsi_pipeline.settings.keyword_types import DoctorFlags
from wsi_pipeline.settings.keywords import takes_flags
from wsi_pipeline.stages.common.errors import UsageError


@takes_flags
def doctor(
    *,
    full: bool = False,
    json_file: PathLike | None = None,
    config: Config = None,
    settings: dict[str, Any] | None = None,
    **flags: Unpack[DoctorFlags],
) -> list[Check]:
    """Try the slide readers, the store, the device, the weights and the output folder.

    Args:
        full: also check and time two encoders, two aggregators and the readers, and make a whole run, on drawn data.
        json_file: a file to write the checks to, with their figures.
        config: config files or recipes.
        settings: settings by their dotted names, as with `--set`.
    """
    chosen = load_settings(config, settings, flags)
    if json_file and (Path(json_file).is_dir() or not Path(json_file).parent.is_dir()):
        raise UsageError(f"--json-file {json_file}: give a file in a folder that exists.")
    checks = diagnose(chosen, full, run)
    if json_file:
        report = {"format": 1, "ok": all(check.ok for check in checks), "checks": [asdict(check) for check in checks]}
        Path(json_file).write_text(json.dumps(report, indent=1))
    return checks
