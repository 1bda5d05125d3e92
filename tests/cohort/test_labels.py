import itertools

import pytest

from wsi_pipeline.stages.cohort.labels import describe_cohort, read_cohort
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import read_table
from wsi_pipeline.stages.tasks.catalogue import TASKS, task_for

TCGA = ["TCGA-AA-0001-01Z-00-DX1.ab", "TCGA-AA-0001-01Z-00-DX2.cd", "TCGA-AA-0002-01Z-00-DX1.ef"]


@pytest.fixture
def read(tmp_path):
    """Read a table whose lines are separated by |."""

    def read(text, slides="abcd", fold_column=None, **settings):
        (tmp_path / "t.csv").write_text(text.replace("|", "\n"), encoding="utf-8")
        outcome = {} if "time" in settings else {"target": "y"}
        labels = LabelSettings(file=tmp_path / "t.csv", **outcome | settings)
        return read_cohort(task_for(labels), labels, list(slides), fold_column)

    return read


def described(cohort):
    return describe_cohort(TASKS[cohort.task], cohort)


def field(cohort, name):
    return {sample.id: getattr(sample, name) for sample in cohort.samples}


def test_ids_stay_text(read):
    assert field(read("slide_id,y|007,p|7,q", ["7", "007"]), "label") == {"007": "p", "7": "q"}
    cohort = read("slide_id,y|7,p|10,q", ["007", "10"])
    assert (cohort.without_features, cohort.without_label) == (("7",), ("007",))
    assert "7 and 007" in cohort.warnings[0]


def test_ids_match_with_or_without_an_extension(read):
    cohort = read("slide_id,y|a.1.svs,p|a.2,q|dir/b.ome.tif,r|C.h5,s|1234/21,t", ["a.1", "a.2", "b", "c.svs", "21"])
    assert field(cohort, "label") == {"a.1": "p", "a.2": "q", "b": "r", "c.svs": "s"}
    assert cohort.without_features == ("1234/21",)


def test_numbers_are_classes_like_any_text(read):
    assert read("slide_id,y|a,0.0|b,1.0|c,1") == read("slide_id,y|a,0|b,1|c,1")
    assert read("slide_id,y|a,10|b,2|c,-1").classes == ("-1", "2", "10")
    assert read("slide_id,y|a,G10|b,G2").classes == ("G2", "G10")


def test_row_order_and_spelling_change_nothing(read):
    rows = ["a,P1,Tumour", "b,p1,tumour.", "c,P2,normal", "a.svs,P1,Tumour"]
    cohorts = {read("|".join(["slide_id,case_id,y", *order])) for order in itertools.permutations(rows)}
    (cohort,) = cohorts
    assert described(cohort) == "3 slides of 2 patients: normal (1), Tumour (2)"
    assert "'tumour.' as 'Tumour'" in cohort.warnings[0]


def test_no_class_is_dropped_in_silence(read):
    cohort = read("slide_id,case_id,y|a,1,None|b,2,Mild|c,3,NA|d,4,|e,5,Mild")
    assert (cohort.classes, cohort.without_label, cohort.without_features) == (("Mild", "None"), ("c", "d"), ("e",))
    assert "'NA' (1 rows) read as no label" in cohort.warnings[0]
    assert "'None' is read as a class" in cohort.warnings[1]
    assert read("slide_id,y|a,+|b,-").classes == ("+", "-")
    assert read("slide_id,y|a,x|b,-").classes == ("x",)


def test_a_table_of_patients(read):
    cohort = read("case_id,y|P1,p|P10,q|P3,q", ["P1_a", "p1-b", "P10", "P100_a"], level="patient")
    assert field(cohort, "slides") == {"P1": ("P1_a", "p1-b"), "P10": ("P10",)}
    assert (cohort.without_features, cohort.without_label) == (("P3",), ("P100_a",))
    assert "normal tissue" in read("case_id,y|TCGA-AA-0001,p", ["TCGA-AA-0001-11A"]).warnings[0]


@pytest.mark.parametrize("patients", [None, TCGA, ["", "", ""], ["x", "y", "TCGA-AA-0002"]])
def test_a_barcode_names_its_patient(read, patients):
    rows = [f"{slide},p,{patient}" for slide, patient in zip(TCGA, patients or "...", strict=True)]
    cohort = read("|".join([f"slide_id,y,{'case_id' if patients else 'other'}", *rows]), TCGA)
    assert cohort.patients_known
    assert list(field(cohort, "patient").values()) == ["TCGA-AA-0001", "TCGA-AA-0001", "TCGA-AA-0002"]


def test_without_patients_each_slide_is_its_own(read):
    cohort = read("slide_id,patient,t,e|a,1,3,1|b,1,3,1", time="t", event="e")
    assert (cohort.patients_known, cohort.level, field(cohort, "patient")) == (False, "slide", {"a": "a", "b": "b"})
    assert "--patient-column (perhaps 'patient')" in cohort.warnings[0]


@pytest.mark.parametrize(
    ("flag", "event", "no_event"),
    [
        ("event", "1", "0.0"),
        ("event", "TRUE", "no"),
        ("event", "Dead", "alive"),
        ("event", "1:DECEASED", "0:LIVING"),
        ("censored", "0.0", "1.0"),
        ("censored", "uncensored", "censored"),
    ],
)
def test_events(read, flag, event, no_event):
    text = f"slide_id,case_id,t,e|a,1,3,{event}|b,1,3,{event}|c,2,4,{no_event}|d,3,5,Not Reported"
    cohort = read(text, time="t", **{flag: "e"})
    assert (field(cohort, "event"), cohort.without_label) == ({"1": True, "2": False}, ("d",))
    assert described(cohort) == "3 slides of 2 patients: 1 events, 1 censored"


