"""Folds that last while patients come and go."""

import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from support import rows, write_bags

import wsi_pipeline
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.cohort.splits.own_file import splits_text
from wsi_pipeline.stages.tasks.catalogue import TASKS

TASK = TASKS["classification"]


def cohort_of(samples):
    return Cohort(TASK.name, "slide", tuple(samples), tuple(sorted({sample.label for sample in samples})))


def parts(cohort, settings=None, seed=0):
    splits, _ = make_splits(TASK, cohort, settings or SplitSettings(), seed)
    return {
        (cohort.samples[index].patient, split.name): part
        for split in splits
        for part in ("train", "validation", "test")
        for index in getattr(split, part)
    }


def folds(cohort, **options):
    return {patient: fold for (patient, fold), part in parts(cohort, **options).items() if part == "test"}


def patients(numbers):
    return [Sample(f"s{number}", (f"s{number}",), f"p{number}", "aab"[number % 3]) for number in numbers]


@pytest.mark.parametrize("seed", range(3))
def test_one_percent_of_the_nsclc_patients_moves_few_others_and_the_folds_stay_even(data, seed):
    table = rows(data / "tcga/labels/nsclc_subtype.csv")
    samples = [Sample(row["slide_id"], (row["slide_id"],), row["case_id"], row["label"]) for row in table]
    before = folds(cohort_of(samples), seed=seed)
    gone = random.Random(seed).sample(sorted(before), round(len(before) / 100))
    after = folds(cohort_of([sample for sample in samples if sample.patient not in gone]), seed=seed)
    assert sum(before[patient] != fold for patient, fold in after.items()) < 0.05 * len(after)
    for label in {sample.label for sample in samples}:
        sizes = Counter(before[sample.patient] for sample in samples if sample.label == label).values()
        assert max(sizes) - min(sizes) <= 1


def test_the_folds_have_a_seed_of_their_own():
    cohort = cohort_of(patients(range(40)))
    assert parts(cohort, SplitSettings(split_seed=1), seed=2) == parts(cohort, seed=1) != parts(cohort, seed=2)


def test_a_splits_file_keeps_its_patients_whatever_their_labels_and_places_new_ones(tmp_path):
    cohort = cohort_of(patients(range(40)))
    (tmp_path / "splits.csv").write_text(splits_text(cohort, make_splits(TASK, cohort, SplitSettings(), 0)[0]))
    grown = [*patients(range(1, 60)), Sample("second", ("second",), "p7", "a")]
    grown[3] = replace(grown[3], label="b")
    after = parts(cohort_of(grown), SplitSettings(file=tmp_path / "splits.csv"), seed=9)
    assert {key: part for key, part in parts(cohort).items() if key[0] != "p0"}.items() <= after.items()
    tested = [key for key, part in after.items() if part == "test"]
    assert len({patient for patient, _ in tested}) == len(tested) == 59
    assert set(Counter(fold for _, fold in tested).values()) <= {11, 12, 13}


@pytest.mark.usefixtures("here", "inline", "uncharted")
def test_splits_takes_a_runs_name():
    write_bags("bags", 12)
    wsi_pipeline.import_features("bags", "f")
    flags = {"labels": "bags.csv", "target": "label", "aggregator": "linear"}
    wsi_pipeline.train(name="first", folds=2, **flags)
    wsi_pipeline.train(name="second", splits="first", seed=5, **flags)
    assert Path("wsi-out/runs/second/splits.csv").read_text() == Path("wsi-out/runs/first/splits.csv").read_text()
