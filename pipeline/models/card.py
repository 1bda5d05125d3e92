"""The model card: what someone who is sent a model needs to know. It is made from model.json alone.

The same sections go into the model's README.md, in Hugging Face's form, and into the report of whoever uses it.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from wsi_pipeline.features.importing import UNNAMED
from wsi_pipeline.features.records import Extraction, Import
from wsi_pipeline.models.model_records import CohortFacts, ModelRecord, TrainingFacts
from wsi_pipeline.runner.records import Json
from wsi_pipeline.stages.cohort.samples import Covariate
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.evaluate.parts import OUTPUT
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.evaluate.sites import site_check_text
from wsi_pipeline.stages.extract.encoders.catalogue import ENCODERS
from wsi_pipeline.stages.tasks.catalogue import TASKS


class Section(NamedTuple):
    """A heading, and what stands under it in this order. All of it is plain text. A table's first row is its head."""

    title: str
    paragraphs: Sequence[str] = ()
    table: Sequence[Sequence[str]] = ()
    points: Sequence[str] = ()
    commands: Sequence[str] = ()


def card_sections(model: ModelRecord) -> list[Section]:
    sections = [
        _what_it_predicts(model),
        _what_it_needs(model),
        _training(model, model.training),
        _site_check(model),
        _external_validation(model),
        _local_calibration(model),
        _operating_point(model),
        _limits(model),
        _licence(model),
    ]
    return [section for section in sections if section]


def card_markdown(model: ModelRecord) -> str:
    """Return README.md. Its front matter has no `license`, since only the model's owner can choose one."""
    lines = ["---", "library_name: wsi-pipeline", "tags:", "- pathology", "- whole-slide-images"]
    lines += ["- multiple-instance-learning", f"- {model.task}"]
    identity = model.features.identity
    if isinstance(identity, Extraction) and identity.extractor in ENCODERS:
        lines.append(f"base_model: {ENCODERS[identity.extractor].repo}")
    blocks = ["\n".join([*lines, "---"]), f"# A model of {_escaped(_target(model))}"]
    for section in (*card_sections(model), _how_to_use(model)):
        blocks.append(f"## {section.title}")
        blocks += map(_escaped, section.paragraphs)
        if section.table:
            head, *rows = (" | ".join(map(_escaped, row)) for row in section.table)
            rule = " | ".join("---" for _ in section.table[0])
            blocks.append("\n".join(f"| {row} |" for row in (head, rule, *rows)))
        if section.points:
            blocks.append("\n".join(f"- {_escaped(point)}" for point in section.points))
        if section.commands:
            blocks.append("\n".join(["```sh", *section.commands, "```"]))
    return "\n\n".join(blocks) + "\n"


def before_and_after(table: Sequence[Row]) -> list[list[str]]:
    """Return the table of a calibration as text, under its head."""
    rows = [[row["measure"], _number(row["before"]), _number(row["after"])] for row in table]
    return [["Measure", "Before", "After"], *rows]


def _what_it_predicts(model: ModelRecord) -> Section:
    task = TASKS[model.task]
    evidence = EvidenceSettings(**model.settings["evidence"])
    aggregator = model.settings["network"]["aggregator"]
    made_of = f"the mean of {len(model.folds)} {aggregator} models, one from each fold"
    if len(model.folds) == 1:
        made_of = f"one {aggregator} model"
    bag = "a slide" if model.level == "slide" else "all of a patient's slides together"
    confidence = task.scoring.confidence_at(model.calibrations[OUTPUT], evidence)
    return Section(
        "What it predicts",
        [f"From {bag}, it predicts {_target(model)}. It is {made_of}. In predictions.csv:"],
        points=task.presenting.describe_outputs(model.classes, confidence, evidence),
    )


def _what_it_needs(model: ModelRecord) -> Section:
    identity = model.features.identity
    if isinstance(identity, Extraction):
        intro = "Give it slides, and wsi-pipeline makes the right features by itself. It refuses any others."
        rows = _extraction_rows(model, identity)
    else:
        intro = "It was trained on features from another tool. Make yours in the same way, and import them."
        rows = _import_rows(model, identity)
    rows += [["Choice of tiles", f"it {rule.describe()}, as in training"] for rule in model.features.rules]
    rows += [[f"Column {covariate.name}", _covariate_text(covariate)] for covariate in model.covariates]
    if "code" in model.settings["network"]:
        aggregator = model.settings["network"]["aggregator"]
        rows.append(
            ["Code", f"{aggregator}, which is not included. Get it from the sender, and name it with --aggregator."]
        )
    return Section("What it needs", [intro], [["Input", "Requirement"], *rows])


