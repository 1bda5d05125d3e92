import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from fixtures import write_svs
from support import rows, stores

import wsi_pipeline
from wsi_pipeline.features.focus import MOSTLY_BLURRED, SCRAP, is_blurred
from wsi_pipeline.stages.extract.focus import tile_focus
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.reading.direct import open_plane


@pytest.fixture(scope="module")
def skin(data):
    """1024 pixels square of tissue at 0.5 µm."""
    with open_slide(data / "slides/CMU-1-Small-Region.svs") as slide:
        return np.array(open_plane(slide, 0, 1).read(768, 1900, 1024, 1024))


def defocused(pixels, microns):
    return cv2.GaussianBlur(pixels, (0, 0), 2 * microns) if microns else pixels


def fat(_):
    pixels = np.full((1024, 1024, 3), 243, np.uint8)
    for x, y in np.ndindex(6, 6):
        cv2.circle(pixels, (190 * x, 190 * y), 97, (220, 150, 190), thickness=2)
    return cv2.GaussianBlur(pixels, (0, 0), 0.8)


def pale(pixels):
    return 243 - (243 - pixels.astype(np.float32)) * 0.3


@pytest.mark.parametrize("tissue", [np.copy, pale, fat])
@pytest.mark.parametrize("microns", [0, 1.5, 3])
@pytest.mark.parametrize("at_the_edge", [False, True])
def test_only_defocus_is_blur(skin, tissue, microns, at_the_edge):
    noise = np.random.default_rng(0).normal(0, 1, skin.shape)
    tile = np.clip(defocused(tissue(skin), microns) + noise, 0, 255).astype(np.uint8)[256:768, 256:768].copy()
    if at_the_edge:
        tile[:, 400:] = 255
    assert is_blurred(tile_focus(tile, 256)) == bool(microns)


@pytest.fixture
def flags(skin, tiny, here, inline):
    """Those of four slides: one sharp, one blurred, one blurred in its left half, and a scrap."""
    half = np.hstack([defocused(skin, 1.5)[:, :512], skin[:, 512:]])
    slides = {
        "sharp": skin,
        "blurred": defocused(np.rot90(skin).copy(), 2),
        "half": half[::-1],
        "scrap": skin[:256, :256],
    }
    for name, pixels in slides.items():
        write_svs(Path(f"slides/{name}.svs"), pixels.copy())
    return {"extractor": tiny[1], "weights": tiny[3], "tile_size": 256, "settings": {"segment.method": "all"}}


def focus_files():
    return {path.stem: np.load(path).tolist() for path in Path("wsi-out").glob("features/*/focus/*.npy")}


def test_blur_is_warned_of_listed_and_dropped(flags):
    warnings = {slide.id: slide.warnings for slide in wsi_pipeline.run("slides", **flags).slides}
    assert warnings == {"sharp": [], "half": [], "blurred": [MOSTLY_BLURRED], "scrap": [SCRAP]}
    table = rows(wsi_pipeline.qc().runs[0] / "qc.csv")
    shares = [(row["slide_id"], float(row["blurred_share"]), row["scrap"]) for row in table]
    assert shares == [("blurred", 1, "0"), ("scrap", 0, "1"), ("half", 0.5, "0"), ("sharp", 0, "0")]
    bags = wsi_pipeline.open_features(drop_blurred=True)
    assert "blurred" not in bags and len(bags["sharp"].coords) == 16
    assert sorted(set(bags["half"].coords[:, 0])) == [512, 768]


def test_stores_that_lack_focus_get_it_without_an_encoder(flags, monkeypatch):
    (features,) = wsi_pipeline.extract("slides", **flags).features
    measured, encoded = focus_files(), stores("wsi-out")
    monkeypatch.setattr("wsi_pipeline.stages.extract.feed.Feed.batches", None)

    shutil.rmtree(features / "focus")
    with pytest.raises(wsi_pipeline.UsageError, match="wsi-pipeline qc"):
        wsi_pipeline.open_features(drop_blurred=True)
    wsi_pipeline.extract("slides", drop_blurred=True, **flags)
    assert focus_files() == measured

    shutil.rmtree(features / "focus")
    Path("slides").rename("moved")
    assert {row["blurred_share"] for row in rows(wsi_pipeline.qc().runs[0] / "qc.csv")} == {""}
    assert wsi_pipeline.qc("moved", **flags).counts["slides"].cached == 4
    assert focus_files() == measured and stores("wsi-out") == encoded
    assert len(wsi_pipeline.open_features()) == 3  # The set is still as it was run, without its blurred slide.


def test_forget_reaches_focus_summaries_and_rows_of_failed_slides(flags):
    Path("slides/broken.svs").write_text("no slide")
    assert list(wsi_pipeline.qc("slides", **flags).failed) == ["broken"]
    assert rows("wsi-out/runs/qc/qc.csv")[0]["status"] == "failed"
    wsi_pipeline.forget(["broken"], yes=True)
    assert not Path("wsi-out/runs/qc").exists()
    wsi_pipeline.qc()
    wsi_pipeline.forget(["half"], yes=True)
    assert sorted(focus_files()) == ["blurred", "scrap", "sharp"]
    assert not list(Path("wsi-out").glob("runs/*")) and not list(Path("wsi-out").glob("jobs/summaries/*"))


def test_overlapping_tiles_borrow_the_plain_ones_and_are_a_set_of_their_own(flags):
    wsi_pipeline.extract("slides/sharp.svs", **flags)
    plain = wsi_pipeline.open_features()["sharp"]
    (features,) = wsi_pipeline.extract("slides/sharp.svs", tile_overlap=0.5, **flags).features
    with pytest.raises(wsi_pipeline.UsageError, match=r"overlap 0\.5"):
        wsi_pipeline.open_features()
    bag = wsi_pipeline.open_features(features=features.name)["sharp"]
    assert sorted(set(bag.coords[:, 0])) == list(range(0, 1024, 128)) and bag.footprint == 256
    assert np.array_equal(bag.features[~(bag.coords % 256).any(axis=1)], plain.features)
    assert wsi_pipeline.qc(tile_overlap=0.5).features == [features]


def test_a_job_gives_each_warning_once(flags, capsys):
    wsi_pipeline.embed("slides", **flags)
    assert capsys.readouterr().err.count(SCRAP) == 1
