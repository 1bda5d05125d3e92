"""Which epoch to keep, and when to stop. Neither sees the reported fold."""

from collections.abc import Sequence
from dataclasses import dataclass

from wsi_pipeline.stages.aggregate.settings import TrainSettings

# With no `patience` set, training waits for a gain for this many epochs, or this many bags if that is longer.
WAITED_EPOCHS = 2
WAITED_BAGS = 400
SLOW_START_EPOCHS = 10  # for which a score near chance is no reason to stop
SAMPLED_EPOCHS = 14  # that a network gets on samples of large bags, unless it fits them sooner
SAMPLED_TOLERANCE = 0.1  # of the validation loss: on samples, a later epoch that is this near the best is kept
WORTHWHILE_GAIN = 0.01  # of the validation loss
FITTING = 0.8  # of the loss of a network that knows nothing


@dataclass(frozen=True)
class Epoch:
    """One epoch's scores. Those of validation are None where it has no patients, or none that can be compared."""

    train_loss: float
    validation_loss: float | None
    validation_metric: float | None


def best_epoch(history: Sequence[Epoch], settings: TrainSettings) -> int:
    """Return the epoch to keep, from 1.

    The first epochs are passed over once there are later ones: their timid outputs often have the least loss on
    a small validation part, yet they rank patients worse. On samples of large bags a network learns slowly and
    steadily, so a rise that a few dozen patients could show by luck is no reason to go back.
    """
    skipped = min(settings.earliest_kept, len(history)) - 1
    best = skipped + _best(history[skipped:], settings)
    if settings.epoch_tiles and settings.stop_on == "loss" and not settings.patience:
        limit = (history[best].validation_loss or 0) * (1 + SAMPLED_TOLERANCE)
        best = max(index for index, epoch in enumerate(history) if (epoch.validation_loss or 0) <= limit)
    return best + 1


def _has_fitted(history: Sequence[Epoch], chance_loss: float) -> bool:
    """Tell whether the training loss has ever been well below chance."""
    return any(epoch.train_loss < FITTING * chance_loss for epoch in history)


def should_stop(
    history: Sequence[Epoch],
    settings: TrainSettings,
    near_chance: float,
    training_bags: int,
    chance_loss: float,
) -> bool:
    """Tell whether training is over.

    With `patience` set, it waits that many epochs for any gain. Without, it waits as long as the cohort needs.

    Args:
        history: The epochs so far.
        settings: The training protocol.
        near_chance: The validation score below which a network has found nothing yet.
        training_bags: The bags in one epoch.
        chance_loss: The training loss of a network that knows nothing.
    """
    done = len(history)
    if done >= settings.epochs:
        return True
    if done < settings.min_epochs or history[-1].validation_loss is None:
        return False
    patience = settings.patience or max(WAITED_EPOCHS, WAITED_BAGS // training_bags)
    if settings.patience:
        return done - best_epoch(history, settings) >= patience
    # Until the training loss falls nothing is overfitting, and a flat or lucky validation score says little.
    if settings.epoch_tiles and done < SAMPLED_EPOCHS and not _has_fitted(history[:-patience], chance_loss):
        return False
    metrics = [epoch.validation_metric for epoch in history if epoch.validation_metric is not None]
    if done < SLOW_START_EPOCHS and metrics and max(metrics) < near_chance:
        return False  # A signal in a few of many tiles takes some epochs to find.
    if done <= patience:
        return False
    earlier = history[_best(history[: done - patience], settings)]
    best = history[_best(history, settings)]
    if settings.stop_on == "metric":
        return (best.validation_metric or 0) <= (earlier.validation_metric or 0)
    before = earlier.validation_loss or 0
    if settings.epoch_tiles:  # Fine-tuning can shave a loss that is already near zero for ever.
        return before - (best.validation_loss or 0) <= WORTHWHILE_GAIN * max(before, chance_loss)
    return (best.validation_loss or 0) >= before * (1 - WORTHWHILE_GAIN)


def _best(epochs: Sequence[Epoch], settings: TrainSettings) -> int:
    """Return the index of the best validation score. Ties, and no validation, go to the latest."""

    def rank(index: int) -> tuple[float, float, int]:
        metric = epochs[index].validation_metric if settings.stop_on == "metric" else None
        return -(metric or 0), epochs[index].validation_loss or 0, -index

    return min(range(len(epochs)), key=rank)
