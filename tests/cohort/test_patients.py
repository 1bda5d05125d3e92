"""Patients are known, asked about, or not claimed."""

import re
import shlex
import uuid

import numpy as np
import pytest
from label_tables import described, field, read, said

from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.tasks.catalogue import TASKS

pytestmark = pytest.mark.usefixtures("here")
TCGA = ["TCGA-AA-0001-01Z-00-DX1.ab", "TCGA-AA-0001-01Z-00-DX2.cd", "TCGA-AA-0002-01Z-00-DX1.ef"]
CPTAC = ["C3L-00001-21", "C3L-00001-22", "C3N-00001-21"]
HEXADECIMAL = [np.random.default_rng(number).bytes(16).hex() for number in range(300)]


def read_slides(slides, columns=None, **settings):
    """Read a table of these slides, with alternating labels and further columns."""
    columns = {"slide_id": slides, "y": ["pq"[row % 2] for row in range(len(slides))], **(columns or {})}
    rows = [",".join(columns), *(",".join(map(str, row)) for row in zip(*columns.values(), strict=True))]
    return read("|".join(rows), slides, **settings)


@pytest.mark.parametrize("slides", [TCGA, CPTAC, ["11BR047-a1", "11BR047-b2", "11BR048-c3"]])
@pytest.mark.parametrize("stated", [None, "slides", "", "xyz"])
def test_a_barcode_names_its_patient(slides, stated):
    columns = {} if stated is None else {"case_id": {"slides": slides, "": [""] * 3}.get(stated, stated)}
    cohort = read_slides(slides, columns)
    first, second, third = (field(cohort, "patient")[slide] for slide in slides)
    assert cohort.patients_known and first == second != third and slides[0].startswith(first)


@pytest.mark.parametrize(
    "text", ["slide_id,t,e|a,3,1|b,4,1", "slide_id,case_id,t,e|a.svs,A,3,1|b.svs,b.svs,4,1", "case_id,t,e|a,3,1|b,4,1"]
)
def test_with_no_patients_or_only_the_slides_names_again_nothing_is_claimed(text):
    cohort = read(text, time="t", event="e")
    assert (cohort.patients_known, cohort.level, field(cohort, "patient")) == (False, "slide", {"a": "a", "b": "b"})
    assert described(cohort).startswith("2 slides: ") and "scores are of slides" in said(cohort)
    assert read(text, time="t", event="e", patient_pattern=".*").patients_known


def test_patients_are_known_only_if_all_are():
    cohort = read_slides([*TCGA, "other"])
    assert not cohort.patients_known and len(set(field(cohort, "patient").values())) == 3


@pytest.mark.parametrize("name", ["patient_id", "Patient", "Subject No", "MRN", "anon_patient_id", "USUBJID", "case"])
@pytest.mark.parametrize("beside", [{}, {"case_id": list("abcd")}])
def test_an_evident_patient_column_is_used(name, beside):
    cohort = read_slides(list("abcd"), beside | {name: ["7", "7.0", "8", "9"]})
    assert described(cohort).startswith("4 slides of 3 patients") and cohort.patient_columns == (name,)


@pytest.mark.parametrize("name", ["patient_age", "pT", "case", "case_type"])
def test_other_columns_are_not_taken_for_patients(name):
    assert not read_slides(list("abcd"), {name: [1, 1, 0, 0]}).patients_known


def test_two_patient_columns_that_disagree_are_asked_about():
    columns = {"case_id": ["S1", "S2", "S3"], "MRN": ["M1", "M1", "M2"]}
    with pytest.raises(UsageError, match=r"'MRN' has M1 where 'case_id' has S1, S2.*--patient-column"):
        read_slides(list("abc"), columns)
    assert "of 2 patients" in described(read_slides(list("abc"), columns, patient_column="MRN"))
    assert "of 2 patients" in described(read_slides(list("abc"), {"case_id": columns["MRN"], "MRN": "xyz"}))


