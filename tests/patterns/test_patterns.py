"""`explore` and `select` on bags whose kinds of tile are known, and the models that remember them."""

import json
import os
import shutil
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
import shapely
from fixtures import write_svs
from support import rows

import wsi_pipeline
from wsi_pipeline import UsageError
from wsi_pipeline.cli.commands import app
from wsi_pipeline.models.runs import open_run
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.patterns.clustering import SAMPLE_TILES, sample_sizes
from wsi_pipeline.stages.tile.mask import tile_outlines
from wsi_pipeline.stages.tile.regions.reading import read_region_file

pytestmark = pytest.mark.usefixtures("inline", "uncharted")
STROMA, TUMOUR, INK = range(3)  # the commonest first, as patterns are numbered
CENTRES = np.random.default_rng(0).normal(size=(3, 16)) * 3
SIDE = 256
COORDS = np.argwhere(np.ones((6, 8)))[:, ::-1] * SIDE
LINEAR = {"labels": "old.csv", "target": "label", "folds": 2, "aggregator": "linear"}
REGIONS = "wsi-out/runs/tumour/regions"


def kinds_of(number):
    """The left columns are tumour, more of them in odd slides and none in slide 0. Every third slide ends in ink."""
    kinds = np.where(COORDS[:, 0] < SIDE * (number and 2 + 2 * (number % 2)), TUMOUR, STROMA)
    kinds[-4:] = STROMA if number % 3 else INK
    return kinds


def write_cohort(name, count, coords=COORDS, encoder="e"):
    random = np.random.default_rng(len(name) + count)
    Path(name).mkdir()
    lines = ["slide_id,case_id,label,site,age,note"]
    for number in range(count):
        with h5py.File(f"{name}/{name}{number:02}.h5", "w") as file:
            file["features"] = (CENTRES[kinds_of(number)] + random.normal(size=(48, 16))).astype(np.float32)
            file["coords"] = coords
            file["coords"].attrs["patch_size"] = SIDE
        site = "<b>north" if number % 3 else "south"
        lines.append(f"{name}{number:02},p{name}{number},{'ab'[number % 2]},{site},{random.integers(40, 80)},n{number}")
    Path(f"{name}.csv").write_text("\n".join(lines))
    wsi_pipeline.import_features(name, name, encoder=encoder)


def mark(slide, folder="marks", **boxes):
    """Write regions by class, each as left, top, right and bottom in tiles."""
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shapely.box(*np.multiply(box, SIDE))),
            "properties": {"classification": {"name": name}},
        }
        for name, box in boxes.items()
    ]
    Path(folder).mkdir(exist_ok=True)
    Path(folder, f"{slide}.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def kept(run):
    bags = open_run(OutputFolder(Path("wsi-out").absolute()), run).bags
    return {int(slide[-2:]): bags.mask(slide).tolist() for slide in bags.stamps}


def only(numbers, *kinds):
    return {number: np.isin(kinds_of(number), kinds).tolist() for number in numbers}


def selected(run):
    return [int(row["selected_tiles"]) for row in rows(f"wsi-out/runs/{run}/selection.csv")]


TUMOUR_TILES = [int((kinds_of(number) == TUMOUR).sum()) for number in range(18)]


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("patterns"))
        write_cohort("old", 18)
        mark("old01", Tumor=(0, 0, 4, 6))
        mark("old02", Tumor=(0, 0, 2, 6))
        mark("old03", Tumor=(0, 0, 4, 6))
    return folder


@pytest.fixture
def cohort(imported, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(imported, tmp_path / "cohort"))


