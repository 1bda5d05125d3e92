"""Features, models and embeddings as Python objects."""

import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import typer
import zarr
from support import rows, write_bags
from torch.utils.data import DataLoader

import wsi_pipeline
from wsi_pipeline.cli.commands import app

pytestmark = pytest.mark.usefixtures("here", "inline")
OUTCOMES = [{"target": "label"}, {"target": "months", "task": "regression"}, {"time": "months", "event": "event"}]


def test_features_are_a_lazy_mapping_and_a_dataset(project):
    bags, group = wsi_pipeline.open_features(), zarr.open_group(next(Path().glob("wsi-out/features/*/s03.zarr")))
    assert list(bags) == [f"s{index:02}" for index in range(12)] and bags.get("nobody") is None and 3 not in bags
    assert np.array_equal(bags["s03"].features, group["features"][:]) and bags["s03"].footprint == 256
    loaded = list(DataLoader(bags, batch_size=None))
    assert len(loaded) == 12 and torch.equal(loaded[3].coords, torch.from_numpy(group["coords"][:]))
    next(Path().glob("wsi-out/features/*/s04.zarr/features/c.0.0")).unlink()
    assert len(bags["s05"].features)
    with pytest.raises(wsi_pipeline.PipelineError, match="damaged"):
        bags["s04"]


@pytest.mark.parametrize("outcome", OUTCOMES)
def test_a_loaded_model_gives_what_the_commands_give(project, outcome):
    (run,) = wsi_pipeline.train(labels="labels.csv", folds=2, epochs=2, name="m", **outcome).runs
    model, bags = wsi_pipeline.load_model(run), wsi_pipeline.open_features("wsi-out")
    table = wsi_pipeline.predict(model=run).predictions.set_index("slide_id").drop(columns="fold")
    for slide, bag in bags.items():
        assert model.predict(bag.features, bag.coords) == pytest.approx(table.loc[slide].to_dict(), abs=1e-5)
    wsi_pipeline.explain("s01", name="predict")
    written = [float(row["attention"]) for row in rows("wsi-out/runs/predict/attention/s01.csv")]
    np.testing.assert_allclose(model.attention(*map(torch.as_tensor, bags["s01"])), written, atol=1e-6)
    embedded = np.load(wsi_pipeline.embed(model=run).runs[0] / "embeddings.npz", allow_pickle=False)
    assert embedded["ids"].tolist() == list(bags)
    np.testing.assert_allclose(embedded["embeddings"][1], model.embed(*bags["s01"]), atol=1e-5)
    assert not np.allclose(*np.split(embedded["embeddings"][1], 2))
    for wrong in ([bag.features[:, 1:], bag.coords], [bag.features, bag.coords[1:]], [bag.features]):
        with pytest.raises(wsi_pipeline.UsageError):
            model.predict(*wrong)


def test_without_a_model_the_embedding_is_the_mean_and_the_map_shows_labels_and_sites():
    bags = write_bags("bags", 12)
    wsi_pipeline.import_features("bags", "f")
    table = pd.read_csv("bags.csv").assign(hospital=list("AABBCC" * 2))
    table[1:].to_csv("sites.csv")
    sites = {"labels": "sites.csv", "site_column": "hospital"}
    for flags, titles in [({}, []), (sites, ["site"]), (sites | {"target": "label"}, ["label", "site"])]:
        (run,) = wsi_pipeline.embed(**flags).runs
        means = [bag.mean(0) for bag in bags.values()]
        np.testing.assert_allclose(np.load(run / "embeddings.npz")["embeddings"], means, atol=1e-6)
        assert [name for name in ("label", "site") if f"Bags by {name}" in (run / "report.html").read_text()] == titles
    wsi_pipeline.train(target="label", aggregator="mean", folds=2, epochs=1, **sites)
    assert "Bags by site" in wsi_pipeline.report().read_text()


def test_a_results_table_stays_its_own_and_keeps_ids_as_text():
    write_bags("bags", 12, prefix="0")
    wsi_pipeline.import_features("bags", "f")
    flags = {"labels": "bags.csv", "target": "label", "folds": 2, "epochs": 1}
    first = wsi_pipeline.train(aggregator="mean", **flags)
    written = pd.read_csv(first.runs[0] / "predictions.csv", dtype={"slide_id": str, "fold": str})
    compared = wsi_pipeline.compare(aggregators=["mean", "max"], seed=1, **flags)
    pd.testing.assert_frame_equal(first.predictions, written)
    assert compared.predictions["run"].value_counts().to_dict() == {"mean": 12, "max": 12, "linear": 12}


def test_each_function_shows_its_commands_flags():
    for name, command in typer.main.get_command(app).commands.items():
        function = {"import": "import_features", "export": "export_features"}.get(name, name)
        if function in wsi_pipeline.__all__:
            flags = {each.name for each in command.params} - {"set", "verbose", "as_json", "ids", "names"}
            flags -= {"quiet", "max_failed"}  # These shape only what a shell sees.
            if name in ("explain", "explore", "select", "view"):
                flags = flags - {"slides"} | {"slide_folder"}
            assert flags <= set(inspect.signature(getattr(wsi_pipeline, function)).parameters), name
