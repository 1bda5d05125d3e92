"""The way from slides, or from a stored set, to the bags that `predict` and `embed` work on."""

from collections.abc import Callable, Sequence

from wsi_pipeline.commands.dry_run import foretell
from wsi_pipeline.commands.result import Result, announce
from wsi_pipeline.commands.slidework import SlideWork, after_slides
from wsi_pipeline.features.feature_set import FeatureSet, open_set
from wsi_pipeline.features.plans import feature_identity
from wsi_pipeline.features.set_choice import choose_set
from wsi_pipeline.features.sources import find_slides
from wsi_pipeline.features.steps.slide_state import SlideState, left_behind
from wsi_pipeline.models.runs import Run
from wsi_pipeline.models.saved_model import SavedModel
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
        (folder := OutputFolder(settings.out)).require()
        name = choose_set(folder, settings.features, settings, model.record.features.identity if model else None)
        with open_job(settings, command) as job:
            features, result = open_set(job.folder, name, named=name == settings.features), Result(job.folder.root)
            announce(result, make(job, features, left_behind(folder, name, list(features.stores))))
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
        return foretell(work, {})
    with open_job(settings, command) as job:
        result = work.run(job)
        if work.done():
            features = open_set(job.folder, work.plan.feature_sets[0], work.done())
            with after_slides(result.slides):
                announce(result, make(job, features, result.slides))
        return result
