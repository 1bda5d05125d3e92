"""A classifier's columns and words. Its charts are in `charts.py`, as they need matplotlib."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.task.presenting import Call, Mistake, PresentingPart
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.predictions import Confidence, Part, Predictions, Row
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.tasks.classification.calibration import ClassConfidence
from wsi_pipeline.stages.tasks.classification.operating_point import OperatingPoint, flags, positive_index
from wsi_pipeline.stages.tasks.classification.outcome import patients_by_class
from wsi_pipeline.stages.tasks.classification.scoring import calibrated_chances, ranked_classes

if TYPE_CHECKING:
    from wsi_pipeline.stages.evaluate.drawing import Chart

STRONG_LOG_ODDS = 4.0  # a probability of 0.98
NOTHING_FOUND = re.compile(
    r"(normal|benign|healthy|control|negative|neg|absent|none|non|not|no|false|wild|wildtype|wt|0)([\s_-].*)?", re.I
)


class ClassificationPresenting(PresentingPart):
    output_label = "Probability of the predicted class"
    mistake_rule = "A mistake is a prediction that differs from the label."
    evidence_unit = "log odds"

    def truth_columns(self, sample: Sample) -> Row:
        return {"label": sample.label}

    def raw_columns(self, output: np.ndarray, classes: Sequence[str]) -> list[Row]:
        return [_by_class("p", classes, chances) for chances in output]

    def output_columns(self, part: Part, classes: Sequence[str]) -> list[Row]:
        confidence = ClassConfidence(**part.confidence[0])
        calibrated = confidence.probabilities(part.output)
        sets = confidence.sets(part.output)
        rows: list[Row] = [
            {
                "prediction": classes[calibrated[row].argmax()],
                **_by_class("p", classes, raw),
                **_by_class("calibrated", classes, calibrated[row].round(8)),
                "prediction_set": "|".join(classes[index] for index in np.flatnonzero(sets[row]).tolist()),
            }
            for row, raw in enumerate(part.output)
        ]
        if part.extras:
            for row, flagged in zip(rows, flags(part, classes), strict=True):
                row["flagged"] = int(flagged)
        return rows

    def charts(self, predictions: Predictions) -> "list[Chart]":
        from wsi_pipeline.stages.tasks.classification.charts import class_charts

        return class_charts(self.scoring, predictions)

    def histogram_values(self, part: Part, classes: Sequence[str]) -> tuple[str, np.ndarray]:
        calibrated = calibrated_chances(part.output, part.confidence)
        positive = positive_index(part, classes)
        if positive is None:
            return self.output_label, calibrated.max(1)
        return f"Probability of {classes[positive]}", calibrated[:, positive]

    def comparison_charts(
        self, models: Mapping[str, Sequence[Scored]], classes: Sequence[str], evidence: EvidenceSettings
    ) -> "list[Chart]":
        from wsi_pipeline.stages.tasks.classification.charts import Curve, roc_chart

        point = OperatingPoint.asked(evidence, classes)
        ranked = ranked_classes(len(classes), classes.index(point.positive) if point else None)
        return [roc_chart({model: Curve(folds, ranked) for model, folds in models.items()})]

    def cohorts_chart(self, cohorts: Mapping[str, Predictions]) -> "Chart":
        from wsi_pipeline.stages.tasks.classification.charts import cohorts_roc

        return cohorts_roc(self.scoring, cohorts)

    def calibration_charts(self, cohorts: Mapping[str, Predictions]) -> "dict[str, Chart]":
        from wsi_pipeline.stages.tasks.classification.charts import calibration_chart

        return {name: calibration_chart(self.scoring, predictions) for name, predictions in cohorts.items()}

    def evidence_names(self, classes: Sequence[str]) -> list[str]:
        return list(classes)

    def evidence(self, outputs: np.ndarray, of_average_tile: np.ndarray) -> np.ndarray:
        """The log odds of each class against the mean of the others, so that zero favours none."""
        chances = outputs.clip(1e-300)
        count = outputs.shape[1]
        return np.log(chances) - np.log(chances @ (1 - np.eye(count)) / (count - 1))

    def strong_evidence(self, predictions: Predictions) -> float:
        return STRONG_LOG_ODDS

    def evidence_to_show(self, output: np.ndarray, classes: Sequence[str], extras: Mapping[str, Any]) -> str:
        """Red should mean a finding, and with two classes or a positive one the same finding on every slide."""
        if "positive" in extras:
            return extras["positive"]
        findings = [name for name in classes if not NOTHING_FOUND.fullmatch(name)] or classes
        if len(classes) == 2:
            return findings[-1]
        return max(findings, key=lambda name: output[classes.index(name)])

    def call(self, row: Row, predictions: Predictions) -> Call:
        chances = {name: row[f"calibrated_{name}"] for name in predictions.classes}
        confidence = chances[row["prediction"]]
        # With few validation patients every set holds every class, which alone would make every call doubtful.
        doubtful = row["prediction_set"] != row["prediction"] and confidence < predictions.coverage
        remark = f"flagged for {predictions.parts[0].extras['positive']}" if row.get("flagged") else ""
        return Call(row.get("label"), row["prediction"], confidence, doubtful, remark, chances)

    def verdict(self, output: np.ndarray, classes: Sequence[str], confidence: Confidence) -> str:
        chances = calibrated_chances(output, confidence)
        return f"{classes[int(chances.argmax())]} (p = {chances.max():.3f})"

    def case_confidence(self, part: Part, row: int, predictions: Predictions, metrics: Mapping[str, Any]) -> list[str]:
        classes = predictions.classes
        confidence = ClassConfidence(**part.confidence[0])
        (is_in_set,) = confidence.sets(part.output[[row]])
        kept = " or ".join(name for name, is_in in zip(classes, is_in_set, strict=True) if is_in)
        lines = [
            f"The prediction set is {kept}. Such sets hold the truth for {100 * predictions.coverage:g}% of patients."
        ]
        if not confidence.threshold:
            lines = ["Too few patients calibrated this model to rule any class out."]
        if part.extras:
            verb = "reaches" if flags(part, classes)[row] else "does not reach"
            lines.append(f"It {verb} the threshold for flagging {part.extras['positive']}.")
        return lines

    def mistakes(self, part: Part, classes: Sequence[str]) -> Iterator[Mistake]:
        chances = calibrated_chances(part.output, part.confidence)
        for row in part.scored_rows:
            label = part.samples[row].label
            predicted = classes[int(chances[row].argmax())]
            chance = float(chances[row].max())
            if predicted != label:
                yield Mistake(chance, part, row, f"{label}, called {predicted} with p = {chance:.3f}")

    def confidence_text(self, scores: Mapping[str, Any], classes: Sequence[str]) -> str:
        error = scores["calibration_error"]
        size = scores["mean_set_size"]
        text = (
            f"Calibration error is {error['raw']:.3f} raw and {error['calibrated']:.3f} calibrated. "
            f"The {100 * scores['coverage_asked']:g}% prediction sets hold the truth for {scores['coverage']:.1%} "
            f"of patients, with {size:.2f} classes on average."
        )
        if size == len(classes):
            text += " Every set holds every class: there were too few patients to promise this coverage with less."
        return text

    def describe_target(self, labels: LabelSettings, classes: Sequence[str]) -> str:
        return f"{labels.target}: {', '.join(classes[:-1])} or {classes[-1]}"

    def describe_in_aggregate(self, samples: Sequence[Sample], classes: Sequence[str]) -> str:
        counts = patients_by_class(samples)
        return ", ".join(f"{counts[name]} {name}" for name in classes)

    def describe_outputs(self, classes: Sequence[str], confidence: Confidence, evidence: EvidenceSettings) -> list[str]:
        lines = [
            "The calibrated_ columns are the probabilities to read, and prediction is the likeliest class by them. "
            "They assume that each class is as common as among the patients who calibrated the model.",
            f"prediction_set holds the true class for {100 * evidence.coverage:g}% of such patients. "
            "The p_ columns are the model's raw output.",
        ]
        if point := OperatingPoint.asked(evidence, classes):
            lines.append(f"flagged is 1 where {point.positive} reaches the threshold, even if it is not the likeliest.")
        return lines

    def evidence_text(self, evidence: EvidenceSettings, corrected: bool) -> list[str]:
        if not evidence.positive:
            return []
        aim = f"sensitivity {evidence.sensitivity}" if evidence.sensitivity else f"specificity {evidence.specificity}"
        return [
            f"The threshold for {evidence.positive} was set for {aim} on held-out predictions of other patients "
            "than those that it was applied to."
        ]

    def loss_text(self, settings: TrainSettings) -> str:
        return "class-weighted cross-entropy" if settings.balance == "loss" else "cross-entropy"


def _by_class(prefix: str, classes: Sequence[str], chances: np.ndarray) -> Row:
    return {f"{prefix}_{name}": chance for name, chance in zip(classes, chances.tolist(), strict=True)}
