"""The papers' tables and recipes."""

import os
from pathlib import Path

import pytest
from support import rows, write_bags
from survival_table import survival_table

import wsi_pipeline
from wsi_pipeline.models.training.comparison import plan_comparison
from wsi_pipeline.settings.config import load_settings
from wsi_pipeline.stages.evaluate.paper_table import paper_files

pytestmark = pytest.mark.usefixtures("here", "inline", "uncharted")


def test_each_cohort_is_trained_apart_and_all_are_in_one_table():
    slides = list(write_bags("features", 20))
    Path("labels").mkdir()
    for name, own in (("kirc", slides[:10]), ("luad", slides[10:])):
        lines = [f"p{slide},{slide},0,{5 + 7 * number % 10}" for number, slide in enumerate(own)]
        Path(f"labels/{name}_survival.csv").write_text(
            "\n".join(["case_id,slide_id,censorship,survival_months", *lines])
        )
    markdown = survival_table(Path(), Path("out"), aggregators="linear", folds=2, epochs=1)

    assert [row["case_id"] for row in rows("out/runs/survival-LUAD-linear/predictions.csv")] == [
        f"p{slide}" for slide in slides[10:]
    ]
    (line,) = rows("out/runs/survival/table.csv")
    luad = rows("out/runs/survival-LUAD/comparison.csv")[0]
    assert line["LUAD"] == f"{float(luad['mean']):.4f} ± {float(luad['std']):.4f}"
    assert f"| linear | {line['KIRC']} | {line['LUAD']} |" in markdown
    assert line["KIRC"] in Path("out/runs/survival/report.html").read_text()
    wsi_pipeline.clean(out="out", name="survival", yes=True)
    assert not Path("out/runs").exists() or os.listdir("out/runs") == []


def test_users_text_stays_text_in_the_tables():
    files = paper_files([["model", "A|B & 5%"], ["my_net", "0.5000 ± 0.1000"]])
    assert r"model & A\textbar{}B \& 5\% \\" in files["table.tex"] and r"my\_net & 0.5000 $\pm$" in files["table.tex"]
    assert files["table.md"].startswith(r"| model | A\|B & 5% |")


def test_a_preset_names_its_encoder_and_a_recipe_its_baselines():
    settings = load_settings("deltamil-survival:kirc-uni", None, {})
    assert settings.extract.extractor == ("uni",)
    models = list(plan_comparison(settings))
    assert models[0] == "deltamil" and len(models) == 10
    assert next(iter(plan_comparison(load_settings(["querent", "querent-ablations"], None, {})))) == "full"


def test_querents_ablations_are_refused_on_bags_too_small_to_tell():
    write_bags("bags", 8)
    wsi_pipeline.import_features("bags", "f")
    with pytest.raises(wsi_pipeline.UsageError, match="full attention"):
        wsi_pipeline.compare(config=["querent", "querent-ablations"], labels="bags.csv", target="label", folds=2)
