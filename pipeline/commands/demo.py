"""`demo`: the real pipeline on generated slides."""

import json
import shlex
from pathlib import Path
from typing import Any, Unpack

from wsi_pipeline.commands.explain import explain
from wsi_pipeline.commands.result import Result
from wsi_pipeline.commands.run import run
from wsi_pipeline.runner.console import say, shown
from wsi_pipeline.runner.files import unfinished, write_atomic
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.config import Config, Overrides
from wsi_pipeline.settings.keyword_types import DemoFlags
from wsi_pipeline.settings.keywords import takes_flags
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import write_csv

SLIDES = 20


@takes_flags
def demo(*, config: Config = None, settings: Overrides = None, **flags: Unpack[DemoFlags]) -> Result:
    """Draw a small synthetic cohort in `out` (default wsi-demo), train on it, and explain one slide.

    `config`, `settings` and the flags are those of `run`.
    """
    folder = Path(flags.pop("out", None) or "wsi-demo").expanduser()
    if (folder / "labels.csv").exists() and not (folder / "slides" / "demo-00.svs").exists():
        raise UsageError(f"{folder} holds a labels.csv of yours. Give the demo another --out.")
    OutputFolder(folder).prepare()
    say(f"Drawing {SLIDES} synthetic slides in {folder / 'slides'}. Their scores say nothing about real tissue.")
    _draw_cohort(folder)
    # The current folder's config file describes a real cohort, so it is read only when asked for.
    common: dict[str, Any] = {"out": folder, "config": config or []}
    slides = sorted((folder / "slides").glob("demo-*.svs"))
    training: dict[str, Any] = {"labels": folder / "labels.csv", "target": "label", **flags}
    result = run(slides, settings=settings, **common, **training)
    if result.runs:
        explain("demo-01", annotations=folder / "lesions", name=result.runs[0].name, **common)
    say(f"Next, zoom in on the evidence: wsi-pipeline view --out {shlex.quote(shown(folder.absolute()))}")
    return result


def _draw_cohort(folder: Path) -> None:
    """Write slides/, lesions/ and labels.csv. Slides that are there already stay."""
    from wsi_pipeline.stages.slides.drawn import drawn_case, write_slide

    (folder / "slides").mkdir(exist_ok=True)
    cases = [drawn_case(number) for number in range(SLIDES)]
    for lesion, row, draw in cases:
        path = folder / "slides" / f"{row['slide_id']}.svs"
        if not path.exists():
            write_slide(unfinished(path), draw())
            unfinished(path).rename(path)
        if lesion:
            feature = {"type": "Feature", "properties": {}, "geometry": lesion.__geo_interface__}
            write_atomic(folder / "lesions" / f"{path.stem}.geojson", json.dumps(feature))
    write_atomic(folder / "labels.csv", write_csv([row for _, row, _ in cases]))
