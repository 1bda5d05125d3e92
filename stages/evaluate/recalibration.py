"""Calibrating a saved model again on local patients, and measuring by cross-validation what that changes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.cohort.splits.stratify import deal_patients
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.confidence.familiarity import Reference
from wsi_pipeline.stages.evaluate.parts import OUTPUT, Calibrations, with_confidence, with_distances
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions, Row
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings

FEWEST_PATIENTS = 20
FOLDS = 10


def check_local_cohort(
    task: Task, samples: Sequence[Sample], classes: Sequence[str], evidence: EvidenceSettings
) -> None:
    """Refuse labelled samples that are too few to calibrate on, or to check the calibration on."""
    patients = len({sample.patient for sample in samples})
    if patients < FEWEST_PATIENTS:
        raise UsageError(
            f"Too few cases to calibrate on: it takes {FEWEST_PATIENTS} labelled patients whom the model was not "
            f"trained on, and there are {patients}. Add more to --labels."
        )
    shortage = task.scoring.local_shortage(samples, classes)
    shortage = shortage or task.scoring.threshold_shortage(samples, classes, evidence)
    if shortage:
        raise UsageError(f"Too few cases to calibrate on: {shortage}. Add more to --labels.")
    fold_of = deal_patients(task, samples, FOLDS)
    for fold in range(FOLDS):
        others = [sample for sample, own in zip(samples, fold_of, strict=True) if own != fold]
        if shortage := task.scoring.threshold_shortage(others, classes, evidence):
            raise UsageError(
                f"Too few cases to check the calibration. With a tenth of the patients set aside, {shortage}. "
                "Add more to --labels."
            )


@dataclass(frozen=True)
class LocalCohort:
    """A saved model's outputs for labelled patients whom it was not trained on.

    Attributes:
        part: The ensemble's part, all of whose rows are scored.
        mean_features: Those of its bags, [samples, width].
    """

    task: Task
    classes: Sequence[str]
    part: Part
    mean_features: np.ndarray
    evidence: EvidenceSettings

    def fit(self, rows: np.ndarray) -> tuple[Calibrations, Reference]:
        """Fit the calibrations, and the summary that tells an unfamiliar bag, on some rows."""
        scoring = self.task.scoring
        part = take_rows(self.part, rows)
        assert part.fold_outputs is not None
        own = scoring.scored(self.classes, part.samples, part.output)
        calibrations = {OUTPUT: scoring.local_calibration(own, part.fold_outputs, self.evidence)}
        if not scoring.outputs_are_relative:
            for source, output in part.alone.items():
                calibrations[source] = scoring.local_calibration(
                    replace(own, output=output), output[None], self.evidence
                )
        return calibrations, Reference.fit(self.mean_features[rows], own.patients)

    def cross_validated(self) -> list[Part]:
        """Predict each tenth of the patients with a calibration that was fitted on the others."""
        fold_of = deal_patients(self.task, self.part.samples, FOLDS)
        parts = []
        for fold in np.unique(fold_of):
            rows = np.flatnonzero(fold_of == fold)
            calibrations, reference = self.fit(np.flatnonzero(fold_of != fold))
            part = with_confidence(self.task, take_rows(self.part, rows), calibrations, self.classes, self.evidence)
            parts.append(with_distances(part, reference.distances(self.mean_features[rows])))
        return parts


def calibration_scores(task: Task, predictions: Predictions) -> dict[str, float | None]:
    """Return the figures that are compared before and after a calibration."""
    unfamiliar = np.concatenate([part.columns["unfamiliar"] for part in predictions.parts])
    return task.scoring.calibration_scores(predictions) | {"unfamiliar": float(unfamiliar.mean())}


def calibration_metrics(table: Sequence[Row]) -> dict[str, Row]:
    """Return a table of figures before and after in the form of any run's metrics, with the later one as `mean`."""
    return {row["measure"]: {"mean": row["after"], "before": row["before"]} for row in table}


def take_rows(part: Part, rows: np.ndarray) -> Part:
    """Return some of the scored rows of an ensemble's part, without their further columns."""
    assert part.fold_outputs is not None
    return replace(
        part,
        samples=[part.samples[row] for row in rows],
        output=part.output[rows],
        scored_rows=list(range(len(rows))),
        fold_outputs=part.fold_outputs[:, rows],
        columns={},
        alone={source: output[rows] for source, output in part.alone.items()},
    )
