"""Whole-slide images to predictions.

Each function does the job of the command of its name, and takes that command's flags as keywords:
`run("slides", labels="labels.csv", target="label", tile_size=256)`. docs/python.md has more.
"""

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
