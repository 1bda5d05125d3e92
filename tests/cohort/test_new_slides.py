"""A model reads new tables as it read its own, with or without an outcome."""

from pathlib import Path

import pytest
from label_tables import field, read, read_new, said

from wsi_pipeline.stages.common.errors import UsageError

pytestmark = pytest.mark.usefixtures("here")
SURVIVAL = {"time": "t", "event": "e"}
CLASSES = "slide_id,case_id,y,age|a,1,p,50|b,2,q,74"


def for_survival(text, slides, **settings):
    return read_new(read("slide_id,case_id,t,e|a,1,3,1", **SURVIVAL), SURVIVAL, text, slides, **settings)


def for_classes(text, slides, trained_with=None, trained_on=CLASSES, **settings):
    trained_with = trained_with or {}
    return read_new(read(trained_on, **trained_with), trained_with, text, slides, **settings)


def test_the_columns_of_ids_are_remembered():
    trained = {"slide_column": "scan", "patient_column": "who"}
    cohort = for_classes("scan,case_id,who|x,S3,M1|z,S4,M1", "xz", trained, "scan,case_id,who,y|a,S1,M1,p|b,S2,M2,q")
    assert field(cohort, "patient") == {"x": "M1", "z": "M1"} and cohort.same_patient_ids


def test_patients_under_another_kind_of_id_are_not_taken_for_strangers():
    trained_on = "slide_id,MRN,y|a,M1,p|b,M2,q"
    cohort = for_classes("slide_id,case_id,y|x,S1,p", "x", trained_on=trained_on)
    assert not cohort.same_patient_ids and "--patient-column 'case_id'" in said(cohort)
    assert for_classes(
        "slide_id,case_id,y|x,S1,p", "x", trained_on=trained_on, patient_column="case_id"
    ).same_patient_ids


def test_a_pattern_is_remembered_where_it_fits():
    trained = {"patient_pattern": r"^P\d+", "slides": ["P1a", "P2a"]}
    cohort = read("slide_id,y|P1a,p|P2a,q", **trained)
    del trained["slides"]
    assert field(read_new(cohort, trained, None, ["P3a", "P3b"]), "patient") == {"P3a": "P3", "P3b": "P3"}
    assert not read_new(cohort, trained, "slide_id,y|x,p", "x").patients_known


def test_slides_with_no_patient_are_never_joined():
    cohort = for_survival("slide_id,case_id|x,NA|y,NA|z,Q1|w,q1", "xyzwv")
    assert field(cohort, "slides") == {"Q1": ("w", "z"), "v": ("v",), "x": ("x",), "y": ("y",)}
    assert not cohort.patients_known and "no patient is known for 3" in said(cohort)
    with pytest.raises(UsageError, match="no patient for x"):
        for_survival("slide_id,case_id,t,e|x,NA,3,1|z,Q1,4,1", "xz")


def test_a_slide_that_is_left_out_is_in_no_bag():
    Path("out.csv").write_text("slide_id\nx\n")
    text = "slide_id,case_id,t,e,tissue|x,A,5,1,tumour|y,A,5,1,normal|z,A,5,1,tumour|w,A,,,tumour"
    cohort = for_survival(text, "xyzw", exclude_slides="out.csv", where="tissue=tumour")
    assert cohort.slides == ["z"] and sorted(cohort.left_out.values()) == [("w",), ("x",), ("y",)]
    assert for_classes(None, "xz", exclude_slides="out.csv").slides == ["z"]


def test_normal_tissue_stays_out_of_a_patients_bag_with_no_table_too():
    slides = ["TCGA-AA-0001-01Z-00-DX1", "TCGA-AA-0001-11A-01-TS1"]
    assert field(for_survival(None, slides), "slides") == {"TCGA-AA-0001": (slides[0],)}
    assert list(field(for_classes("case_id,y|TCGA-AA-0001,p", slides), "label").values()) == ["p", None]


@pytest.mark.parametrize("text", ["slide_id,age|X_1,55", "case_id,age|X,55", "slide_id,case_id,y,age|X_1,X,,55"])
def test_covariates_need_no_outcome(text):
    (sample,) = for_classes(text, ["X_1"], {"covariates": "age"}).samples
    assert (sample.covariates, sample.label, sample.covariate_note) == ((55,), None, None)


def test_a_covariate_that_the_model_cannot_use_is_missing_and_marked():
    trained_on = "slide_id,y,age,arm|a,p,50,A|b,q,74,B"
    cohort = for_classes("slide_id,age,arm|w,30,a|x,10957,B|y,60,C|z,,A", "wxyz", {"covariates": "age,arm"}, trained_on)
    assert list(field(cohort, "covariates").values()) == [(30, "A"), (None, "B"), (60, None), (None, "A")]
    notes = [note and note[:26] for note in field(cohort, "covariate_note").values()]
    assert notes == [None, "age 10957 is far outside t", "arm C is a category that t", "age is missing"]
    assert "x (10957)" in said(cohort) and "y (C)" in said(cohort)
    in_days = for_classes("slide_id,age|x,60", "x", {"covariates": "age"}, "slide_id,y,age|a,p,7300|b,q,32000")
    assert in_days.samples[0].covariates == (None,)


def test_ignored_and_recoded_values_are_remembered_and_said():
    trained = {"ignore": "rare", "recode": "r=q"}
    trained_on = "slide_id,y|a,p|b,r|c,rare"
    cohort = for_classes("slide_id,y|x,P|y,r|z,rare", "xyz", trained, trained_on)
    assert field(cohort, "label") == {"x": "p", "y": "q", "z": None}
    assert "1 not scored by --ignore rare: z" in said(cohort) and "r=q" in said(cohort)
    with pytest.raises(UsageError, match="never saw: r"):
        for_classes("slide_id,other|x,r", "x", trained, trained_on, target="other")


def test_a_selection_in_training_is_pointed_out():
    cohort = for_classes("slide_id,age|x,40", "x", {"where": "age>=50"})
    assert cohort.slides == ["x"] and "chose its rows by 'age'" in said(cohort)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (None, {"level": "patient"}, "--level patient: the model was trained"),
        (None, {"target": "y"}, "--labels"),
        (None, {"where": "a=b"}, "--labels"),
        (None, {"ignore": "p"}, "--labels"),
        ("slide_id,y|x,p", {"target": "z"}, "no column 'z'"),
        ("slide_id,y|x,p", {"ignore": "z"}, "--ignore z"),
        ("slide_id,y|x,1", {"task": "regression"}, "The model does classification"),
    ],
)
def test_a_flag_is_honoured_or_refused(text, settings, message):
    with pytest.raises(UsageError, match=message):
        for_classes(text, "x", **settings)
