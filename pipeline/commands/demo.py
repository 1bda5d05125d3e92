"""`demo`: the real pipeline on generated slides."""

import shlex
from pathlib import Path
from typing import Any, Unpack

from wsi_pipeline.commands.explain import explain
from wsi_pipeline.commands.keywords import Encoder, spelled_out
from wsi_pipeline.commands.result import Result
from wsi_pipeline.commands.run import run
from wsi_pipeline.records.config import Config, Overrides
from wsi_pipeline.runner.console import say, shown
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.errors import UsageError

SLIDES = 20


@spelled_out
def demo(*, config: Config = None, settings: Overrides = None, **flags: Unpack[Encoder]) -> Result:
    """Draw a small synthetic cohort in `out` (default wsi-demo), train on it, and explain one slide."""
    from wsi_pipeline.commands.demo_cohort import draw_cohort

    folder = Path(flags.pop("out", None) or "wsi-demo").expanduser()
    if (folder / "labels.csv").exists() and not (folder / "slides" / "demo-00.svs").exists():
        raise UsageError(f"{folder} holds a labels.csv of yours. Give the demo another --out.")
    OutputFolder(folder).prepare()
    say(f"Drawing {SLIDES} synthetic slides in {folder / 'slides'}. Their scores say nothing about real tissue.")
    draw_cohort(folder, SLIDES)
    # The current folder's config file describes a real cohort, so it is read only when asked for.
    common: dict[str, Any] = {"out": folder, "config": config or [], "settings": settings}
    slides = sorted((folder / "slides").glob("demo-*.svs"))
    training: dict[str, Any] = {"labels": folder / "labels.csv", "target": "label", **flags}
    result = run(slides, **common, **training)
    if result.runs:
        explain("demo-01", annotations=folder / "lesions", name=result.runs[0].name, **common)
    say(f"Next, zoom in on the evidence: wsi-pipeline view --out {shlex.quote(shown(folder.absolute()))}")
    return result
