"""Sweeps, and the curves of a training."""

import os
from pathlib import Path

import pytest
from support import rows, write_bags
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import wsi_pipeline
from wsi_pipeline.models.training import curves
from wsi_pipeline.models.training.comparison import plan_comparison
from wsi_pipeline.settings.config import load_settings

pytestmark = pytest.mark.usefixtures("here", "inline", "uncharted")


def test_a_sweep_has_every_combination_and_leaves_linear_alone():
    flags = {"aggregators": "mean,linear", "sweep": ["learning_rate=1e-4,1e-3", "dropout=0,0.2,0.4"]}
    models = plan_comparison(load_settings(None, None, flags))
    assert len(models) == 7 and list(models)[-1] == "linear"
    runs = [settings for runs in list(models.values())[:-1] for settings in runs.values()]
    tried = {(run.train.learning_rate, run.network.dropout) for run in runs}
    assert tried == {(rate, dropout) for rate in (1e-4, 1e-3) for dropout in (0, 0.2, 0.4)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sweep": "dropout"}, "KEY=A,B"),
        ({"sweep": ["dropout=0,0.1", "network.dropout=0.2"]}, "twice"),
        ({"sweep": "folds=2,3"}, "share folds"),
        ({"sweep": "seed=1,2"}, "--seeds"),
        ({"sweep": "epochs=1,2", "epochs": 3}, "also set"),
        ({"sweep": "dropout=0,0.1", "tune": {"dropout": [0, 0.5]}}, "also set"),
        ({"sweep": "top_k=1,2", "aggregator": "abmil"}, "no effect on abmil"),
        ({"sweep": "learning_rate=0.1,0.2", "aggregators": "linear"}, "no effect on `linear`"),
    ],
)
def test_a_sweep_that_would_not_be_what_it_says_is_refused(flags, message):
    with pytest.raises(wsi_pipeline.UsageError, match=message):
        wsi_pipeline.compare(**flags)


def test_curves_can_be_followed_and_end_up_in_the_run_and_in_tensorboard(monkeypatch):
    write_bags("bags", 12)
    wsi_pipeline.import_features("bags", "f")
    add = curves.LiveCurves.add
    seen = []

    def add_and_look(*arguments):
        add(*arguments)
        seen.append(rows("wsi-out/runs/mean-epochs-2.partial/history.csv"))

    monkeypatch.setattr(curves.LiveCurves, "add", add_and_look)
    flags = {"labels": "bags.csv", "target": "label", "folds": 2, "floor": False}
    wsi_pipeline.compare(aggregator="mean", sweep="epochs=2", tensorboard=True, **flags)
    assert [len(live) for live in seen] == [1, 2, 3, 4]
    assert sorted(os.listdir("wsi-out/runs")) == ["compare", "mean-epochs-2"]

    history = rows("wsi-out/runs/mean-epochs-2/history.csv")
    assert [(row["fold"], row["epoch"]) for row in history] == [("0", "1"), ("0", "2"), ("1", "1"), ("1", "2")]
    assert sorted(row["train_loss"] for row in history) == sorted(row["train_loss"] for row in seen[-1])
    events = EventAccumulator(str(Path("wsi-out/tensorboard/mean-epochs-2/fold-1"))).Reload().Scalars("train_loss")
    assert [event.value for event in events] == pytest.approx([float(row["train_loss"]) for row in history[2:]])