@pytest.mark.parametrize(
    "layout",
    [
        "patient_{p:03}_node_{s}",
        "P{p}_{letter}",
        "P{p}{letter}",
        "S24-{p:04}-A{s}",
        "HE {p} {s}",
        "{p:05}_{serial}",
        "slide{serial}_case{p}",
    ],
)
@pytest.mark.parametrize("repeated", [False, True])
def test_patients_inside_names_are_asked_about_and_the_offered_pattern_finds_them(layout, repeated):
    pairs = [(patient, slide) for patient in range(1, 13) for slide in range(1 + patient % 3)]
    slides = [layout.format(p=p, s=s, letter="abc"[s], serial=9000 + row) for row, (p, s) in enumerate(pairs)]
    columns = {"case_id": slides} if repeated else {}
    with pytest.raises(UsageError, match="seem to hold their patients") as refusal:
        read_slides(slides, columns)
    (offered,) = shlex.split(re.search(r"add --patient-pattern (.*), or name", str(refusal.value))[1])
    assert described(read_slides(slides, columns, patient_pattern=offered)).startswith("24 slides of 12 patients")
    assert described(read_slides(slides, columns, patient_pattern=".*")).startswith("24 slides of 24 patients")


@pytest.mark.parametrize(
    "slides",
    [
        [f"{kind}_{number:03}" for kind in ("tumor", "normal", "test") for number in range(30)],
        [f"S{20 + number % 5}-{1000 + number}" for number in range(60)],
        [f"slide-{number}" for number in range(12)],
        [f"case_{number}_HE" for number in range(12)],
        [str(number) for number in range(200)],
        HEXADECIMAL,
        [str(uuid.UUID(name)) for name in HEXADECIMAL],
    ],
)
def test_plain_names_train_as_slides(slides):
    assert described(read_slides(slides)).startswith(f"{len(slides)} slides: ")


def test_a_pattern_joins_slides_to_a_table_of_patients():
    cohort = read("case_id,y|7,p|12,q", ["HE-007a", "PAS-007b", "HE-012a"], patient_pattern=r"-(\d+)", level="patient")
    assert field(cohort, "slides") == {"12": ("HE-012a",), "7": ("HE-007a", "PAS-007b")}


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("slide_id,case_id,y|a,1,p|b,NA,q", {}, "line 3: no patient for b"),
        ("slide_id,case_id,y|a,1.23457E+11,p", {}, "rounded"),
        ("slide_id,y|a,p|b,q", {"patient_pattern": "a"}, "finds no patient in b"),
        ("slide_id,y|a,p|b,q", {"level": "patient"}, "no patients are known"),
        (f"slide_id,case_id,y|{TCGA[0]},TCGA-AA-0002,p", {"slides": TCGA}, "against its barcode"),
    ],
)
def test_refusals(text, settings, message):
    with pytest.raises(UsageError, match=message):
        read(text, **settings)


@pytest.mark.parametrize("by_site", [False, True])
def test_identical_slides_and_ids_that_may_be_one_share_a_fold(by_site):
    slides = [f"s{row}" for row in range(24)]
    columns = {"case_id": ["007", "7", "P-01", "p1", *range(100, 120)], "site": [row // 2 for row in range(24)]}
    contents = {slide: slide for slide in slides} | {"s5": "s20", "s11": "s20"}
    cohort = read_slides(slides, columns, contents=contents, site_column="site" if by_site else None)
    assert "of 24 patients" in described(cohort) and "s11 = s20 = s5" in said(cohort) and "007 and 7" in said(cohort)
    for seed in range(10):
        for split in make_splits(TASKS[cohort.task], cohort, SplitSettings(folds=3), seed)[0]:
            for part in (split.train, split.validation, split.test):
                ids = {cohort.samples[index].id for index in part}
                for tied in ({"s0", "s1"}, {"s2", "s3"}, {"s5", "s11", "s20"}):
                    assert tied <= ids or not tied & ids


def test_supplied_folds_that_divide_identical_slides_are_refused():
    cohort = read_slides(list("abcd"), {"f": "0011"}, fold_column="f", contents={"a": "x", "d": "x"})
    with pytest.raises(UsageError, match="are duplicates"):
        make_splits(TASKS[cohort.task], cohort, SplitSettings(fold_column="f"), 0)
