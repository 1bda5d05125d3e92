"""A comparison: several models trained on the same folds, in one table."""

from collections.abc import Mapping
from itertools import combinations, product
from pathlib import Path
from typing import Any

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.models.run_records import Account, ComparisonRecord, RunRecord
from wsi_pipeline.models.run_step import RunStep
from wsi_pipeline.models.runs import ComparisonRun, Members, folds_by_model
from wsi_pipeline.models.training.experiment import Experiment, check_models, plan_training
from wsi_pipeline.models.training.running import Summary, Training, train_all
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import checked_name
from wsi_pipeline.runner.job import Job
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.settings.config import changed, flatten
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.common.user_code import folder_safe
from wsi_pipeline.stages.evaluate.comparison import comparison_rows

SWEPT_IN_LINEAR = ("train.standardise", "train.balance", "network.zscore")

Models = dict[str, dict[str, Settings]]
"""For each model, the names and settings of its runs: one run for each seed."""


class ComparisonStep(RunStep):
    """Writes comparison.csv, from the finished runs of each model."""

    def fill(self, partial: Path, members: Members, account: Account) -> RunRecord:
        first = next(iter(members.values()))[0]
        table = comparison_rows(first.task.scoring, folds_by_model(members), first.predictions.inflation)
        write_atomic(partial / "comparison.csv", write_csv(table))
        return self.record(
            ComparisonRecord,
            account,
            **first.record.described(),
            patients_known=first.record.patients_known,
            members={model: {run.name: run.record.key for run in runs} for model, runs in members.items()},
            table=table,
            corrected=first.record.corrected,
        )


def plan_comparison(settings: Settings) -> Models:
    """Return the models that were asked for."""
    asked = settings.compare
    aggregators = AGGREGATORS if asked.aggregators == ("all",) else asked.aggregators
    if len(set(map(str, aggregators))) < len(aggregators):
        raise UsageError("Two of the classes to compare have one name. Rename one of them.")
    models = {str(aggregator): {"aggregator": aggregator} for aggregator in aggregators} | asked.variants
    if asked.sweep:
        if "network.aggregator" in settings.set_by_call or not models:
            own = settings.network.aggregator
            models = asked.variants or {str(own): {"aggregator": own}}
        models = _swept(models, settings)
    if not models:
        raise UsageError(
            "Say what to compare: --aggregators a,b,c (or all), --sweep KEY=A,B, or a --config with [compare.variants]."
        )
    return {model: _runs_of(settings, model, overrides) for model, overrides in models.items()}


def check_comparison(name: str, settings: Settings) -> None:
    """Refuse a comparison that cannot be made as it was asked for."""
    asked = settings.compare
    is_swept = bool(asked.sweep) and "compare.aggregators" not in settings.set_by_call
    if "network.aggregator" in settings.set_by_call and not asked.variants and not is_swept:
        raise UsageError("--aggregator has no effect on `compare`. Add that model to --aggregators.")
    runs = _by_run(_with_floor(plan_comparison(settings), settings))
    if name in runs:
        raise UsageError(f"A variant and the comparison are both called {name}. Give the comparison another --name.")
    check_models(settings, list(runs.values()))


def plan_members(settings: Settings, features: FeatureSet) -> list[Experiment]:
    """Read the cohort, and return an experiment for each of a comparison's runs."""
    experiments = plan_training(features, _by_run(_with_floor(plan_comparison(settings), settings)))
    _check_choices_of_regions(experiments, features)
    return experiments


def train_comparison(
    job: Job, name: str, settings: Settings, experiments: list[Experiment], features: FeatureSet
) -> Training:
    """Train the `experiments` of `plan_members`, and compare the models that finished."""
    asked = plan_comparison(settings)
    models = _with_floor(asked, settings)
    training = train_all(job, experiments, features)

    # A model that lacks one of its seeds cannot be paired with the others.
    finished = {model: runs for model, runs in models.items() if runs.keys() <= training.runs.keys()}
    members = {model: [training.runs[run].run for run in runs] for model, runs in finished.items()}
    if members.keys() & asked.keys():
        key = digest([(model, [(run.name, run.key) for run in runs]) for model, runs in members.items()])
        account = next(iter(training.runs.values())).account
        stored = ensure(ComparisonStep(job.folder, name, key), members, account)
        training.summary = Summary(ComparisonRun(job.folder, stored), account)
    return training


