"""The cohort's table, the jobs above it, and the report beside it, in a window of 1024 pixels."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect
from support import InlineEngine, write_bag
from viewing import ask, serve, visit

import wsi_pipeline
from wsi_pipeline.runner.console import ProgressDisplay
from wsi_pipeline.runner.job import open_job
from wsi_pipeline.runner.workers.choice import Engines
from wsi_pipeline.settings.config import load_settings

pytestmark = [pytest.mark.xdist_group("viewer"), pytest.mark.usefixtures("inline")]
SLIDES = [f"TCGA-A1-A{i:03}-01Z-00-DX1.B34C267B-CAAA-4AB6-AD5C-276C26F997{i:02}" for i in range(24)]
NO_CHARTS = {"estimates": [], "charts": [], "learning": [], "maps": []}
IS_CUT = "element => element.scrollWidth > element.clientWidth + 1 || element.scrollHeight > element.clientHeight + 1"


@pytest.fixture(scope="module")
def tcga_folder(once):
    """Linear runs of three tasks on bags with TCGA's ids. Odd slides have a lesion; two labels are the wrong way."""

    def fill(folder):
        rng = np.random.default_rng(0)
        lines = ["slide_id,label,size,days,dead"]
        for i, slide in enumerate(SLIDES):
            features = rng.normal(size=(4 if i == 4 else 100, 8)).astype(np.float32)
            features[:10, :4] += 4 * (i % 2)
            write_bag(folder / f"bags/{slide}.h5", features, step=256)
            is_tumour = (i % 2 == 1) != (i < 2)
            days = 5 + 7 * i if is_tumour else 900 + 50 * i
            lines.append(f"{slide},{'tumour' if is_tumour else 'normal'},{10 * is_tumour},{days},{int(i % 5 < 4)}")
        (folder / "labels.csv").write_text("\n".join(lines))
        outcomes = {
            "class": {"target": "label"},
            "value": {"target": "size", "task": "regression"},
            "survival": {"time": "days", "event": "dead"},
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Engines, "started", lambda _: InlineEngine())
            patch.setattr("wsi_pipeline.reports.pages.report.run_charts", lambda run: NO_CHARTS)
            patch.chdir(folder)
            wsi_pipeline.import_features("bags", "f")
            for name, outcome in outcomes.items():
                wsi_pipeline.train(labels="labels.csv", aggregator="linear", folds=3, name=name, **outcome)

    return once("tcga-ids", fill) / "wsi-out"


@pytest.fixture(scope="module")
def tcga(tcga_folder):
    with serve(tcga_folder) as address:
        yield address


def test_ids_warnings_and_the_prediction_stay_in_sight(page, tcga, server):
    visit(page, tcga, run="class")
    expect(page.locator("td.id").first).to_have_text(SLIDES[0])
    assert not page.locator("td .name").first.evaluate(IS_CUT)
    warning = page.locator("td.warnings div", has_text="far less tissue")
    assert warning.bounding_box()["width"] > 150 and not warning.evaluate(IS_CUT)

    visit(page, server, run="new")  # It has every column.
    expect(page.locator("th")).to_have_count(9)
    assert page.locator("th.warnings").bounding_box()["width"] > 150
    assert page.locator(".scroller").evaluate("table => table.scrollWidth <= table.clientWidth")

    visit(page, server, run="deltamil", slide="s01", tile=3)
    page.locator(".similar a").nth(17).scroll_into_view_if_needed()
    expect(page.locator(".review")).not_to_be_in_viewport()
    for always in ("aside h1", ".verdict"):
        expect(page.locator(always)).to_be_in_viewport(ratio=1)


