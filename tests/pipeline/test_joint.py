"""Screens whose targets share one aggregator, and the patterns and tasks that `--target` takes."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support import rows, write_bag

import wsi_pipeline
from wsi_pipeline import UsageError
from wsi_pipeline.models.runs import open_run
from wsi_pipeline.reports.maps.run_models import RunModels
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.aggregate.training.loop import FoldTrainer

pytestmark = pytest.mark.usefixtures("inline", "uncharted")
PATIENTS = 60
MIXED = ["marker", "gene_*", "grade:ordinal"]
RUNS = ["marker", "gene_a", "gene_b", "grade"]


def write_table(flipped=()):
    """Each target follows a channel of its own, and lacks other patients. Every tenth patient has two slides."""
    centres = np.random.default_rng(0).normal(size=(PATIENTS, 8))
    lines = ["slide_id,case_id,fold,marker,gene_a,gene_b,grade"]
    bags = {}
    for patient, centre in enumerate(centres):
        marker, gene_a, gene_b, grade = centre[:4] * (-1 if patient in flipped else 1)
        cells = ["ab"[int(marker > 0)], f"{gene_a:.4f}", f"{gene_b:.4f}", f"G{np.digitize(grade, [-0.5, 0.5]) + 1}"]
        cells[patient % 7 : patient % 7 + 1] = [""]
        for slide in range(2 if patient % 10 == 0 else 1):
            bags[f"s{patient}x{slide}"] = centre
            lines.append(",".join([f"s{patient}x{slide}", f"p{patient}", str(patient % 2), *cells[:4]]))
    Path("labels.csv").write_text("\n".join(lines))
    return bags


@pytest.fixture
def bags(here):
    rng = np.random.default_rng(1)
    for slide, centre in write_table().items():
        write_bag(f"bags/{slide}.h5", (centre + 0.3 * rng.normal(size=(5, 8))).astype("f4"))
    wsi_pipeline.import_features("bags", "f")


def train(target=MIXED, **flags):
    usual = {"aggregator": "mean", "epochs": 1, "name": "s", "joint": True}
    folds = {} if "fold_column" in flags else {"folds": 2}
    return wsi_pipeline.train(labels="labels.csv", target=target, **usual | folds | flags)


def weights(run, model="model"):
    return safetensors.numpy.load_file(f"wsi-out/runs/{run}/{model}/fold-0.safetensors")


def test_mixed_targets_with_missing_labels_share_one_training_and_one_division(bags):
    result = train(final=True, epochs=2)
    assert result.counts["folds"].computed == 2 and result.counts["final model"].computed == 1
    table = rows("wsi-out/runs/s/screen.csv")
    assert [row["metric"] for row in table] == ["auc", "r2", "r2", "kappa"]
    assert all(float(row["score"]) > 0.5 and int(row["patients"]) < PATIENTS for row in table)

    parts = {}
    for target in RUNS:
        for row in rows(f"wsi-out/runs/s-{target}/splits.csv"):
            assert parts.setdefault((row["fold"], row["case_id"]), row["part"]) == row["part"]
    assert len(parts) == 2 * PATIENTS
    for model in ("model", "final"):
        marker, grade = weights("s-marker", model), weights("s-grade", model)
        assert all(np.array_equal(marker[name], grade[name]) for name in marker if "aggregator" in name)
        assert [len(own["network.head.weight"]) for own in (marker, grade)] == [2, 3]
    assert train(final=True, epochs=2).counts["folds"].computed == 0


@pytest.mark.parametrize("aggregator", ["abmil", "max"])
def test_a_targets_saved_model_gives_the_outputs_of_its_run(bags, aggregator):
    train(["gene_a", "grade:ordinal"], aggregator=aggregator)
    for target in ("gene_a", "grade"):
        run = open_run(OutputFolder(Path("wsi-out")), f"s-{target}")
        models = RunModels(run, "cpu")
        for part in run.predictions.parts:
            (model,) = models.of(part)
            np.testing.assert_allclose(model.predict(map(models.load_bag, part.samples)), part.output, atol=1e-5)


def test_no_label_of_a_folds_test_patients_reaches_any_targets_model(bags):
    train(["marker", "gene_a"], fold_column="fold")
    write_table(flipped=range(0, PATIENTS, 2))
    train(["marker", "gene_a"], fold_column="fold", name="t")
    for target in ("marker", "gene_a"):
        before, after = weights(f"s-{target}"), weights(f"t-{target}")
        assert all(np.array_equal(before[name], after[name]) for name in before)


def test_a_patient_with_no_label_for_a_target_still_counts_as_seen_and_can_be_forgotten(bags):
    train(["marker", "gene_a"])
    assert "p7" not in {row["case_id"] for row in rows("wsi-out/runs/s-marker/predictions.csv")}
    predicted = wsi_pipeline.predict(model="wsi-out/runs/s-marker/model", features="f", name="p").predictions
    assert predicted.seen_in_training.all() and len(predicted) == 66
    wsi_pipeline.forget("s7x0", yes=True)
    assert not list(Path("wsi-out").glob("*/**/fold-*.safetensors"))


def test_identical_slides_share_a_fold_though_no_target_has_both(bags):
    Path("bags/s1x0.h5").write_bytes(Path("bags/s7x0.h5").read_bytes())  # p1 has only marker, and p7 only gene_a.
    wsi_pipeline.import_features("bags", "twins")
    with pytest.raises(UsageError, match="duplicates count as one"):
        Path("labels.csv").write_text(Path("labels.csv").read_text().replace("p1,1,", "p1,0,"))
        train(["marker", "gene_a"], features="twins", fold_column="fold")


def test_a_killed_training_resumes_to_the_same_models(bags, monkeypatch):
    train(["marker", "gene_a"], epochs=2)
    whole = weights("s-marker"), Path("wsi-out/runs/s-marker/history.csv").read_text()
    wsi_pipeline.import_features("bags", "f", out="again")
    run_epoch = FoldTrainer.run_epoch

    def killed(trainer):
        if len(trainer.history) == 1:
            raise KeyboardInterrupt
        run_epoch(trainer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FoldTrainer, "run_epoch", killed)
        train(["marker", "gene_a"], epochs=2, out="again")
    train(["gene_a", "marker"], epochs=2, out="again")
    resumed = safetensors.numpy.load_file("again/runs/s-marker/model/fold-0.safetensors")
    assert all(np.array_equal(whole[0][name], resumed[name]) for name in resumed)
    assert Path("again/runs/s-marker/history.csv").read_text() == whole[1]


def test_trials_inner_folds_and_learning_curves_are_shared_too(bags):
    Path("labels.csv").write_text(
        Path("labels.csv").read_text().replace("G2", "G1").replace("G1", "a").replace("G3", "b")
    )
    tune = {"learning_rate": [1e-3, 1e-2]}
    counts = train(["marker", "grade"], settings={"tune": tune}).counts
    assert counts["folds"].computed == 2 * 2
    counts = train(["marker", "grade"], sensitivity=0.8, positive="b", learning_curve=True).counts
    assert [counts[kind].computed for kind in ("folds", "inner folds", "learning curve")] == [0, 2 * 3, 2 * 3]


def test_a_target_that_the_folds_do_not_suit_is_left_out(bags):
    lines = Path("labels.csv").read_text().splitlines()
    only_fold_0 = [
        f"{line},{'xy'[number % 4 // 2] if line.split(',')[2] == '0' else ''}" for number, line in enumerate(lines[1:])
    ]
    Path("labels.csv").write_text("\n".join([f"{lines[0]},half", *only_fold_0]))
    train(["half", "marker", "gene_a"], fold_column="fold")
    half, *others = rows("wsi-out/runs/s/screen.csv")
    assert "no labelled slide" in half["note"] and all(row["score"] for row in others)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"aggregator": "dsmil"}, "cannot share"),
        ({"settings": {"balance": "sampling"}}, "balance=loss"),
        ({"settings": {"witnesses": True}}, "leave out --joint"),
        ({"target": "protein_*"}, "matches no column"),
    ],
)
def test_what_cannot_be_done_is_refused(bags, flags, message):
    with pytest.raises(UsageError, match=message):
        train(**flags)


def test_a_pattern_skips_ids_and_folds_and_yields_to_a_column_of_its_name(bags):
    train("*", aggregator="linear", epochs=None, fold_column="fold", joint=False)
    assert [row["target"] for row in rows("wsi-out/runs/s/screen.csv")] == RUNS
    Path("labels.csv").write_text(Path("labels.csv").read_text().replace("marker", "gene_*"))
    (run,) = train("gene_*", aggregator="linear", epochs=None, name="one").runs
    settings = json.loads((run / "run.json").read_text())["settings"]
    assert settings["labels"]["target"] == "gene_*" and not settings["train"]["joint"]
