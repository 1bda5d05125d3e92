"""Folds inside one set of patients, which give held-out outputs with no help from anyone outside it."""

from collections.abc import Sequence

import numpy as np

from wsi_pipeline.stages.cohort.samples import Cohort, Split
from wsi_pipeline.stages.cohort.splits.stratify import deal_patients
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings

INNER_FOLDS = 3


def check_operating_point(task: Task, cohort: Cohort, splits: Sequence[Split], evidence: EvidenceSettings) -> None:
    """Refuse an operating point that some fold cannot set without its own test patients."""
    for split in splits:
        samples = [cohort.samples[index] for index in (*split.train, *split.validation)]
        if shortage := task.scoring.threshold_shortage(samples, cohort.classes, evidence):
            raise UsageError(f"Without the test patients of fold {split.name}, {shortage}. Ask for less.")


def inner_splits(task: Task, cohort: Cohort, split: Split) -> list[Split]:
    """Divide a fold's training patients. Each inner fold stops on the outer fold's validation patients."""
    train = np.array(split.train)
    fold_of = deal_patients(task, [cohort.samples[index] for index in split.train], INNER_FOLDS)
    return [
        Split(
            name=f"{split.name}.{fold}",
            train=tuple(train[fold_of != fold].tolist()),
            validation=split.validation,
            test=tuple(train[fold_of == fold].tolist()),
        )
        for fold in np.unique(fold_of)
    ]