def test_times_sort_as_numbers_and_a_search_finds_whatever_is_on_screen(page, tcga):
    visit(page, tcga, run="survival", sort="truth")
    expect(page.locator("h1")).to_have_text("24 slides of 24 patients")
    days = [int(text.split()[-1]) for text in page.locator("td.truth").all_inner_texts()]
    assert days == sorted(days) and days[0] < 10 and days[-1] > 1000

    visit(page, tcga, run="survival", only="mistakes")
    expect(page.locator(".flag.mistake").first).to_be_visible()
    slide = page.locator("td.id").first.text_content()
    words = " ".join(page.locator(".slide-row").first.locator("td:not(.id)").all_inner_texts()).split()
    assert {"mistake", "risk", "100"} <= set(words)
    page.click("text=All")
    page.click("input[type=search]")
    page.keyboard.type(" ".join(words))
    expect(page.locator("td.id")).to_have_text([slide])


def test_a_filter_or_an_order_from_another_run_hides_no_slide(page, server):
    visit(page, server, run="new", only="mistakes", sort="-confidence")
    expect(page.locator(".chip[aria-pressed=true]")).to_contain_text("Mistakes")
    page.select_option("#run", "")
    expect(page.locator(".chip[aria-pressed=true]")).to_contain_text("All")
    expect(page.locator("th[aria-sort=ascending]")).to_have_text("Slide")
    slides = ask(server, "/api/cohort").json["slides"]
    expect(page.locator("h1")).to_have_text(f"{len(slides)} slides")
    assert page.locator(".slide-row").count() >= 4


def test_predicted_slides_have_their_area_and_their_patient(server):
    alone = {row["id"]: row for row in ask(server, "/api/cohort?run=").json["slides"]}
    predicted = [row for row in ask(server, "/api/cohort?run=new").json["slides"] if "prediction" in row]
    assert len(predicted) == 3
    assert all(row["area"] == alone[row["id"]]["area"] > 0 and row["patient"] for row in predicted)


@pytest.mark.parametrize(("run", "target"), [("class", "label.*tumour"), ("value", "size"), ("survival", "dead")])
def test_the_report_and_the_table_name_the_target_and_the_same_mistakes(page, tcga, tcga_folder, run, target):
    visit(page, tcga, run=run, only="mistakes")
    expect(page.locator(".target")).to_contain_text(re.compile(target))
    in_the_table = {slide[:12] for slide in page.locator("td.id").all_text_contents()}
    rule = page.inner_text(".filter-help")

    page.goto("about:blank")
    page.set_content((tcga_folder / f"runs/{run}/report.html").read_text())
    assert re.search(target, page.inner_text("#target"))
    shaded = {name[:12] for name in page.locator("#predictions tr.mistake td:first-child").all_text_contents()}
    pictured = {name[:12] for name in page.locator("#mistakes b").all_text_contents()}
    assert shaded == in_the_table >= pictured and SLIDES[0][:12] in shaded and len(shaded) < 10
    assert len(rule) > 30 and rule in page.inner_text("body")


def test_with_linear_only_slides_with_a_lesion_reach_the_deepest_colour(tcga):
    maps = [ask(tcga, f"/api/slides/{slide}/maps?run=class").json for slide in SLIDES]
    (strong,) = {answer["strong"] for answer in maps}
    peaks = np.array([max(dict(answer["evidence"])[answer["shown"]]) for answer in maps]) / strong
    assert peaks[::2].max() < 0.75 and peaks[1::2].max() > 0.75


def test_progress_is_each_jobs_own_and_its_end_is_told(page, own, unreported, tiny):
    settings = load_settings([], None, {})
    with serve("wsi-out") as address:
        wsi_pipeline.extract(["slides/s00.svs", "slides/s01.svs"], tile_size=256, extractor=tiny[1], weights=tiny[3])
        wsi_pipeline.train(labels="labels.csv", target="label", aggregator="linear", folds=2)
        jobs = page.locator(".jobs > p")
        with pytest.raises(KeyboardInterrupt), open_job(settings, "compare"), ProgressDisplay("Folds", 5):
            visit(page, address, run="")
            told = ["compare has been running.*Folds: 0 of 5", "train finished.*Folds: 2 of 2", "Slides: 2 of 2$"]
            expect(jobs).to_have_text([re.compile(text) for text in told])
            raise KeyboardInterrupt
        expect(jobs.first).to_contain_text(re.compile("compare was stopped.*interrupted"))
        page.goto("about:blank")
