"""Outcomes, ids and selections, from the tables to a training cohort."""

import itertools
from pathlib import Path

import pytest
from label_tables import described, field, read, read_cohort, said, written

from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import read_table

pytestmark = pytest.mark.usefixtures("here")
SURVIVAL = {"time": "t", "event": "e"}
DIAGNOSTIC, FROZEN, NORMAL = "TCGA-AA-0001-01Z-00-DX1", "TCGA-AA-0001-01A-01-TS1", "TCGA-AA-0001-11A-01-TS1"


def test_ids_stay_text():
    assert field(read("slide_id,y|007,p|7,q", ["7", "007"]), "label") == {"007": "p", "7": "q"}
    assert read("slide_id,y|007,p|7,q|8,q", ["007", "8"]).without_features == ("7",)


def test_ids_that_a_spreadsheet_took_for_numbers_find_their_one_slide():
    assert field(read("slide_id,y|7,p|10.0,q", ["007", "010"]), "label") == {"007": "p", "010": "q"}
    assert field(read("case_id,y|7,p|10.0,q", ["007_a", "007_b", "010_a"]), "patient") == {
        "007_a": "7",
        "007_b": "7",
        "010_a": "10",
    }


def test_ids_match_with_or_without_an_extension():
    text = "slide_id,case_id,y|a.1.svs,1,p|a.2,2,q|dir/b.ome.tif,3,r|C.h5,4,s|1234/21,5,t|x/d.ome.zarr/,6,u"
    cohort = read(text, ["a.1", "a.2", "b", "c.svs", "21", "d"])
    assert field(cohort, "label") == {"a.1": "p", "a.2": "q", "b": "r", "c.svs": "s", "d": "u"}
    assert cohort.without_features == ("1234/21",)


@pytest.mark.parametrize(
    ("text", "slides"),
    [
        ("slide_id,y|a,1|b,0|Total,1", "ab"),
        ("note,slide_id,y|,a,1|,b,0|Total,,1", "ab"),
        ("resection,slide_id,y|Partial,a,1|Total,b,0", "ab"),
        ("resection,slide_id,y|Partial,1,1|Total,2,0", "12"),
        ("slide_id,y|a,1|sum,0", ["a", "sum"]),
    ],
)
def test_a_closing_total_is_dropped_unless_it_is_data(text, slides):
    cohort = read(text, slides)
    assert (list(field(cohort, "label").values()), cohort.without_features) == (["1", "0"], ())


def test_numbers_are_classes_like_any_text():
    assert read("slide_id,y|a,0.0|b,1.0|c,1") == read("slide_id,y|a,0|b,1|c,1")
    assert read("slide_id,y|a,10|b,2|c,-1").classes == ("-1", "2", "10")
    assert read("slide_id,y|a,G10|b,G2").classes == ("G2", "G10")
    assert read("slide_id;y|a;1,5|b;1.50|c;10").classes == ("1.5", "10")


def test_row_order_and_spelling_change_nothing():
    rows = ["a,P1,MSI-H", "b,p1,msi h.", "c,P2,MSS", "a.svs,P1,MSI-H"]
    first, *others = (read("|".join(["slide_id,case_id,y", *order])) for order in itertools.permutations(rows))
    assert all(other == first for other in others)
    assert described(first) == "3 slides of 2 patients: MSI-H (2), MSS (1)"
    assert "'msi h.' as 'MSI-H'" in said(first)


@pytest.mark.parametrize("cell", ["NA", "Unknown", "UNKNOWN", "Not evaluated", "not_done", "ND", "pending", "GX"])
def test_an_unknown_outcome_is_no_class_unless_it_is_named(cell):
    text = f"slide_id,y|a,G1|b,G2|c,{cell}"
    cohort = read(text, "abc")
    assert (cohort.classes, cohort.without_label) == (("G1", "G2"), ("c",))
    assert f"'{cell}' (1 rows) read as no label" in said(cohort)
    assert field(read(text, recode=f"{cell}={cell}"), "label")["c"] == cell


