"""The review: its files, its panel with real keys and mouse, and `--review`."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from playwright.sync_api import expect
from support import rows, wait_for, write_bags
from viewing import HOSTILE, TISSUE, ask, on_screen, serve, visit

import wsi_pipeline
from wsi_pipeline.cli.commands import app
from wsi_pipeline.models.runs import open_run
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.tile.regions.reading import read_region_file

pytestmark = [pytest.mark.xdist_group("viewer"), pytest.mark.usefixtures("inline", "unreported")]
TABLE = Path("wsi-out/review/excluded.csv")
WHOLE_SLIDE = (512, 384, 1400)
THIN_BAND = [(40, 370), (980, 370), (980, 390), (40, 390)]  # along the middle row of 256-pixel tiles


def box(x, y, width, height):
    return {"outline": [[x, y], [x + width, y], [x + width, y + height], [x, y + height]]}


def drag(page, at, corners, button="Draw a region"):
    page.click(f"text={button}")
    stage = page.locator(".stage").bounding_box()
    first, *rest = (np.add(on_screen(page, at, *corner), [stage["x"], stage["y"]]) for corner in corners)
    page.mouse.move(*first)
    page.mouse.down()
    for corner in rest:
        page.mouse.move(*corner, steps=3)
    page.mouse.up()


def bag_coords(run, slide):
    return open_run(OutputFolder(Path("wsi-out").absolute()), run).bags.coords(slide).tolist()


def test_a_note_and_a_thin_band_survive_a_restart_and_the_next_run_lacks_them(page, own, training_flags):
    note = f'=1+1, "{HOSTILE}"; pen at the edge'  # N, P, E, A, T, G and H are also the page's keys.
    results = {path: path.read_bytes() for path in Path("wsi-out").glob("[ftr]*/*/*.*") if path.is_file()}
    with serve("wsi-out") as address:
        visit(page, address, run="deltamil", slide="s03", at=",".join(map(str, WHOLE_SLIDE)))
        page.click("text=Exclude this slide")
        page.keyboard.type(note + "x")
        page.keyboard.press("Backspace")
        page.click("text=Next")
        expect(page.locator("aside h1")).to_have_text("s04")
        visit(page, address, run="deltamil", slide="s04", at=",".join(map(str, WHOLE_SLIDE)))
        drag(page, WHOLE_SLIDE, THIN_BAND)
        expect(page.locator(".regions li")).to_contain_text(["Region 14 tiles"])
        expect(page.locator(".regions .removed")).to_contain_text("4 of 12 tiles")
        page.goto("about:blank")
    assert all(path.read_bytes() == content for path, content in results.items())

    with serve("wsi-out") as address:
        visit(page, address, run="deltamil", only="reviewed")
        expect(page.locator("td.warnings")).to_contain_text([f"excluded{note}", "region excluded"])
        flag, command, _ = page.locator(".apply code").all_inner_texts()
        page.goto("about:blank")
        assert not app([command, "slides", *training_flags, "--aggregator", "linear", flag], standalone_mode=False)
        assert "s03" not in [row["slide_id"] for row in rows("wsi-out/runs/linear/predictions.csv")]
        assert bag_coords("linear", "s04") == [xy for xy in bag_coords("deltamil", "s04") if xy[1] != 256]

        # The new run's page shows only the tiles that its model saw, and still those that the region removes.
        table = {row["id"]: row for row in ask(address, "/api/cohort?run=linear").json["slides"]}
        assert (table["s04"]["tiles"], table["s03"]["progress"]) == (8, "left out by the review")
        corners = ask(address, "/api/slides/s04/layers?run=linear").json["tiles"]["corners"]
        assert len(ask(address, "/api/slides/s04/maps?run=linear").json["attention"]) == len(corners) / 2 == 8
        assert ask(address, "/api/slides/s04/regions?run=linear").json["regions"][0]["tiles"] == 4


def test_regions_keep_their_numbers_in_a_second_tab_and_a_removal_is_undone(page, own):
    x, y, side = TISSUE["offset"]
    file = Path("wsi-out/review/regions/offset.geojson")
    with serve("wsi-out") as address:
        path = "/api/slides/offset/regions"
        added = [ask(address, f"{path}?run=new", "POST", box(x + 150 * i, y + 50, 50, 50)).json for i in range(3)]
        visit(page, address, run="new", slide="offset")
        names = page.locator(".regions li .plain")
        expect(names).to_have_text(["Region 1", "Region 2", "Region 3"])
        for _ in ("another tab", "a stale page"):
            assert ask(address, f"{path}/{added[0]['id']}?run=new", "DELETE").status == 200
        page.click("text=Remove region 2")
        expect(names).to_have_text(["Region 3"])
        assert read_region_file(file, (4000, 2000)).equals(shapely.box(x + 300, y + 50, x + 350, y + 100))
        page.click("text=Remove region 3")
        wait_for(lambda: not file.exists())
        page.click("text=Undo removing region 3")
        page.keyboard.press("Control+z")
        expect(names).to_have_text(["Region 2", "Region 3"])
        drag(page, (x, y, side), [(x - 60, y - 60), (x, y - 60), (x, y)])
        page.click("text=Undo drawing region 4")
        expect(names).to_have_count(2)
        page.goto("about:blank")


def test_a_save_that_fails_is_still_shown_after_next_and_can_be_repeated(page, own):
    Path("wsi-out/review").write_text("a file, where the folder should be")
    with serve("wsi-out") as address:
        visit(page, address, run="deltamil", slide="s01")
        page.click("text=Exclude this slide")
        page.keyboard.type("blurred")
        page.click("text=Next")
        expect(page.locator("aside h1")).to_have_text("s02")
        expect(page.locator("#unsaved")).to_contain_text(re.compile("Not saved: excluding s01.*blurred"))
        Path("wsi-out/review").unlink()
        page.click("text=Try again")
        expect(page.locator("#unsaved")).to_be_empty()
        page.goto("about:blank")
    assert rows(TABLE) == [{"slide_id": "s01", "note": "blurred"}]
    page.trouble[:] = [line for line in page.trouble if "409" not in line]


def test_a_copied_link_opens_the_same_view_from_another_sites_page(page, server):
    visit(page, server, run="deltamil", slide="s01")
    expect(page.locator(".legend")).to_contain_text("Evidence for")
    for key in "+ag":
        page.keyboard.press(key)
    page.click("text=Copy link")
    expect(page.locator("#link")).to_contain_text("Copied")
    link = page.evaluate("navigator.clipboard.readText()")

    with page.context.browser.new_context(viewport=page.viewport_size) as colleagues_browser:
        theirs = colleagues_browser.new_page()
        theirs.route("http://chat.localhost/", lambda route: route.fulfill(content_type="text/html", body="<a>see</a>"))
        theirs.goto("http://chat.localhost/")
        theirs.locator("a").evaluate("(anchor, link) => { anchor.href = link; }", link)
        for arrive in (lambda: theirs.click("a"), theirs.reload):
            arrive()
            expect(theirs.locator(".layers [aria-pressed=true]")).to_have_text(["Attention", "Tiles"])
            assert theirs.inner_text("aside h1") == "s01"
            assert theirs.inner_text(".power") == page.inner_text(".power")


def test_a_bad_request_is_refused_and_a_table_edited_by_hand_is_kept(own):
    TABLE.parent.mkdir()
    TABLE.write_text("Slide ID;Note;who\ns01;blurred;AB\n")
    with serve("wsi-out") as address:
        refusals = {400: [[[0, 0], [1, 1]], [[0, 0], [1, 1], ["nan", 2]]], 409: [[[0, 0]] * 4]}
        refusals[409].append(box(5000, 5000, 90, 90)["outline"])  # off the slide
        for status, outlines in refusals.items():
            for outline in outlines:
                assert ask(address, "/api/slides/s00/regions", "POST", {"outline": outline}).status == status
        assert ask(address, "/api/slides/s00/regions", "PUT", {"geometry": None}).status == 409
        for note in ("-\nfolded", "a;b;c\td", "NA", "Total, or nearly"):
            assert ask(address, "/api/slides/s02/exclusion", "PUT", {"note": note}).status == 200
            assert ask(address, "/api/review").json["excluded"] == [["s01", "blurred"], ["s02", note]]
        assert rows(TABLE)[0] == {"slide_id": "s01", "note": "blurred", "who": "AB"}
        for slide in ("s01", "s02"):
            assert ask(address, f"/api/slides/{slide}/exclusion", "DELETE").status == 200
        assert ask(address, "/api/review").json == {"excluded": [], "regions": []}


def test_regions_with_no_names_open_whole_and_a_damaged_file_is_never_overwritten(own):
    """The last release stored the union of the regions, piece by piece, so a piece may have a hole."""
    pieces = [shapely.box(0, 0, 1024, 768).difference(shapely.box(250, 250, 520, 520)), shapely.box(300, 300, 340, 340)]
    properties = {"objectType": "annotation", "classification": {"name": "Ignore*", "color": [180, 180, 180]}}
    features = [{"type": "Feature", "geometry": piece.__geo_interface__, "properties": properties} for piece in pieces]
    file = Path("wsi-out/review/regions/s00.geojson")
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps({"type": "FeatureCollection", "format_version": 1, "features": features}))
    with serve("wsi-out") as address:
        path = "/api/slides/s00/regions"
        before = ask(address, path).json
        assert [(region["number"], region["tiles"]) for region in before["regions"]] == [(1, 11), (2, 1)]
        removed = ask(address, f"{path}/{before['regions'][0]['id']}", "DELETE").json["feature"]
        assert ask(address, path).json["regions"] == before["regions"][1:]
        ask(address, path, "PUT", removed)
        assert ask(address, path).json == before

        file.write_text(cut_short := file.read_text()[:-9])
        assert "s00.geojson" in ask(address, path, "POST", box(0, 0, 90, 90)).json["error"]
        assert file.read_text() == cut_short


def test_train_applies_the_review_from_any_folder_with_no_slide_and_after_its_last_region_is_gone(here, monkeypatch):
    write_bags("bags", 8, step=256)
    wsi_pipeline.import_features("bags", "f")
    flags = {"labels": Path("bags.csv").absolute(), "target": "label", "aggregator": "linear", "folds": 2}
    with pytest.raises(wsi_pipeline.UsageError, match="has no review"):
        wsi_pipeline.train(review=True, **flags)
    Path("also.csv").write_text("slide_id\ns07\n")
    with serve("wsi-out") as address:
        ask(address, "/api/slides/s00/exclusion", "PUT", {})
        region = ask(address, "/api/slides/s01/regions", "POST", box(300, 50, 300, 20)).json
        shutil.rmtree("bags")
        with monkeypatch.context() as elsewhere:
            elsewhere.chdir("wsi-out/jobs")
            wsi_pipeline.train(out="..", review=True, exclude_slides="../../also.csv", name="both", **flags)
        ask(address, f"/api/slides/s01/regions/{region['id']}", "DELETE")
    wsi_pipeline.train(review=True, name="whole", **flags)
    assert [row["slide_id"] for row in rows("wsi-out/runs/both/predictions.csv")] == [f"s0{i}" for i in range(1, 7)]
    assert [x for x, _ in bag_coords("both", "s01")] == [0, 768, 1024, 1280]
    assert len(bag_coords("whole", "s01")) == 6 and len(rows("wsi-out/runs/whole/predictions.csv")) == 7


def test_an_example_that_is_drawn_teaches_select_and_shows_as_a_layer_beside_the_patterns(page, own):
    wsi_pipeline.explore(patterns=2)
    with serve("wsi-out") as address:
        visit(page, address, run="deltamil", slide="s03", map="none", at=",".join(map(str, WHOLE_SLIDE)))
        page.fill(".chips.example input", "middle")
        page.keyboard.press("Enter")
        drag(page, WHOLE_SLIDE, [(270, 270), (1000, 270), (1000, 500), (270, 500)], button="Draw an example of")
        expect(page.locator(".examples li")).to_contain_text("middle 1")
        page.keyboard.press("c")
        expect(page.locator(".categories")).to_have_text("Pattern 1Pattern 2")
        assert not Path("wsi-out/review/regions").exists()
        page.goto("about:blank")

        (run,) = wsi_pipeline.select(name="middle").runs
        layers = ask(address, "/api/slides/s03/layers?run=deltamil").json["tile_layers"]
    (selected,) = [layer["values"] for layer in layers if layer["title"] == "middle"]
    assert sum(selected) == int(rows(run / "selection.csv")[3]["selected_tiles"]) >= 3
    wsi_pipeline.forget("s03", yes=True)
    assert not list(Path("wsi-out/review/examples").iterdir())