def _extraction_rows(model: ModelRecord, identity: Extraction) -> list[list[str]]:
    weights = f"SHA-256 {identity.weights_sha256[:16]}"
    if model.own_weights:
        weights += ". They are a file that is not included: get it from the sender, and name it with --weights."
    microns = identity.tile_size * identity.mpp
    return [
        ["Encoder", f"{identity.extractor}, {model.features.width} features a tile"],
        ["Encoder's weights", weights],
        ["Tiles", f"{identity.tile_size} pixels at {identity.mpp:g} µm a pixel, so {microns:g} µm wide"],
        ["Stain", f"as in the training slides; {identity.stain or 'no'} normalisation is applied"],
    ]


def _import_rows(model: ModelRecord, identity: Import) -> list[list[str]]:
    tiling = model.features.tiling
    tiles = "not recorded, so ask the sender"
    if identity.tile_size and identity.mpp:
        tiles = f"{identity.tile_size} pixels at {identity.mpp:g} µm a pixel"
    elif tiling.microns:
        tiles = f"{tiling.microns:.0f} µm wide"
    elif tiling.pixels:
        tiles = f"{tiling.pixels:.0f} pixels wide, at a resolution that is not recorded"
    encoder = f"{identity.encoder}; give that name to import as --encoder"
    if identity.encoder.startswith(UNNAMED):
        encoder = (
            f"not recorded, so ask the sender; import the features with --as {identity.encoder.removeprefix(UNNAMED)}"
        )
    return [
        ["Encoder", encoder],
        ["Features", f"{identity.width} a tile, in {identity.imported_from} files"],
        ["Tiles", tiles],
        ["Stain", "as in the training slides; any normalisation is not recorded"],
    ]


def _covariate_text(covariate: Covariate) -> str:
    if covariate.kind == "category":
        return f"one of {', '.join(covariate.levels)}"
    if covariate.kind == "step":
        return "a stage or grade, such as II or G3"
    if covariate.limits:
        low, high = covariate.limits
        return f"a number, in the unit of training; outside {low:g} to {high:g} it is taken to be wrong"
    return "a number, in the unit of training"


def _training(model: ModelRecord, facts: TrainingFacts | None) -> Section:
    title = "Training and held-out scores"
    if not facts:
        return Section(title, ["These are not recorded. Repeating the model's training command adds them."])
    design = f"{facts.folds}-fold cross-validation" if facts.folds > 1 else "one test set"
    paragraphs = [
        f"It was trained on {_cohort_text(facts.cohort)}.",
        f"The scores are from {design} within that cohort, on {facts.scored_on}. {facts.confidence}".strip(),
    ]
    if "final" in model.settings:
        paragraphs.append("This model was then fitted on all of those patients, so it has no such scores of its own.")
    rows = [[name, _estimate(metric)] for name, metric in facts.metrics.items()]
    return Section(title, paragraphs, [["Score", "Mean (95% CI)"], *rows])


def _site_check(model: ModelRecord) -> Section | None:
    if not model.training or not model.training.site_check:
        return None
    heading, *findings = site_check_text(TASKS[model.task], model.training.site_check)
    return Section("Site check", [f"{heading}:"], points=findings)


def _external_validation(model: ModelRecord) -> Section | None:
    if not model.external:
        return None
    paragraphs = ["These cohorts had no part in its training or in any choice."]
    if model.local:
        paragraphs[0] += " They were scored before its local calibration."
    for name, facts in model.external.items():
        paragraphs.append(f"{name} has {_cohort_text(facts.cohort)}. The scores are on {facts.scored_on}.")
    cohorts = model.external.values()
    metrics = next(iter(cohorts)).metrics
    rows = [[metric, *(_estimate(facts.metrics[metric]) for facts in cohorts)] for metric in metrics]
    return Section("External validation", paragraphs, [["Score (95% CI)", *model.external], *rows])


