import json
from pathlib import Path

import numpy as np
import pytest
import torch
from support import rows, write_bag, write_bags

import wsi_pipeline
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.aggregate.grid import square_cells
from wsi_pipeline.stages.aggregate.model import Model
from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS, NetworkSettings
from wsi_pipeline.stages.explain.evidence import fading, tile_evidence
from wsi_pipeline.stages.tasks.catalogue import TASKS
from wsi_pipeline.stages.tasks.classification.loss import CrossEntropy

CLASSES = TASKS["classification"]


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_evidence_is_the_log_odds_of_a_tile_alone_on_any_slide(aggregator, monkeypatch):
    monkeypatch.setattr("wsi_pipeline.stages.explain.evidence.TILES_AT_ONCE", 2)
    torch.manual_seed(0)
    model = Model(NetworkSettings(aggregator=aggregator), CrossEntropy("ab", [1, 1]), 8)
    features = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float16)
    alone = np.log(model.predict([Bag(tile[None], square_cells(1)) for tile in features])) @ [-1, 1]
    found = tile_evidence(CLASSES, [model], Bag(features, square_cells(3)), np.array([0.8, 0.2, 0]))
    np.testing.assert_allclose(found, np.outer(alone * [1, 0.6, 0.25], [-1, 1]), atol=1e-5)


class NeedsSeveral(torch.nn.Module):
    width = 8

    def __init__(self, in_dim):
        super().__init__()

    def forward(self, features, cells):
        return features.topk(5, 0).values.mean(0) + float(features.std(0).sum()), torch.ones(len(features))


def test_a_users_aggregator_that_needs_several_tiles_gets_copies_and_nan_is_no_evidence():
    model = Model(NetworkSettings(aggregator="mean"), CrossEntropy("ab", [1, 1]), 8)
    model.network.aggregator, model.network.head = NeedsSeveral(8), torch.nn.Linear(8, 2)
    bag = Bag(np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32))
    expected = model.network.head(torch.from_numpy(bag.features)).detach().numpy() @ [-1, 1]
    np.testing.assert_allclose(tile_evidence(CLASSES, [model], bag, np.ones(6))[:, 1], expected, atol=1e-4)
    model.network.head.bias.data[0] = torch.nan
    assert tile_evidence(CLASSES, [model], bag, np.ones(6)) is None
    assert fading(np.zeros(2)).tolist() == [1, 1]


def test_zero_favours_no_class_and_certainty_stays_finite():
    found = CLASSES.presenting.evidence(np.array([[1, 1, 1], [3, 0, 0], [1.5, 0.75, 0.75]]) / 3, None)
    assert np.allclose(found[0], 0) and np.isfinite(found).all() and found[2, 0] == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("classes", "shown"),
    [(["lesion", "normal"], "lesion"), (["MSI", "non-MSI"], "MSI"), (["0", "1"], "1"), (["nodal", "normal", "x"], "x")],
)
def test_the_map_that_is_shown_first_is_that_of_a_finding(classes, shown):
    assert CLASSES.presenting.evidence_to_show(np.array([0.1, 0.7, 0.2]), classes, {}) == shown


