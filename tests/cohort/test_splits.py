import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from label_tables import described, read_cohort

from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.cohort.settings import LabelSettings, SplitSettings
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import read_table
from wsi_pipeline.stages.tasks.catalogue import TASKS


def cohort_of(task="classification", **columns):
    size = len(next(iter(columns.values())))
    columns = {"patient": [f"p{row}" for row in range(size)]} | columns
    samples = [
        Sample(f"s{row}", (f"s{row}",), **{name: cells[row] for name, cells in columns.items()}) for row in range(size)
    ]
    return Cohort(task, "slide", tuple(samples), tuple(sorted(set(columns.get("label", [])))))


def split(cohort, seed=0, labels=None, **settings):
    return make_splits(TASKS[cohort.task], cohort, SplitSettings(**settings), seed, labels)


def values(cohort, part, name):
    return [getattr(cohort.samples[index], name) for index in part]


def random_cohort(seed, task):
    random = np.random.default_rng(seed)
    owners = np.repeat(np.arange(patients := random.integers(9, 60)), random.integers(1, 4, patients))
    outcome = {
        "classification": {"label": [str(owner % 3 if owner < 6 else random.integers(2)) for owner in owners]},
        "regression": {"value": random.normal(size=len(owners)).round(1).tolist()},
        "survival": {"event": (owners % 4 == 0).tolist()},
    }[task]
    return cohort_of(task, patient=[f"p{owner}" for owner in owners], **outcome)


@pytest.mark.parametrize("task", ["classification", "regression", "survival"])
def test_drawn_folds_partition_the_patients(task):
    for seed in range(25):
        cohort, folds = random_cohort(seed, task), 2 + seed % 4
        everything = list(range(len(cohort.samples)))
        splits, _ = split(cohort, seed, folds=folds)
        assert [fold.name for fold in splits] == [str(fold) for fold in range(folds)]
        assert sorted(index for fold in splits for index in fold.test) == everything
        for fold in splits:
            assert sorted(fold.train + fold.validation + fold.test) == everything
            parts = [set(values(cohort, part, "patient")) for part in (fold.train, fold.validation, fold.test)]
            assert all(parts) and sum(map(len, parts)) == len(set.union(*parts))
            for name in ("label", "event"):
                assert set(values(cohort, fold.train, name)) == set(values(cohort, everything, name))


def test_the_seed_alone_decides():
    cohort = random_cohort(0, "classification")
    assert split(cohort, 1) == split(cohort, 1) != split(cohort, 2)


def test_a_large_cohort_is_stratified():
    cohort = cohort_of(label=["rare"] * 500 + ["usual"] * 9500)
    for fold in split(cohort)[0]:
        assert Counter(values(cohort, fold.test, "label")) == {"rare": 100, "usual": 1900}
        assert Counter(values(cohort, fold.validation, "label")) == {"rare": 40, "usual": 760}