def test_none_and_a_minus_may_be_results():
    cohort = read("slide_id,y|a,None|b,Mild")
    assert cohort.classes == ("Mild", "None") and "--ignore None" in said(cohort)
    assert read("slide_id,y|a,+|b,-").classes == ("+", "-")
    assert read("slide_id,y|a,x|b,-").classes == ("x",)


def test_recoding_renames_merges_and_drops():
    text = "slide_id,y|a,MSI-H|b,msi-l|c,MSS|d,>=50"
    cohort = read(text, recode=["MSI-L=MSS", "MSI-H=MSI", ">=50="])
    assert field(cohort, "label") == {"a": "MSI", "b": "MSS", "c": "MSS"}
    assert field(read("slide_id,y|a,1|b,2", recode=["1=2", "2=1"]), "label") == {"a": "2", "b": "1"}
    events = read("case_id,t,e|a,3,1|b,4,2", **SURVIVAL, recode=["2=event", "1=censored"])
    assert field(events, "event") == {"a": False, "b": True}


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        (["sex=Female"], "bc"),
        (["sex=male", "Sex = female"], "abc"),
        (["sex!=male"], "bcd"),
        (["sex!="], "abc"),
        (["age>50"], "c"),
        (["age >= 50", "age<70.5"], "b"),
        (["age<=50", "sex=female"], "b"),
        (["stage<III"], "ab"),
        (["age<50=yes"], "a"),
    ],
)
def test_where_chooses_rows_and_says_whom_it_left_out(where, kept):
    rows = "a,p,male,40,I,yes|b,q,FEMALE,50.0,Stage IIB,no|c,p,female,71,IV,no|d,q,,NA,X,"
    cohort = read(f"slide_id,y,sex,age,stage,age<50|{rows}", where=where)
    assert "".join(cohort.slides) == kept and not cohort.without_label
    assert cohort.left_out == {f"by --where {', '.join(where)}": tuple(sorted(set("abcd") - set(kept)))}


def test_a_row_that_is_not_selected_gives_nothing():
    cohort = read("slide_id,y,visit,psa|a,p,base,|a,q,after,99|b,q,base,2", where="visit=base", covariates="psa")
    assert field(cohort, "covariates") == {"a": (None,), "b": (2,)}
    assert read("slide_id,y,s|007,p,x|7,q,z|8,q,z", ["007", "8"], where="s=z").slides == ["8"]


def test_ignored_values_are_named():
    cohort = read("slide_id,y|a,p|b,q|c,Equivocal", "abc", ignore="equivocal")
    assert (cohort.left_out, cohort.without_label) == ({"by --ignore Equivocal": ("c",)}, ())


@pytest.mark.parametrize("listed", ["slide_id,note\nb.svs,fold\nC,\n", "b\nc\n", "slide_id\nP2\nstranger\n"])
def test_excluded_slides_and_patients_are_left_out(listed):
    Path("out.csv").write_text(listed)
    cohort = read("slide_id,case_id,y|a,P1,p|b,P2,q|c,P2,q|c,P2,p|d,P3,q", exclude_slides="out.csv")
    assert (cohort.slides, cohort.left_out) == (["a", "d"], {"by --exclude-slides": ("b", "c")})
    assert ("stranger" in said(cohort)) == ("stranger" in listed)


def test_exclusions_that_match_nothing_are_refused_unless_they_stand_in_a_config_file():
    Path("out.csv").write_text("slide_id\nx\n")
    with pytest.raises(UsageError, match="matches no slide"):
        read("slide_id,y|a,p|b,q", exclude_slides="out.csv")
    labels = LabelSettings(file="t.csv", target="y", exclude_slides="out.csv")
    assert read_cohort(labels, "ab", standing=["exclude_slides"]).slides == ["a", "b"]


