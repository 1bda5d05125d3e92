"""The page for one case: what it says, that it prints on one sheet, and the viewer's link to it."""

import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect
from support import rows, write_bag, write_bags
from viewing import HOSTILE, serve, visit

import wsi_pipeline
from wsi_pipeline.reports.case_page import case_file

pytestmark = [pytest.mark.xdist_group("viewer"), pytest.mark.usefixtures("inline", "unreported")]


def sheets(page):
    return {len(re.findall(rb"/Type\s*/Page\b", page.pdf(format=paper))) for paper in ("A4", "Letter")}


def test_a_new_slides_page_has_its_row_its_warnings_and_its_tiles_and_the_viewer_links_to_it(own, page):
    wsi_pipeline.explain([HOSTILE], name="new", slide_folder="new")
    run = Path("wsi-out/runs/new")
    (row,) = (row for row in rows(run / "predictions.csv") if row["slide_id"] == HOSTILE)
    page.set_content((run / "cases" / case_file(HOSTILE)).read_text())
    expect(page.locator("h1")).to_have_text(HOSTILE)
    expect(page.locator(".verdict")).to_have_text(row["prediction"])
    chance = page.locator(".bar span").first.evaluate("bar => parseFloat(bar.style.width)")
    assert chance == pytest.approx(100 * float(row[f"calibrated_{row['prediction']}"]), abs=0.1)
    expect(page.locator("#warnings")).to_contain_text("has seen this patient")
    expect(page.locator("#model")).to_contain_text("deltamil/model")
    expect(page.locator("header")).to_contain_text("For research use only")
    shown = page.locator("h2").first.inner_text().removeprefix("Evidence for ")
    evidence = [float(tile[f"evidence_{shown}"]) for tile in rows(run / f"attention/{HOSTILE}.csv")]
    listed = [float(text.split()[1]) for text in page.locator("#strongest figcaption").all_inner_texts()]
    assert max(map(abs, listed)) == pytest.approx(max(map(abs, evidence)), rel=0.01)
    assert page.locator("#strongest img").count() == len(listed)
    assert sheets(page) == {1}
    words = page.locator("body").inner_text()

    with serve("wsi-out", "new") as address:
        visit(page, address, run="new", slide=HOSTILE)
        with page.expect_popup() as opened:
            page.get_by_role("link", name="Case page").click()
        assert opened.value.locator("body").inner_text() == words
        opened.value.close()
        page.goto("about:blank")


def test_an_unfamiliar_patient_of_many_slides_fits_on_a_sheet_that_names_nobody_else(here, page):
    write_bags("bags", 16, step=256)
    wsi_pipeline.import_features("bags", "f", encoder="e")
    flags = {"time": "months", "event": "event", "aggregator": "linear", "folds": 2}
    wsi_pipeline.train(labels="bags.csv", **flags)
    for number in range(9):
        write_bag(f"new/n{number}.h5", np.random.default_rng(number).normal(9, 4, (6, 32)).astype(np.float32), 256)
    lines = [f"n{number},../12/b" for number in range(8)]
    Path("new.csv").write_text("\n".join(["slide_id,case_id", *lines, "n8,somebody", "absent,nobody"]))
    wsi_pipeline.import_features("new", "g", encoder="e")
    wsi_pipeline.predict(model="wsi-out/runs/linear/model", features="g", labels="new.csv", name="new")
    wsi_pipeline.explain(["n0"], name="new")

    (file,) = Path("wsi-out/runs/new/cases").iterdir()
    page.set_content(file.read_text())
    expect(page.locator("h1")).to_have_text("../12/b")
    expect(page.locator("#warnings")).to_contain_text("Unfamiliar")
    expect(page.locator("#prediction")).to_contain_text("chance of no event")
    assert not re.search("somebody|nobody|absent|n8", page.locator("body").inner_text())
    assert sheets(page) == {1}