def test_values_are_stratified():
    cohort = cohort_of("regression", value=list(range(100)))
    for fold in split(cohort)[0]:
        assert np.bincount(np.array(fold.test) // 20).tolist() == [4] * 5


def test_tiny_cohorts():
    cohort = cohort_of(label="ab" * 6)
    for fold in split(cohort, folds=3)[0]:
        parts = (fold.train, fold.validation, fold.test)
        assert ["".join(sorted(values(cohort, part, "label"))) for part in parts] == ["aaabbb", "ab", "aabb"]
    splits, warnings = split(cohort_of(label="abab"), folds=2)
    assert [fold.validation for fold in splits] == [(), ()]
    assert "validation" in warnings[0]


def test_each_site_is_on_one_side():
    cohort = cohort_of(label="ab" * 30, site=[f"h{row % 7}" for row in range(60)])
    for fold in split(cohort, folds=3)[0]:
        assert not set(values(cohort, fold.test, "site")) & set(values(cohort, fold.train + fold.validation, "site"))


@pytest.mark.parametrize(
    ("task", "name", "cells", "new"),
    [
        ("classification", "label", "bc" * 30, "a"),
        ("regression", "value", list(range(60)), 1e6),
        ("survival", "event", [True, False] * 30, True),
    ],
)
def test_held_out_labels_never_shape_training(task, name, cells, new):
    folds = "xyz" * 20
    changed = [new if fold == "y" else cell for cell, fold in zip(cells, folds, strict=True)]
    before, after = (split(cohort_of(task, fold=folds, **{name: c}), fold_column="f")[0][1] for c in (cells, changed))
    assert before == after
    assert before.name == "y" and before.validation


def test_a_fold_lacking_a_class_warns():
    _, warnings = split(cohort_of(label="ababaaabc", fold="000011222"), fold_column="f")
    assert any("fold 1 has no b, c to test on" in warning for warning in warnings)
    assert any("fold 2 has no c to train on" in warning for warning in warnings)


def test_a_column_of_parts_is_one_split():
    cohort = cohort_of(label="ab" * 3, fold=["train", "train", "val", "val", "Test", "Test"])
    assert split(cohort, fold_column="f")[0] == [Split("test", (0, 1), (2, 3), (4, 5))]


def test_a_shared_patient_is_refused_unless_allowed():
    cohort = cohort_of(label="ab" * 4, fold="00001111", patient="ABCDAFGH")
    with pytest.raises(UsageError, match=r"training and test: A\..*--allow-patient-overlap"):
        split(cohort, fold_column="f")
    assert "training and test: A." in split(cohort, fold_column="f", allow_patient_overlap=True)[1][0]


MEASURED = cohort_of(label=[str(value / 2) for value in range(6)] * 5)


@pytest.mark.parametrize(
    ("cohort", "settings", "message"),
    [
        (cohort_of(label="aaaaa"), {}, "two classes"),
        (cohort_of(label="ababc"), {}, r"'c' \(p4\)"),
        (cohort_of(label="abab"), {}, "at least 5 patients"),
        (cohort_of(label="ababab", site="xxxyyy"), {}, "at least 5 sites"),
        (cohort_of(label="abab", site="xyyx", fold="0011"), {"fold_column": "f"}, "sites x, y"),
        (cohort_of(label="aabb", fold="0011"), {"fold_column": "f"}, "class 'b' alone"),
        (cohort_of(label="abab", fold="0000"), {"fold_column": "f"}, "one fold"),
        (cohort_of(label="abab"), {"fold_column": "f", "file": "x"}, "one of them"),
        (MEASURED, {}, "--task regression"),
        (cohort_of("regression", value=[1] * 5), {}, "the value 1"),
        (cohort_of("survival", event=[False] * 5), {}, "has 0.*--censored"),
    ],
)
def test_refusals(cohort, settings, message):
    with pytest.raises(UsageError, match=message):
        split(cohort, **settings)


def test_declared_classes_may_be_numbers():
    assert len(split(replace(MEASURED, task_declared=True))[0]) == 5


STAMP = {"splits": [{"train_patients": ["p0", "p1", "p2", "p3"], "test_patients": ["p4", "p5"]}]}
PARTS = ["train"] * 4 + ["test"] * 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("splits_0.csv", ",train,val,test\n0,s0.svs,,s4\n1,s1,,s5\n2,s2,,\n3,s3,,"),
        ("splits_0.csv", ",train,val,test\n0,p0,p4,\n1,p1,p5,\n2,p2,,\n3,p3,,"),
        ("splits_0_bool.csv", ",train,val,test\n" + "".join(f"s{n},{n < 4},False,{n > 3}\n" for n in range(6))),
        (
            "Splits_0.TSV",
            "\ttest\ttrain\tslide_id\n" + "".join(f"{n}\t{n // 4}\t{1 - n // 4}\ts{n}\n" for n in range(6)),
        ),
        ("k=all.tsv", "case_id\tslide_id\tfold_0\n" + "".join(f"p{n}\ts{n}\t{PARTS[n]}\n" for n in range(6))),
        ("splits.json", json.dumps(STAMP)),
    ],
)
def test_supplied_splits(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (tmp_path / "splits_0_descriptor.csv").write_text(",train,val,test\na,2,0,1")
    for path in (tmp_path, tmp_path / name):
        (fold,), warnings = split(cohort_of(label="abababa"), file=path)
        assert (fold.name, fold.test, len(fold.validation)) == ("0", (4, 5), 2)
        assert sorted(fold.train + fold.validation) == [0, 1, 2, 3]
        assert "left out: s6" in warnings[0]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("s.csv", "train,test\nx,y", "matches no labelled slide"),
        ("s.csv", "train,test\ns0,s2\ns1,s3", "slides or patients"),
        ("s.csv", "a,b\n1,2", "--splits takes"),
        ("s.tsv", "slide_id\tfold_0\ns0\ttset", "line 2: 'tset'"),
        ("s.json", "[]", "train_patients"),
    ],
)
def test_unusable_split_files(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        split(cohort_of(label="abab", patient=["s3", "s2", "s1", "s0"]), file=tmp_path / name)


def write_parts(folder, layout, folds, header="case_id,slide_id\n", row="p{0},s{0}\n"):
    """Write folds of eight slides, in which fold k tests 2k and 2k + 1."""
    for fold in folds:
        for part in ("train", "test"):
            file = folder / layout.format(fold=fold, part=part)
            file.parent.mkdir(exist_ok=True)
            file.write_text(header + "".join(row.format(n) for n in range(8) if (n // 2 == fold) == (part == "test")))


@pytest.mark.parametrize(
    ("layout", "form"),
    [
        ("TCGA_v2_survival_k={fold}/{part}.csv", {}),
        ("fold{fold}_seed42/{part}.TSV", {"header": "Case ID\tage\n", "row": "p{0}\t60\n"}),
        ("{part}_{fold}.txt", {"header": "", "row": "s{0}.svs\n"}),
        ("fold_{fold}_{part}.csv", {"header": ",image\n", "row": "{0},s{0}\n"}),
    ],
)
def test_folds_kept_as_a_file_for_each_part(tmp_path, layout, form):
    write_parts(tmp_path, layout, [1, 3], **form)
    (tmp_path / "labels.csv").write_text("slide_id\ns0")
    folds, warnings = split(cohort_of(label="ab" * 4), labels=LabelSettings(slide_column="image"), file=tmp_path)
    assert [(fold.name, fold.test) for fold in folds] == [("1", (2, 3)), ("3", (6, 7))]
    assert (sorted(folds[1].train + folds[1].validation), warnings) == ([0, 1, 2, 3, 4, 5], [])


def test_parts_of_other_studies_or_half_a_fold_are_never_mixed_in(tmp_path):
    cohort = cohort_of(label="ab" * 4)
    write_parts(tmp_path, "BRCA1_k={fold}/{part}.csv", [0, 1])
    write_parts(tmp_path, "BRCA2_k={fold}/{part}.csv", [2, 3])
    with pytest.raises(UsageError, match="more than one study"):
        split(cohort, file=tmp_path)
    assert [fold.test for fold in split(cohort, file=tmp_path / "BRCA2_*")[0]] == [(4, 5), (6, 7)]

    (tmp_path / "BRCA1_k=1/train.csv").write_text("slide_id\ns0\ns1")
    (tmp_path / "BRCA1_k=1/val.csv").write_text("slide_id\ns4\ns5")
    assert split(cohort, file=tmp_path / "BRCA1_k=1")[0] == [Split("1", (0, 1), (4, 5), (2, 3))]
    with pytest.raises(UsageError, match=r"k=0/train\.csv: this fold has no validation file"):
        split(cohort, file=tmp_path / "BRCA1_*")


def real_cohort(path, **settings):
    labels = LabelSettings(file=path, **settings)
    return read_cohort(labels, read_table(path, ["slide_id"]).column("slide_id"))


def test_the_published_nsclc_split_leaks(data):
    cohort, file = real_cohort(data / "tables/mambamil-nsclc.csv", target="label"), "tables/mambamil-nsclc-splits_0.csv"
    with pytest.raises(UsageError, match="9 patients in both training and test: TCGA-33-4538"):
        split(cohort, file=data / file)
    (fold,), _ = split(cohort, file=data / file, allow_patient_overlap=True)
    assert len(fold.train) == 843


def test_the_published_kirc_splits_report_their_validation_part(data):
    cohort = real_cohort(data / "tcga/labels/kirc_survival.csv", time="survival_months", censored="censorship")
    splits, _ = split(cohort, file=data / "tables/mambamil-kirc-splits")
    assert "164 events" in described(cohort)
    assert sorted(index for fold in splits for index in fold.test) == list(range(479))
    assert all(fold.validation for fold in splits)


def test_pathobench_test_sets_overlap(data):
    path = data / "tables/pathobench-ccrcc.tsv"
    splits, _ = split(real_cohort(path, target="BAP1_mutation", level="patient"), file=path)
    assert [fold.name for fold in splits] == [str(fold) for fold in range(50)]
    assert sum(len(fold.test) for fold in splits) > 5 * 103
