"""A score on new slides leaves out whoever was trained on, and says what it could not check."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import rows, write_bag, write_bags

import wsi_pipeline
from wsi_pipeline.stages.evaluate.confidence.recognition import seen_by_content

pytestmark = pytest.mark.usefixtures("here", "inline", "uncharted")
QUICK = {"labels": "bags.csv", "folds": 2, "epochs": 1, "aggregator": "mean", "name": "m"}
PROVEN = "patients that the model never saw"


def train(outcome=None, **importing):
    bags = write_bags("bags", 12, step=256)
    wsi_pipeline.import_features("bags", "f", **importing)
    wsi_pipeline.train(**QUICK, **outcome or {"target": "label"})
    return bags


def predict(capsys, importing=None, model="wsi-out/runs/m/model", **flags):
    """Return who was recognised among the bags in new/, and what was said."""
    wsi_pipeline.import_features("new", "f", out="other", **importing or {})
    capsys.readouterr()
    (run,) = wsi_pipeline.predict(model=model, out="other", **flags).runs
    seen = [next(iter(row.values())) for row in rows(run / "predictions.csv") if row["seen_in_training"] == "1"]
    return seen, capsys.readouterr().err


def test_strangers_are_scored_as_such(capsys):
    train()
    write_bags("new", 10, seed=1, prefix="n")
    seen, said = predict(capsys, labels="new.csv")
    assert not seen and PROVEN in said


def test_a_model_away_from_its_run_says_that_it_could_not_check(capsys):
    train()
    shutil.copytree("wsi-out/runs/m/model", "sent")
    shutil.copytree("bags", "new")
    seen, said = predict(capsys, model="sent", labels="bags.csv")
    assert not seen and "Could not check" in said and PROVEN not in said
    assert {row["seen_in_training"] for row in rows("other/runs/predict/predictions.csv")} == {""}
    beside_its_run = wsi_pipeline.predict(model="sent", labels="bags.csv")
    assert beside_its_run.predictions["seen_in_training"].all() and not beside_its_run.metrics


def test_patients_are_recognised_by_their_id_their_slides_id_or_a_listed_slide(capsys):
    train()
    write_bags("new", 6, seed=1, prefix="n")
    Path("new/n01.h5").rename("new/S03.h5")
    table = Path("new.csv").read_text().replace("patient-n00", "PATIENT-s07").replace("n01,", "S03,", 1)
    Path("new.csv").write_text(table.replace("patient-n05", "patient-n01") + "\ns08.svs,patient-n02,a,1,1")
    seen, said = predict(capsys, labels="new.csv")
    assert seen == ["S03", "n00", "n02", "n05"] and "match_ids=false" in said
    seen, said = predict(capsys, labels="new.csv", match_ids=False)
    assert not seen and PROVEN not in said and "ids were not compared" in said


@pytest.mark.parametrize("outcome", [{"target": "label"}, {"time": "months", "event": "event"}])
def test_a_bag_is_recognised_under_another_name_type_precision_and_order(capsys, outcome):
    bags = write_bags("bags", 12)
    write_bag("bags/extra.h5", bags["s00"] * 2, 256)  # A second slide, so that one patient's bag is no slide's.
    Path("bags.csv").write_text(table := Path("bags.csv").read_text() + "\nextra,patient-s00,a,40,1")
    wsi_pipeline.import_features("bags", "f")
    wsi_pipeline.train(**QUICK, **outcome)
    Path("new").mkdir()
    for name, features in {"copy": bags["s00"][::-1].copy(), "stranger": bags["s00"][:, ::-1].copy()}.items():
        torch.save(torch.from_numpy(features).half(), f"new/{name}.pt")
    assert predict(capsys)[0] == ["copy"] and "copy" not in table


def test_without_patients_in_the_table_nothing_is_claimed_of_them(capsys):
    train()
    bags = write_bags("new", 10, seed=1, prefix="n")
    Path("new.csv").write_text("\n".join(["slide_id,label", *(f"{name},{'ab'[int(name[1:]) % 2]}" for name in bags)]))
    said = predict(capsys, labels="new.csv")[1]
    assert "whose patients may be in training" in said and PROVEN not in said


@pytest.mark.parametrize(
    ("mpp", "message"), [(0.5, "512 µm wide, and the model's were 128 µm"), (None, "1024 pixels wide, and the model's")]
)
def test_tiles_of_another_width_are_refused(capsys, mpp, message):
    train(encoder="uni", slide_mpp=0.5)
    write_bags("new", 4, seed=1, prefix="n", step=1024)
    with pytest.raises(wsi_pipeline.UsageError, match=message):
        predict(capsys, {"encoder": "uni", "slide_mpp": mpp})
    if mpp is None:  # Only the user can know the resolution.
        assert "width in microns is unknown" in predict(capsys, {"encoder": "uni"}, same_tile_width=True)[1]


@pytest.mark.parametrize(("step", "mpp", "is_known"), [(None, 0.5, False), (512, 0.25, True)])
def test_an_unknown_tiling_is_named(capsys, step, mpp, is_known):
    train(encoder="uni", slide_mpp=0.5)
    write_bags("new", 4, seed=1, prefix="n", step=step)
    said = predict(capsys, {"encoder": "uni", "slide_mpp": mpp})[1]
    assert ("width in microns is unknown" not in said) == is_known and "encoder" not in said


def test_an_unknown_encoder_is_named(capsys):
    train()
    write_bags("new", 4, seed=1, prefix="n")
    assert "encoder of these features is unknown" in predict(capsys)[1]


@pytest.mark.parametrize("width", [2, 4, 16, 256])
def test_content_tells_rounded_copies_from_strangers(width):
    trained, strangers = np.random.default_rng(0).normal(size=(2, 300, width))
    assert seen_by_content(trained, trained.astype(np.float16)).mean() > 0.9 + 0.09 * (width > 2)
    assert not seen_by_content(trained, strangers).any()
