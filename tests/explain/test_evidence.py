import io

import lifelines
import numpy as np
import pytest
import shapely
from lifelines.statistics import multivariate_logrank_test
from PIL import Image
from sklearn.metrics import precision_recall_curve, roc_auc_score

from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.confidence.familiarity import Reference
from wsi_pipeline.stages.evaluate.drawing import picture
from wsi_pipeline.stages.evaluate.sites import site_dependence
from wsi_pipeline.stages.explain.attention import SlideAttention, percentiles
from wsi_pipeline.stages.explain.experiments import retained, tiles_in
from wsi_pipeline.stages.explain.heatmap import TileMap, heatmap_figure, heatmap_thumbnail
from wsi_pipeline.stages.explain.pixels import Backdrop
from wsi_pipeline.stages.tasks.catalogue import TASKS
from wsi_pipeline.stages.tasks.classification.calibration import Calibration, calibration_error
from wsi_pipeline.stages.tasks.classification.charts import mean_roc, precision_recall_chart
from wsi_pipeline.stages.tasks.survival.charts import kaplan_meier_chart
from wsi_pipeline.stages.tasks.survival.risks import RiskModel, log_rank


def overconfident(rng, rows, classes=3):
    true = rng.dirichlet(np.ones(classes), rows)
    truth = (true.cumsum(1) < rng.random((rows, 1))).sum(1)
    return true**3 / (true**3).sum(1, keepdims=True), truth


def test_calibration_undoes_overconfidence():
    rng = np.random.default_rng(0)
    fitted, (raw, truth) = Calibration.fit(*overconfident(rng, 2000), np.arange(2000), 0.9), overconfident(rng, 5000)
    assert fitted.sharpness == pytest.approx(1 / 3, abs=0.04)
    assert calibration_error(fitted.probabilities(raw), truth) < 0.03 < 0.15 < calibration_error(raw, truth)


@pytest.mark.parametrize("coverage", [0.8, 0.9])
def test_sets_cover_what_was_asked(coverage):
    rng, covered = np.random.default_rng(0), []
    for _ in range(60):
        fitted, (raw, truth) = (
            Calibration.fit(*overconfident(rng, 99), np.arange(99), coverage),
            overconfident(rng, 300),
        )
        covered.append(fitted.sets(raw)[np.arange(300), truth].mean())
    assert np.mean(covered) == pytest.approx(coverage, abs=0.02)


@pytest.mark.parametrize("rows", [0, 40])
def test_too_few_patients_give_the_set_of_all_classes(rows):
    raw, truth = overconfident(np.random.default_rng(0), rows)
    assert Calibration.fit(raw, truth, np.arange(rows) % 8, 0.9).sets(np.array([[0.999, 0.001, 0]])).all()


@pytest.mark.parametrize("groups", [2, 4])
def test_kaplan_meier_and_log_rank_match_lifelines_with_ties(groups):
    rng = np.random.default_rng(groups)
    group, events = rng.integers(groups, size=120), rng.random(120) < 0.6
    times = np.ceil(rng.exponential(5 + group))
    steps, shares = kaplan_meier_chart(times, events, np.zeros(120, bool)).axes[0].lines[0].get_data()
    np.testing.assert_allclose(shares, lifelines.KaplanMeierFitter().fit(times, events).predict(steps))
    assert log_rank(times, events, group) == pytest.approx(multivariate_logrank_test(times, group, events).p_value)
    assert log_rank(times, events, group * 0) is None


def test_survival_curves_recover_the_true_ones():
    rng = np.random.default_rng(0)
    risk = rng.standard_normal(4000)
    death, last_seen = rng.exponential(np.exp(-0.7 * risk)), rng.exponential(3, 4000)
    rows = Scored(np.arange(4000), np.minimum(death, last_seen), 10 * risk - 3, death < last_seen)
    model, times, asked = RiskModel.fit(rows, rows), np.array([0, 0.5, 1]), np.array([-1, 1])
    assert model.cut == np.median(rows.output)
    np.testing.assert_allclose(
        model.curves(10 * asked - 3, times), np.exp(-np.outer(np.exp(0.7 * asked), times)), atol=0.03
    )


