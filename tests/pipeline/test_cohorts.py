"""A run rests on the very slides that it names, whatever happens to those names later."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from fixtures import tissue_pixels, write_svs
from support import cli, full_disk, rot, rows, stores, write_bag, write_bags

import wsi_pipeline
from wsi_pipeline.features import importing
from wsi_pipeline.features.identity import KnownSlide
from wsi_pipeline.features.keys import Keys
from wsi_pipeline.features.set_record import read_set_record, record_job
from wsi_pipeline.reports.maps.files import AttentionStep
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.slides.find.finding import SlideFile

pytestmark = pytest.mark.usefixtures("here", "inline", "uncharted")
QUICK = {"labels": "bags.csv", "target": "label", "folds": 2, "epochs": 1, "aggregator": "abmil"}
RUN = Path("wsi-out/runs/abmil")


@pytest.fixture
def trained():
    write_bags("bags", 12)
    wsi_pipeline.import_features("bags", "f")
    wsi_pipeline.train(**QUICK)


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_second_import_withdraws_empty_and_broken_bags_and_names_the_rest(trained, capsys):
    first = wsi_pipeline.explain("s00").runs[0].joinpath("attention/s00.csv").read_text()
    write_bag("bags/s00.h5", np.zeros((0, 32)))
    write_bag("bags/s01.h5", np.full((4, 32), np.nan))
    write_bag("bags/s02.h5", np.ones((4, 32)))
    write_bag("bags/s03.h5", np.ones((4, 5)))
    Path("bags/s04.h5").unlink()
    capsys.readouterr()
    assert list(wsi_pipeline.import_features("bags", "f").failed) == ["s01", "s03"]
    errors = capsys.readouterr().err
    assert "replaced or withdrawn: s00, s01, s02\n" in errors and "stay in the set: s03, s04\n" in errors
    assert [state.status for state in wsi_pipeline.status()[:3]] == ["no_tissue", "failed", "done"]

    wsi_pipeline.train(**QUICK)
    errors = capsys.readouterr().err
    assert "1 changed: s02; 2 no longer used: s00, s01" in errors and "left out are used too: s03, s04" in errors
    assert [row["slide_id"] for row in rows(RUN / "predictions.csv")] == [f"s{index:02}" for index in range(2, 12)]

    (earlier,) = RUN.parent.glob("abmil-*")
    assert not wsi_pipeline.clean(yes=True)
    shutil.rmtree(earlier / "attention")
    wsi_pipeline.explain("s00", name=earlier.name)
    assert (earlier / "attention/s00.csv").read_text() == first
    wsi_pipeline.clean(yes=True, name=earlier.name)
    assert wsi_pipeline.clean(yes=True) and not earlier.exists() and not list(Path().rglob(".earlier"))


def test_half_of_an_import_is_not_trained_on(trained, monkeypatch):
    write_bags("bags", 12, seed=1)
    read = importing.read_bag
    monkeypatch.setattr(importing, "read_bag", lambda slide, *more: read(slide, *more) if slide < "s06" else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        wsi_pipeline.import_features("bags", "f")
    assert [state.status for state in wsi_pipeline.status()] == ["done"] * 6 + ["pending"] * 6
    with pytest.raises(wsi_pipeline.UsageError, match="has not finished"):
        wsi_pipeline.train(**QUICK)


def test_a_lost_store_is_named_by_whatever_reads_its_set(trained, capsys):
    shutil.rmtree(next(Path().glob("wsi-out/features/*/s03.zarr")))
    (lost,) = [state for state in wsi_pipeline.status() if state.status != "done"]
    assert (lost.id, lost.status) == ("s03", "failed") and "gone" in lost.message
    wsi_pipeline.open_features()
    assert "import it again: s03" in capsys.readouterr().err
    assert wsi_pipeline.import_features("bags", "f").slides[3].status == "done"


def test_tiles_of_another_width_are_refused_until_they_are_left_out():
    write_bags("bags", 12, step=512)
    for slide in ("s10", "s11"):
        write_bag(f"bags/{slide}.h5", np.full((6, 32), int(slide[1:]), np.float32), step=256)
    wsi_pipeline.import_features("bags", "f", slide_mpp=0.5)
    with pytest.raises(
        wsi_pipeline.UsageError, match=r"256 µm wide, but not those of s10 \(128 µm\).*--exclude-slides"
    ):
        wsi_pipeline.train(**QUICK)
    Path("odd.csv").write_text("slide_id\ns10\ns11\n")
    assert len(wsi_pipeline.train(exclude_slides="odd.csv", **QUICK).predictions) == 10


def test_training_reads_its_sets_record_once(trained, monkeypatch):
    read = Path.read_bytes
    names = []
    monkeypatch.setattr(Path, "read_bytes", lambda path: names.append(path.name) or read(path))
    wsi_pipeline.train(**QUICK | {"seed": 1})
    assert names.count("set.json") == 1


def test_shards_that_write_at_once_lose_no_slide():
    folder = OutputFolder(Path("wsi-out"))
    folder.prepare()
    keys = Keys(until="extract", tissue="a", tiles="b", feature_sets=("c",), failures="d", fallback_mpp=None)
    slides = [KnownSlide(SlideFile(f"s{n}", Path(f"s{n}.svs")), 1, f"bytes {n}", f"source {n}") for n in range(32)]
    given = {slide.id: {} for slide in slides}
    with ThreadPoolExecutor(8) as jobs:
        list(jobs.map(lambda shard: record_job(folder, keys, given, slides[shard::8], False), range(8)))
    members = read_set_record(folder, "c").slides
    assert {slide: member.source for slide, member in members.items()} == {slide.id: slide.source for slide in slides}


def test_predict_leaves_the_training_set_alone(project):
    before, (training_set,) = stores("wsi-out"), Path("wsi-out/features").iterdir()
    kept = files(training_set)
    for name in ("s01", "stranger"):
        write_svs(Path(f"new/{name}.svs"), tissue_pixels(1024, 768, 99))
    result = wsi_pipeline.predict(["new", "slides/s02.svs"], model="wsi-out/runs/deltamil")
    assert files(training_set) == kept and sorted(os.listdir(result.features[0])) == [
        "focus",
        "s01.zarr",
        "s02.zarr",
        "set.json",
        "stranger.zarr",
    ]
    assert len(wsi_pipeline.status()) == len(before) + 1
    again = wsi_pipeline.train(labels="labels.csv", target="label", folds=3, epochs=8)
    assert again.features[0].name == training_set.name and sorted(os.listdir("wsi-out/runs")) == ["deltamil", "predict"]


def test_predict_stops_adding_to_its_set_once_a_model_is_trained_on_it(project):
    model = Path("wsi-out/runs/deltamil/model")
    (own,) = wsi_pipeline.predict("slides", model=model, out="other").features
    wsi_pipeline.train(out="other", **QUICK | {"labels": "labels.csv"})
    assert wsi_pipeline.predict("slides/s00.svs", model=model, out="other").features != [own]


def test_clean_lists_a_copied_model_once_no_run_uses_it(trained):
    wsi_pipeline.import_features("bags", "f", out="site")
    wsi_pipeline.predict(model=RUN / "model", out="site")
    assert not wsi_pipeline.clean(out="site", yes=True) and os.listdir("site/models")
    wsi_pipeline.clean(out="site", name="predict", yes=True)
    assert wsi_pipeline.clean(out="site", yes=True) and not Path("site/models").exists()


def test_maps_follow_their_run_when_a_retraining_takes_its_name(trained, monkeypatch):
    fill = AttentionStep.fill

    def retrain_meanwhile(step, *arguments):
        if step.bag.sample.id == "s05":
            wsi_pipeline.train(**QUICK | {"seed": 1})
        return fill(step, *arguments)

    monkeypatch.setattr(AttentionStep, "fill", retrain_meanwhile)
    (explained,) = wsi_pipeline.explain(name="abmil").runs
    assert explained.name.startswith("abmil-") and len(os.listdir(explained / "attention")) == 12
    assert "Does attention matter" in (explained / "report.html").read_text()
    assert not (RUN / "attention").exists() and "Does attention matter" not in (RUN / "report.html").read_text()


@pytest.mark.parametrize(
    ("file", "folds"),
    [
        ("model/fold-0.safetensors", 1),
        ("folds/fold-1.json", 1),
        ("folds/signatures.npy", 1),
        ("model/model.json", 0),
        ("predictions.csv", 0),
        ("run.json", 0),
        ("report.html", 0),
    ],
)
def test_training_again_rebuilds_whatever_is_damaged_and_no_more(trained, file, folds):
    sound = files(RUN)
    rot(RUN / file)
    assert wsi_pipeline.train(**QUICK).counts["folds"] == (folds, 2 - folds, 0)
    shutil.rmtree(RUN / "edited", ignore_errors=True)  # A page that differs may have been edited, and is kept.
    dated = dict.fromkeys([Path("run.json"), Path(".derived/summary.json")])
    assert files(RUN) | dated == sound | dated and files(RUN).keys() == sound.keys()


def test_a_new_account_of_the_cohort_changes_the_report_and_not_the_run(trained):
    record = (RUN / "run.json").read_bytes()
    write_bag("bags/unlabelled one.h5", np.ones((4, 32)))
    wsi_pipeline.import_features("bags", "f")
    wsi_pipeline.train(**QUICK)
    assert "unlabelled one" in wsi_pipeline.report().read_text() and (RUN / "run.json").read_bytes() == record


@pytest.mark.parametrize("tool", ["clam", "trident", "stamp"])
def test_a_failed_export_says_so_and_leaves_no_half_file(finished, tool):
    done = cli("export", "theirs", "--format", tool, "--out", finished / "wsi-out", status=3, **full_disk(2000))
    assert "Cannot write" in done.stderr and not files("theirs")


@pytest.mark.parametrize("where", ["Finalized()", "fail_in_tidying_up()"])
def test_sigterm_stops_a_command_wherever_it_arrives(where):
    program = f"""
import signal, time, wsi_pipeline.cli as cli

class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

def fail_in_tidying_up():
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        raise OSError("Directory not empty")

def app(prog_name):
    {where}
    time.sleep(60)

cli.app = app
cli.main()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 143 and done.stderr.startswith("Stopped by SIGTERM")
