"""The jobs that compute: slides to features, features to models, models to predictions."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from wsi_pipeline.config import PathLike, Values, build_settings
from wsi_pipeline.console import say, table
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.job import open_job
from wsi_pipeline.result import Result
from wsi_pipeline.settings import Settings
from wsi_pipeline.slidework.identity import identify_all
from wsi_pipeline.slidework.plan import Stage, feature_identity, folder_safe, make_plan
from wsi_pipeline.slidework.runner import SlideRunner
from wsi_pipeline.slidework.sources import SlideFile, find_slides, shard_of
from wsi_pipeline.slidework.state import SlideState
from wsi_pipeline.slidework.survey import planned_slides
from wsi_pipeline.stages.cohort.splits import make_splits
from wsi_pipeline.stages.errors import UsageError
from wsi_pipeline.stages.extract.weights import WeightsNotHere
from wsi_pipeline.stages.tasks.catalogue import TASKS
from wsi_pipeline.training.comparison import plan_comparison, publish_comparison
from wsi_pipeline.training.experiment import load_cohort, plan_experiments
from wsi_pipeline.training.feature_sets import FeatureSet, choose_set, open_set
from wsi_pipeline.training.prediction import predict_set
from wsi_pipeline.training.saved_model import SavedModel
from wsi_pipeline.training.trainer import folds_left, raise_failures, train_experiments

UPSTREAM = ("slides.", "segment.", "tile.", "extract.extractor", "extract.read")
OWN_TO_SLIDES = ("segment.include", "segment.exclude")


def run_slides(
    sources: Sequence[PathLike], settings: Settings, until: Stage, may_train: bool = False, dry_run: bool = False
) -> Result:
    slides = find_slides(sources)
    training = may_train and bool(settings.labels.file or settings.labels.target or settings.labels.time)
    if training:
        _refuse_shard(settings)
        OutputFolder(settings.out).run(settings.name or settings.network.aggregator)
        cohort = load_cohort(settings, [slide.id for slide in slides])
        make_splits(TASKS[cohort.task], cohort, settings.split, settings.train.seed)
    if dry_run:
        return _dry_run(slides, settings, training)
    with open_job(settings, "run" if may_train else until) as job:
        runner = SlideRunner.of(job.folder, settings, until)
        done = job.process(runner, slides)
        for name, variant in _trainings(runner).items() if training and done else ():
            features = open_set(job.folder, name, done)
            with job.after_slides():
                experiments = plan_experiments(features, {variant: settings})
            trained, failures = train_experiments(job.folder, experiments, features, job.result.slides, job.engines)
            raise_failures(failures)
            job.finish(*trained)
        if until == "extract" and done and not training:
            words = ["--out", str(settings.out), "--features", runner.plan.feature_sets[0]]
            say(f"Next: wsi-pipeline train {shlex.join(words)} --labels LABELS.csv --target COLUMN")
        return job.result


def train_stored(settings: Settings, comparing: bool) -> Result:
    _refuse_shard(settings)
    folder, name = (
        OutputFolder(settings.out),
        settings.name or ("compare" if comparing else settings.network.aggregator),
    )
    folder.require()
    folder.run(name)
    models = plan_comparison(settings) if comparing else {name: {name: settings}}
    if comparing and any(name in runs for runs in models.values()):
        raise UsageError(f"A variant and the comparison are both called {name}. Give the comparison another --name.")
    with open_job(settings, "compare" if comparing else "train") as job:
        features = open_set(job.folder, choose_set(job.folder, settings))
        job.result.features.append(job.folder.feature_set(features.name))
        experiments = plan_experiments(features, {run: each for runs in models.values() for run, each in runs.items()})
        states = _left_behind(job.folder, features)
        trained, failures = train_experiments(job.folder, experiments, features, states, job.engines)
        runs = {run.name: run for run in trained}
        # A model that lacks one of its seeds cannot be paired with the others.
        whole = {model: planned for model, planned in models.items() if planned.keys() <= runs.keys()}
        if members := {model: [runs[run] for run in planned] for model, planned in whole.items()}:
            job.finish(publish_comparison(job.folder, name, members) if comparing else runs[name])
        job.result.runs += [run.path for run in trained if comparing]
        raise_failures(failures)
        return job.result


def apply_model(sources: Sequence[PathLike], path: Path, configured: Values, given: Values, dry_run: bool) -> Result:
    if sources and "features" in given:
        raise UsageError("Give `predict` either slides or --features, not both.")
    model = SavedModel.open(path)
    settings = (
        _model_settings(model, configured, given) if sources else build_settings(_for_prediction(configured), given)
    )
    _refuse_shard(settings)
    OutputFolder(settings.out).run(settings.name or "predict")
    if not sources:
        OutputFolder(settings.out).require()
        with open_job(settings, "predict") as job:
            features = open_set(job.folder, choose_set(job.folder, settings, model.record["features"]["identity"]))
            states = _left_behind(job.folder, features)
            job.finish(predict_set(job.folder, model, features, settings, states, job.engines))
            return job.result
    slides = find_slides(sources)
    model.cohort(settings.labels, [slide.id for slide in slides])
    runner = SlideRunner.of(OutputFolder(settings.out.absolute()), settings, "extract", download=not dry_run)
    for weights in runner.weights:
        model.check_features(feature_identity(settings, weights), "this call")
    if dry_run:
        return _dry_run(slides, settings, training=False)
    with open_job(settings, "predict") as job:
        if done := job.process(runner, slides):
            features = open_set(job.folder, runner.plan.feature_sets[0], done)
            with job.after_slides():
                job.finish(predict_set(job.folder, model, features, settings, job.result.slides, job.engines))
        return job.result


def _refuse_shard(settings: Settings) -> None:
    if settings.jobs.shard:
        raise UsageError(
            "--shard sees only part of the cohort. Extract with it, then train or predict once without it."
        )


def _trainings(runner: SlideRunner) -> dict[str, str]:
    """Return the run's name for each feature set. With several extractors, each name ends in its extractor's."""
    name, several = runner.settings.name or runner.settings.network.aggregator, len(runner.weights) > 1
    return {
        feature_set: f"{name}-{folder_safe(weights.spec.name)}" if several else name
        for feature_set, weights in zip(runner.plan.feature_sets, runner.weights, strict=True)
    }


def _left_behind(folder: OutputFolder, features: FeatureSet) -> list[SlideState]:
    slides = planned_slides(folder, features.name)
    return [slide.state_with_failure("extract") for slide in slides if slide.id not in features.stores]


def _for_prediction(configured: Values) -> Values:
    """Leave out what a config file says about the training cohort. The model and the flags decide those."""
    training = ("labels.", "name", "features", *UPSTREAM)
    return {name: value for name, value in configured.items() if not name.startswith(training)}


def _model_settings(model: SavedModel, configured: Values, given: Values) -> Settings:
    if "imported_from" in model.record["features"]["identity"]:
        raise UsageError(
            "This model was trained on imported features, which wsi-pipeline cannot make from slides. "
            "Import the new slides' features too, and predict with --features NAME."
        )
    # Regions were drawn on the training slides, and say nothing about new ones.
    saved = {name: value for name, value in model.upstream_settings().items() if name not in OWN_TO_SLIDES}
    weights = [path for path in saved.pop("extract.weights") if Path(path).exists()]
    if not weights and list(build_settings(configured).extract.extractor) == saved["extract.extractor"]:
        weights = configured.get("extract.weights", [])
    if "extract.extractor" in given and list(build_settings(given).extract.extractor) != saved["extract.extractor"]:
        weights = []
    fallback = {name: value for name, value in configured.items() if name == "slides.fallback_mpp"}
    return build_settings(_for_prediction(configured), saved, {"extract.weights": weights}, fallback, given)


def _dry_run(slides: list[SlideFile], settings: Settings, training: bool) -> Result:
    """Say what would be computed and why, writing nothing."""
    folder = OutputFolder(settings.out.absolute())
    try:
        runner = SlideRunner.of(folder, settings, "extract", download=False)
    except WeightsNotHere as error:
        say(f"Would download weights, and cannot tell which features are cached without them. {error}")
        runner = SlideRunner(folder, make_plan(settings, "extract", []), settings, [])
    left = runner.survey(identify_all(slides, settings.segment, shard_of(slides, settings.jobs.shard)))
    if left:
        print(table(["would compute", "why"], sorted([slide.id, runner.states[slide.id].message] for slide in left)))
    print(f"Slides: {len(left)} to compute, {len(runner.states) - len(left)} cached.")
    for name, run in _trainings(runner).items() if training else ():
        if left:
            print(f"{run}: would train on the result, unless the folds turn out to be cached.")
        else:
            done = [state.id for state in runner.states.values() if state.status == "done"]
            folds = folds_left(folder, plan_experiments(open_set(folder, name, done), {run: settings}))
            why = ": none is stored for these features, labels and settings" * bool(folds)
            print(f"{run}: {len(folds)} folds to train{why}.")
    return Result(folder.root, list(runner.states.values()))
