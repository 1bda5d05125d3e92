"""A flag is honoured or refused, and a recipe never drops the project's settings."""

import inspect
from pathlib import Path

import pytest
from support import rows, write_bags

import wsi_pipeline
from wsi_pipeline import UsageError
from wsi_pipeline.cli.commands import app
from wsi_pipeline.settings.config import load_settings

pytestmark = pytest.mark.usefixtures("here", "inline", "uncharted")
LINEAR = "train --labels bags.csv --target label --folds 2 --aggregator linear"
PROJECT = 'extractor = "uni"\nexclude_slides = "withdrawn.csv"\nepochs = 3\n'


def call(line):
    app(line.split(), standalone_mode=False)


@pytest.fixture
def imported():
    write_bags("bags", 12)
    wsi_pipeline.import_features("bags", "f")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tile s --tile-size 256 --tile-size 512", "--tile-size is given 2 times"),
        ("train --features=a --features b", "--features is given 2 times"),
        ("predict --model a --model b", "--model is given 2 times"),
        ("train --set epochs=1 --set epochs=2", "epochs two values"),
        ("extract s --set epochs=2", "--epochs has no effect on `extract`"),
        ("run s --aggregator abmil", "--aggregator has no effect without --labels"),
        ("run s --model m --folds 3", "--folds has no effect on `predict`"),
        ("train --set min_tissue=0.5", "--set tile.min_tissue has no effect on `train`"),
        ("report --set coverage=0.8", "--coverage has no effect on `report`"),
        ("embed --slide-mpp 0.5", "--slide-mpp has no effect on stored features"),
        (f"{LINEAR} --set tune.dropout=0,0.4", r"\[tune\] has no effect on `linear`"),
        (f"{LINEAR} --set learning_rate=0.1", "train.learning_rate has no effect on `linear`"),
        (f"{LINEAR} --fold-column f", "--folds has no effect where"),
        ("train --target y --set survival_loss=cox", "except on survival"),
        ("train --aggregator abmil --set top_k=3", "network.top_k has no effect on `abmil`"),
        ("train --aggregator abmil --set tune.top_k=3,5", "varies network.top_k, which has no effect"),
        ("compare --aggregators mean,max --aggregator abmil", "--aggregator has no effect"),
        ("compare --aggregators mean --seeds 1,2 --seed 3", "--seed has no effect"),
    ],
)
def test_a_flag_that_would_be_lost_is_refused(line, message):
    with pytest.raises(UsageError, match=message):
        call(line)


def test_flags_that_take_lists_add_up(imported):
    Path("more.csv").write_text(
        "case_id,age,sex\n" + "".join(f"patient-s{i:02},{50 + i},{'mmf'[i % 3]}\n" for i in range(12))
    )
    call(f"{LINEAR} --labels more.csv --covariates age --covariates sex")
    first = rows("wsi-out/runs/linear/predictions.csv")[0]
    assert (first["covariate_age"], first["covariate_sex"]) == ("50.0", "m")


def test_a_config_files_settings_may_lie_idle(imported):
    Path("wsi-pipeline.toml").write_text("top_k = 3\nlearning_rate = 0.1\n[tune]\ndropout = [0, 0.1]\n")
    with pytest.raises(UsageError, match="--set tune=none"):
        call(LINEAR)
    call(f"{LINEAR} --set tune=none")
    assert len(rows("wsi-out/runs/linear/predictions.csv")) == 12


@pytest.mark.parametrize(("config", "epochs"), [("querent", 200), ("mine.toml", 7), (["querent", "mine.toml"], 7)])
def test_a_recipe_is_laid_over_the_projects_file(config, epochs):
    Path("wsi-pipeline.toml").write_text(PROJECT)
    Path("mine.toml").write_text("epochs = 7")
    settings = load_settings(config, None, {})
    assert (settings.extract.extractor, settings.labels.exclude_slides.name) == (("uni",), "withdrawn.csv")
    assert settings.train.epochs == epochs


def test_another_projects_file_is_read_instead_but_drops_no_exclusions_unasked():
    Path("wsi-pipeline.toml").write_text(PROJECT)
    Path("other.toml").write_text('labels = "other.csv"')
    with pytest.raises(UsageError, match="slides that it excludes"):
        load_settings("other.toml", None, {})
    assert load_settings(["wsi-pipeline.toml", "other.toml"], None, {}).train.epochs == 3
    assert load_settings(["none", "other.toml"], None, {}).train.epochs == 40
    Path("wsi-pipeline.toml").write_text("epochs = 3")
    assert load_settings("other.toml", None, {}).train.epochs == 40


def test_help_shows_the_keywords():
    parameters = inspect.signature(wsi_pipeline.train).parameters
    assert {"labels", "patient_pattern", "epochs", "out"} <= parameters.keys() and "tile_size" not in parameters