def _check_choices_of_regions(experiments: list[Experiment], features: FeatureSet) -> None:
    """Querent chooses regions only in bags that have more than K. Below that, its variants differ by chance alone."""
    querents = [experiment for experiment in experiments if experiment.settings.network.aggregator == "querent"]
    if len(querents) < 2:
        return
    from wsi_pipeline.stages.aggregate.layers.region_attention import REGION

    tiles = [sum(map(features.tiles, sample.slides)) for sample in querents[0].cohort.samples]
    for one, other in combinations(querents, 2):
        ours = one.settings.network.content() | one.settings.train.content()
        theirs = other.settings.network.content() | other.settings.train.content()
        varied = {name for name in ours if ours[name] != theirs.get(name)}
        if not varied or not varied <= {"selection", "metadata", "top_k"}:
            continue
        limit = REGION * min(one.settings.network.top_k, other.settings.network.top_k)
        small = sum(count <= limit for count in tiles)
        same = f"{one.name} and {other.name} are both full attention on bags of up to {limit} tiles"
        if small == len(tiles):
            raise UsageError(
                f"{same}, and the largest here has {max(tiles)}. Their scores would differ by chance alone. "
                "Use larger bags, as from a smaller --tile-size, or a lower --set top_k."
            )
        if one is querents[0] and small > len(tiles) / 2:
            warn(f"{same}, which {small} of the {len(tiles)} bags are. Their scores may differ mostly by chance.")


def _swept(models: Mapping[str, Mapping[str, Any]], settings: Settings) -> dict[str, dict[str, Any]]:
    """Return each model with every combination of the swept values. `linear` varies only in what it reads."""
    sweep = _read_sweep(settings)
    swept = {}
    varied: set[str] = set()
    for model, overrides in models.items():
        base = flatten(overrides, f"variant {model}")
        is_linear = base.get("network.aggregator") == "linear" and "network.aggregator" not in sweep
        own = {name: values for name, values in sweep.items() if not is_linear or name in SWEPT_IN_LINEAR}
        varied.update(own)
        for values in product(*own.values()):
            chosen = dict(zip(own, values, strict=True))
            words = [f"{name.rpartition('.')[2]}-{value}" for name, value in chosen.items()]
            swept["-".join([model, *words])] = base | chosen
    if idle := sweep.keys() - varied:
        raise UsageError(f"--sweep {min(idle)} has no effect on `linear`. Leave it out, or choose another aggregator.")
    return swept


def _read_sweep(settings: Settings) -> dict[str, list[str]]:
    """Return the values of each swept setting, by its full name."""
    tuned = flatten({name: value for name, value in settings.tune.items() if name != "trials"}, "[tune]", bare=False)
    sweep: dict[str, list[str]] = {}
    for text in settings.compare.sweep:
        key, _, listed = text.partition("=")
        values = list(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
        if not values:
            raise UsageError(f"--sweep {text}: write it as KEY=A,B, such as learning_rate=1e-4,1e-3.")
        (name,) = flatten({key: None}, "--sweep")
        if name in sweep:
            raise UsageError(f"--sweep has {name} twice. Give all of its values at once, as KEY=A,B.")
        if name == "train.seed":
            raise UsageError(f"--sweep {text}: repeat a training with --seeds {listed}.")
        if not name.startswith(("network.", "train.")):
            raise UsageError(f"--sweep {text}: a sweep's runs share folds, so only network and train settings vary.")
        if name in tuned or name in settings.set_by_call:
            raise UsageError(f"--sweep varies {name}, which is also set by a flag or under [tune]. Keep one of them.")
        sweep[name] = values
    return sweep


def _with_floor(models: Models, settings: Settings) -> Models:
    if not settings.compare.floor or "linear" in models:
        return models
    return models | {"linear": _runs_of(settings, "linear", {"aggregator": "linear"})}


def _by_run(models: Models) -> dict[str, Settings]:
    return {name: settings for runs in models.values() for name, settings in runs.items()}


def _runs_of(settings: Settings, model: str, overrides: Mapping[str, Any]) -> dict[str, Settings]:
    origin = f"variant {model}"
    values = flatten(overrides, origin)
    for name in values:
        if name == "train.seed" or not name.startswith(("network.", "train.")):
            raise UsageError(f"Variant {model} sets {name}. Variants share folds, so only network and train vary.")
    stem = model if model in settings.compare.variants else folder_safe(model)
    if settings.name:
        stem = f"{settings.name}-{stem}"
    seeds = settings.compare.seeds or (settings.train.seed,)
    runs = {}
    for seed in seeds:
        name = checked_name(f"{stem}-seed{seed}" if len(seeds) > 1 else stem, "The run name")
        runs[name] = changed(settings, values | {"train.seed": seed}, origin)
    network = runs[name].network
    options = {setting.removeprefix("network.") for setting in values if setting.startswith("network.")}
    idle = options - {"aggregator", "zscore", *network.options()}
    if idle:
        raise UsageError(f"Variant {model} sets {min(idle)}, which has no effect on {network.aggregator}. Take it out.")
    return runs
