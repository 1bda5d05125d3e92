"""Which networks formats 1 and 2 trained wrongly. Their key has changed, and every other stored fold is still used."""

from collections import Counter
from collections.abc import Sequence

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Cohort, Split

IMBALANCE = 1.5  # the ratio of two classes' sizes from which their weights matter


def was_trained_wrongly(settings: TrainSettings, cohort: Cohort, splits: Sequence[Split]) -> bool:
    """Tell whether a network on these folds met one of the faults of those formats."""
    if cohort.classes:
        return any(_clipping_undid_the_weights(settings, cohort, split) for split in splits)
    under_cox = cohort.task == "survival" and settings.survival_loss == "cox"
    return under_cox and any(_cox_loss_was_always_zero(cohort, split) for split in splits)


def _clipping_undid_the_weights(settings: TrainSettings, cohort: Cohort, split: Split) -> bool:
    """All steps had one limit, which mattered where a step seldom held more than one bag of the rarest class."""
    if settings.balance != "loss" or not settings.clip_norm:
        return False
    sizes = Counter(cohort.samples[index].label for index in split.train).values()
    bags_in_a_step = settings.accumulate or min(max(len(split.train) // 40, 1), 16)
    return max(sizes) > IMBALANCE * min(sizes) and bags_in_a_step * min(sizes) <= len(split.train)


def _cox_loss_was_always_zero(cohort: Cohort, split: Split) -> bool:
    """Training then stopped at once, as if the loss had ceased to improve."""
    samples = [cohort.samples[index] for index in split.validation]
    events = [sample.time or 0 for sample in samples if sample.event]
    at_risk = [sample for sample in samples if events and (sample.time or 0) >= min(events)]
    return bool(samples) and len(at_risk) < 2
