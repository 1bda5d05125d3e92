"""What a released version stored must open in every later one. Never regenerate these archives: add new ones."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import cli, rows

import wsi_pipeline


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*.zip")), ids=lambda path: path.stem)
def released(request, tmp_path, monkeypatch):
    """Six generated slides with their results and a DeltaMIL; imported bags with a fold stopped after one epoch."""
    shutil.unpack_archive(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)


def test_tissue_tiles_and_features_are_still_cached(released):
    for command in ("segment", "tile", "extract"):
        assert "0 computed, 6 cached" in cli(command, "slides").stderr


def test_the_model_still_gives_its_predictions_and_explains_them(released):
    (run,) = wsi_pipeline.predict(model="wsi-out/runs/deltamil/model").runs
    now = {row["slide_id"]: float(row["p_dark"]) for row in rows(run / "predictions.csv")}
    then = {row["slide_id"]: float(row["p_dark"]) for row in rows("wsi-out/runs/deltamil/predictions.csv")}
    np.testing.assert_allclose([now[slide] for slide in then], list(then.values()), atol=1e-5)
    assert [slide.id for slide in wsi_pipeline.explain(name="deltamil").slides] == list(then)


def test_the_checkpoint_still_resumes(released):
    assert "resuming after epoch 1" in cli("train", "--config", "stopped.toml").stderr
