import io
import re
import shutil
from urllib.parse import urlencode
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from support import rows, write_bags
from viewing import HOSTILE, TISSUE, ask, on_screen, serve, visit

import wsi_pipeline
from wsi_pipeline.runner.job import open_job
from wsi_pipeline.settings.config import load_settings

pytestmark = [pytest.mark.xdist_group("viewer"), pytest.mark.usefixtures("inline", "unreported")]


def bounds_of(mask):
    found = np.argwhere(mask)[:, ::-1]
    return [found.min(0), found.max(0) + 1] if len(found) else [[0, 0], [0, 0]]


def test_the_table_searches_sorts_filters_and_keeps_text_as_text(page, server, study):
    visit(page, server)
    expect(page.locator("h1")).to_have_text("12 slides of 12 patients")
    assert "token" not in page.url and "run=deltamil" in page.url
    page.wait_for_function("() => document.querySelector('img.thumbnail')?.naturalWidth > 100")
    table = rows(study / "wsi-out/runs/deltamil/predictions.csv")
    expect(page.locator("td.prediction")).to_have_text([row["prediction"] for row in table])
    by_confidence = sorted(table, key=lambda row: -float(row[f"calibrated_{row['prediction']}"]))
    page.click("th.confidence button")
    page.click("th.confidence button")
    expect(page.locator("td.id")).to_have_text([row["slide_id"] for row in by_confidence])
    page.fill("input[type=search]", "P07")
    expect(page.locator("td.id")).to_have_text(["s07"])
    page.fill("input[type=search]", "nobody")
    page.click("text=Show all slides")

    page.select_option("#run", "new")
    expect(page.locator("h1")).to_have_text("4 slides")
    new = rows(study / "wsi-out/runs/new/predictions.csv")
    wrong = {row["slide_id"] for row in new if row["label"] != row["prediction"]}
    wanted = {
        "Mistakes": wrong - {HOSTILE},  # It is a training slide under another name, and so is not scored.
        "Unfamiliar": {row["slide_id"] for row in new if row["unfamiliar"] == "1"},
        "Warnings": {row["id"] for row in ask(server, "/api/cohort?run=new").json["slides"] if row["warnings"]},
    }
    assert HOSTILE in wrong and "far" in wanted["Unfamiliar"]
    for chip, slides in wanted.items():
        page.click(f".chip:has-text('{chip}')")
        assert set(page.locator("td.id").all_text_contents()) == slides
        assert ("seen in training" in page.inner_text(".filter-help")) == (chip == "Mistakes")
    page.click("td.status >> text=failed")
    expect(page.locator(".message")).to_contain_text("Nothing to show")
    expect(page.locator("aside .notice.bad")).to_contain_text("open")


def test_a_slide_leads_to_its_top_tiles_their_like_and_back(page, server):
    visit(page, server, run="deltamil", slide="s01")
    expect(page.locator(".legend")).to_contain_text("Evidence for")
    expect(page.locator(".scale-bar")).to_contain_text("µm")
    page.wait_for_url(re.compile("at="))
    whole = page.url
    page.click(".strongest button")
    page.wait_for_function("() => document.querySelector('.similar img')?.naturalWidth === 256")
    assert page.locator(".similar a").count() == 18
    zoomed, power = page.url, page.inner_text(".power")
    page.reload()
    expect(page.locator(".similar a")).to_have_count(18)
    assert page.url == zoomed != whole
    page.go_back()
    expect(page.locator(".similar")).to_contain_text("Click a tile")
    expect(page.locator(".power")).not_to_have_text(power)
    page.mouse.click(500, 340)
    other = page.locator(".similar a:not([title^=s01])").first
    name = other.locator("span").first.inner_text()
    other.click()
    expect(page.locator("aside h1")).to_have_text(name)

    visit(page, server, run="new", slide=HOSTILE)
    expect(page.locator("#paging")).to_contain_text("1 of 4")
    page.wait_for_function("() => document.querySelector('.strongest img')?.naturalWidth === 256")
    assert page.inner_text("aside h1") == HOSTILE
    for key, slide in (("ArrowRight", "broken"), ("n", "far")):
        page.keyboard.press(key)
        expect(page.locator("aside h1")).to_have_text(slide)
    expect(page.locator("aside .summary")).to_contain_text("Patient <b>")
    page.click(".siblings a")
    expect(page.locator("aside h1")).to_have_text("offset")


def test_the_focus_layer_takes_the_place_of_the_evidence(page, server):
    visit(page, server, run="deltamil", slide="s01")
    expect(page.locator(".legend")).to_contain_text("Evidence for")
    page.keyboard.press("f")
    expect(page.locator(".legend")).to_contain_text("blurred")
    page.mouse.move(400, 340)
    expect(page.locator(".readout")).to_have_text(re.compile(r"Focus 0\.\d\d"))
    page.click("button:text('Focus')")
    expect(page.locator(".legend")).to_be_hidden()


