"""The sentences of a report's methods paragraph: what was done, in words for a paper."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wsi_pipeline.stages.aggregate.networks.settings import MEMBERS, NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Covariate, Level
from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings

LINEAR = (
    "a generalised linear model of the bag's mean feature, with a ridge penalty chosen by four-fold cross-validation "
    "among each fold's training patients"
)
AUTO = (
    f"auto is the mean output of {', '.join(MEMBERS)}, each trained on its own; within each fold, a member was left "
    "out if it was clearly behind the best on the validation part."
)
BLENDED = "its logits shrunk toward those of a ridge model of the bag's mean feature"
VARIANCE = "The variance of each score came from 1,000 bootstrap resamples of patients"
CORRECTION = "and was multiplied by 1 + k/(k − 1) for the dependence between k folds (Nadeau and Bengio, 2003)"
INTERVALS = (
    "Intervals are 95%: Wilson's for AUC, C-index and proportions, Fisher's for a correlation, and percentile "
    "intervals of that variance otherwise."
)
SITE_CHECK = (
    "To check for site effects, a ridge model of each bag's mean feature was cross-validated with folds grouped by "
    "patient and with up to three draws of folds grouped by site, and another to tell each site from the rest."
)
AGAINST_CHANCE = "The score was tested against chance by a one-sided z-test on that variance."
PERMUTED = (
    "The model was tested against chance by up to 999 permutations of the patients' features, refitting a "
    "least-squares ridge model in every fold; a p below 0.001 is from a one-sided z-test on that variance."
)
COMPARED = "Each model was compared with the first by a paired t-test on that variance, with Holm's correction."


@dataclass(frozen=True)
class Method:
    """How one model was made. `name` is what a comparison calls it, and `tune` what was searched over."""

    network: NetworkSettings
    train: TrainSettings
    name: str | None = None
    tune: Mapping[str, Any] | None = None
    is_final: bool = False


@dataclass(frozen=True)
class CrossValidation:
    """How the patients were split, and how often that was repeated."""

    level: Level
    split: SplitSettings
    patients_known: bool
    by_site: bool
    seeds: int = 1


def features_text(
    width: int, identity: Mapping[str, Any], settings: Mapping[str, Any], tissue_finder: int | None
) -> str:
    """Say how features of `width` values were made, from the identity and the settings that their stores hold."""
    if "imported_from" in identity:
        return f"Tile features of {width} values were computed elsewhere (encoder: {identity['encoder']})."
    return f"{_tiling_text(identity, settings, tissue_finder)} {_encoding_text(width, identity)}"


def regions_text(masks: Sequence[str]) -> list[str]:
    """Return a sentence for each way in which these kinds of mask chose the tiles."""
    sentences = []
    if "include" in masks:
        sentences.append("Only tiles inside the supplied regions were used.")
    if "exclude" in masks or "review" in masks:
        sentences.append("Tiles that touched regions marked for exclusion were left out.")
    if "blurred" in masks:
        sentences.append("Tiles that were out of focus were left out.")
    if "patterns" in masks:
        sentences.append("Tiles were clustered by their features, and those of chosen clusters were left out.")
    return sentences


def _tiling_text(identity: Mapping[str, Any], settings: Mapping[str, Any], tissue_finder: int | None) -> str:
    segment = settings["segment"]
    if segment["method"] == "all":
        area = "The whole scanned area was"
    elif segment["remove_artefacts"] and tissue_finder != 1:  # The first finder had no network.
        area = "Tissue was segmented by optical density, cleared of pen marks by a small U-Net, and"
    else:
        area = "Tissue was segmented by optical density and"
    return (
        f"{area} cut into non-overlapping tiles of {identity['tile_size']} pixels at {identity['mpp']:g} µm per pixel"
        f"; tiles with at least {settings['tile']['min_tissue']:.0%} tissue were kept."
    )


def _encoding_text(width: int, identity: Mapping[str, Any]) -> str:
    steps = []
    if identity["read"] == "fast":
        steps.append("read from a lower pyramid level where there was one")
    if identity.get("colour"):
        steps.append("converted to sRGB with its slide's ICC profile where there was one")
    if identity.get("stain"):
        steps.append("stain-normalised (Macenko, fitted for each slide)")
    steps.append("resized")
    weights = "frozen weights, quantised to 8-bit integers" if identity.get("precision") == "int8" else "frozen weights"
    return f"Each tile was {', '.join(steps)} and encoded to {width} values by {identity['extractor']}, with {weights}."


def prediction_text(method: Method) -> str:
    """Say which saved model predicted new slides."""
    if method.is_final:
        source = "the output of the final model, fitted on all patients,"
    else:
        source = "the mean output of the cross-validation models"
    return f"Predictions are {source} of a previously trained {_model_name(method)}."


def training_text(task: Task, methods: Sequence[Method], design: CrossValidation) -> list[str]:
    """Say how one model, or each model of a comparison, was trained and cross-validated."""
    models_by_fitting = defaultdict(list)
    for method in methods:
        fitting = LINEAR if method.network.is_linear else _fitting_text(task, method.train)
        models_by_fitting[fitting].append(_model_name(method))
    sentences = [
        f"One bag per {design.level} was aggregated by {', '.join(models)}, {fitting}."
        for fitting, models in models_by_fitting.items()
    ]
    if any(method.network.members() for method in methods):
        sentences.append(AUTO)
    sentences += dict.fromkeys(_search_text(method.tune) for method in methods if method.tune)
    sentences.append(_folds_text(design))
    if all(method.network.is_linear for method in methods):
        sentences.append("Each test fold was scored once, and scores are means over folds.")
    else:
        sentences.append(f"{_stopping_text(design)}; each test fold was scored once, and scores are means over folds.")
    if design.seeds > 1:
        sentences.append(f"This was repeated with {design.seeds} seeds, and the scores were averaged.")
    return sentences


def holdout_text(conditions: Sequence[str]) -> str:
    """Say how the cohorts of `--holdout` were scored."""
    return (
        f"Patients with {' or '.join(conditions)} were held out from all training and choices. They were scored by the "
        "mean output of the cross-validation models, with the calibration and any threshold from the development "
        "cohort, and their intervals need no correction for cross-validation."
    )


def statistics_text(
    task: Task, evidence: EvidenceSettings, covariates: Sequence[Covariate], corrected: bool, compared: bool
) -> list[str]:
    """Name the intervals and the tests.

    Args:
        task: Adds any statistics of its own.
        evidence: The operating point and the horizons.
        covariates: Those that were combined with the slides.
        corrected: Whether the intervals allow for cross-validation.
        compared: Whether the run compares several models.
    """
    sentences = [f"{VARIANCE}, {CORRECTION}." if corrected else f"{VARIANCE}.", INTERVALS]
    if covariates:
        names = ", ".join(covariate.name for covariate in covariates)
        tests = "Wald tests; the slide score's variance was corrected likewise" if corrected else "Wald tests"
        sentences.append(
            f"A ridge model of {names} was fitted in each fold, with missing values imputed there. It was stacked "
            "with the slide score on predictions for that fold's own non-test patients, from models that were not "
            "trained on them. The gain over each part was tested by a paired t-test on the bootstrap variance. "
            f"The adjusted {task.scoring.effect_name.lower()} of each term is from one regression on the held-out "
            f"slide score and the covariates, with {tests}."
        )
    if compared:
        sentences.append(COMPARED)
    return sentences + task.presenting.evidence_text(evidence, corrected)


def _model_name(method: Method) -> str:
    """Name the network with every switch that is not at its default, so that an ablation never passes for the whole."""
    network = method.network.content()
    aggregator = network.pop("aggregator")
    defaults = NetworkSettings().model_dump()
    details = [f"{key} = {str(value).lower()}" for key, value in network.items() if value != defaults.get(key)]
    name = method.name or aggregator
    if name != aggregator:
        details.insert(0, aggregator)
    return f"{name} ({', '.join(details)})" if details else name


def _search_text(tune: Mapping[str, Any]) -> str:
    space = "; ".join(f"{name}: {values}" for name, values in tune.items())
    return (
        f"In place of any value stated here, a search ({space}) chose settings within each fold, by the score on its "
        "validation part."
    )


def _fitting_text(task: Task, train: TrainSettings) -> str:
    measures = []
    if train.joint:
        measures.append("one aggregator for all targets of its screen (a head for each, and their losses summed)")
    if train.standardise:
        measures.append("standardised features")
    if train.balance == "sampling":
        measures.append("balanced sampling")
    if train.tile_dropout:
        measures.append(f"{train.tile_dropout:.0%} tile dropout")
    if train.epoch_tiles:
        measures.append(f"samples of each bag ({train.epoch_tiles:,} tiles an epoch, and at least 128 a bag)")
    if train.logit_penalty:
        measures.append(f"a squared-logit penalty of {train.logit_penalty:g}")
    if train.branch_gain < 1:
        measures.append(f"any residual branches' initial scale and learning rate multiplied by {train.branch_gain:g}")
    penalty = task.presenting.penalty_text(train)
    if penalty:
        measures.append(penalty)
    if train.averaging:
        measures.append("a moving average of the weights")
    if train.floor_share is None:
        measures.append(f"{BLENDED} by a share estimated on the validation part, except for a small lesion")
    elif train.floor_share:
        measures.append(f"{BLENDED} by a share of {train.floor_share:g}")
    optimiser = {"adam": "Adam", "adamw": "AdamW"}[train.optimiser]
    text = (
        f"trained on {task.presenting.loss_text(train)} with {optimiser} (learning rate {train.learning_rate:g}, "
        f"weight decay {train.weight_decay:g}) for at most {train.epochs} epochs"
    )
    return f"{text}, with {', '.join(measures)}" if measures else text


def _folds_text(design: CrossValidation) -> str:
    split = design.split
    if split.file or split.fold_column:
        if split.allow_patient_overlap:
            return "Folds were supplied, and patients were allowed on both sides."
        return "Folds were supplied."
    if design.by_site:
        unit = "site"
    elif design.patients_known:
        unit = "patient"
    else:
        unit = "slide (patients were not known)"
    return f"We used {split.folds}-fold stratified cross-validation grouped by {unit}."


def _stopping_text(design: CrossValidation) -> str:
    if design.split.validation_share:
        return "The epoch was chosen on a validation part held out from each fold's training data"
    return "The last epoch was kept"
