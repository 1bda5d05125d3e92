"""`--learning-curve`."""

from pathlib import Path

import numpy as np
import pytest
from support import rows, write_bags

import wsi_pipeline
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.cohort.splits.thinning import thinned
from wsi_pipeline.stages.tasks.catalogue import TASKS

pytestmark = pytest.mark.usefixtures("here", "inline")


@pytest.mark.parametrize("seed", range(5))
def test_shares_are_nested_and_keep_patients_whole_and_every_class(seed):
    labels = np.random.default_rng(seed).permutation(list("a" * 70 + "b" * 24 + "c" * 6))
    samples = [Sample(f"{i}{copy}", (), f"{i}", label) for i, label in enumerate(labels) for copy in "xy"]
    cohort = Cohort("classification", "slide", tuple(samples), tuple("abc"))
    larger = whole = Split("0", tuple(range(180)), tuple(range(180, 190)), tuple(range(190, 200)))
    for share in (0.75, 0.5, 0.125):
        split = thinned(TASKS[cohort.task], cohort, whole, share, seed)
        assert set(split.train) < set(larger.train) and set(split.validation) <= set(larger.validation)
        assert split.test == whole.test and split.validation
        assert {samples[index].label for index in split.train} == set("abc")
        assert len(split.train) == 2 * len({samples[index].patient for index in split.train})
        assert len(split.train) == pytest.approx(share * 180, abs=7)
        larger = split


def test_a_curve_is_added_to_a_finished_run_ends_at_its_score_and_is_cached():
    write_bags("bags", 32)
    wsi_pipeline.import_features("bags", "f")
    flags = {"labels": "bags.csv", "target": "months", "task": "regression", "aggregator": "linear", "folds": 2}
    plain = wsi_pipeline.train(**flags)
    result = wsi_pipeline.train(**flags, learning_curve=True)
    assert result.counts["folds"].computed == 0 and result.counts["learning curve"].computed > 0

    curve = rows(result.runs[0] / "learning_curve.csv")
    patients = [float(row["patients"]) for row in curve]
    assert patients == sorted(set(patients)) and patients[-1] == 16 and len(patients) >= 4
    last = [float(curve[-1][name]) for name in ("score", "ci_low", "ci_high")]
    assert last == pytest.approx([plain.metrics["r2"]["mean"], *plain.metrics["r2"]["ci95"]], abs=1e-4)
    assert curve[0]["score"] != curve[-1]["score"]
    assert [row["score"] for row in rows(result.runs[0] / "figures/learning_curve.csv")] == [
        row["score"] for row in curve
    ]
    assert "learning curve" not in wsi_pipeline.train(**flags, learning_curve=True).counts
    assert not list(Path("wsi-out").glob("checkpoints/*"))


@pytest.mark.usefixtures("uncharted")
@pytest.mark.parametrize(
    "flags",
    [
        {"target": "label", "positive": "b", "sensitivity": 0.7, "covariates": "months"},
        {"time": "months", "event": "event"},
    ],
)
def test_every_model_of_a_comparison_gets_a_curve_however_few_the_patients(flags):
    write_bags("bags", 20)
    wsi_pipeline.import_features("bags", "f")
    result = wsi_pipeline.compare(
        aggregators="mean", labels="bags.csv", folds=2, epochs=1, learning_curve=True, **flags
    )
    for run in result.runs[1:]:
        curve = rows(run / "learning_curve.csv")
        assert len(curve) > 1 and all(row["score"] for row in curve)