def test_curves_match_scikit_learn():
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=200)
    scores = (truth + rng.standard_normal(200)).round(1)
    rates, hits = mean_roc([Scored(np.arange(200), truth, np.c_[-scores, scores])], [1])
    assert np.trapezoid(hits, rates) == pytest.approx(roc_auc_score(truth, scores), abs=0.003)
    precision, recall, _ = precision_recall_curve(truth, scores)
    np.testing.assert_allclose(
        precision_recall_chart(truth, np.c_[-scores, scores], "ab").axes[0].lines[1].get_xydata().T[:, 1:],
        [recall[-2::-1], precision[-2::-1]],
    )


def test_only_bags_unlike_the_cohort_are_unfamiliar():
    rng = np.random.default_rng(0)
    reference = Reference.fit(np.repeat(rng.standard_normal((60, 32)), 4, axis=0), np.repeat(np.arange(60), 4))
    assert (reference.distances(rng.standard_normal((300, 32))) > 1).mean() < 0.05
    assert (reference.distances(rng.standard_normal((300, 32)) + 2) > 1).all()


@pytest.mark.parametrize("task", ["classification", "regression", "survival"])
def test_a_site_that_gives_the_label_away_is_noticed(task):
    def cohort(site):
        return [
            Sample(str(i), (), str(i), "ab"[i % 2], i % 2, 1 + i % 2 * 50 + i / 10, True, str(site(i)))
            for i in range(60)
        ]

    assert (
        site_dependence(TASKS[task], cohort(lambda i: i % 4))
        < 0.01
        < 0.2
        < site_dependence(TASKS[task], cohort(lambda i: i % 3))
    )


def test_ranks_and_retained_tiles():
    attention, rng = np.array([0.1, 0.4, 0.2, 0.3]), np.random.default_rng(0)
    assert percentiles(attention).tolist() == [12.5, 87.5, 37.5, 62.5]
    assert percentiles(np.ones(7)).tolist() == [50] * 7
    assert retained(attention, 0.5, "top", rng).tolist() == [1, 3]
    assert retained(attention, 0.01, "bottom", rng).tolist() == [0]


def test_marked_regions_claim_centred_tiles_and_a_tiny_one_claims_its_own():
    regions = shapely.MultiPolygon([shapely.box(0, 0, 110, 100), shapely.box(305, 5, 310, 10)])
    assert tiles_in(regions, np.array([[0, 0], [100, 0], [200, 0], [300, 0]]), 100).tolist() == [
        True,
        False,
        False,
        True,
    ]


def test_qupath_tiles_count_from_the_slides_bounds():
    attention = SlideAttention("a", np.array([[1024, 2048]]), 512, weights=np.array([0.8]), ranks=np.array([50.0]))
    (tile,) = attention.geojson(origin=(1000, 2000))["features"]
    assert shapely.geometry.shape(tile["geometry"]).bounds == (24, 48, 536, 560)
    assert (tile["properties"]["objectType"], tile["properties"]["measurements"]["attention"]) == ("tile", 0.8)


def figure_image(tiles):
    return Image.open(io.BytesIO(picture(heatmap_figure(tiles, "a"))))


@pytest.mark.parametrize("draw", [figure_image, heatmap_thumbnail])
def test_a_bottom_right_tile_lands_in_place_at_a_non_integer_scale(draw):
    pixels = np.full((270, 410, 3), 255, np.uint8)
    pixels[170:270, 310:410] = 0  # the tile at (3172, 1741), at 10.24 pixels a pixel
    backdrop = Backdrop(pixels, (-2.4, 0.2, 410 * 10.24, 270 * 10.24))

    def drawn(corner):
        tiles = TileMap(np.array([[0, 0], corner]), 1024, np.array([0.0, 100.0]), 0.25, backdrop)
        return np.asarray(draw(tiles).convert("RGB")).astype(int)

    bare = drawn([9000, 9000])  # off the picture
    marked = np.argwhere(np.abs(drawn([3172, 1741]) - bare).sum(2) > 30)
    assert len(marked) > 5000
    assert (bare[tuple(marked.T)].sum(1) < 100).mean() > 0.97