def test_a_config_files_ignored_value_may_be_another_targets():
    labels = LabelSettings(file=written("slide_id,y,her2|a,p,Equivocal"), target="y", ignore="equivocal")
    assert read_cohort(labels, "a", standing=["ignore"]).slides == ["a"]
    with pytest.raises(UsageError, match="--ignore equivocl"):
        read_cohort(labels.model_copy(update={"ignore": ("equivocl",)}), "a", standing=["ignore"])


def test_a_table_of_patients():
    cohort = read("case_id,y|P1,p|P10,q|P3,q", ["P1_a", "p1-b", "P10", "P100_a"], level="patient")
    assert field(cohort, "slides") == {"P1": ("P1_a", "p1-b"), "P10": ("P10",)}
    assert (cohort.without_features, cohort.without_label) == (("P3",), ("P100_a",))


def test_tables_are_joined_by_slide_and_by_patient():
    slides = "FILENAME,PATIENT|a.h5,7|b.h5,7|c.h5,P2|d.h5,P3"
    clinical = "case_id;y;age|007;p;61,5|p2;q;70|P4;q;50"
    stains = "slide_id,stain|a,HE|b,IHC|c,HE|d,HE"
    for order in itertools.permutations([slides, clinical, stains]):
        cohort = read("||".join(order), where="stain=HE", covariates="age")
        assert [(s.id, s.patient, s.label, s.covariates) for s in cohort.samples] == [
            ("a", "7", "p", (61.5,)),
            ("c", "P2", "q", (70,)),
        ]
        assert (cohort.without_label, cohort.without_features) == (("d",), ("P4",))


def test_tables_of_two_cohorts_follow_one_another():
    text = "slide_id,who,y|a,1,Tumour|b,2,Tumour||image,MRN,y|c,3,tumour|d,4,normal"
    cohort = read(text, patient_column=["who", "MRN"])
    assert described(cohort) == "4 slides of 4 patients: normal (1), Tumour (3)"


@pytest.mark.parametrize(
    ("text", "used"),
    [
        ("case_id,y|TCGA-AA-0001,p", [DIAGNOSTIC]),
        (f"slide_id|{DIAGNOSTIC}|{NORMAL}||case_id,y|TCGA-AA-0001,p", [DIAGNOSTIC]),
        (f"slide_id,y|{DIAGNOSTIC},p|{NORMAL},q", [DIAGNOSTIC, NORMAL]),
        ("case_id,y|TCGA-AA-0001-01,p|TCGA-AA-0001-11,q", [DIAGNOSTIC, NORMAL]),
    ],
)
def test_normal_tissue_is_used_only_with_a_label_of_its_own(text, used):
    cohort = read(text, [DIAGNOSTIC, NORMAL])
    assert cohort.slides == used and set(field(cohort, "patient").values()) == {"TCGA-AA-0001"}
    assert ("1 left out as normal tissue" in said(cohort)) == (NORMAL not in used)


def test_frozen_sections_beside_diagnostic_slides_are_pointed_out():
    assert "1 frozen sections" in said(read("case_id,y|TCGA-AA-0001,p", [DIAGNOSTIC, FROZEN]))
    assert "frozen" not in said(read("case_id,y|TCGA-AA-0001,p", [FROZEN]))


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
def test_events(flag, event, no_event):
    text = f"slide_id,case_id,t,e|a,1,3,{event}|b,1,3,{event}|c,2,4,{no_event}|d,3,5,Not Reported"
    cohort = read(text, time="t", **{flag: "e"})
    assert (field(cohort, "event"), cohort.without_label) == ({"1": True, "2": False}, ("d",))
    assert described(cohort) == "3 slides of 2 patients: 1 events, 1 censored"


@pytest.mark.parametrize(
    ("name", "right"),
    [
        *((name, "censored") for name in ("censorship", "OS_censor", "CNSR", "alive", "event_free", "censor_status")),
        *((name, "event") for name in ("event", "dead", "vital_status", "uncensored", "disease_free_status")),
    ],
)
def test_a_flag_against_the_columns_name_is_refused(name, right):
    text = f"case_id,t,{name}|a,3,1"
    wrong = "event" if right == "censored" else "censored"
    assert read(text, time="t", **{right: name}).samples[0].event == (right == "event")
    with pytest.raises(UsageError, match=f"Give it as --{right}"):
        read(text, time="t", **{wrong: name})
    assert read(text, time="t", **{wrong: name}, recode=f"1={wrong}").samples[0].event == (wrong == "event")