@pytest.mark.parametrize("moved", [{"at": "300,300,900"}, {"slide": "s02"}])
def test_a_view_that_comes_to_rest_is_not_written_into_the_next_address(page, server, moved):
    state = {"run": "deltamil", "slide": "s01"}
    visit(page, server, **state)
    expect(page.locator(".legend")).to_contain_text("Evidence for")
    page.wait_for_url(re.compile("at="))
    # After Back or Next, the address changes a moment before the page is told. Here it is never told.
    wanted = f"#{urlencode(state | moved)}"
    page.evaluate("hash => history.pushState(null, '', hash)", wanted)
    power = page.inner_text(".power")
    page.keyboard.press("+")
    expect(page.locator(".power")).not_to_have_text(power)
    page.mouse.click(500, 340)
    page.wait_for_timeout(1500)
    assert page.url.endswith(wanted)


@pytest.mark.parametrize("slide", TISSUE)
def test_overlays_sit_on_their_tiles(page, server, slide):
    x, y, side = TISSUE[slide]
    at = (x + side * 0.4, y + side * 0.6, side * 5)
    visit(page, server, run="new", slide=slide, at=",".join(map(str, at)), map="attention")
    expect(page.locator(".legend")).to_contain_text("Where the model looked")
    corners = np.array([on_screen(page, at, x, y), on_screen(page, at, x + side, y + side)])

    def drawn(canvas):
        address = page.locator(canvas).first.evaluate("canvas => canvas.toDataURL()")
        with urlopen(address) as picture:
            return np.asarray(Image.open(io.BytesIO(picture.read())).convert("RGBA"))

    def tissue():
        pixels = drawn(".stage > * > .openseadragon-canvas > canvas:not(.overlay)")
        return bounds_of((pixels[..., 1] < 200) & (pixels[..., 3] > 0))

    np.testing.assert_allclose(bounds_of(drawn(".overlay")[..., 3]), corners, atol=1)
    for _ in range(200):  # until the finest level has come
        if np.allclose(tissue(), corners, atol=1.5):
            break
        page.wait_for_timeout(100)
    np.testing.assert_allclose(tissue(), corners, atol=1.5)
    page.keyboard.press("a")
    page.keyboard.press("t")
    np.testing.assert_allclose(bounds_of(drawn(".overlay")[..., 3]), corners, atol=16)  # The outline is coarser.


def test_before_any_training_it_follows_a_job_and_does_without_the_file(page, own):
    with open_job(load_settings([], None, {"out": "early"}), "segment"), serve("early") as address:
        visit(page, address)
        expect(page.locator(".message")).to_contain_text("No slides yet")
        wsi_pipeline.segment(["slides/s00.svs", "new/broken.svs"], out="early")
        expect(page.locator(".jobs")).to_contain_text("Slides: 2 of 2, 1 failed")
        expect(page.locator("td.status")).to_have_text(["failed", "tissue found"])
        shutil.copy("slides/s01.svs", "slides/s00.svs")
        page.click("text=s00")
        expect(page.locator(".notices")).to_contain_text(re.compile("stored preview.*moved or changed.*--slides"))
        expect(page.locator(".layers [aria-pressed=true]")).to_have_text(["Tissue"])
        page.goto("about:blank")


def test_imported_bags_with_and_without_positions(page, here):
    write_bags("placed", 6, step=256)
    write_bags("bare", 6, prefix="t")
    for name, outcome in (("placed", {"time": "months", "event": "event"}), ("bare", {"target": "label"})):
        wsi_pipeline.import_features(name, name)
        wsi_pipeline.train(features=name, labels=f"{name}.csv", aggregator="linear", folds=2, name=name, **outcome)
    with serve("wsi-out") as address:
        visit(page, address, run="placed", slide="s01")
        expect(page.locator(".legend")).to_contain_text("Evidence for risk")
        expect(page.locator(".verdict")).to_contain_text("event at 21")
        expect(page.locator(".notices")).to_contain_text("imported")
        page.click(".strongest button")
        expect(page.locator(".similar .no-picture")).to_have_count(18)
        visit(page, address, run="bare", slide="t01")
        expect(page.locator(".message")).to_contain_text("no tile positions")
        expect(page.locator(".strongest")).to_contain_text("Strongest for b")
        visit(page, address, run="")
        expect(page.locator("h1")).to_have_text("12 slides")
    expect(page.locator("#trouble")).to_contain_text("The viewer has stopped")
    page.goto("about:blank")
    page.trouble[:] = [line for line in page.trouble if "ERR_CONNECTION" not in line]
