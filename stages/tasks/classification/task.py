"""The classification task. Its objective and charts load torch and matplotlib, so they are imported on use."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.columns import read_classes
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.cohort.task import Columns
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table
from wsi_pipeline.stages.evaluate.predictions import Confidence, Part, Predictions, Row
from wsi_pipeline.stages.evaluate.scores.metrics import Scored, patients_of
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.evaluate.sites import shuffle_test
from wsi_pipeline.stages.explain.task import Call, ExplanationTask, Mistake
from wsi_pipeline.stages.tasks.classification.calibration import Calibration, calibration_error
from wsi_pipeline.stages.tasks.classification.family import Multinomial, class_weights
from wsi_pipeline.stages.tasks.classification.metrics import call_metrics, mean_auc
from wsi_pipeline.stages.tasks.classification.working_point import fit_threshold, flag_scores, flags, positive_class

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.objective import Objective
    from wsi_pipeline.stages.evaluate.drawing import Chart

MOST_WHOLE_NUMBER_CLASSES = 10
MOST_FRACTIONAL_CLASSES = 5
STRONG_LOG_ODDS = 4.0  # a probability of 0.98
NOTHING_FOUND = re.compile(
    r"(normal|benign|healthy|control|negative|neg|absent|none|non|not|no|false|wild|wildtype|wt|0)([\s_-].*)?", re.I
)


class Classification(ExplanationTask):
    name = "classification"
    fields = ("label",)
    headline, headline_title = "auc", "AUC"
    near_chance = 0.65
    site_metrics: ClassVar[tuple[str, ...]] = ("auc", "accuracy")
    shares = frozenset({"auc", "accuracy", "balanced_accuracy", "f1"})
    effect_name = "Odds ratio"
    output_ndim = 2
    output_label = "Probability of the top class"
    evidence_unit = "log odds"

    def read_outcome(self, table: Table, labels: LabelSettings, warnings: list[str]) -> Columns:
        assert labels.target
        return {"label": (labels.target, read_classes(table, labels.target, warnings))}

    def describe_outcomes(self, cohort: Cohort) -> str:
        counts = Counter(sample.label for sample in cohort.samples)
        return ", ".join(f"{name} ({counts[name]})" for name in cohort.classes)

    def strata(self, samples: Sequence[Sample], bins: int) -> np.ndarray:
        return np.array([sample.label for sample in samples])

    def check_cohort(self, cohort: Cohort) -> None:
        if len(cohort.classes) < 2:
            raise UsageError(
                f"Training needs two classes, and every labelled slide is '{cohort.classes[0]}'. "
                "Check --target, and that the other classes' slides have features."
            )
        if not cohort.task_declared and _all_numbers(cohort.classes):
            whole = all(name.lstrip("+-").isdigit() for name in cohort.classes)
            if len(cohort.classes) > (MOST_WHOLE_NUMBER_CLASSES if whole else MOST_FRACTIONAL_CLASSES):
                raise UsageError(
                    f"The target has {len(cohort.classes)} different numbers ({listing(list(cohort.classes), 4)}). "
                    "Add --task regression, or --task classification if each is a class."
                )

    def check_groups(self, cohort: Cohort, groups: Sequence[str], unit: str) -> None:
        holders = defaultdict(set)
        for sample, group in zip(cohort.samples, groups, strict=True):
            holders[sample.label].add(group)
        if lonely := [f"'{name}' ({min(holders[name])})" for name in cohort.classes if len(holders[name]) == 1]:
            numeric = " If the target is a measurement, add --task regression." if _all_numbers(cohort.classes) else ""
            raise UsageError(
                f"A class needs two {unit}s, one to train on while the other is tested. These have one: "
                f"{listing(lonely)}. Check the spelling, join the class to another, or empty those labels.{numeric}"
            )

    def check_fold(self, cohort: Cohort, train: Sequence[Sample], test: Sequence[Sample], where: str) -> list[str]:
        trained, tested = ({sample.label for sample in part} for part in (train, test))
        if len(trained) < 2:
            raise UsageError(f"{where} trains on class '{train[0].label}' alone. Spread the classes over the folds.")
        warnings = []
        if unseen := [name for name in cohort.classes if name not in trained]:
            warnings.append(f"{where} has no {listing(unseen)} to train on, so its model cannot predict that class.")
        if untested := [name for name in cohort.classes if name not in tested]:
            warnings.append(
                f"{where} has no {listing(untested)} to test on, so its AUC, balanced accuracy and F1 are undefined."
            )
        return warnings

    def fit_objective(self, classes: Sequence[str], training: Sequence[Sample], settings: TrainSettings) -> "Objective":
        from wsi_pipeline.stages.tasks.classification.objective import CrossEntropy

        return CrossEntropy.fit(classes, training, settings)

    def objectives(self) -> "Sequence[type[Objective]]":
        from wsi_pipeline.stages.tasks.classification.objective import CrossEntropy

        return [CrossEntropy]

    def scored(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> Scored:
        return Scored(patients_of(samples), np.array([classes.index(sample.label) for sample in samples], int), output)

    def scoring_units(self, fold: Scored) -> Scored:
        if not np.isin(fold.truth, np.arange(fold.output.shape[1])).all():
            raise ValueError(f"Cannot score a truth that is not one of the {fold.output.shape[1]} class indices.")
        return fold

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        return {"auc": mean_auc(fold, weights)} | call_metrics(fold, self.calls(fold.output), weights)

    def calls(self, output: np.ndarray) -> np.ndarray:
        """Return the index of the class that is predicted."""
        return output.argmax(-1)

    def fewest(self, folds: Sequence[Scored], metric: str) -> int:
        pairs = {pair for fold in folds for pair in zip(fold.truth, fold.patients, strict=True)}
        return len(pairs) if metric == "accuracy" else min(Counter(truth for truth, _ in pairs).values())

    def too_rare(self, cohort: Cohort, fewest: int) -> list[str]:
        counts = Counter(label for label, _ in {(sample.label, sample.patient) for sample in cohort.samples})
        return [name for name in cohort.classes if counts[name] < fewest]

    def family(self) -> type[Multinomial]:
        return Multinomial

    def fit_family(self, classes: Sequence[str], training: Sequence[Sample], balanced: bool) -> Multinomial:
        return self.family()(list(classes), class_weights(classes, training, balanced))

    def check_evidence(self, evidence: EvidenceSettings, cohort: Cohort) -> None:
        super().check_evidence(EvidenceSettings(horizons=evidence.horizons), cohort)
        positive_class(evidence, cohort.classes)

    def fit_extras(self, held_out: Scored | None, classes: Sequence[str], evidence: EvidenceSettings) -> dict[str, Any]:
        if not (positive := positive_class(evidence, classes)) or not held_out:
            return {}
        return {"positive": positive, "threshold": fit_threshold(held_out, classes.index(positive), evidence)}

    def extra_metrics(self, predictions: Predictions) -> dict[str, Any]:
        return flag_scores(predictions, predictions.scored(self)) if predictions.parts[0].extras else {}

    def contrasts(self, output: np.ndarray, classes: Sequence[str], extras: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Each class against the rest, on the log odds. Two classes need only one."""
        chances = output.clip(1e-9, 1 - 1e-9)
        names = [extras["positive"]] if extras else classes[len(classes) == 2 :]
        return {name: np.log(chances / (1 - chances))[:, classes.index(name)] for name in names}

    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        from statsmodels.discrete.discrete_model import Logit

        truth = np.array([sample.label == contrast for sample in samples], float)
        fitted = Logit(truth, np.c_[design, np.ones(len(design))]).fit(disp=False)
        return fitted.params, fitted.bse

    def raw_columns(self, output: np.ndarray, classes: Sequence[str]) -> list[Row]:
        return [{f"p_{name}": value for name, value in zip(classes, row, strict=True)} for row in output.tolist()]

    def site_dependence(self, patients: Sequence[Sample], sites: np.ndarray) -> float | None:
        labels = np.array([sample.label for sample in patients])
        return shuffle_test((labels == np.unique(labels)[:, None]).astype(float), sites)

    def fit_confidence(self, training: Scored | None, validation: Scored, coverage: float) -> Confidence:
        return [asdict(Calibration.fit(validation.output, validation.truth, validation.patients, coverage))]

    def kept_for_new_slides(self, held_out: Sequence[Scored]) -> dict[str, Any]:
        rows = {
            name: np.concatenate([getattr(fold, name) for fold in held_out]) for name in ("output", "truth", "patients")
        }
        rows["patients"] = np.unique(rows["patients"], return_inverse=True)[1]
        return {name: values.tolist() for name, values in rows.items()}

    def ensemble_confidence(
        self, folds: Sequence[Confidence], kept: Mapping[str, Any] | None, coverage: float
    ) -> Confidence:
        """New slides are calibrated on all of the held-out predictions, at the coverage asked for then."""
        return self.fit_confidence(None, self.kept_rows(kept), coverage)

    def kept_rows(self, kept: Mapping[str, Any] | None) -> Scored:
        assert kept
        return Scored(*(np.array(kept[name]) for name in ("patients", "truth", "output")))

    def confidence_scores(self, predictions: Predictions) -> dict[str, Any]:
        folds = [(_calibration(part), part.scored(self, predictions.classes)) for part in predictions.scored_parts]
        truth, raw = (
            np.concatenate([fold.truth for _, fold in folds]),
            np.concatenate([fold.output for _, fold in folds]),
        )
        sets = np.concatenate([calibration.sets(fold.output) for calibration, fold in folds])
        calibrated = np.concatenate([calibration.probabilities(fold.output) for calibration, fold in folds])
        owner = np.unique(np.concatenate([fold.patients for _, fold in folds]), return_inverse=True)[1]
        return {
            "calibration_error": {
                "raw": calibration_error(raw, truth),
                "calibrated": calibration_error(calibrated, truth),
            },
            "coverage_asked": predictions.coverage,
            "coverage": float(np.mean(np.bincount(owner, sets[np.arange(len(truth)), truth]) / np.bincount(owner))),
            "mean_set_size": float(sets.sum(1).mean()),
        }

    def truth_columns(self, sample: Sample) -> Row:
        return {"label": sample.label}

    def output_columns(self, part: Part, classes: Sequence[str]) -> list[Row]:
        calibration = _calibration(part)
        rows: list[Row] = [
            {"prediction": classes[int(self.calls(raw))]}
            | {f"p_{name}": value for name, value in zip(classes, raw.tolist(), strict=True)}
            | {f"calibrated_{name}": value for name, value in zip(classes, calibrated.round(8).tolist(), strict=True)}
            | {"prediction_set": "|".join(name for name, member in zip(classes, members, strict=True) if member)}
            for raw, calibrated, members in zip(
                part.output, calibration.probabilities(part.output), calibration.sets(part.output), strict=True
            )
        ]
        flagged = flags(part, classes).tolist() if part.extras else []
        return [row | {"flagged": int(flag)} for row, flag in zip(rows, flagged, strict=False)] or rows

    def charts(self, predictions: Predictions) -> "list[Chart]":
        from wsi_pipeline.stages.tasks.classification.charts import class_charts

        folds = predictions.scored(self)
        pairs = zip(predictions.scored_parts, folds, strict=True)
        calibrated = np.concatenate([_calibration(part).probabilities(fold.output) for part, fold in pairs])
        return class_charts(
            folds, np.concatenate([self.calls(fold.output) for fold in folds]), calibrated, predictions.classes
        )

    def comparison_charts(self, models: Mapping[str, Sequence[Scored]], classes: Sequence[str]) -> "list[Chart]":
        from wsi_pipeline.stages.tasks.classification.charts import roc_chart

        ranked = range(len(classes))[len(classes) == 2 :]
        return [roc_chart({model: (folds, ranked) for model, folds in models.items()})]

    def evidence_names(self, classes: Sequence[str]) -> list[str]:
        return list(classes)

    def evidence(self, outputs: np.ndarray, of_average_tile: np.ndarray) -> np.ndarray:
        """The log odds of each class against the mean of the others, so that zero favours none."""
        chances, count = outputs.clip(1e-300), outputs.shape[1]
        return np.log(chances) - np.log(chances @ (1 - np.eye(count)) / (count - 1))

    def strong_evidence(self, predictions: Predictions) -> float:
        return STRONG_LOG_ODDS

    def evidence_to_show(self, output: np.ndarray, classes: Sequence[str], extras: Mapping[str, Any]) -> str:
        """Red should mean a finding, and with two classes the same one on every slide."""
        findings = [name for name in classes if not NOTHING_FOUND.fullmatch(name)] or classes
        if len(classes) == 2:
            return extras.get("positive") or findings[-1]
        return max(findings, key=lambda name: output[classes.index(name)])

    def call(self, row: Row, predictions: Predictions) -> Call:
        chances = {name: row[f"calibrated_{name}"] for name in predictions.classes}
        sure = chances[row["prediction"]]
        # With few validation patients every set holds every class, which alone would make every call doubtful.
        doubtful = row["prediction_set"] != row["prediction"] and sure < predictions.coverage
        return Call(row.get("label"), row["prediction"], sure, doubtful, chances=chances)

    def verdict(self, output: np.ndarray, classes: Sequence[str]) -> str:
        return f"{classes[(call := int(self.calls(output)))]} (p = {output[call]:.3f})"

    def mistakes(self, part: Part, classes: Sequence[str]) -> Iterator[Mistake]:
        for row in part.scored_rows:
            label, output = part.samples[row].label, part.output[row]
            if classes[call := int(self.calls(output))] != label:
                yield Mistake(
                    float(output[call]), part, row, f"{label}, called {classes[call]} with p = {output[call]:.3f}"
                )

    def is_wrong(self, row: Row) -> bool:
        return row.get("label") not in (None, row["prediction"])

    def confidence_text(self, scores: Mapping[str, Any], classes: Sequence[str]) -> str:
        error, size = scores["calibration_error"], scores["mean_set_size"]
        text = (
            f"Calibration error is {error['raw']:.3f} raw and {error['calibrated']:.3f} calibrated. "
            f"The {100 * scores['coverage_asked']:g}% prediction sets hold the truth for {scores['coverage']:.1%} "
            f"of patients, with {size:.2f} classes on average."
        )
        if size == len(classes):
            text += " Every set holds every class: there were too few validation patients"
            text += " to promise this coverage with less."
        return text

    def evidence_text(self, evidence: EvidenceSettings, corrected: bool) -> list[str]:
        aim = f"sensitivity {evidence.sensitivity}" if evidence.sensitivity else f"specificity {evidence.specificity}"
        chosen = f"The threshold for {evidence.positive} was set for {aim} on held-out predictions of other patients"
        return [f"{chosen} than those that it was applied to."] * bool(evidence.positive)

    def loss_text(self, settings: TrainSettings) -> str:
        return "class-weighted cross-entropy" if settings.balance == "loss" else "cross-entropy"


def _calibration(part: Part) -> Calibration:
    return Calibration(**part.confidence[0])


def _all_numbers(names: tuple[str, ...]) -> bool:
    return all(re.fullmatch(r"[+-]?[\d.,]+(e[+-]?\d+)?", name, re.IGNORECASE) for name in names)
