"""The methods paragraph: what was done, in words for a paper."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wsi_pipeline.stages.aggregate.networks.settings import MEMBERS, NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Level
from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.common.task import Task

LINEAR = (
    "a generalised linear model of the bag's mean feature, with a ridge penalty chosen by four-fold cross-validation "
    "among each fold's training patients"
)
AUTO = (
    f"auto is the mean output of {', '.join(MEMBERS)}, each trained on its own; within each fold, a member was left "
    "out if it was clearly behind the best on the validation part."
)


@dataclass(frozen=True)
class Method:
    """One model. `name` is what a comparison calls it, and `tune` what was searched over."""

    network: NetworkSettings
    train: TrainSettings
    name: str | None = None
    tune: Mapping[str, Any] | None = None
    is_final: bool = False


@dataclass(frozen=True)
class CrossValidation:
    level: Level
    split: SplitSettings
    patients_known: bool
    by_site: bool
    seeds: int = 1


def methods_paragraph(
    task: Task,
    features: str,
    methods: Sequence[Method],
    design: CrossValidation | None,
    statistics: Sequence[str],
    version: str,
) -> str:
    """`features` is from `features_text`. With no `design`, the one method is a saved model's, used on new slides."""
    sentences = [features]
    if design is None:
        source = "the final model, fitted on all patients," if methods[0].is_final else "the cross-validation models"
        output = "output" if methods[0].is_final else "mean output"
        sentences.append(f"Predictions are the {output} of {source} of a previously trained {_model(methods[0])}.")
    else:
        sentences += [
            *_aggregation(task, methods, design.level),
            *[AUTO] * any(method.network.members() for method in methods),
            *dict.fromkeys(_search(method.tune) for method in methods if method.tune),
            _folds(design, not all(m.network.is_linear for m in methods)),
        ]
        if design.seeds > 1:
            sentences.append(f"This was repeated with {design.seeds} seeds, and the scores were averaged.")
    return " ".join([*sentences, *statistics, f"The analysis used wsi-pipeline {version}."])


def features_text(width: int, identity: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """Say how features were made, from the identity and the settings that their stores hold."""
    if "imported_from" in identity:
        return f"Tile features of {width} values were computed elsewhere (encoder: {identity['encoder']})."
    segment = settings["segment"]
    ink = ", cleared of pen marks by a small U-Net," * (segment.get("ink_rule") == 2 and segment["remove_artefacts"])
    found = f"Tissue was segmented by optical density{ink} and"
    area = "The whole scanned area was" if segment["method"] == "all" else found
    regions = ", within the supplied regions" if segment["include"] or segment["exclude"] else ""
    fast = ", read from a lower pyramid level where there was one," if identity["read"] == "fast" else ""
    stain = " stain-normalised (Macenko, fitted for each slide)," if identity.get("stain") else ""
    int8 = ", quantised to 8-bit integers" if identity.get("precision") == "int8" else ""
    return (
        f"{area} cut into non-overlapping tiles of {identity['tile_size']} pixels at {identity['mpp']:g} µm per pixel"
        f"{regions}; tiles with at least {settings['tile']['min_tissue']:.0%} tissue were kept. Each tile{fast} was"
        f"{stain} resized and encoded to {width} values by {identity['extractor']}, with frozen weights{int8}."
    )


def _model(method: Method) -> str:
    """Name the network with every switch that is not at its default, so that an ablation never passes for the whole."""
    network, name = method.network.content(), method.name
    aggregator, defaults = network.pop("aggregator"), NetworkSettings().model_dump()
    details = [f"{key} = {str(value).lower()}" for key, value in network.items() if value != defaults.get(key)]
    if name and name != aggregator:
        details.insert(0, aggregator)
    return (name or aggregator) + (f" ({', '.join(details)})" if details else "")


def _aggregation(task: Task, methods: Sequence[Method], level: Level) -> list[str]:
    models_by_training = defaultdict(list)
    for method in methods:
        models_by_training[LINEAR if method.network.is_linear else _training(task, method.train)].append(_model(method))
    return [
        f"One bag per {level} was aggregated by {', '.join(models)}, {training}."
        for training, models in models_by_training.items()
    ]


def _search(tune: Mapping[str, Any]) -> str:
    space = "; ".join(f"{name}: {values}" for name, values in tune.items())
    return (
        f"In place of any value stated here, a search ({space}) chose settings within each fold, by the score on its "
        "validation part."
    )


def _training(task: Task, train: TrainSettings) -> str:
    loss, penalty, gain = task.presenting.loss_text(train), task.presenting.penalty_text(train), train.branch_gain
    measures = {
        "standardised features": train.standardise,
        "balanced sampling": train.balance == "sampling",
        f"{train.tile_dropout:.0%} tile dropout": train.tile_dropout,
        f"a squared-logit penalty of {train.logit_penalty:g}": train.logit_penalty,
        f"any residual branches' initial scale and learning rate multiplied by {gain:g}": gain < 1,
        penalty: penalty,
        "a moving average of the weights": train.averaging,
    }
    used = ", ".join(name for name, on in measures.items() if on)
    optimiser = {"adam": "Adam", "adamw": "AdamW"}[train.optimiser]
    return (
        f"trained on {loss} with {optimiser} (learning rate {train.learning_rate:g}, weight decay "
        f"{train.weight_decay:g}) for at most {train.epochs} epochs{f', with {used}' if used else ''}"
    )


def _folds(design: CrossValidation, has_epochs: bool) -> str:
    split, site = design.split, design.by_site
    unit = "patient" if design.patients_known else "slide (patients were not known)"
    if split.file or split.fold_column:
        folds = "Folds were supplied" + (
            ", and patients were allowed on both sides" if split.allow_patient_overlap else ""
        )
    else:
        folds = f"We used {split.folds}-fold stratified cross-validation grouped by {'site' if site else unit}"
    stopping = "The last epoch was kept"
    if split.validation_share:
        stopping = "The epoch was chosen on a validation part held out from each fold's training data"
    each = f"{stopping}; each" if has_epochs else "Each"
    return f"{folds}. {each} test fold was scored once, and scores are means over folds."
