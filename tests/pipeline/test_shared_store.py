"""One store of features for a lab, and predicting a folder that grows."""

import shutil
from pathlib import Path

import pytest
from support import write_bags

import wsi_pipeline

pytestmark = pytest.mark.usefixtures("here", "inline", "uncharted")
LINEAR = {"target": "label", "folds": 2, "aggregator": "linear"}


def listing(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in Path(folder).rglob("*")}


def test_a_set_in_another_folder_is_only_read_and_a_copy_of_it_is_complete():
    write_bags("bags", 8)
    (stored,) = wsi_pipeline.import_features("bags", "f", out="lab").features
    shutil.copytree(stored, "copy")
    before = listing("lab")
    result = wsi_pipeline.train(features="lab/", labels="bags.csv", **LINEAR)
    assert not wsi_pipeline.explain("s01").failed
    with pytest.raises(wsi_pipeline.UsageError, match="never removes"):
        wsi_pipeline.clean(features=str(stored), yes=True)
    wsi_pipeline.clean(yes=True)
    assert listing("lab") == before and not Path("wsi-out/features").exists()

    shutil.rmtree("lab")
    from_copy = wsi_pipeline.train(features=Path("copy"), labels="bags.csv", out="other", **LINEAR)
    assert from_copy.predictions.equals(result.predictions)


def test_extracted_features_need_nothing_else_of_their_folder(finished):
    shutil.copytree(next(finished.glob("wsi-out/features/*")), "copy")
    assert list(wsi_pipeline.open_features(features="./copy")) == list(wsi_pipeline.open_features(finished / "wsi-out"))


def test_predict_computes_only_the_bags_that_are_new_or_changed():
    write_bags("bags", 8)
    wsi_pipeline.import_features("bags", "f", encoder="e", out="trained")
    (model,) = wsi_pipeline.train(labels="bags.csv", out="trained", **LINEAR).runs
    for count, expected in ((4, (4, 0, 0)), (6, (2, 4, 0))):
        write_bags("new", count, seed=1, prefix="n")
        wsi_pipeline.import_features("new", "n", encoder="e")
        assert wsi_pipeline.predict(model=model).counts["predictions"] == expected
    write_bags("new", 1, seed=2, prefix="n")
    wsi_pipeline.import_features("new", "n", encoder="e")
    grown = wsi_pipeline.predict(model=model)
    assert grown.counts["predictions"] == (1, 5, 0)
    assert grown.predictions.equals(wsi_pipeline.predict(model=model, features="wsi-out/", out="fresh").predictions)
