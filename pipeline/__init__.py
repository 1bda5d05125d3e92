"""Whole-slide images to predictions.

Each function does the job of the command of its name, and takes that command's flags as keywords:
`run("slides", labels="labels.csv", target="label", tile_size=256)`. docs/python.md has more.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wsi_pipeline.api import (
        clean,
        compare,
        download,
        explain,
        export_features,
        extract,
        import_features,
        predict,
        report,
        run,
        segment,
        status,
        tile,
        train,
    )
    from wsi_pipeline.demo_job import demo
    from wsi_pipeline.diagnosis import doctor
    from wsi_pipeline.result import Result
    from wsi_pipeline.stages.errors import PipelineError, UsageError

__all__ = [
    "PipelineError",
    "Result",
    "UsageError",
    "clean",
    "compare",
    "demo",
    "doctor",
    "download",
    "explain",
    "export_features",
    "extract",
    "import_features",
    "predict",
    "report",
    "run",
    "segment",
    "status",
    "tile",
    "train",
]
_HOMES = {
    "demo": "demo_job",
    "doctor": "diagnosis",
    "Result": "result",
    "PipelineError": "stages.errors",
    "UsageError": "stages.errors",
}


def __getattr__(name: str) -> Any:
    # On first use, so that a worker or a script that wants one stage does not load all the rest.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
