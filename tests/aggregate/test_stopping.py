import numpy as np
import pytest

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.aggregate.stopping import SAMPLED_EPOCHS, Epoch, best_epoch, should_stop

CHANCE = np.log(2)
LARGE, SMALL = TrainSettings().for_bags(2000), TrainSettings().for_bags(30)


def stopped(history, settings, bags=400):
    ends = range(1, len(history) + 1)
    return history[: next(end for end in ends if should_stop(history[:end], settings, 0.65, bags, CHANCE))]


@pytest.mark.parametrize("lucky_auc", [0.5, 0.8])
def test_large_bags_outlast_a_slow_start_and_the_lag_of_the_averaged_weights(lucky_auc):
    search = [Epoch(0.68, 0.69 + epoch / 1000, lucky_auc) for epoch in range(11)]
    found = [Epoch(0.4, 0.71, 0.6), Epoch(0.2, 0.7, 0.7), Epoch(0.1, 0.3, 1.0), *[Epoch(0.1, 0.34, 1.0)] * 21]
    history = stopped(search + found, LARGE)
    assert (best_epoch(history, LARGE), len(history)) == (14, 16)
    assert len(stopped(search + found, SMALL)) == (10 if lucky_auc == 0.5 else 4)


def test_large_bags_stop_soon_when_the_network_only_memorises():
    history = [Epoch(0.7 * 0.8**epoch, 0.6 + epoch / 50, 0.7) for epoch in range(40)]
    assert len(stopped(history, LARGE)) == 5


def test_large_bags_stop_when_nothing_is_gained():
    assert len(stopped([Epoch(0.69, 0.7, 0.5)] * 50, LARGE)) == SAMPLED_EPOCHS


def test_on_samples_a_later_epoch_is_kept_unless_it_is_clearly_worse():
    history = [Epoch(0.68, loss, 0.7) for loss in (0.69, 0.67, 0.65, 0.66, 0.7, 0.73)]
    assert best_epoch(history, LARGE) == 5
    assert best_epoch(history, SMALL) == best_epoch(history, TrainSettings(patience=3).for_bags(2000)) == 3


def test_a_stated_choice_wins_over_the_size_of_the_bags():
    assert TrainSettings(epoch_tiles=1000).for_bags(1).epoch_tiles == 1000
    assert not TrainSettings(epoch_tiles=0).for_bags(2000).epoch_tiles
    assert len(stopped([Epoch(0.69, 0.7 + epoch / 1e3, 0.5) for epoch in range(9)], TrainSettings(patience=2))) == 5