def test_a_suggestive_name_warns_but_never_flips_the_flag(read):
    cohort = read("case_id,t,censorship|a,3,1", time="t", event="censorship")
    assert cohort.samples[0].event
    assert "--censored" in cohort.warnings[0]


def test_time_comes_from_the_first_column_with_a_value(read):
    cohort = read("case_id,t,u,e|a,0,9,1|b,'--,8,0|c,,7,1", time="t,u", event="e")
    assert field(cohort, "time") == {"a": 0, "b": 8, "c": 7}
    assert "line 4: an event with no 't'" in cohort.warnings[0]


SURVIVAL = {"time": "t", "event": "e"}


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("slide_id,y|a,p|b,q|a.svs,q", {}, r"slide a has p and q in column 'y' \(lines 2, 4\)"),
        ("slide_id,case_id,y|a,1,p|b,1,q", {"level": "patient"}, "patient 1.*lines 2, 3.*--level slide"),
        ("slide_id,case_id,t,e|a,1,3,1|b,1,4,1", SURVIVAL | {"level": "slide"}, "one survival time"),
        ("slide_id,case_id,y,h|a,1,p,x|b,1,p,z", {"site_column": "h"}, "one site"),
        ("slide_id,case_id,y,f|a,1,p,0|b,1,p,1", {"fold_column": "f", "level": "patient"}, "in one fold"),
        ("slide_id,y,f|a,p,0|b,q,", {"fold_column": "f"}, "column 'f', line 3: no value"),
        ("slide_id,case_id,y|a,1,p|b,,q", {}, "line 3: no patient for b"),
        ("case_id,y|P1,p|P1-2,q", {"slides": ["P1-2-a"]}, "P1 or P1-2"),
        (f"slide_id,case_id,y|{TCGA[0]},TCGA-AA-0002,p", {"slides": TCGA}, "against its barcode"),
        ("slide_id,y|ab,p", {"slides": ["Ab", "AB"]}, "could mean"),
        ("slide_id,y|x,p", {}, "The table has x; the slides are a, b, c"),
        ("slide_id,file,y|x,a.svs,p", {}, "try --slide-column 'file'"),
        ("slide_id,y|a,p", {"patient_column": "case_id"}, "--patient-column.*no column 'case_id'"),
        ("name,y|a,p", {}, "--slide-column"),
        ("slide_id,y|a,1", {"task": "survival"}, "--task takes classification or regression"),
        ("slide_id,y|a,", {}, "has a value in 'y'"),
        ("slide_id,t,e|a,1,1", {"time": "t"}, "exactly one of --event"),
        ("slide_id,t,e|a,1,1", SURVIVAL | {"censored": "e"}, "exactly one of --event"),
        ("slide_id,t,e|a,1,1", SURVIVAL | {"target": "e"}, "one kind of outcome"),
        ("slide_id,t,e|a,1,1|b,1,2", SURVIVAL, "line 3: '2' does not say"),
        ("slide_id,t,e|a,1,0:DECEASED", SURVIVAL, "does not say"),
        ("slide_id,t,e|a,1,1:DECEASED", {"time": "t", "censored": "e"}, "as --event"),
        ("slide_id,t,e|a,-1,1", SURVIVAL, "line 2: a negative time"),
    ],
)
def test_refusals(read, text, settings, message):
    with pytest.raises(UsageError, match=message):
        read(text, **settings)


@pytest.mark.parametrize(
    ("name", "key", "settings", "summary"),
    [
        (
            "cbioportal-paad.txt",
            "PATIENT_ID",
            {"patient_column": "PATIENT_ID", "time": "OS_MONTHS", "event": "OS_STATUS"},
            "185 slides of 185 patients: 100 events",
        ),
        (
            "cbioportal-paad.txt",
            "PATIENT_ID",
            {"patient_column": "PATIENT_ID", "target": "sex"},
            "185 patients: Female",
        ),
        (
            "gdc-lusc.tsv",
            "case_submitter_id",
            {
                "patient_column": "case_submitter_id",
                "time": "days_to_death,days_to_last_follow_up",
                "event": "vital_status",
            },
            "498 patients: 215 events",
        ),
        ("mambamil-blca.csv", "slide_id", {"time": "survival_months", "censored": "censorship"}, "437 slides of 373"),
        ("mambamil-nsclc.csv", "slide_id", {"target": "label"}, "1053 slides of 956 patients"),
        ("pathobench-ccrcc.tsv", "slide_id", {"target": "BAP1_mutation"}, "245 slides of 103 patients"),
        ("sicapv2.xlsx", "slide_id", {"target": "Gleason_primary", "patient_column": "patient_id"}, "155 slides of 95"),
    ],
)
def test_real_tables(data, name, key, settings, summary):
    path = data / "tables" / name
    suffix = "" if key == "slide_id" else "-01Z-00-DX1"
    slides = [cell.removesuffix(".svs") + suffix for cell in read_table(path, [key]).column(key)]
    labels = LabelSettings(file=path, **settings)
    assert summary in described(read_cohort(task_for(labels), labels, slides))
