from pathlib import Path

import pytest
from label_tables import read_cohort

from wsi_pipeline.stages.cohort.covariates import describe_covariates
from wsi_pipeline.stages.cohort.grades import evident_order
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError

pytestmark = pytest.mark.usefixtures("here")


def read(cells, **flags):
    lines = [f"s{row:02};p{row};{'ab'[row % 2]};{cell}" for row, cell in enumerate(cells)]
    Path("t.csv").write_text("\n".join(["slide_id;case_id;label;X", *lines]))
    labels = LabelSettings(**{"file": "t.csv", "target": "label", "covariates": "x"} | flags)
    return read_cohort(labels, [f"s{row:02}" for row in range(len(cells))])


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        ("Stage IIB|stage iv|Stage X|[Not Available]||Stage IA1", "step", [2, 4, None, None, None, 1]),
        ("G1|GX|g3|Grade 2|Unknown|4", "step", [1, None, 3, 2, None, 4]),
        ("pT1a|pT3|TX|T4b", "step", [1, 3, None, 4]),
        ("61,5|NA|70|48,25", "number", [61.5, None, 70, 48.25]),
        ("MALE|male|Female|MALE|--|Female", "category", ["MALE", "MALE", "Female", "MALE", None, "Female"]),
        ("05|05|44|44", "category", ["05", "05", "44", "44"]),
        ("None|X|None|X", "category", ["None", "X", "None", "X"]),
    ],
)
def test_spellings(cells, kind, values):
    cohort = read(cells.split("|"))
    assert (cohort.covariates[0].kind, [sample.covariates[0] for sample in cohort.samples]) == (kind, values)
    assert f"{values.count(None)} missing" in describe_covariates(cohort)[0]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("61|62|63|64|>89", "line 6: '>89' is not a number"),
        ("a|b|c|d|e|f", "6 different values"),
        ("|NA", "no labelled slide"),
    ],
)
def test_a_column_that_is_neither_is_refused(cells, message):
    with pytest.raises(UsageError, match=message):
        read(cells.split("|"))


def test_numbers_may_be_declared_categories():
    assert read(["1", "2.0", "1", "2"], covariates="x:category").covariates[0].levels == ("1", "2")


@pytest.mark.parametrize(
    "order",
    [
        "G1|G2|G3",
        "Stage I|Stage IIA|Stage IIB|Stage IV",
        "0|1+|2+|3+",
        "6|7|10",
        "Low|intermediate|HIGH",
        "score 2|score 10",
    ],
)
def test_an_evident_order(order):
    assert evident_order(sorted(order.split("|"))) == order.split("|")


def test_an_order_that_is_not_evident_must_be_given():
    assert evident_order(["low", "mild", "high"]) is evident_order(["3+4", "4+3"]) is None
    with pytest.raises(UsageError, match="not evident"):
        read(["1", "2"], task="ordinal")
    assert read(["1", "2"], task="ordinal", order="B,a").classes == ("b", "a")
