from pathlib import Path

import pytest

from wsi_pipeline.features.keys import make_keys
from wsi_pipeline.models.training.comparison import plan_comparison
from wsi_pipeline.settings.config import load_settings, recipes
from wsi_pipeline.settings.sections import FIELDS
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.extract.encoders.catalogue import find_encoder
from wsi_pipeline.stages.extract.encoders.weights import Weights

WEIGHTS = Weights(find_encoder("resnet50"), Path("anywhere"), "0" * 64, False)
# For each upstream setting: another value, and the first stage whose key it must change.
EFFECTS = {
    "slides.slide_mpp": (0.3, 0),
    "slides.fallback_mpp": (0.3, None),
    "segment.include": ("regions", None),
    "segment.exclude": ("regions", None),
    "segment.method": ("all", 0),
    "segment.review": (True, None),
    "segment.overview_mpp": (4, 0),
    "segment.remove_artefacts": (False, 0),
    "segment.min_piece_mm2": (1, 0),
    "segment.min_hole_mm2": (1, 0),
    "tile.size": (256, 1),
    "tile.mpp": (1, 1),
    "tile.overlap": (0.5, 1),
    "tile.min_tissue": (0.5, 1),
    "extract.read": ("fast", 2),
    "extract.stain": ("macenko", 2),
    "extract.colour": ("icc", 2),
    "extract.precision": ("float32", None),
    "extract.compile": (True, None),
    "extract.batch_size": (2, None),
    "extract.max_damage": (0.5, None),
}


def keys(weights=WEIGHTS, **values):
    found = make_keys(load_settings([], values, {}), "extract", [weights])
    return found.tissue, found.tiles, found.feature_sets[0]


def test_every_upstream_setting_is_classified():
    upstream = {name for name in FIELDS if name.startswith(("slides.", "segment.", "tile.", "extract."))}
    tested_elsewhere = ("extract.extractor", "extract.weights", "segment.include_classes", "segment.exclude_classes")
    assert upstream == {*EFFECTS, *tested_elsewhere}


@pytest.mark.parametrize("name", EFFECTS)
def test_a_setting_changes_its_own_key_and_those_after_it(name):
    value, first = EFFECTS[name]
    assert [a != b for a, b in zip(keys(), keys(**{name: value}), strict=True)] == [
        first is not None and stage >= first for stage in range(3)
    ]


def test_weights_count_by_content_and_not_by_place():
    assert keys(Weights(WEIGHTS.spec, Path("moved"), WEIGHTS.sha256, True)) == keys()
    assert keys(Weights(WEIGHTS.spec, WEIGHTS.path, "1" * 64, False))[2] != keys()[2]


def test_equal_settings_have_equal_keys_however_they_are_spelt():
    assert keys() == keys(mpp="0.50", tile_size="512")


def test_no_short_name_is_ambiguous():
    short = [name.rpartition(".")[2] for name in FIELDS if not name.endswith(".file")]
    assert len(short) == len(set(short))


def test_flags_win_over_set_and_set_over_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("wsi-pipeline.toml").write_text(
        '\ufeffTile-Size = 128\r\nlabels = "a.csv"\r\n[Train]\r\nseed = 1\r\nepochs = 1\r\n'
    )
    settings = load_settings(None, {"train.seed": "2", "epochs": "2", "clip_norm": "none"}, {"epochs": 3, "mpp": None})
    assert (settings.tile.size, settings.labels.file, settings.train.clip_norm) == (128, (Path("a.csv"),), None)
    assert (settings.train.seed, settings.train.epochs) == (2, 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nlearning_rat = 1", "Did you mean train.learning_rate"),
        ("aggregator = 'mine:Pool'\ntile_side = 256", "a.toml: there is no setting 'tile_side'"),
        ("[network]\ndropuot = 0", "Did you mean network.dropout"),
        ("tile_size = 5", "tile.size = 5"),
        ("tile_size = 256\n[tile]\nsize = 128", "twice"),
        ("shard = '4/4'", "I from 0"),
        ("mpp = nan", "finite"),
        ("mpp = ", "not valid TOML"),
    ],
)
def test_a_wrong_config_names_its_fault(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_settings(tmp_path / "a.toml", None, {})


@pytest.mark.parametrize("name", recipes())
def test_every_recipe_loads(name):
    settings = load_settings(name, None, {})
    if "ablations" in name:
        networks = [str(run.network.content()) for runs in plan_comparison(settings).values() for run in runs.values()]
        assert len(set(networks)) == len(networks) == 6
    else:
        assert (settings.train.optimiser, settings.train.tile_dropout, settings.train.clip_norm) == ("adam", 0, None)


def test_a_preset_gives_the_papers_learning_rate():
    assert load_settings("deltamil-survival:ucec-uni", None, {}).train.learning_rate == 4e-4
    assert load_settings("deltamil-classification:bracs-resnet50", None, {}).train.learning_rate == 1e-5
    with pytest.raises(UsageError, match="kirc-uni"):
        load_settings("deltamil-survival:kirc", None, {})
