"""`qc`: which slides to distrust, before there are any labels."""

from typing import Unpack

from wsi_pipeline.commands.result import Result, announce
from wsi_pipeline.features.feature_set import open_whole_stores
from wsi_pipeline.features.slide_work import SlideWork
from wsi_pipeline.features.sources import Slides, find_slides, listed
from wsi_pipeline.models.prediction.new_bags import check_source
from wsi_pipeline.reports.pages.contact_sheet import write_contact_sheet
from wsi_pipeline.reports.quality import check_quality
from wsi_pipeline.reports.report import ensure_report
from wsi_pipeline.runner.folder import checked_name
from wsi_pipeline.runner.job import open_job
from wsi_pipeline.settings.config import Config, Overrides, build_settings, given_values, read_configs
from wsi_pipeline.settings.keyword_types import QcFlags
from wsi_pipeline.settings.keywords import takes_flags


@takes_flags
def qc(slides: Slides = (), *, config: Config = None, settings: Overrides = None, **flags: Unpack[QcFlags]) -> Result:
    """Find the slides that are blurred, scraps, duplicates or outliers, and write qc.csv and a page.

    Args:
        slides: Files, folders, a glob or a table of paths. Those that have no features yet get them, as with
            `extract`. Without any, all slides of the stored features are checked.
        config: TOML files or recipes.
        settings: Any settings by name, as `--set` gives them.
        flags: The command's flags, as keywords.
    """
    sources = listed(slides)
    unused = ("name", "features") if sources else ("name",)  # A config file's `name` is its training run's.
    configured = {name: value for name, value in read_configs(config).items() if name not in unused}
    chosen = build_settings(configured, given_values(settings, flags))
    name = checked_name(chosen.name or "qc", "--name")
    check_source("qc", chosen, from_slides=bool(sources))
    work = SlideWork(find_slides(sources), chosen, "extract") if sources else None

    with open_job(chosen, "qc") as job:
        if work:
            work.run_new_slides(job)
            if work.known:
                write_contact_sheet(work.folder, work.keys, work.states)
            result = Result.of_slides(work, job)
            if not work.done():
                return result
            features = open_whole_stores(job.folder, chosen.model_copy(update={"features": work.feature_sets[0]}))
        else:
            features = open_whole_stores(job.folder, chosen)
            result = Result(job.folder.root, features=[job.folder.feature_set(features.name)], counts=job.counts)
        run, account = check_quality(job, name, features, work.states if work else None, chosen.jobs.stall_seconds)
        ensure_report(run, account)
        announce(result, run)
        return result
