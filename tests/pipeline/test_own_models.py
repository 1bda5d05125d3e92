"""Users' own aggregators and encoders, in files outside the checkout."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import zarr
from fixtures import write_small_cohort
from support import cli, rows, start, wait_for, write_bags
from torch import nn

import wsi_pipeline
from wsi_pipeline.models.model_records import ModelRecord

pytestmark = pytest.mark.usefixtures("here", "inline", "uncharted")

POOL = """
from torch import nn

class Pool(nn.Module):
    def __init__(self, in_dim, hidden=16, gate=True):
        super().__init__()
        self.width, self.gate = hidden, gate
        self.project, self.score = nn.Linear(in_dim, hidden), nn.Linear(hidden, 1)

    def forward(self, features, cells):
        tiles = self.project(features).relu()
        attention = (self.score(tiles)[:, 0] * self.gate).softmax(0)
        return attention @ tiles, attention
"""
ENCODER = (
    "from torch import nn\nimport torch\n\ndef build():\n    module = nn.Sequential({})\n    {}\n    return module\n"
)
COLOURS = "nn.AdaptiveAvgPool2d(2), nn.Flatten()"
QUICK = {"labels": "bags.csv", "target": "label", "folds": 2, "epochs": 2, "name": "m"}
MODEL = Path("wsi-out/runs/m/model")


@pytest.fixture
def bags(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(POOL)
    written = write_bags("bags", 12, step=256)
    wsi_pipeline.import_features("bags", "f")
    return written


def predictions(**flags):
    return (wsi_pipeline.train(**QUICK | flags).runs[0] / "predictions.csv").read_text()


def test_an_aggregator_goes_through_every_command_on_workers_and_across_a_kill(project):
    Path("mine.py").write_text(POOL)
    common = ["--labels", "labels.csv", "--folds", 2, "--epochs", 30, "--set", "min_epochs=30"]
    classes = ["train", *common, "--target", "label", "--aggregator", "mine:Pool"]
    job = start(*classes)
    wait_for(lambda: list(Path().glob("wsi-out/checkpoints/*/fold-0.checkpoint")), job)
    os.killpg(job.pid, signal.SIGKILL)
    job.communicate()
    assert "resuming after epoch" in cli(*classes, "--workers", 2).stderr
    resumed = Path("wsi-out/runs/mine_Pool").rename("resumed")
    same = {"labels": "labels.csv", "folds": 2, "epochs": 30, "min_epochs": 30}
    result = wsi_pipeline.compare(aggregators="mine:Pool,mean", target="label", **same)
    assert rows(result.runs[1] / "predictions.csv") == rows(resumed / "predictions.csv")
    assert not wsi_pipeline.explain("s01", name="compare").failed
    survival = wsi_pipeline.train(aggregator="mine:Pool", time="months", event="event", name="m", **same)
    assert list(survival.predictions["risk_group"]) == ["low", "high"] * 6
    own = ["--model", MODEL, "--aggregator", "mine:Pool", "--labels", "labels.csv"]
    cli("predict", *own, "--workers", 2)
    wsi_pipeline.embed(model=MODEL, aggregator="mine:Pool", labels="labels.csv")
    assert not wsi_pipeline.explain("s01", name="predict").failed
    assert np.load("wsi-out/runs/embed/embeddings.npz")["embeddings"].shape == (12, 2 * 16)


def test_an_edit_or_an_option_trains_again_and_nothing_else_does(bags, capsys):
    first = predictions(aggregator="mine:Pool")
    assert (
        predictions(aggregator="mine.py:Pool") == first and "0 computed" in capsys.readouterr().err.split("Folds")[-1]
    )
    Path("mine.py").write_text(POOL.replace("relu", "tanh"))  # The same size, within the same second.
    edited = predictions(aggregator="mine:Pool")
    assert (
        len({first, edited, predictions(aggregator="mine:Pool", settings={"gate": "false", "network.hidden": "4"})})
        == 3
    )
    assert wsi_pipeline.load_model(MODEL, aggregator="mine:Pool").attention(bags["s00"]).tolist() == pytest.approx(
        [1 / 6] * 6
    )
    assert "mine:Pool (gate = false, hidden = 4)" in (MODEL.parent / "report.html").read_text()
    with pytest.raises(wsi_pipeline.UsageError, match=r"no such option\. It has: hidden, gate"):
        predictions(aggregator="mine:Pool", hiden=3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "attention @ tiles,",
            "(attention @ tiles)[None],",
            r"embedding must be float32 of shape \[16\], not .*\[1, 16\]",
        ),
        ("tiles, attention\n", "tiles, attention[1:]\n", "attention must be"),
        ("attention @ tiles,", "attention @ tiles / 0 * 0,", "NaN"),
        ("attention @ tiles,", "(attention @ tiles).detach(),", "no gradient"),
        ("tiles, attention\n", "tiles\n", r"return \(embedding, attention\)"),
        ("self.width,", "self.size,", "`width`"),
        ("hidden=16", "hidden", "built as Pool"),
        ("(nn.Module)", "", "subclass of torch.nn.Module"),
        ("hidden, gate\n", "hidden, nn.Linear(1, 1).bias.data * 9\n", "saved and loaded"),
        ("class Pool", "class Pol", "defines no Pool"),
        (".relu()", ".rleu()", r'(?s)mine.py", line 11, in forward.*AttributeError'),
        ("from torch", "from troch", r'(?s)mine.py", line 2.*troch'),
        ("class Pool", "clas Pool", "SyntaxError"),
    ],
)
def test_a_broken_aggregator_is_told_so_before_any_training(bags, old, new, message):
    Path("mine.py").write_text(POOL.replace(old, new))
    with pytest.raises(wsi_pipeline.UsageError, match=message):
        wsi_pipeline.compare(aggregators="mean,mine:Pool", **QUICK)
    assert not Path("wsi-out/checkpoints").exists()


def test_an_error_in_a_worker_shows_the_users_traceback(bags):
    Path("mine.py").write_text(POOL.replace("        tiles =", "        1 / (len(features) - 4)\n        tiles ="))
    job = start("train", "--aggregator", "mine:Pool", *(f"--{name}={value}" for name, value in QUICK.items()))
    errors = job.communicate(timeout=300)[1]
    assert job.returncode == 2 and 'mine.py", line 11' in errors and "ZeroDivisionError" in errors
    assert "pipeline/" not in errors


def test_a_passed_class_is_known_by_what_it_does(bags):
    def make(scale):
        class Normed(nn.Module):
            def __init__(self, in_dim):
                super().__init__()
                self.width, self.norm = in_dim, nn.BatchNorm1d(in_dim)

            def forward(self, features, cells):
                return self.norm(scale * features + 5).amax(0), features[:, 0]

        return Normed

    assert predictions(aggregator=make(1)) == predictions(aggregator=make(1)) != predictions(aggregator=make(2))
    assert len(os.listdir("wsi-out/runs")) == 2
    # The averaged weights are the ones saved, and must have the running statistics too.
    assert safetensors.torch.load_file(MODEL / "fold-0.safetensors")["network.aggregator.norm.running_mean"].min() > 1


def test_a_class_in_a_script_reaches_a_real_worker_and_the_script_runs_once(bags):
    ending = f"import wsi_pipeline\nprint('ran')\nwsi_pipeline.train(aggregator=Pool, **{QUICK})"
    Path("script.py").write_text(POOL + ending)
    assert cli("script.py", prefix=[sys.executable]).stdout == "ran\n"
    assert (MODEL.parent / "predictions.csv").read_text() == predictions(aggregator="mine:Pool")
    Path("script.py").write_text(POOL + "# Only the class counts.\n" + ending)
    assert "0 computed, 2 cached" in cli("script.py", prefix=[sys.executable]).stderr


@pytest.mark.parametrize("part", ["aggregator", "extractor"])
def test_a_model_that_names_a_module_is_refused_without_importing_it(project, part):
    Path("trap.py").write_text("open('sprung', 'w')\n" + POOL)
    path = Path("wsi-out/runs/deltamil/model/model.json")
    record = ModelRecord.parse(path.read_bytes(), path)
    if part == "aggregator":
        for network in (record.settings["network"], *(fold.model["network"] for fold in record.folds)):
            network |= {"aggregator": "trap:Pool", "code": {"sha256": "0" * 64}}
    else:
        record.features.settings["extract"]["extractor"] = ["trap:Pool"]
    path.write_text(record.text())
    for command in (wsi_pipeline.predict, wsi_pipeline.embed):
        with pytest.raises(wsi_pipeline.UsageError, match=f"never runs code.*--{part}"):
            command("slides", model=path.parent)
    assert not Path("sprung").exists()


def test_a_model_sets_nothing_but_its_features(project):
    path = Path("wsi-out/runs/deltamil/model/model.json")
    record = ModelRecord.parse(path.read_bytes(), path)
    record.features.settings["slurm"] = {"job_script_prologue": ["touch sprung"]}
    path.write_text(record.text())
    wsi_pipeline.predict("slides/s00.svs", model=path.parent, out="other")
    assert json.loads(next(Path("other/jobs").glob("2*.json")).read_text())["settings"]["slurm"] is None


def test_explain_goes_by_the_hash_and_a_changed_one_is_reported(bags, capsys):
    predictions(aggregator="mine:Pool")
    assert not wsi_pipeline.explain("s00").failed
    Path("mine.py").write_text(POOL + "open('sprung', 'w')")
    for call in (lambda: wsi_pipeline.explain("s01"), lambda: wsi_pipeline.load_model(MODEL)):
        with pytest.raises(wsi_pipeline.UsageError, match="never runs code"):
            call()
    assert wsi_pipeline.report().exists() and not Path("sprung").exists()
    wsi_pipeline.predict(model=MODEL, aggregator="mine:Pool")
    assert "mine:Pool has changed since training" in capsys.readouterr().err


def test_an_installed_package_registers_a_name(bags, monkeypatch):
    Path("site/pools-1.dist-info").mkdir(parents=True)
    Path("site/pools-1.dist-info/METADATA").write_text("Name: pools\nVersion: 1")
    Path("site/pools-1.dist-info/entry_points.txt").write_text("[wsi_pipeline.aggregators]\ngated = pools:Pool")
    shutil.move("mine.py", "site/pools.py")
    monkeypatch.syspath_prepend(Path("site").absolute())
    predictions(aggregator="gated")
    assert len(wsi_pipeline.predict(model=MODEL).predictions) == 12
    shutil.rmtree("site/pools-1.dist-info")
    with pytest.raises(wsi_pipeline.UsageError, match="never runs code"):
        wsi_pipeline.predict(model=MODEL)


def encode(layers=COLOURS, more="", **flags):
    Path("mine.py").write_text(ENCODER.format(layers, more))
    if not Path("slides").exists():
        write_small_cohort(Path(), 1, 1024, 1024)
    (folder,) = wsi_pipeline.extract("slides", extractor="mine:build", **flags).features
    return folder.name, zarr.open_group(folder / "s00.zarr", mode="r")["features"][:].astype(float)


def test_an_encoder_with_no_weights_gets_images_as_it_asks():
    _, usual = encode()
    _, plain = encode(more="module.input_size, module.mean, module.std = 32, 0, (1, 1, 1)")
    assert usual.shape == (4, 12) and 0 < plain.min() < plain.max() < 1
    mean, std = (np.repeat(values, 4) for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    np.testing.assert_allclose(usual * std + mean, plain, atol=0.01)
    assert encode("nn.Flatten()", "module.input_size = 3")[1].shape == (4, 27)


def test_an_encoders_key_covers_its_weights_wherever_they_come_from():
    layers, found = f"{COLOURS}, nn.Linear(12, 5)", [encode(f"{COLOURS}, nn.Linear(12, 5)")[0] for _ in range(2)]
    for value in (1.0, 2.0):
        torch.save({"2.weight": torch.zeros(5, 12), "2.bias": torch.full((5,), value)}, "w.pt")
        for name, features in (
            encode(layers, "module.load_state_dict(torch.load('w.pt'))"),
            encode(layers, weights="w.pt"),
        ):
            assert (features == value).all()
            found.append(name)
    assert found[0] == found[1] and len(set(found)) == 5


@pytest.mark.parametrize(
    ("layers", "more", "message"),
    [
        ("nn.AdaptiveAvgPool2d(2)", "", r"shape \[3, width\], not shape \[3, 3, 2, 2\]"),
        (f"{COLOURS}, nn.Softmax(0)", "", "other images in its batch"),
        (f"{COLOURS}, nn.Linear(5, 5)", "", "cannot be multiplied"),
        (COLOURS, "module.std = 0", "std above 0"),
        (COLOURS, "module = print", "must return a torch.nn.Module"),
    ],
)
def test_a_broken_encoder_is_told_so_before_any_slide_is_read(layers, more, message):
    with pytest.raises(wsi_pipeline.UsageError, match=message):
        encode(layers, more)
    assert not Path("wsi-out").exists()


def test_a_model_cannot_name_a_file_outside_its_folder(project):
    path = Path("wsi-out/runs/deltamil/model/model.json")
    record = ModelRecord.parse(path.read_bytes(), path)
    record.files["../../../../labels.csv"] = (None, None)
    path.write_text(record.text())
    with pytest.raises(wsi_pipeline.UsageError, match="no readable model"):
        wsi_pipeline.predict(model=path.parent)