def test_patterns_are_the_kinds_of_tile_and_go_with_the_columns_that_they_follow(cohort, capsys):
    (run,) = wsi_pipeline.explore(patterns=3).runs
    shares = [[float(row[f"pattern_{n}"]) for n in (1, 2, 3)] for row in rows(run / "shares.csv")]
    assert np.allclose(shares, [np.bincount(kinds_of(number), minlength=3) / 48 for number in range(18)])

    assert wsi_pipeline.explore(patterns=3, labels="old.csv").counts["bags"].cached == 18
    tests = rows(run / "associations.csv")
    clear = {(row["pattern"], row["column"], row["more_in"]) for row in tests if float(row["q"]) < 0.05}
    assert clear == {("1", "label", "a"), ("2", "label", "b"), ("3", "site", "south")}
    assert {row["column"] for row in tests} == {"label", "site", "age"}
    assert "More where site is south" in (run / "report.html").read_text()
    with pytest.raises(UsageError, match="'note' cannot be tested"):
        wsi_pipeline.explore(patterns=3, labels="old.csv", target="note")

    capsys.readouterr()
    assert not app(["explore", "--patterns", "3", "--json", "--quiet"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["runs"] == [str(run)] and not (run / "associations.csv").exists()
    assert list(wsi_pipeline.runs()["kind"]) == ["explore"] and wsi_pipeline.report().exists()
    wsi_pipeline.clean(name="explore", yes=True)
    assert not run.exists()


def test_a_model_leaves_out_its_patterns_whatever_is_explored_later(cohort):
    wsi_pipeline.explore(patterns=3)
    wsi_pipeline.train(**LINEAR, drop_patterns="3")
    assert kept("linear") == only(range(18), STROMA, TUMOUR)
    lasting = "explore-" + json.loads(Path("wsi-out/runs/explore/run.json").read_text())["key"][:8]
    assert wsi_pipeline.train(**LINEAR, drop_patterns=[3], patterns_from=lasting).counts["folds"].computed == 0
    wsi_pipeline.explore(patterns=2)
    assert wsi_pipeline.train(**LINEAR, drop_patterns=[3], patterns_from=lasting).counts["folds"].computed == 0
    with pytest.raises(UsageError, match="patterns 1 to 2"):
        wsi_pipeline.train(**LINEAR, drop_patterns="3")
    Path("project.toml").write_text("drop_patterns = [2]")
    with pytest.raises(UsageError, match="--patterns-from"):
        wsi_pipeline.train(**LINEAR, config="project.toml")

    write_cohort("new", 4)
    wsi_pipeline.predict(model="wsi-out/runs/linear", features="new")
    assert kept("predict") == only(range(4), STROMA, TUMOUR)
    wsi_pipeline.predict(model="wsi-out/runs/linear", features="new", drop_patterns="none")
    assert kept("predict") == only(range(4), STROMA, TUMOUR, INK)


@pytest.mark.parametrize("step", [SIDE, SIDE // 2])
def test_a_model_applies_its_selection_to_new_slides_as_the_regions_did_in_training(here, step):
    write_cohort("old", 10, COORDS * step // SIDE)
    for number in (1, 3):
        mark(f"old{number:02}", Tumor=(0, 0, 4 * step / SIDE, 6))
    result = wsi_pipeline.select(examples="marks", name="tumour")
    assert selected("tumour") == TUMOUR_TILES[:10] and result.metrics["sensitivity"]["mean"] == 1
    assert 0.9 < result.metrics["accuracy"]["mean"] < 1  # Only slide 3 has ink, and it is scored without itself.
    assert read_region_file(Path(REGIONS, "old00.geojson")).is_empty
    shutil.copytree(REGIONS, "elsewhere")
    wsi_pipeline.train(**LINEAR, include="elsewhere")
    trained = kept("linear")
    assert step < SIDE or trained == only(range(1, 10), TUMOUR)

    shutil.copytree("wsi-out/runs/linear/model", "sent")
    assert not any(b"old0" in path.read_bytes() for path in Path("sent").iterdir())
    shutil.rmtree("wsi-out")
    write_cohort("new", 4, COORDS * step // SIDE)
    table = wsi_pipeline.predict(model="sent").predictions.set_index("slide_id")
    assert kept("predict") == {number: trained[number] for number in (1, 2, 3)}
    assert "selected as tumour" in rows("wsi-out/runs/predict/predictions.csv")[-1]["failure"]
    model = wsi_pipeline.load_model("sent")
    whole = wsi_pipeline.open_features()["new01"]
    assert model.predict(*whole)["p_b"] == pytest.approx(table["p_b"]["new01"], abs=1e-5)
    assert np.isfinite(model.attention(*whole)).tolist() == trained[1]
    wsi_pipeline.predict(model="sent", include="none")
    assert kept("predict") == only(range(4), STROMA, TUMOUR, INK)


def test_a_selection_of_what_to_leave_out_and_one_from_other_features(cohort):
    for slide in ("old00", "old03"):
        mark(slide, "pen", ink=(4, 5, 8, 6))
    wsi_pipeline.select(examples="pen", name="ink")
    wsi_pipeline.train(**LINEAR, exclude="wsi-out/runs/ink/regions")
    write_cohort("new", 4)
    wsi_pipeline.predict(model="wsi-out/runs/linear", features="new")
    assert kept("predict") == only(range(4), STROMA, TUMOUR)

    wsi_pipeline.import_features("old", "other", encoder="another")
    wsi_pipeline.train(**LINEAR, features="other", exclude="wsi-out/runs/ink/regions")
    with pytest.raises(UsageError, match="--exclude none"):
        wsi_pipeline.predict(model="wsi-out/runs/linear", features="other")


def test_outlines_of_part_of_the_tumour_select_all_of_it(cohort):
    for slide in ("old01", "old03", "old05"):
        mark(slide, "some", Tumor=(0, 0, 2, 3))
    mark("old07", "some", stroma=(5, 0, 8, 3))
    wsi_pipeline.select(examples="some", name="tumour")
    assert selected("tumour") == TUMOUR_TILES
    with pytest.raises(UsageError, match=r"stroma, tumor\. Name those to select with --examples-classes"):
        wsi_pipeline.select(examples="some", name="lesion")


def test_examples_that_cannot_teach_are_refused_and_one_slide_gives_no_accuracy(cohort):
    with pytest.raises(UsageError, match="--examples FOLDER"):
        wsi_pipeline.select()
    for box, message in {(0, 0, 0.3, 0.3): "--tile-size", (0, 0, 8, 6): "nothing shows what to leave out"}.items():
        mark("old01", "one", Tumor=box)
        with pytest.raises(UsageError, match=message):
            wsi_pipeline.select(examples="one")
    mark("old01", "one", Tumor=(0, 0, 4, 6))
    assert wsi_pipeline.select(examples="one").metrics == {}


def test_a_set_keeps_its_rules_and_a_model_applies_them_to_slides(project, tiny):
    encoder = {"extractor": tiny[1], "weights": tiny[3], "tile_size": 256}
    wsi_pipeline.explore(patterns=4)
    assert os.listdir("wsi-out/runs/explore/tiles")
    assert "not at hand" not in Path("wsi-out/runs/explore/report.html").read_text()
    assert wsi_pipeline.extract("slides", **encoder, drop_patterns="4").counts["slides"].computed == 0
    wsi_pipeline.extract("slides/s00.svs", **encoder)
    wsi_pipeline.train(**LINEAR | {"labels": "labels.csv"})
    trained = kept("linear")
    shares = {int(row["slide_id"][1:]): float(row["pattern_4"]) for row in rows("wsi-out/runs/explore/shares.csv")}
    assert {number: 1 - np.mean(mask) for number, mask in trained.items()} == pytest.approx(shares)
    wsi_pipeline.predict("slides", model="wsi-out/runs/linear")
    assert kept("predict") == trained and not all(map(all, trained.values()))


def test_a_model_that_left_out_no_blurred_tile_in_training_leaves_out_those_of_new_slides(here, tiny):
    def grain(seed):
        cells = np.random.default_rng(seed).integers(60, 230, (64, 128, 3), np.uint8)
        return cells.repeat(4, axis=0).repeat(4, axis=1)

    for number in range(8):
        write_svs(Path(f"slides/s{number:02}.svs"), grain(number))
    Path("old.csv").write_text("slide_id,label\n" + "".join(f"s{n:02},{'ab'[n % 2]}\n" for n in range(8)))
    write_svs(Path("n00.svs"), np.hstack([cv2.GaussianBlur(grain(9)[:, :SIDE], (0, 0), 5), grain(9)[:, SIDE:]]))
    encoder = {"extractor": tiny[1], "weights": tiny[3], "tile_size": SIDE, "settings": {"segment.method": "all"}}
    wsi_pipeline.run("slides", **LINEAR, **encoder)
    assert wsi_pipeline.train(**LINEAR, drop_blurred=True).counts["folds"].computed == 0
    wsi_pipeline.predict("n00.svs", model="wsi-out/runs/linear")
    assert kept("predict") == {0: [False, True]}


def test_forgetting_a_marked_slide_takes_the_models_that_hold_its_selection(cohort):
    wsi_pipeline.select(examples="marks", name="tumour")
    wsi_pipeline.explore(patterns=3)
    wsi_pipeline.open_features(drop_patterns=[3])
    Path("gone.csv").write_text("slide_id\nold01\n")
    wsi_pipeline.train(**LINEAR, include=REGIONS, exclude_slides="gone.csv")
    wsi_pipeline.train(**LINEAR, exclude_slides="gone.csv", name="plain")
    wsi_pipeline.forget("old01", yes=True)
    assert os.listdir("wsi-out/runs") == ["plain"]
    assert not [path for path in Path("wsi-out").rglob("*.*") if path.is_file() and b"old01" in path.read_bytes()]


@pytest.mark.parametrize("seed", range(5))
def test_the_sample_is_bounded_and_outlines_are_the_union_of_their_tiles(seed):
    random = np.random.default_rng(seed)
    tiles = np.ceil(random.lognormal(7, 2, 200)).astype(int)
    sizes = sample_sizes(tiles, 1024)
    assert SAMPLE_TILES - 200 < sizes.sum() <= SAMPLE_TILES and (sizes == np.minimum(tiles, sizes.max())).all()
    coords = np.unique(random.integers(0, 12, (40, 2)), axis=0) * (64 << seed % 3)
    assert tile_outlines(coords, SIDE).equals(shapely.union_all(shapely.box(*coords.T, *(coords + SIDE).T)))
