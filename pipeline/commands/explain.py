"""`explain` and `report`: what is derived from a finished run."""

from pathlib import Path
from typing import Unpack

from wsi_pipeline.commands.result import Result
from wsi_pipeline.features.sources import Slides, listed
from wsi_pipeline.models.runs import open_run
from wsi_pipeline.reports.report import ensure_report
from wsi_pipeline.runner.console import say, shown
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job import open_job
from wsi_pipeline.settings.config import Config, Overrides, PathLike, load_settings
from wsi_pipeline.settings.keyword_types import ExplainFlags, ReportFlags
from wsi_pipeline.settings.keywords import takes_flags


@takes_flags
def report(*, config: Config = None, settings: Overrides = None, **flags: Unpack[ReportFlags]) -> Path:
    """Write a run's report.html again, with whatever `explain` has added, and return its path.

    Args:
        config: A config file or a recipe.
        settings: Any settings by their dotted names, as `--set` gives them.
    """
    chosen = load_settings(config, settings, flags)
    OutputFolder(chosen.out).require()
    with open_job(chosen, "report") as job:
        run = open_run(job.folder, chosen.name, chosen.network.aggregator)
        path = ensure_report(run, anew=True)
        return chosen.out / path.relative_to(job.folder.root)


@takes_flags
def explain(
    slides: Slides = (),
    *,
    annotations: PathLike | None = None,
    retention: bool | None = None,
    slide_folder: PathLike | None = None,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[ExplainFlags],
) -> Result:
    """Write maps of attention and evidence and a page for each of a run's cases, and test whether attention matters.

    Args:
        slides: Ids of slides or patients. With none, every slide of the run is explained.
        annotations: A folder of marked regions, inside which the attention is scored.
        retention: Whether to predict again from part of the tiles. By default, only when no ids are given.
        slide_folder: Where the slides are now, if they have moved. It is the command's `--slides`.
        config: A config file or a recipe.
        settings: Any settings by their dotted names, as `--set` gives them.
    """
    from wsi_pipeline.reports.explainer import Explainer

    chosen = load_settings(config, settings, flags)
    ids = [str(slide) for slide in listed(slides)]
    OutputFolder(chosen.out).require()
    with open_job(chosen, "explain") as job:
        run = open_run(job.folder, chosen.name, chosen.network.aggregator)
        explainer = Explainer(run, chosen.jobs.device, annotations, slide_folder)
        result = Result(job.folder.root, slides=explainer.explain(ids))
        wants_retention = not ids if retention is None else retention
        if wants_retention and not result.failed:
            explainer.test_retention(was_asked_for=bool(retention))
        result.runs.append(ensure_report(run).parent)
        failed = len(result.failed)
        where = shown(run.path / "attention")
        say(f"Attention: {len(result.slides) - failed} slides explained, {failed} failed, in {where}")
        if failed < len(result.slides):
            say(f"A page for each case: {', '.join(map(shown, explainer.case_folders()))}")
        return result