def test_an_event_never_takes_the_time_of_the_last_follow_up():
    text = "case_id,t,u,e|a,0,9,1|b,'--,8,0|c,,7,1"
    cohort = read(text, "abc", time="t,u", event="e")
    assert field(cohort, "time") == {"a": 0, "b": 8}
    assert cohort.left_out == {"for an event with no time in 't'": ("c",)}
    with pytest.raises(UsageError, match="Write --time t,u"):
        read(text, time="u,t", event="e")


def test_gdcs_prefixed_columns_take_the_manuals_flags():
    header = (
        "cases.case_id,cases.submitter_id,demographic.days_to_death,demographic.submitter_id,"
        "demographic.vital_status,diagnoses.days_to_last_follow_up,diagnoses.submitter_id"
    )
    rows = "u1,TCGA-AA-0001,30,d,Dead,10,x|u1,TCGA-AA-0001,30,d,Dead,20,y|u2,TCGA-AA-0002,'--,e,Alive,40.0,z"
    slides = [DIAGNOSTIC, DIAGNOSTIC.replace("0001", "0002")]
    for named in ({}, {"patient_column": "case_submitter_id"}, {"patient_column": "cases.submitter_id"}):
        flags = {"time": "days_to_death,days_to_last_follow_up", "event": "vital_status", **named}
        assert field(read(f"{header}|{rows}", slides, **flags), "time") == {"TCGA-AA-0001": 30, "TCGA-AA-0002": 40}


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("slide_id,y|a,p|b,q|a.svs,q", {}, r"slide a has p and q \(t.csv, column 'y', lines 2, 4\)"),
        ("slide_id,y|a,p||slide_id,y|a,q", {}, "slide a has p and q .t.csv.* and t1.csv"),
        ("slide_id,case_id,y|a,1,p||slide_id,patient|a,2", {}, "slide a has 1 and 2"),
        ("slide_id,case_id,y|a,1,p|b,1,q", {"level": "patient"}, "patient 1.*lines 2, 3.*--level slide"),
        ("slide_id,case_id,t,e|a,1,3,1|b,1,4,1", SURVIVAL | {"level": "slide"}, "one survival time"),
        ("slide_id,case_id,y,h|a,1,p,x|b,1,p,z", {"site_column": "h"}, "one site"),
        ("slide_id,case_id,y,f|a,1,p,0|b,1,p,1", {"fold_column": "f", "level": "patient"}, "in one fold"),
        ("slide_id,y,f|a,p,0|b,q,", {"fold_column": "f"}, "column 'f', line 3: no value"),
        ("case_id,y|P1,p|P1-2,q", {"slides": ["P1-2-a"]}, "P1 or P1-2"),
        ("slide_id,y|ab,p", {"slides": ["Ab", "AB"]}, "could mean"),
        ("slide_id,y|7,p", {"slides": ["07", "007"]}, "could mean"),
        ("slide_id,y|x,p", {}, "The table has x; the slides are a, b, c"),
        ("slide_id,scan,y|x,a.svs,p", {}, "try --slide-column 'scan'"),
        ("slide_id,y|a,p", {"patient_column": "case_id"}, "--patient-column.*no column 'case_id'"),
        ("name,y|a,p", {}, "--slide-column"),
        ("s1,y|s2,q", {"slides": ["s1", "s2"]}, "no header"),
        ("s1,y|s2,q", {"slides": ["s1", "s2"], "slide_column": "s1"}, "no header"),
        ("P1,y|P2,q", {"slides": ["P1_a", "P2_a"], "patient_column": "P1"}, "no header"),
        ("slide_id,y|a,1", {"task": "survival"}, "--task takes classification or regression"),
        ("slide_id,y|a,", {}, "'y': none of the 4 slides has a value"),
        ("slide_id,y|a,p", {"ignore": "pp"}, "--ignore pp: the outcome has no such value. It holds p"),
        ("slide_id,y|a,p", {"recode": "pp=q"}, "--recode pp: the outcome"),
        ("slide_id,y|a,p", {"recode": ["p=q", "P=r"]}, "two new names"),
        ("slide_id,y|a,p", {"where": "y=pp"}, "has 'pp' in 'y'"),
        ("slide_id,y|a,p", {"where": "y!=pp"}, "has 'pp' in 'y'"),
        ("slide_id,y|a,p", {"where": "z=p"}, "no column 'z'"),
        ("slide_id,y|a,p", {"where": "y>p"}, "takes a number"),
        ("slide_id,y|a,1", {"where": "y>1"}, "Every slide is left out"),
        ("slide_id,t,e|a,1,1", {"time": "t"}, "exactly one of --event"),
        ("slide_id,t,e|a,1,1", SURVIVAL | {"censored": "e"}, "exactly one of --event"),
        ("slide_id,t,e|a,1,1", SURVIVAL | {"target": "e"}, "one kind of outcome"),
        ("slide_id,t,e|a,1,1|b,1,2", SURVIVAL, "line 3: '2' does not say"),
        ("slide_id,t,e|a,1,0:DECEASED", SURVIVAL, "does not say"),
        ("slide_id,t,e|a,1,1:DECEASED", {"time": "t", "censored": "e"}, "as --event"),
        ("slide_id,t,e|a,-1,1", SURVIVAL, "line 2: a negative time"),
    ],
)
def test_refusals(text, settings, message):
    with pytest.raises(UsageError, match=message):
        read(text, **settings)


