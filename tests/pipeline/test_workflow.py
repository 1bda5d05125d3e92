"""What scripts and workflow managers rely on."""

import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest
from fixtures import write_small_cohort
from support import rows, write_bags

import wsi_pipeline
from wsi_pipeline.cli.commands import app

SNAKEFILE = Path(__file__).parents[2] / "workflows/Snakefile"
pytestmark = pytest.mark.usefixtures("here", "inline", "uncharted")


def status_of(line):
    return app(line.split(), standalone_mode=False)


def test_failures_up_to_a_limit_are_tolerated_and_still_named(capsys):
    write_bags("bags", 8)
    Path("bags/s00.h5").write_text("broken")
    assert status_of("import bags --as f") == 1
    capsys.readouterr()
    assert status_of("import bags --as f --max-failed 1 --json --quiet") == 0
    printed = capsys.readouterr()
    assert list(json.loads(printed.out)["failed"]) == ["s00"]
    assert "s00" in printed.err and "Bags:" not in printed.err

    assert status_of("compare --labels bags.csv --target label --folds 2 --aggregators linear --json") == 0
    printed = capsys.readouterr()
    assert [Path(run).name for run in json.loads(printed.out)["runs"]] == ["compare", "linear"]
    assert "p, adjusted" in printed.err


def test_a_run_in_which_every_slide_fails_is_never_a_success(tiny):
    Path("bad.svs").write_text("broken")
    assert status_of(f"extract bad.svs --max-failed 1 {' '.join(tiny)}") == 0
    assert status_of(f"run bad.svs --max-failed 1 {' '.join(tiny)}") == 1


def test_a_job_for_each_slide_draws_no_warning_about_the_others(tiny, capsys):
    write_small_cohort(Path(), 4, 512, 512)
    Path("folds").mkdir()
    slides = sorted(Path("slides").iterdir())
    for slide in slides:
        Path(f"folds/{slide.stem}.geojson").write_text('{"type":"Polygon","coordinates":[[[0,0],[2,0],[2,2],[0,0]]]}')
    for slide in slides:
        wsi_pipeline.extract(slide, extractor=tiny[1], weights=tiny[3], tile_size=256, exclude="folds")
    assert len(wsi_pipeline.train(labels="labels.csv", target="label", folds=2, aggregator="linear").predictions) == 4
    said = capsys.readouterr().err
    assert "are used too" not in said and "belong to no slide" not in said


def test_snakemake_goes_from_slides_to_a_report_past_a_damaged_slide(tiny):
    snakemake = os.environ.get("SNAKEMAKE") or shutil.which("snakemake") or pytest.skip("`make test` installs it")
    write_small_cohort(Path(), 4, 512, 512)
    Path("slides/cut short.svs").write_text("broken")
    encoder = f"extractor = '{tiny[1]}'\nweights = '{tiny[3]}'\ntile_size = 256\n"
    Path("wsi-pipeline.toml").write_text(f"{encoder}folds = 2\naggregator = 'linear'")
    # With the features in place, the jobs need not each load the encoder.
    wsi_pipeline.extract("slides")
    config = ["slides=slides", "labels=labels.csv", "target=label", "max_failed=1"]
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    command = [snakemake, "--snakefile", SNAKEFILE, "--cores", "1", "--config", *config]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert done.returncode == 0, done.stderr
    assert os.listdir("wsi-out/runs") == ["model"] and Path("wsi-out/runs/model/report.html").exists()
    assert len(rows("wsi-out/runs/model/predictions.csv")) == 4
    assert list(json.loads(Path("wsi-out/workflow/model.json").read_text())["failed"]) == ["cut short"]
