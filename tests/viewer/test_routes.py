import io
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from urllib.parse import quote

import numpy as np
import openslide
import pytest
from fixtures import tissue_pixels, write_svs
from hypothesis import given, settings
from hypothesis import strategies as st
from openslide.deepzoom import DeepZoomGenerator
from PIL import Image
from support import corrupt, rows, start, write_bags
from viewing import HOSTILE, TISSUE, ask, serve

import wsi_pipeline
from wsi_pipeline.stages.slides.formats.codecs import shrink
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.reading.deepzoom import DeepZoom
from wsi_pipeline.viewer.server import Address

pytestmark = [pytest.mark.xdist_group("viewer"), pytest.mark.usefixtures("inline", "unreported")]
EVERYTHING = ["/", "/static/main.js", "/api/folder", "/api/cohort", "/slides/s00.dzi", "/slides/s00_files/9/0_0.jpeg"]


def pixels(answer):
    assert answer.status == 200, answer.content
    return np.asarray(Image.open(io.BytesIO(answer.content))).astype(int)


@pytest.mark.parametrize("path", EVERYTHING)
def test_only_a_request_with_the_token_from_our_own_page_is_answered(server, path):
    assert ask(server, path).status == ask(server, path, Host="localhost:9").status == 200
    for headers in (
        {"Authorization": ""},
        {"Authorization": f"token {server.token[:-1]}é"},
        {"Host": "slides.example"},
        {"Host": "localhost.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ):
        answer = ask(server, path, **headers)
        assert answer.status == 403 and len(answer.content) < 100 and "Set-Cookie" not in answer.headers
    cookie = ask(server, f"{path}?token={server.token}", Authorization="").headers["Set-Cookie"]
    assert "HttpOnly" in cookie and "SameSite=Lax" in cookie
    assert ask(server, path, Authorization="", Cookie=cookie.partition(";")[0]).status == 200


def test_without_a_token_other_sites_are_still_refused(study):
    with serve(study / "wsi-out", token=False) as address:
        assert ask(address, "/slides/s00.dzi", Authorization="").status == 200
        assert ask(address, "/api/slides/s00/exclusion", "PUT", {}, Origin="http://slides.example").status == 403
    assert not (study / "wsi-out/review").exists()


def test_nothing_is_served_by_its_path(server, study):
    outside = quote(str(study / "slides/s00"), safe="")
    for path in (
        "/static/../routes.py",
        "/static/..%2Froutes.py",
        "/labels.csv",
        "/runs/deltamil/predictions.csv",
        f"/slides/{outside}.dzi",
        "/slides/..%2Fslides%2Fs00.dzi",
        "/slides/s00.svs.dzi",
        "/slides/s00_files/label/0_0.jpeg",
        "/slides/s00_files/11/0_0.jpeg",
        "/slides/s00_files/10/4_0.jpeg",
        "/api/slides/../preview.jpg",
        "/api/slides/s00/tiles/99.jpg",
        "/api/cohort?run=../runs/deltamil",
    ):
        answer = ask(server, path)
        answer = ask(server, answer.headers["Location"]) if answer.status == 308 else answer
        assert answer.status == 404, path
    assert ask(server, "/api/slides/../exclusion", "PUT", {}).status == 404


def test_no_level_is_the_label_or_the_macro(server, study):
    assert {"label", "macro"} <= set(openslide.OpenSlide(study / "new/far.svs").associated_images)
    paths = [f"/slides/far_files/{level}/0_0.jpeg" for level in range(15)]
    for path in (*paths, "/api/slides/far/preview.jpg", "/api/slides/far/thumbnail.jpg"):
        assert (pixels(ask(server, path))[..., 0] < 50).mean() < 0.02, path


@pytest.mark.parametrize("name", ["far.svs", "offset.scn", f"{HOSTILE}.svs"])
def test_deep_zoom_agrees_with_openslides(server, study, name):
    theirs, slide = DeepZoomGenerator(openslide.OpenSlide(study / "new" / name), 256, 0), name[:-4]
    facts = re.compile(r'(?:Format|Overlap|TileSize|Width|Height|xmlns)="[^"]*"')
    descriptor = ask(server, f"/slides/{quote(slide)}.dzi").content.decode()
    assert set(facts.findall(descriptor)) == set(facts.findall(theirs.get_dzi("jpeg")))
    x, y, _ = TISSUE.get(slide, (800, 600, 0))
    for coarser in range(4):
        level, column, row = theirs.level_count - 1 - coarser, x >> 8 + coarser, y >> 8 + coarser
        ours = pixels(ask(server, f"/slides/{quote(slide)}_files/{level}/{column}_{row}.jpeg"))
        expected = np.asarray(theirs.get_tile(level, (column, row)))
        apart = shrink((ours - expected).astype(np.float32), 4)  # The two resample with different filters.
        assert np.abs(apart).mean() < 3 < expected.std()


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(width=st.integers(1, 40), height=st.integers(1, 40), grow=st.sampled_from([1, 16, 31]))
def test_every_levels_tiles_make_up_a_slide_that_has_no_pyramid(tmp_path_factory, width, height, grow):
    whole = tissue_pixels(1280, 1280)[-height * grow :, -width * grow :]
    zoom = DeepZoom(open_slide(write_svs(tmp_path_factory.mktemp("flat") / "a.svs", whole, compression="zlib")))
    for level in range(zoom.top + 1):
        scale = 2 ** (zoom.top - level)
        down, across = (-(-side // scale) for side in whole.shape[:2])
        grid = [
            [zoom.tile(level, column, row) for column in range(-(-across // 256))] for row in range(-(-down // 256))
        ]
        joined = np.vstack([np.hstack(row) for row in grid])
        assert joined.shape == (down, across, 3) and zoom.tile(level, len(grid[0]), 0) is None
        if min(whole.shape[:2]) >= scale:
            np.testing.assert_allclose(joined[0, 0], whole[:scale, :scale].mean((0, 1)), atol=2)
    assert np.array_equal(joined, whole) and zoom.tile(0, 0, 0).shape == (1, 1, 3)


def test_a_corrupt_stored_tile_is_striped_and_the_rest_is_shown(tmp_path):
    whole = tissue_pixels(1024, 768)
    corrupt(path := write_svs(tmp_path / "a.svs", whole), [6])  # x and y from 240 to 480
    tile = DeepZoom(open_slide(path)).tile(10, 0, 0).astype(int)
    assert set(tile[192:, 192:].ravel()) == {90, 180} and np.abs(tile[:192] - whole[:192, :256]).mean() < 4


def test_every_real_format_zooms_to_its_own_pixels(data):
    names = ["CMU-1-Small-Region.svs", "CMU-1-Small-Region.jpeg.tiff", "OS-2-ndpi.ome.tif"]
    for path in [*(data / "slides" / name for name in names), next((data / "slides/dicom-cmu1").glob("*.dcm"))]:
        zoom = DeepZoom(open_slide(path))
        column, row = zoom.width // 512, zoom.height // 512
        tile = zoom.tile(zoom.top, column, row).astype(int)
        assert np.abs(tile - zoom.slide.read(0, 256 * column, 256 * row, *tile.shape[1::-1])).mean() < 1, path


def test_maps_are_computed_once_and_are_those_that_explain_writes(own):
    for record in Path("wsi-out/runs/deltamil/.derived").glob("evidence-*"):
        record.unlink()
    with serve("wsi-out") as address:
        maps = ask(address, "/api/slides/s05/maps?run=deltamil").json
        (stored,) = Path("wsi-out/runs/deltamil/.derived").glob("evidence-*.npy")
        written = stored.stat().st_ino
        wsi_pipeline.explain("s05", name="deltamil")
        assert ask(address, "/api/slides/s05/maps?run=deltamil").json == maps and stored.stat().st_ino == written
    table = rows("wsi-out/runs/deltamil/attention/s05.csv")
    for name, values in maps["evidence"]:
        assert values == pytest.approx([float(row[f"evidence_{name}"]) for row in table], abs=1e-3)
    assert [name for name, _ in maps["evidence"]] == ["dark", "pale"]


def test_similar_tiles_are_the_nearest_however_the_search_is_cut_up(server, study, monkeypatch):
    monkeypatch.setattr("wsi_pipeline.viewer.similar.STRETCH", 0)
    found = [ask(server, f"/api/slides/s02/tiles/5/similar/{start}?run=deltamil").json for start in range(12)]
    assert [stretch["searched"] for stretch in found] == list(range(1, 13))
    bags = {name: bag.features for name, bag in wsi_pipeline.open_features(study / "wsi-out").items()}
    unit = {name: bag / np.linalg.norm(bag, axis=1, keepdims=True) for name, bag in bags.items()}
    for name, stretch in zip(sorted(bags), found, strict=True):
        cosines = np.sort(unit[name] @ unit["s02"][5])[::-1][name == "s02" :][:3]
        assert [hit["similarity"] for hit in stretch["tiles"]] == pytest.approx(cosines, abs=1e-6)
        assert all((hit["slide"], hit["tile"]) != ("s02", 5) for hit in stretch["tiles"])


def test_slides_that_moved_are_found_by_their_content(own):
    Path("wsi-out/jobs/paths.json").unlink()  # The originals are still where it says.
    Path("slides/s00.svs").rename("slides/renamed.svs")
    shutil.copy("slides/s01.svs", "slides/s00.svs")
    with serve("wsi-out") as address:
        assert "--slides" in ask(address, "/api/slides/s00/layers?run=deltamil").json["problem"]
    with serve("wsi-out", "slides") as address:
        tile = pixels(ask(address, "/slides/s00_files/10/1_1.jpeg?run=deltamil"))
    assert np.abs(tile - tissue_pixels(1024, 768)[256:512, 256:512]).mean() < 6
    wsi_pipeline.explain("s00", name="deltamil", slide_folder="slides")
    assert len(os.listdir("wsi-out/runs/deltamil/top-tiles/s00")) == 8


def test_other_tasks_a_patients_bags_a_comparison_and_a_screen(here):
    write_bags("bags", 20, step=256)
    lines = [f"s{i:02},p{i // 4 * 2 + i % 2},{('low', 'high')[i % 2]},{i % 2 * 10}" for i in range(20)]
    Path("labels.csv").write_text("\n".join(["slide_id,case_id,grade,score", *lines]))
    wsi_pipeline.import_features("bags", "f")
    quick = {"labels": "labels.csv", "folds": 2, "epochs": 1}
    linear = quick | {"aggregator": "linear"}
    wsi_pipeline.train(target="score", task="regression", level="patient", name="value", **linear)
    wsi_pipeline.train(target="grade", task="ordinal", order="low,high", name="grade", **linear)
    wsi_pipeline.train(target=["grade", "score"], name="screen", **linear)
    wsi_pipeline.compare(target="grade", aggregators="mean,linear", **quick)
    with serve("wsi-out") as address:
        runs = {run["name"]: run["comparison"] for run in ask(address, "/api/folder").json["runs"]}
        assert list(runs.values()).count("compare") == 2 and len(runs) == 6
        for name in (*runs, "compare"):
            cohort = ask(address, f"/api/cohort?run={name}").json["slides"]
            assert cohort[0]["prediction"] is not None and cohort[2]["patient"] == "p0"
            maps = ask(address, f"/api/slides/s03/maps?run={name}").json
            assert len(dict(maps["evidence"])[maps["shown"]]) == 6
            assert name != "value" or (maps["shown"], cohort[1]["truth"]) == ("value", 10)


def test_the_command_prints_its_address_and_a_tunnel_and_stops_cleanly(study, server):
    with pytest.raises(wsi_pipeline.UsageError, match="in use"):
        wsi_pipeline.view(port=server.port, out=study / "wsi-out")
    with pytest.raises(wsi_pipeline.UsageError, match="holds no results"):
        wsi_pipeline.view(out=study / "slides")
    job = start("view", "--port", 0, cwd=study, stdout=subprocess.PIPE)
    try:
        port, token = re.fullmatch(r"http://127\.0\.0\.1:(\d+)/\?token=(.{32})\n", job.stdout.readline()).groups()
        assert ask(Address(int(port), token), "/slides/s00.dzi").status == 200
    finally:
        job.send_signal(signal.SIGINT)
    assert f"ssh -N -L {port}:127.0.0.1:{port} " in job.communicate()[1] and job.returncode == 0
