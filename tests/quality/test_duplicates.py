from itertools import combinations
from pathlib import Path

import cv2
import h5py
import numpy as np
import pytest
from fixtures import write_small_cohort
from support import rows

import wsi_pipeline
from wsi_pipeline.stages.evaluate.confidence.outliers import outlier_scores
from wsi_pipeline.stages.extract.duplicates import Section, pairs_to_compare, summarise
from wsi_pipeline.stages.extract.store import SlideFeatures

WIDTH = 64


def tissue(seed, tiles=8):
    """The features of each quarter of a tile's side: some detail, on broad regions that all slides are made of."""
    rng = np.random.default_rng(seed)
    regions = cv2.resize(rng.normal(size=(3, 3, 3)), (4 * tiles, 4 * tiles), interpolation=cv2.INTER_CUBIC)
    kinds = np.random.default_rng(0).normal(size=(3, WIDTH))
    return regions @ kinds + 4 * rng.normal(size=(4 * tiles, 4 * tiles, WIDTH)) + rng.normal(size=WIDTH)


def tiled(field, step=4):
    corners = [(x, y) for y in range(0, len(field) - 3, step) for x in range(0, field.shape[1] - 3, step)]
    features = np.array([field[y : y + 4, x : x + 4].mean((0, 1)) for x, y in corners], np.float16)
    return SlideFeatures(features, np.array(corners) * 128, 512)


@pytest.mark.parametrize("step", [4, 2])
@pytest.mark.parametrize(("left", "top"), [(0, 0), (1, 0), (2, 2), (3, 5), (6, 2)])
def test_a_copy_is_found_at_any_offset_and_a_stranger_is_not(left, top, step):
    original = Section(tiled(tissue(1), step))
    assert Section(tiled(tissue(1)[top:, left:], step)).is_same_as(original)
    assert not Section(tiled(tissue(2)[top:, left:], step)).is_same_as(original)


@pytest.mark.parametrize("tiles", [3, 4, 6])
def test_sections_that_have_only_their_outline_in_common_are_not_duplicates(tiles):
    edges = 40 * np.random.default_rng(0).normal(size=(4 * tiles, 4 * tiles, WIDTH))
    edges[4:-4, 4:-4] = 0
    shapes = np.random.default_rng(1).normal(size=(WIDTH, 6)) @ np.random.default_rng(2).normal(size=(6, WIDTH)) / WIDTH
    sections = [Section(tiled(tissue(seed, tiles) + edges @ shapes)) for seed in range(1, 7)]
    assert not any(one.is_same_as(other) for one, other in combinations(sections, 2))


def test_small_drawn_sections_of_one_shape_are_not_duplicates(here, inline, tiny):
    write_small_cohort(Path(), 8, 640, 512)
    checked = wsi_pipeline.qc("slides", extractor=tiny[1], weights=tiny[3], tile_size=128)
    assert {row["duplicate_of"] for row in rows(checked.runs[0] / "qc.csv")} == {""}


@pytest.mark.parametrize("count", [1, 5, 40])
def test_bags_without_coordinates_match_by_their_rows(count):
    rng = np.random.default_rng(count)
    one, other = rng.normal(3, 1, size=(2, count, WIDTH))
    copy = rng.permutation(one).astype(np.float16)
    assert Section(SlideFeatures(copy)).is_same_as(Section(SlideFeatures(one)))
    assert not Section(SlideFeatures(other)).is_same_as(Section(SlideFeatures(one)))


def test_few_pairs_of_large_slides_are_compared_and_the_copy_is_among_them():
    bags = [tiled(tissue(seed, tiles=4)) for seed in range(1, 200)] + [tiled(tissue(7, tiles=4)[1:])]
    pairs = pairs_to_compare(np.stack([summarise(bag.features) for bag in bags]), [20_000] * len(bags))
    assert (6, 199) in pairs and len(pairs) < 60


@pytest.mark.parametrize("count", [12, 60])
def test_outliers_do_not_hide_each_other(count):
    means = np.random.default_rng(0).normal(size=(count, WIDTH))
    assert outlier_scores(means).max() < 1
    means[:2] += 5
    assert np.flatnonzero(outlier_scores(means) > 1).tolist() == [0, 1]


@pytest.fixture
def cohort(here, inline, uncharted):
    """Twelve slides, of which the last four are shifted copies of the first four, under other patients."""
    Path("bags").mkdir()
    for number in range(12):
        bag = tiled(tissue(number + 1) if number < 8 else tissue(number - 7)[2:, 3:])
        with h5py.File(f"bags/s{number:02}.h5", "w") as h5:
            h5["features"] = bag.features
            h5["coords"] = bag.coords
    lines = [f"s{number:02},p{number},{'ab'[number % 2]},{number // 4},{number in (8, 9)}" for number in range(12)]
    Path("labels.csv").write_text("\n".join(["slide_id,case_id,label,fold,later", *lines]))
    wsi_pipeline.import_features("bags", "f")
    return {"labels": "labels.csv", "target": "label", "aggregator": "linear"}


def test_qc_names_duplicates_and_train_keeps_them_together(cohort):
    checked = wsi_pipeline.qc()
    named = {row["slide_id"]: row["duplicate_of"] for row in rows(checked.runs[0] / "qc.csv") if row["duplicate_of"]}
    assert named == {"s08": "s00", "s09": "s01", "s10": "s02", "s11": "s03"}
    Path("wsi-out/jobs/summaries").joinpath(f"{checked.features[0].name}.npz").write_text("damaged")
    assert wsi_pipeline.qc().counts["checks"].cached == 12

    folds = list(wsi_pipeline.train(**cohort, folds=3).predictions["fold"])
    assert folds[:4] == folds[8:]
    with pytest.raises(wsi_pipeline.UsageError, match="duplicates"):
        wsi_pipeline.train(**cohort, fold_column="fold")


def test_the_originals_of_a_held_out_cohort_are_not_trained_on(cohort):
    trained = wsi_pipeline.train(**cohort, folds=2, holdout="later=True").predictions
    assert set(trained["slide_id"]) == {f"s{number:02}" for number in (2, 3, 4, 5, 6, 7, 10, 11)}


def test_a_shifted_copy_of_a_training_slide_is_no_new_patient(cohort):
    trained = wsi_pipeline.train(**cohort, folds=2, where=["fold!=2", "slide_id!=s03"])
    predicted = wsi_pipeline.predict(model=trained.runs[0]).predictions.set_index("slide_id")
    assert list(predicted.index[predicted["seen_in_training"] == 0]) == ["s03", "s11"]
