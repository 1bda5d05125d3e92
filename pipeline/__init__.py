"""Whole-slide images to predictions.

Each function does the job of the command of its name, and takes that command's flags as keywords:
`run("slides", labels="labels.csv", target="label", tile_size=256)`. docs/python.md has more.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":  # Workers, locks and signals all rely on POSIX.
    sys.exit(
        "wsi-pipeline runs on Linux and macOS. On Windows, install it inside WSL 2: run `wsl --install` in "
        "PowerShell, and follow the README there. Your drives are under /mnt, such as /mnt/c."
    )

if TYPE_CHECKING:
    from wsi_pipeline.commands.demo import demo
    from wsi_pipeline.commands.doctor import doctor
    from wsi_pipeline.commands.download import download
    from wsi_pipeline.commands.explain import explain, report
    from wsi_pipeline.commands.explore import explore, select
    from wsi_pipeline.commands.interchange import export_features, import_features
    from wsi_pipeline.commands.load_model import load_model
    from wsi_pipeline.commands.open_features import open_features
    from wsi_pipeline.commands.predict import calibrate, embed, predict
    from wsi_pipeline.commands.qc import qc
    from wsi_pipeline.commands.removing import clean, forget
    from wsi_pipeline.commands.result import Result
    from wsi_pipeline.commands.run import extract, run, segment, tile
    from wsi_pipeline.commands.runs import runs
    from wsi_pipeline.commands.status import status
    from wsi_pipeline.commands.train import compare, train
    from wsi_pipeline.stages.common.errors import PipelineError, UsageError
    from wsi_pipeline.viewer.server import view

__all__ = [
    "PipelineError",
    "Result",
    "UsageError",
    "calibrate",
    "clean",
    "compare",
    "demo",
    "doctor",
    "download",
    "embed",
    "explain",
    "explore",
    "export_features",
    "extract",
    "forget",
    "import_features",
    "load_model",
    "open_features",
    "predict",
    "qc",
    "report",
    "run",
    "runs",
    "segment",
    "select",
    "status",
    "tile",
    "train",
    "view",
]
# Any other name lives in the command's module of that name.
_HOMES = {
    **dict.fromkeys(("segment", "tile", "extract"), "commands.run"),
    **dict.fromkeys(("PipelineError", "UsageError"), "stages.common.errors"),
    **dict.fromkeys(("import_features", "export_features"), "commands.interchange"),
    **dict.fromkeys(("clean", "forget"), "commands.removing"),
    "compare": "commands.train",
    **dict.fromkeys(("calibrate", "embed"), "commands.predict"),
    "select": "commands.explore",
    "report": "commands.explain",
    "Result": "commands.result",
    "view": "viewer.server",
}


def __getattr__(name: str) -> Any:
    # On first use, so that a worker or a script that wants one stage does not load all the rest.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, f'commands.{name}')}"), name)


def __dir__() -> list[str]:
    return __all__
