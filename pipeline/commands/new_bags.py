"""The way from slides, or from a stored set, to the bags that `predict` and `embed` work on."""

from collections.abc import Callable, Sequence

from wsi_pipeline.commands.result import Result, announce
from wsi_pipeline.features.feature_set import FeatureSet, open_set
from wsi_pipeline.features.keys import feature_identity
from wsi_pipeline.features.slide_work import SlideWork, after_slides
from wsi_pipeline.features.sources import find_slides
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.models.runs import Run
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.reports.pages.contact_sheet import write_contact_sheet
from wsi_pipeline.runner.folder import OutputFolder, checked_name
from wsi_pipeline.runner.job import Job, open_job
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.settings.effects import check_no_slides, refuse_shard
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import UsageError


def on_new_bags(
    command: str,
    sources: Sequence[PathLike],
    settings: Settings,
    model: SavedModel | None,
    make: Callable[[Job, FeatureSet, Sequence[SlideState]], Run],
    cohort_of: Callable[[list[str]], object],
    dry_run: bool = False,
) -> Result:
    if sources and settings.features:
        raise UsageError(f"Give `{command}` either slides or --features, not both.")
    refuse_shard(settings.jobs.shard)
    checked_name(settings.name or command, "--name")
    if not sources:
        check_no_slides(settings)
        OutputFolder(settings.out).require()
        with open_job(settings, command) as job:
            features = open_set(job.folder, settings, fitting=model.record.features if model else None)
            result = Result(job.folder.root, counts=job.counts)
            announce(result, make(job, features, features.left_out))
            return result
    slides = find_slides(sources)
    if len(settings.extract.extractor) > 1:
        raise UsageError(f"`{command}` works on one encoder's features. Give one --extractor.")
    work = SlideWork(slides, settings, "extract", download=not dry_run, predicting=True)
    cohort_of([slide.id for slide in slides])  # A wrong table must not wait for the extraction.
    if model:
        for weights in work.weights:
            model.check_features(feature_identity(settings, weights), "this call")
    if dry_run:
        work.dry_run()
        return Result(work.folder.root, list(work.states.values()))
    with open_job(settings, command) as job:
        work.run(job)
        write_contact_sheet(work.folder, work.keys, work.states)
        result = Result.of_slides(work, job)
        if work.done():
            features = work.feature_set(work.feature_sets[0])
            with after_slides(result.slides):
                announce(result, make(job, features, result.slides))
        return result
