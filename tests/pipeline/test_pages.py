import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from support import rows

import wsi_pipeline

pytestmark = pytest.mark.usefixtures("inline")
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture
def visit():
    """Open a file in Chromium. No page may raise a dialog or an error, or ask the network for anything."""
    if not (chromium := shutil.which("chromium")):
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        page, trouble = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page(offline=True), []
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("requestfailed", lambda request: trouble.append(request.url))
        yield lambda path: page.goto(Path(path).absolute().as_uri()) and page
    assert not trouble


def test_the_report_works_alone_and_keeps_users_text_as_text(project, tiny, visit):
    Path("slides/s00.svs").rename(f"slides/{HOSTILE}.svs")
    Path("slides/broken.svs").write_text("</table><script>alert(2)</script>")
    labels = Path("labels.csv").read_text().replace("s00", HOSTILE).replace("p00,pale", "p00,dark")
    Path("labels.csv").write_text(labels.replace("dark", "=1+1").replace("pale", r"$\oops$"))
    flags = {"extractor": tiny[1], "weights": tiny[3], "tile_size": 256, "folds": 3, "aggregator": "abmil"}
    (run,) = wsi_pipeline.run("slides", labels="labels.csv", target="label", **flags).runs

    first = rows(run / "predictions.csv")[0]
    assert (first["slide_id"], first["label"]) == (HOSTILE, "'=1+1")
    assert not [cell for row in rows(run / "predictions.csv") for cell in (*row, *row.values()) if cell.startswith("=")]

    page = visit(shutil.copy(run / "report.html", project.parent))
    assert "research use" in page.inner_text("header")
    assert page.locator(".flow b").all_inner_texts() == ["13", "1", "12"]
    assert page.locator("#predictions td").all_inner_texts()[:4:3] == [HOSTILE, "=1+1"]
    assert HOSTILE in page.inner_text("#mistakes") and page.locator("#mistakes img").count()
    assert (
        page.evaluate("[...document.images].filter(image => image.naturalWidth > 100).length")
        == page.locator("img").count()
        >= 8
    )
    for reverse in (False, True):
        page.click("#predictions th:nth-child(6) button")
        column = [float(text) for text in page.locator("#predictions td:nth-child(6)").all_inner_texts()]
        assert column == sorted(column, reverse=reverse) and len(set(column)) > 1
    page.fill("input", "s07")
    assert page.locator("#predictions tbody tr:visible").count() == 1

    page = visit("wsi-out/contact-sheet.html")
    assert page.locator("figure b").all_inner_texts()[:2] == ["broken", HOSTILE]
    page.wait_for_function("() => document.images[0].naturalWidth > 100")
