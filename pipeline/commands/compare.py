"""`compare`: several models on the same folds."""

from collections.abc import Mapping
from typing import Any, Unpack

from wsi_pipeline.commands.result import Result, announce
from wsi_pipeline.commands.slidework import refuse_shard
from wsi_pipeline.commands.training import raise_failures, stored_features, train_all
from wsi_pipeline.models.cohorts import training_cohort
from wsi_pipeline.models.runs import ComparisonRun
from wsi_pipeline.models.training.comparison import ComparisonStep
from wsi_pipeline.models.training.experiment import plan_experiments, read_tables
from wsi_pipeline.reports.report import ensure_report
from wsi_pipeline.runner.folder import OutputFolder, checked_name
from wsi_pipeline.runner.job import open_job
from wsi_pipeline.runner.records import digest
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.settings.config import Config, Overrides, changed, flatten, load_settings
from wsi_pipeline.settings.keyword_types import CompareFlags
from wsi_pipeline.settings.keywords import shows_flags
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.user_code import folder_safe


@shows_flags
def compare(*, config: Config = None, settings: Overrides = None, **flags: Unpack[CompareFlags]) -> Result:
    """Train several aggregators on the same folds, and compare each with the first. `linear` is the floor."""
    chosen = load_settings(config, settings, flags)
    name, asked = checked_name(chosen.name or "compare", "--name"), plan_comparison(chosen)
    models = dict(asked)
    if chosen.compare.floor:
        models.setdefault("linear", _runs(chosen, "linear", {"aggregator": "linear"}))
    refuse_shard(chosen.jobs.shard)
    OutputFolder(chosen.out).require()
    variants = {run: each for runs in models.values() for run, each in runs.items()}
    if name in variants:
        raise UsageError(f"A variant and the comparison are both called {name}. Give the comparison another --name.")
    with open_job(chosen, "compare") as job:
        result, features, states = stored_features(job, chosen)
        trained, failures = train_all(
            job,
            plan_experiments(features, variants, training_cohort(read_tables(features, chosen), chosen)),
            features,
            states,
            reports=False,
        )
        # A model that lacks one of its seeds cannot be paired with the others.
        members = {
            model: [trained[run].run for run in runs] for model, runs in models.items() if runs.keys() <= trained.keys()
        }
        comparison = None
        if members.keys() & asked.keys():
            key = digest([(model, [(run.name, run.key) for run in runs]) for model, runs in members.items()])
            account = next(iter(trained.values())).account
            comparison = ComparisonRun(job.folder, ensure(ComparisonStep(job.folder, name, key), members, account))
            ensure_report(comparison, account)
        for each in trained.values():
            ensure_report(*each, comparison.record.table if comparison else ())
        if comparison:
            wanted = [run for runs in asked.values() for run in runs]  # A program may count on `runs` having no more.
            announce(result, comparison, [trained[run].run for run in wanted if run in trained])
        raise_failures(failures)
        return result


def plan_comparison(settings: Settings) -> dict[str, dict[str, Settings]]:
    """Return, for each model, its runs' names and settings: one run a seed."""
    asked = settings.compare
    aggregators = AGGREGATORS if asked.aggregators == ("all",) else asked.aggregators
    models = {str(each): {"aggregator": each} for each in aggregators} | asked.variants
    if len(set(map(str, aggregators))) < len(aggregators):
        raise UsageError("Two of the classes to compare have one name. Rename one of them.")
    if not models:
        raise UsageError("Say what to compare: --aggregators a,b,c (or all), or a --config with [compare.variants].")
    return {model: _runs(settings, model, overrides) for model, overrides in models.items()}


def _runs(settings: Settings, model: str, overrides: Mapping[str, Any]) -> dict[str, Settings]:
    names, seeds = flatten(overrides, origin := f"variant {model}"), settings.compare.seeds or (settings.train.seed,)
    if fixed := [name for name in names if name == "train.seed" or not name.startswith(("network.", "train."))]:
        raise UsageError(f"Variant {model} sets {fixed[0]}. Variants share folds, so only network and train vary.")
    own = model if model in settings.compare.variants else folder_safe(model)
    stem = f"{settings.name}-{own}" if settings.name else own
    runs = {checked_name(stem + f"-seed{seed}" * (len(seeds) > 1), "The run name"): seed for seed in seeds}
    return {run: changed(settings, names | {"train.seed": seed}, origin) for run, seed in runs.items()}
