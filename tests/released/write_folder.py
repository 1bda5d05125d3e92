"""Run by a released version, in a folder with slides/, bags/ and their tables: it leaves what a user would have.

The test kills it during its last training, for the sake of a checkpoint.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np

import wsi_pipeline

# Tasks run in this process, since a worker would import torch again for every command.
engines = "wsi_pipeline.runner.engines" if hasattr(wsi_pipeline, "load_model") else "wsi_pipeline.engines"
workers = import_module(f"{engines}.worker")
import_module(f"{engines}.process").ProcessEngine.map = lambda _, tasks, on_event: (
    (task, workers.run_task(task, workers.Worker(1, 1 << 30, "cpu", 0, on_event))) for task in tasks
)

training = {"target": "label", "folds": 2}
encoder = {"extractor": sys.argv[1], "weights": sys.argv[2], "tile_size": 256}

wsi_pipeline.run("slides", labels="labels.csv", epochs=2, **training, **encoder)
wsi_pipeline.explain("s00", name="deltamil", retention=True)
wsi_pipeline.predict("slides/s00.svs", model="wsi-out/runs/deltamil/model", name="predicted")

# Regions that were edited leave two editions of a set in format 2.
Path("folds").mkdir()
for width in (256, 512):
    ring = [[0, 0], [width, 0], [width, 768], [0, 768], [0, 0]]
    Path("folds/s00.geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    wsi_pipeline.extract(["slides/s00.svs", "slides/s01.svs"], exclude="folds", out="cut", **encoder)

wsi_pipeline.import_features("bags", "f", out="imported")
# A high rate takes the weights that start at zero far enough for their paths to matter.
quickly = {"epochs": 1, "settings": {"train.learning_rate": 0.01}}
with patch("matplotlib.figure.Figure.savefig"):  # Drawing every model's charts would take longer than all the rest.
    wsi_pipeline.compare(aggregators=["all"], labels="bags.csv", out="imported", **training, **quickly)

if hasattr(wsi_pipeline, "load_model"):  # A large bag takes other paths through a network than those small ones.
    features = np.random.default_rng(0).normal(size=(300, 16)).astype(np.float32)
    coords = 256 * np.c_[np.divmod(np.arange(300), 20)]
    Path("large").mkdir()
    for model in Path("imported/runs").glob("*/model"):
        p_dark = wsi_pipeline.load_model(model).predict(features, coords)["p_dark"]
        np.savez(f"large/{model.parent.name}.npz", features=features, coords=coords, p_dark=p_dark)

wsi_pipeline.train(labels="labels.csv", name="stopped", epochs=15, settings={"train.min_epochs": 15}, **training)