@pytest.mark.parametrize(
    ("aggregator", "outcome", "column"),
    [
        ("deltamil", {"target": "label"}, "evidence_tumour"),
        ("abmil", {"target": "tiles", "task": "regression"}, "evidence_value"),
        ("linear", {"time": "months", "event": "event"}, "evidence_risk"),
    ],
)
def test_removing_the_strongest_tiles_moves_the_prediction_most(here, inline, uncharted, aggregator, outcome, column):
    rng, lines = np.random.default_rng(0), ["slide_id,case_id,label,tiles,months,event"]
    bags = {f"s{i:02}": rng.normal(size=(15, 8)).astype(np.float32) for i in range(16)}
    for i, (name, features) in enumerate(bags.items()):
        features[:3, :4] += 5 * (i % 2)
        write_bag(f"bags/{name}.h5", features)
        lines.append(f"{name},patient-{name},{('normal', 'tumour')[i % 2]},{3 * (i % 2)},{60 - 40 * (i % 2) + i},1")
    Path("labels.csv").write_text("\n".join(lines))
    wsi_pipeline.import_features("bags", "f")
    quick = {"folds": 2}
    if aggregator != "linear":
        quick |= {"epochs": 5, "learning_rate": 2e-3, "validation_share": 0, "averaging": 1}
    wsi_pipeline.train(labels="labels.csv", aggregator=aggregator, **quick, **outcome)
    (run,) = wsi_pipeline.explain(retention=False).runs
    evidence = {name: np.array([float(row[column]) for row in rows(run / f"attention/{name}.csv")]) for name in bags}
    highest = np.array([values.max() for values in evidence.values()])
    assert highest[1::2].min() > max(highest[::2].max(), 0)

    folds = SavedModel.open(run).load_ensemble("cpu")
    fold_of = {
        row["case_id"].removeprefix("patient-"): folds[int(row["fold"])] for row in rows(run / "predictions.csv")
    }
    for name in list(bags)[1::2]:
        orders = [np.argsort(-evidence[name]), *(rng.permutation(15) for _ in range(5))]
        kept = [np.arange(15), *(np.sort(order[3:]) for order in orders)]
        whole, *cut = fold_of[name].predict([Bag(bags[name][each]) for each in kept]).reshape(7, -1)[:, -1]
        assert whole - cut[0] > 2 * np.abs(whole - cut[1:]).mean()


def test_class_names_are_never_markup_and_reach_qupath(here, inline, uncharted):
    write_bags("bags", 4, step=256)
    Path("bags.csv").write_text(Path("bags.csv").read_text().replace(",a,", ",$0_to_$5,").replace(",b,", r",=$\oops$,"))
    wsi_pipeline.import_features("bags", "f")
    wsi_pipeline.train(labels="bags.csv", target="label", aggregator="linear", folds=2)
    (run,) = wsi_pipeline.explain("s00").runs
    first, tiles = rows(run / "attention/s00.csv")[0], json.loads((run / "attention/s00.geojson").read_text())
    assert list(first) == ["x", "y", "attention", "evidence_$0_to_$5", r"evidence_=$\oops$"]
    assert tiles["features"][0]["properties"]["measurements"]["evidence_$0_to_$5"] == float(first["evidence_$0_to_$5"])


def test_annotations_may_be_named_after_the_slides_file_but_not_twice(here, inline, uncharted):
    write_bags("bags", 4, step=256)
    wsi_pipeline.import_features("bags", "f")
    wsi_pipeline.train(labels="bags.csv", target="label", aggregator="linear", folds=2)
    square = {"type": "Polygon", "coordinates": [[[0, 0], [500, 0], [500, 256], [0, 256], [0, 0]]]}
    Path("marks").mkdir()
    Path("marks/s00.svs.geojson").write_text(json.dumps(square))
    (run,) = wsi_pipeline.explain("s00", annotations="marks").runs
    assert rows(run / "annotations.csv")[0]["tiles_inside"] == "2"
    Path("marks/s00.geojson").write_text(json.dumps(square))
    with pytest.raises(wsi_pipeline.UsageError, match="several files"):
        wsi_pipeline.explain("s00", annotations="marks")


def test_the_picture_of_an_unfamiliar_slide_says_so(here, inline, uncharted, monkeypatch):
    bags = write_bags("bags", 12, step=256)
    write_bag("new/usual.h5", (bags["s00"] + bags["s02"]) / 2, step=256)
    write_bag("new/strange.h5", bags["s00"] * 3 + 20, step=256)
    for name in ("bags", "new"):
        wsi_pipeline.import_features(name, name, encoder="e")
    (run,) = wsi_pipeline.train(labels="bags.csv", target="label", features="bags", aggregator="linear", folds=2).runs
    wsi_pipeline.predict(model=run / "model", features="new", name="new")

    def words_of(figure):
        return " ".join(text.get_text() for text in figure.texts).encode()

    monkeypatch.setattr("wsi_pipeline.reports.maps.files.picture", words_of)
    (run,) = wsi_pipeline.explain(name="new").runs
    assert "Unfamiliar" in (run / "attention/strange.png").read_text()
    assert "Unfamiliar" not in (run / "attention/usual.png").read_text()