def test_a_message_lists_ten_short_ids_but_three_long_ones():
    assert listing([f"s{number}" for number in range(12)]).endswith("s9 and 2 more")
    assert listing([f"{DIAGNOSTIC}.{number:036}" for number in range(12)]).endswith("02 and 9 more")


GDC = {"patient_column": "case_submitter_id", "time": "days_to_death,days_to_last_follow_up", "event": "vital_status"}
CBIOPORTAL = {"patient_column": "PATIENT_ID", "time": "OS_MONTHS", "event": "OS_STATUS"}
MAMBAMIL = {"time": "survival_months", "censored": "censorship"}


@pytest.mark.parametrize(
    ("name", "key", "settings", "summary"),
    [
        ("tables/cbioportal-paad.txt", "PATIENT_ID", CBIOPORTAL, "185 slides of 185 patients: 100 events"),
        ("tables/cbioportal-paad.txt", "PATIENT_ID", {"target": "sex"}, "185 patients: Female (83), Male (102)"),
        ("tables/gdc-lusc.tsv", "case_submitter_id", GDC, "498 patients: 215 events"),
        ("tables/mambamil-blca.csv", "slide_id", MAMBAMIL, "437 slides of 373"),
        ("tables/mambamil-nsclc.csv", "slide_id", {"target": "label"}, "1053 slides of 956 patients"),
        ("tables/pathobench-ccrcc.tsv", "slide_id", {"target": "BAP1_mutation"}, "245 slides of 103 patients"),
        ("tables/sicapv2.xlsx", "slide_id", {"target": "Gleason_primary"}, "155 slides of 95"),
        ("tcga/labels/brca_subtype.csv", "slide_id", {"target": "label"}, "837 patients: IDC (726), ILC (149)"),
        ("tcga/labels/kirc_survival.csv", "slide_id", MAMBAMIL, "479 slides of 479 patients: 164 events"),
    ],
)
def test_real_tables(data, name, key, settings, summary):
    suffix = "" if key == "slide_id" else "-01Z-00-DX1"
    slides = [cell.removesuffix(".svs") + suffix for cell in read_table(data / name, [key]).column(key)]
    assert summary in described(read_cohort(LabelSettings(file=data / name, **settings), slides))
