"""After `forget`, nothing in the folder holds the id, and everyone else is untouched."""

import os
import re
from pathlib import Path

import pytest
from support import rows, stores, write_bags

import wsi_pipeline
from wsi_pipeline.features.masking.review import Review
from wsi_pipeline.models.forgetting import erasing
from wsi_pipeline.runner.folder import OutputFolder

pytestmark = pytest.mark.usefixtures("inline", "uncharted")
LINEAR = {"labels": "bags.csv", "target": "label", "folds": 2, "aggregator": "linear"}


def holding(*ids):
    """Return the files that have an id in their path or content. Base64 in a page may spell one by chance."""
    word = re.compile(rf"(?<![A-Za-z0-9+])({'|'.join(ids)})(?![A-Za-z0-9+])".encode())
    paths = [path for path in Path("wsi-out").rglob("*") if not re.match(r"c\.\d|.*\.(safetensors|np.)", path.name)]
    return [path for path in paths if word.search(bytes(path) + b" " + (path.read_bytes() if path.is_file() else b""))]


@pytest.fixture
def imported(here):
    write_bags("bags", 10)
    wsi_pipeline.import_features("bags", "f")


def test_a_slide_is_erased_everywhere_and_stays_out_when_its_file_comes_back(project, tiny, capsys):
    encoder = {"extractor": tiny[1], "weights": tiny[3], "tile_size": 256}
    wsi_pipeline.predict(["slides/s03.svs", "slides/s04.svs"], model="wsi-out/runs/deltamil")
    Review(OutputFolder(Path("wsi-out"))).exclude("s03", "blurred")
    before = stores("wsi-out")
    held = holding("s03")
    listed = wsi_pipeline.forget("s03")
    assert holding("s03") == held and all(path in listed or set(path.parents) & set(listed) for path in held)

    wsi_pipeline.forget("s03", yes=True)
    assert holding("s03") == [] and os.listdir("wsi-out/runs") == []
    assert stores("wsi-out") == {slide: store for slide, store in before.items() if slide != "s03"}
    capsys.readouterr()
    result = wsi_pipeline.run("slides", **LINEAR | {"labels": "labels.csv"}, **encoder)
    assert result.counts["slides"] == (0, 11, 0) and "are left out: s03" in capsys.readouterr().err
    assert holding("s03") == []


def test_a_patient_takes_the_runs_that_learnt_from_them_and_others_lose_only_the_name(imported, capsys):
    wsi_pipeline.compare(labels="bags.csv", target="label", folds=2, aggregators="linear")
    wsi_pipeline.train(name="without", where="case_id!=patient-s03", **LINEAR)
    predictions = rows("wsi-out/runs/without/predictions.csv")
    Path("wsi-out/notes.txt").write_text("s03 looked odd")
    with pytest.raises(wsi_pipeline.UsageError, match="add --labels"):
        wsi_pipeline.forget("patient-s03")

    wsi_pipeline.forget("patient-s03", labels="bags.csv", yes=True)
    assert holding("s03") == [Path("wsi-out/notes.txt")] and "notes.txt: a file of yours" in capsys.readouterr().err
    assert list(wsi_pipeline.runs()["name"]) == ["without"]
    assert rows("wsi-out/runs/without/predictions.csv") == predictions
    wsi_pipeline.report(name="without")
    assert len(wsi_pipeline.import_features("bags", "f").slides) == 9
    assert holding("s03") == [Path("wsi-out/notes.txt")]


def test_a_forget_that_is_stopped_stops_everything_else_until_it_is_finished(imported, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(erasing, "_rewrite_notes", interrupt)
        wsi_pipeline.forget("s03", yes=True)
    for command in (wsi_pipeline.status, lambda: wsi_pipeline.import_features("bags", "f")):
        with pytest.raises(wsi_pipeline.PipelineError, match="forget --yes"):
            command()
    wsi_pipeline.forget(yes=True)
    assert holding("s03") == [] and len(wsi_pipeline.open_features()) == 9


def test_a_slide_in_a_store_elsewhere_is_named_as_out_of_reach_and_left_out(imported, capsys):
    wsi_pipeline.open_features("mine", features="wsi-out/")
    wsi_pipeline.forget("s03", out="mine", yes=True)
    assert "run `forget` there too" in capsys.readouterr().err
    assert "s03" not in wsi_pipeline.open_features("mine", features="wsi-out/")
    assert "s03" in wsi_pipeline.open_features()
