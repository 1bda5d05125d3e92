import numpy as np
import pytest

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.aggregate.stopping import Epoch, best_epoch, should_stop

CHANCE = np.log(2)
LARGE, SMALL = TrainSettings().for_bags(2000), TrainSettings().for_bags(30)


def stopped(history, settings, bags=400):
    ends = range(1, len(history) + 1)
    return history[: next(end for end in ends if should_stop(history[:end], settings, 0.65, bags, CHANCE))]


@pytest.mark.parametrize("lucky_auc", [0.5, 0.8])
def test_large_bags_outlast_a_long_search_and_the_lag_of_the_averaged_weights(lucky_auc):
    search = [Epoch(0.68, 0.69 + epoch / 1000, lucky_auc) for epoch in range(16)]
    found = [Epoch(0.4, 0.71, 0.6), Epoch(0.2, 0.7, 0.7), Epoch(0.1, 0.3, 1.0), *[Epoch(0.1, 0.31, 1.0)] * 21]
    history = stopped(search + found, LARGE)
    assert (best_epoch(history, LARGE), len(history)) == (19, 21)
    assert len(stopped(search + found, SMALL)) == (10 if lucky_auc == 0.5 else 4)


def test_large_bags_stop_soon_when_the_network_only_memorises():
    history = [Epoch(0.7 * 0.8**epoch, 0.6 + epoch / 50, 0.7) for epoch in range(40)]
    assert len(stopped(history, LARGE)) == 5


def test_a_search_that_finds_nothing_ends_at_the_last_epoch():
    assert len(stopped([Epoch(0.69, 0.7, 0.5)] * 50, LARGE)) == 40


def test_a_stated_choice_wins_over_the_size_of_the_bags():
    assert TrainSettings(await_fit=True).for_bags(1).await_fit
    assert not TrainSettings(await_fit=False).for_bags(2000).await_fit
    assert not TrainSettings(patience=20).for_bags(2000).await_fit
