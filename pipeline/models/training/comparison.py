"""A comparison: several models, on one feature set or several, trained on the same patients and folds."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path
from typing import Any

from wsi_pipeline.features.feature_set import FeatureSet, open_set
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.models.cohorts import training_cohort
from wsi_pipeline.models.pairing import compare_members
from wsi_pipeline.models.training.experiment import (
    Experiment,
    check_models,
    give_warnings,
    plan_on_features,
    read_tables,
)
from wsi_pipeline.models.training.running import Summary, Training, train_all
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.folder import OutputFolder, checked_name
from wsi_pipeline.runner.job import Job
from wsi_pipeline.settings.config import changed, flatten
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.user_code import folder_safe

SWEPT_IN_LINEAR = ("train.standardise", "train.balance", "network.zscore")

Models = dict[str, dict[str, Settings]]
"""For each model, the names and settings of its runs: one run for each seed."""
FeatureSets = dict[str | None, FeatureSet]
"""The sets that are compared, by the `features` of their runs' settings."""


def plan_comparison(settings: Settings) -> Models:
    """Return the models that were asked for."""
    asked = settings.compare
    aggregators = AGGREGATORS if asked.aggregators == ("all",) else asked.aggregators
    if len(set(map(str, aggregators))) < len(aggregators):
        raise UsageError("Two of the classes to compare have one name. Rename one of them.")
    models = {str(aggregator): {"aggregator": aggregator} for aggregator in aggregators} | asked.variants
    if _varies_one_model(settings) and ("network.aggregator" in settings.set_by_call or not models):
        own = settings.network.aggregator
        models = asked.variants or {str(own): {"aggregator": own}}
    if asked.sweep:
        models = _swept(models, settings)
    if not models:
        raise UsageError(
            "Say what to compare: --aggregators a,b,c (or all), --features a,b, --runs a,b, --sweep KEY=A,B, "
            "or a --config with [compare.variants]."
        )
    return _on_each_set(settings, models)


def check_comparison(name: str, settings: Settings) -> None:
    """Refuse a comparison that cannot be made as it was asked for."""
    asked = settings.compare
    is_varied = _varies_one_model(settings) and "compare.aggregators" not in settings.set_by_call
    if "network.aggregator" in settings.set_by_call and not asked.variants and not is_varied:
        raise UsageError("--aggregator has no effect on `compare`. Add that model to --aggregators.")
    runs = _by_run(_with_floor(plan_comparison(settings), settings))
    if name in runs:
        raise UsageError(f"A variant and the comparison are both called {name}. Give the comparison another --name.")
    check_models(settings, list(runs.values()))


def open_compared(folder: OutputFolder, settings: Settings) -> FeatureSets:
    """Open the feature sets that a comparison names, each with just the slides that all of them have."""
    if len(settings.feature_sets) < 2:
        return {settings.features: open_set(folder, settings, for_training=True)}
    sets: FeatureSets = {
        name: open_set(folder, settings.model_copy(update={"features": name}), for_training=True)
        for name in settings.feature_sets
    }
    if len({features.name for features in sets.values()}) < len(sets):
        raise UsageError(f"--features {settings.features} names one feature set twice. Name different ones.")
    shared = set.intersection(*(set(features.stores) for features in sets.values()))
    if not shared:
        raise UsageError(f"--features {settings.features}: no slide is in all of these sets. Check the slides' ids.")
    for name, features in sets.items():
        if lacking := sorted(features.stores.keys() - shared):
            warn(f"{len(lacking)} slides of {name} are not in every set, and are left out: {listing(lacking)}")
        sets[name] = replace(
            features,
            stores={slide: store for slide, store in features.stores.items() if slide in shared},
            left_out=[*features.left_out, *(SlideState(slide, "pending") for slide in lacking)],
        )
    return sets


def plan_members(settings: Settings, sets: FeatureSets) -> list[Experiment]:
    """Read the cohort, and return an experiment for each of a comparison's runs."""
    runs = _by_run(_with_floor(plan_comparison(settings), settings))
    first, *others = sets.values()
    cohort = training_cohort(read_tables(first, settings, others), settings)
    experiments = []
    for name, features in sets.items():
        own = plan_on_features(features, {run: given for run, given in runs.items() if given.features == name}, cohort)
        _check_choices_of_regions(own, features)
        experiments += own
    give_warnings(experiments)
    return experiments


def train_comparison(
    job: Job, name: str, settings: Settings, experiments: list[Experiment], sets: FeatureSets
) -> Training:
    """Train the `experiments` of `plan_members`, and compare the models that finished."""
    asked = plan_comparison(settings)
    models = _with_floor(asked, settings)
    training = Training()
    for named, features in sets.items():
        own = train_all(job, [model for model in experiments if model.settings.features == named], features)
        training.runs |= own.runs
        training.failures |= own.failures

    # A model that lacks one of its seeds cannot be paired with the others.
    finished = {model: runs for model, runs in models.items() if runs.keys() <= training.runs.keys()}
    members = {model: [training.runs[run].run for run in runs] for model, runs in finished.items()}
    if members.keys() & asked.keys():
        account = next(iter(training.runs.values())).account
        training.summary = Summary(compare_members(job.folder, name, members, account), account)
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
    if not settings.compare.floor:
        return models
    floors = _on_each_set(settings, {"linear": {"aggregator": "linear"}})
    return models | {model: runs for model, runs in floors.items() if model not in models}


def _varies_one_model(settings: Settings) -> bool:
    """Tell whether there is something to compare even with a single aggregator."""
    return bool(settings.compare.sweep) or len(settings.feature_sets) > 1


def _on_each_set(settings: Settings, models: Mapping[str, Mapping[str, Any]]) -> Models:
    """Return the models' runs. With several feature sets, each model is there once for each, under the set's name."""
    if len(settings.feature_sets) < 2:
        return {model: _runs_of(settings, model, overrides) for model, overrides in models.items()}
    labels = [Path(name).name for name in settings.feature_sets]
    if len({folder_safe(label).casefold() for label in labels}) < len(labels):  # as with two paths to a wsi-out
        labels = [f"{label}-{number}" for number, label in enumerate(labels, 1)]
    planned = {}
    for model, overrides in models.items():
        for label, name in zip(labels, settings.feature_sets, strict=True):
            on_set = settings.model_copy(update={"features": name})
            planned[f"{label}-{model}"] = _runs_of(on_set, f"{label}-{model}", overrides)
    return planned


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