def _local_calibration(model: ModelRecord) -> Section | None:
    if not model.local:
        return None
    text = (
        f"It was calibrated again on {_cohort_text(model.local.cohort)}. The network is unchanged. "
        "These figures are on those patients, and those after calibration are cross-validated."
    )
    return Section("Local calibration", [text], before_and_after(model.local.table))


def _operating_point(model: ModelRecord) -> Section | None:
    if not model.classes:
        return None
    evidence = EvidenceSettings(**model.settings["evidence"])
    if "threshold" not in model.extras:
        text = "None is set. To flag one class, give predict --positive CLASS with --sensitivity or --specificity."
        return Section("Operating point", [text])
    positive = model.extras["positive"]
    if evidence.sensitivity:
        aim = f"sensitivity of {100 * evidence.sensitivity:g}%"
    else:
        aim = f"specificity of {100 * (evidence.specificity or 0):g}%"
    patients = "the local patients" if model.local else "held-out patients of the training cohort"
    text = (
        f"A {model.level} is flagged for {positive} when p_{positive} is at least {model.extras['threshold']:.4g}. "
        f"That threshold was set for a {aim} on {patients}. Sensitivity, specificity, ppv and npv are of this flag; "
        "accuracy and f1 are of the prediction."
    )
    return Section("Operating point", [text])


def _limits(model: ModelRecord) -> Section:
    cohort = "local cohort" if model.local else "training cohort"
    points = [
        "It is for research. It is not a medical device, and must not decide anyone's care.",
        "Scores, probabilities and thresholds often fail at another hospital, or with another scanner or stain. "
        "Test it on labelled patients of your own, and run wsi-pipeline calibrate on them.",
        f"It predicts something for any slide. One that is unlike the {cohort} is marked unfamiliar, but a slide "
        "of the wrong tissue can go unmarked.",
    ]
    if model.origin:
        points.append("An earlier release saved this folder with data of single patients in it. Do not pass it on.")
    else:
        points.append(
            "This folder holds no patient's row and no id. So, away from the run that made it, predict cannot tell "
            "whether a patient was trained on. Trained weights can still reflect the patients behind them."
        )
    return Section("Limits", points=points)


def _licence(model: ModelRecord) -> Section:
    identity = model.features.identity
    name = identity.extractor if isinstance(identity, Extraction) else identity.encoder
    text = "The encoder's licence is not known to wsi-pipeline, so look it up."
    if encoder := ENCODERS.get(name.lower()):
        text = f"The encoder, {encoder.repo}, is not included. Its licence is {encoder.licence}."
        if encoder.gated:
            text += f" Request access at https://huggingface.co/{encoder.repo}."
    return Section("Licence", [f"{text} Its terms may also bind models that are trained on its features."])


def _how_to_use(model: ModelRecord) -> Section:
    bags = "slides/" if isinstance(model.features.identity, Extraction) else "--features NAME"
    covariates = " --labels patients.csv" if model.covariates else ""
    return Section(
        "How to use it",
        [
            "MODEL is this folder, or hf:OWNER/NAME on Hugging Face. Loading it runs no code from the folder. "
            f"It was made with wsi-pipeline {model.versions.get('wsi-pipeline')}."
        ],
        commands=[
            f"wsi-pipeline predict {bags} --model MODEL{covariates}",
            f"wsi-pipeline calibrate {bags} --model MODEL --labels local.csv --name local",
        ],
    )


def _target(model: ModelRecord) -> str:
    return TASKS[model.task].presenting.describe_target(LabelSettings(**model.settings["labels"]), model.classes)


def _cohort_text(cohort: CohortFacts) -> str:
    text = f"{cohort.slides} slides"
    if cohort.patients_known:
        text += f" of {cohort.patients} patients"
    if cohort.sites > 1:
        text += f" from {cohort.sites} sites"
    return f"{text}: {cohort.outcomes}"


def _estimate(metric: Json) -> str:
    if not metric["ci95"]:
        return _number(metric["mean"])
    low, high = metric["ci95"]
    return f"{_number(metric['mean'])} ({_number(low)} to {_number(high)})"


def _number(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.3f}"


def _escaped(text: str) -> str:
    """Keep a user's names from being read as Markdown or HTML."""
    return re.sub(r"([\\`*\[\]<>|&~]|(?<!\w)_)", r"\\\1", " ".join(text.split()))
