"""Slides behind a web server and an S3 server, both on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from email.utils import formatdate
from pathlib import Path

import numpy as np
import pytest
from fixtures import tissue_pixels, write_svs
from hypothesis import given, settings
from hypothesis import strategies as st
from loopback import s3_server, web_server
from PIL import Image
from slide_files import whole, write_dicom, write_ome, write_zarr
from support import cli, stores, wait_for

import wsi_pipeline
from wsi_pipeline.features.identity import fingerprint
from wsi_pipeline.features.sources import find_slides
from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.find.sampling import companions
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.reading.readers import ReaderPool
from wsi_pipeline.stages.slides.remote import requests as remote
from wsi_pipeline.stages.slides.remote import retrying, scratch
from wsi_pipeline.stages.slides.remote.location import locate
from wsi_pipeline.stages.slides.remote.redaction import without_secrets
from wsi_pipeline.stages.slides.slide import DamagedPixels

SECRET = "hunter2"
SIGNATURE = f"Expires=1&Signature=a%2F{SECRET}%3D"
PIXELS = tissue_pixels(600, 520)
IDS = ["a b", "dicom", "scenes", "sharded", "z", "zpicture"]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("lab") / "slides").mkdir()
    write_svs(folder / "deep/a b.svs", PIXELS)
    write_ome(folder / "scenes.ome.tif", (PIXELS, "1", 0.5), (PIXELS[::-1], "2", 0.5))
    write_dicom(folder / "dicom/1.dcm", PIXELS)
    write_dicom(folder / "dicom/0.dcm", PIXELS[:99], kind="LABEL")
    write_zarr(folder / "z.ome.zarr", PIXELS[:200, :300], axes="yxc")
    write_zarr(folder / "sharded.zarr", PIXELS[:200, :300], "0.5", "cyx", shards=(3, 512, 512))
    Image.fromarray(PIXELS).save(folder / "zpicture.tif", "PNG", dpi=(50_800, 50_800))  # It must be copied to be read.
    (folder / "list.csv").write_text("path,mpp\ndeep/a b.svs,0.25\n../slides/dicom,\n")
    return folder.parent


@pytest.fixture(scope="module")
def bucket(lab, finished):
    shutil.copytree(finished / "slides", lab / "cohort")
    with s3_server(lab, SECRET) as (line, environment), pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield line


@pytest.fixture(autouse=True)
def quick_and_private(tmp_path, monkeypatch):
    monkeypatch.setattr(retrying, "PAUSES", (0.001,) * 5)
    monkeypatch.setattr(remote, "_hosts_down", set())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def signed(line, path):
    return f"{line.url.replace('://', f'://me:{SECRET}@')}/{path}?{SIGNATURE}"


def assert_same_as_on_disk(there, folder):
    assert [slide.id for slide in there] == IDS
    for far, near in zip(there, find_slides([folder]), strict=True):
        assert fingerprint(far) == fingerprint(near)
        with open_slide(far.path) as ours, open_slide(near.path) as theirs:
            assert (ours.levels, ours.mpp) == (theirs.levels, theirs.mpp)
            assert np.array_equal(*(open_plane(each, 0, 2).read(0, 0, 2400, 300) for each in (ours, theirs)))


def copies(folder):
    return list(folder.glob("wsi-pipeline-slide-*"))


def assert_no_secret(out, said):
    assert SECRET not in said
    assert not [path for path in Path(out).rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("ranges", [True, False])
def test_every_format_on_the_web_is_the_slide_on_disk_though_connections_drop(lab, ranges):
    with web_server(lab, ranges, SIGNATURE) as line:
        line.drop_every = 11
        assert_same_as_on_disk(find_slides([signed(line, "slides/")]), lab / "slides")
        assert line.drops > 5


def test_every_format_in_a_bucket_is_the_slide_on_disk(lab, bucket):
    assert_same_as_on_disk(find_slides(["s3://lab/slides"]), lab / "slides")


def test_files_patterns_and_manifests_work_remotely(lab, bucket):
    with web_server(lab, signature=SIGNATURE) as line:
        for address in ("s3://lab/slides/{}".format, lambda path: signed(line, f"slides/{path}")):
            expected = {"deep/a b.svs": ["a b"], "**/*.svs": ["a b"], "z*": ["z", "zpicture"], "dicom/0.dcm": ["dicom"]}
            assert {path: [slide.id for slide in find_slides([address(path)])] for path in expected} == expected
            listed = find_slides([address("list.csv")])
            assert [(slide.id, slide.mpp) for slide in listed] == [("a b", 0.25), ("dicom", None)]
            assert fingerprint(listed[0]) == fingerprint(*find_slides([lab / "slides/deep"]))
            with pytest.raises(wsi_pipeline.UsageError, match="no such file"):
                find_slides([address("lost.svs")])
    assert find_slides([Path("s3://lab/slides/deep")])[0].id == "a b"


def test_features_equal_the_disks_while_connections_drop_and_no_secret_is_kept(here, lab, bucket, finished, tiny):
    with web_server(lab, signature=SIGNATURE) as line:
        rows = ["s3://lab/cohort/s00.svs", "s3://lab/cohort/lost.svs", signed(line, "cohort/s01.svs")]
        rows += [signed(line, "slides/zpicture.tif"), signed(line, "gone.svs"), signed(line, "cohort/s03.svs") + "0"]
        Path("list.csv").write_text("\n".join(["path", *rows]))
        line.drop_every = bucket.drop_every = 4
        command = ["extract", "list.csv", signed(line, "cohort/s02.svs"), "--tile-size", 256, *tiny, "--verbose"]
        Path("wsi-pipeline.toml").write_text(f"labels = {signed(line, 'labels.csv')!r}")  # Not read, but recorded.
        said = cli(*command, status=1).stderr
        bucket.drop_every = 0
    assert line.drops and bucket.drops and "4 computed, 0 cached, 3 failed" in said
    assert "gone.svs does not exist" in said and "s03.svs is refused (403" in said
    found, expected = stores("wsi-out"), stores(finished / "wsi-out")
    assert all(found[name] == expected[name] for name in ("s00", "s01", "s02"))
    assert_no_secret("wsi-out", said)
    wait_for(lambda: not copies(Path()))


def test_a_model_predicts_embeds_and_explains_remote_slides(project, inline, capsys):
    shutil.move("slides", "served")
    with web_server(Path("served")) as line:
        slides, model = [f"{line.url}/s0{n}.svs" for n in (0, 1)], "wsi-out/runs/deltamil/model"
        assert not wsi_pipeline.predict(slides, model=model).failed
        assert not wsi_pipeline.embed(slides, model=model).failed
        assert "0 computed, 2 cached" in capsys.readouterr().err  # The features came from the disk.
        wsi_pipeline.explain("s00", name="predict")
    with web_server(Path("served"), signature=SIGNATURE) as line:
        wsi_pipeline.explain("s05", slide_folder=signed(line, "s05.svs"))
    assert all(list(Path("wsi-out/runs", run).rglob("1_x*.jpg")) for run in ("predict", "deltamil"))
    assert_no_secret("wsi-out", capsys.readouterr().err)


def test_a_cached_run_fetches_only_what_identifies_the_slide(here, inline, data):
    slide = data / "slides/CMU-1-Small-Region.svs"
    wsi_pipeline.tile(slide)
    with web_server(slide.parent) as line:
        assert wsi_pipeline.tile(f"{line.url}/{slide.name}").slides[0].tiles == 18
    assert 0 < sum(line.carried) < slide.stat().st_size / 3


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "luna-1065626.svs", "TCGA-CR-7395-01A-01-TS1.svs"])
def test_real_slides_give_openslides_geometry_and_the_same_pixels(data, name):
    with web_server(data / "slides") as line, open_slide(locate(f"{line.url}/{name}")) as far:
        with open_slide(data / "slides" / name) as near:
            assert (far.levels, far.mpp, far.objective) == (near.levels, near.mpp, near.objective)
            assert np.array_equal(*(open_plane(each, 0, 2).read(500, 500, 256, 256) for each in (far, near)))
        assert (far.reader == "tifffile") == bool(far.mpp) == (sum(line.carried) < 1e6)


@pytest.mark.parametrize("name", ["deep/a b.svs", "scenes.ome.tif", "z.ome.zarr", "sharded.zarr"])
def test_an_outage_is_never_damage_or_background(lab, name):
    with web_server(lab / "slides", signature=SIGNATURE) as line, open_slide(locate(signed(line, name))) as slide:
        line.drop_every = 1
        line.server_close()
        with pytest.raises(SlideError, match="kept failing") as raised:
            whole(slide)
        assert not isinstance(raised.value, DamagedPixels) and SECRET not in str(raised.getrepr(style="native"))


def test_a_mirax_slide_is_identified_and_copied_with_its_data_folder(tmp_path):
    (tmp_path / "in/a").mkdir(parents=True)
    for name in (names := ["a.mrxs", "a/Data0000.dat", "a/Slidedat.ini"]):
        (tmp_path / "in" / name).write_text(name)
    with web_server(tmp_path) as line:
        (slide,) = find_slides([f"{line.url}/in"])
        assert fingerprint(slide) == fingerprint(*find_slides([tmp_path / "in"]))
        with scratch.ScratchFolder() as folder:
            copy = scratch.copy_slide(slide.path, companions(slide.path), folder.path)
            assert [(copy.parent / name).read_text() for name in names] == names


def test_a_server_that_is_down_is_waited_for_once(lab, monkeypatch):
    with web_server(lab) as line:
        address = f"{line.url}/a.svs"
    monkeypatch.setattr(retrying.time, "sleep", (paused := []).append)
    for _ in range(3):
        with pytest.raises(SlideError, match="kept failing"):
            open_slide(locate(address))
    assert [pause for pause in paused if pause] == list(retrying.PAUSES)


def test_a_copy_is_private_and_goes_when_its_slide_closes_or_cannot_be_opened(lab, tmp_path):
    (tmp_path / "text.svs").write_text("no slide")
    with web_server(lab) as line, open_slide(locate(f"{line.url}/slides/zpicture.tif")):
        assert [folder.stat().st_mode & 0o777 for folder in copies(tmp_path)] == [0o700]
    with web_server(tmp_path) as line, pytest.raises(SlideError, match="no reader"):
        open_slide(locate(f"{line.url}/text.svs"))
    assert not copies(tmp_path)


def test_a_copy_goes_when_its_process_group_is_killed(tmp_path):
    script = f"from {scratch.__name__} import *; f = ScratchFolder(); (f.path / 'a.svs').touch(); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, start_new_session=True) as process:
        wait_for(lambda: list(tmp_path.glob("wsi-pipeline-slide-*/a.svs")))
        os.killpg(process.pid, signal.SIGKILL)
    wait_for(lambda: not copies(tmp_path))


def test_a_workers_readers_share_one_copy(lab, tmp_path):
    with web_server(lab) as line, closing(ReaderPool(2, 60)) as readers:
        source = readers.source(locate(f"{line.url}/slides/zpicture.tif"), 256, 256, "exact")
        with readers.tiles(source, [(0, 0)]), readers.tiles(source, [(256, 0)]) as (pixels, _):
            assert np.array_equal(pixels[0], PIXELS[:256, 256:512])
        assert sum(line.carried) < 1.2 * (lab / "slides/zpicture.tif").stat().st_size
        del source
        assert not copies(tmp_path)


@pytest.mark.parametrize("checks_tags", [True, False])
def test_a_slide_that_is_replaced_on_the_web_while_it_is_open_is_refused(tmp_path, checks_tags):
    write_svs(tmp_path / "a.svs", PIXELS, compression=None)
    with web_server(tmp_path) as line, open_slide(locate(f"{line.url}/a.svs")) as slide:
        line.manners.checks_tags = checks_tags
        slide.read(0, 0, 0, 10, 10)
        write_svs(tmp_path / "a.svs", 255 - PIXELS, compression=None)
        with pytest.raises(remote.Replaced):
            whole(slide)
        assert bool(line.manners.failed_conditions) == checks_tags


def test_a_slide_that_is_replaced_in_a_bucket_while_it_is_open_is_refused(bucket, tmp_path):
    def upload(pixels):
        remote._storage("s3").pipe("lab/new.svs", write_svs(tmp_path / "a.svs", pixels, compression=None).read_bytes())

    upload(PIXELS)
    with open_slide(locate("s3://lab/new.svs")) as slide:
        upload(255 - PIXELS)
        with pytest.raises(remote.Replaced):
            whole(slide)


def test_an_ome_zarr_is_read_where_absent_keys_are_refused_but_not_once_all_are(tmp_path):
    pixels = np.pad(PIXELS[:200, :200], ((0, 0), (0, 600), (0, 0)))
    write_zarr(tmp_path / "a.zarr", pixels, axes="cyx")
    with web_server(tmp_path) as line:
        line.manners.hides_absence = True
        (found,) = find_slides([f"{line.url}/a.zarr"])
        assert fingerprint(found) == fingerprint(*find_slides([tmp_path / "a.zarr"]))
        with open_slide(found.path) as slide:
            assert np.array_equal(slide.read(0, 0, 0, 200, 200), PIXELS[:200, :200])
            assert slide.read(0, 256, 0, 200, 200).min() == 255
            line.manners.signature = "expired"
            with pytest.raises(remote.Refused):
                slide.read(0, 600, 0, 10, 10)
        with pytest.raises(remote.Refused):
            open_slide(found.path)


def test_a_server_that_asks_for_a_pause_gets_it_and_is_not_taken_for_dead(lab, monkeypatch):
    paused = []
    monkeypatch.setattr(remote, "_wait", paused.append)
    with web_server(lab) as line:
        slide = locate(f"{line.url}/slides/scenes.ome.tif")
        line.manners.retry_after = ["3600"]
        with pytest.raises(SlideError, match="limits its requests"):
            open_slide(slide)
        line.manners.retry_after = ["90", formatdate(time.time() + 200, usegmt=True)]
        open_slide(slide).close()
    assert paused == [90, pytest.approx(200, abs=30)]


def test_a_wrong_call_says_why_and_keeps_no_secret(here, monkeypatch):
    Path("headless.csv").write_text(f"https://me:{SECRET * 12}@127.0.0.1/a.svs\n")
    with pytest.raises(wsi_pipeline.UsageError, match="no column") as raised:
        find_slides(["headless.csv"])
    assert SECRET not in str(raised.value)
    with pytest.raises(wsi_pipeline.UsageError, match=r"^s3://lab/a.svs: .* in the environment"):
        locate(f"s3://me:{SECRET}@lab/a.svs")
    write_svs(Path("a.svs"), PIXELS)
    with pytest.raises(wsi_pipeline.UsageError, match="kept on a disk"):
        wsi_pipeline.tile("a.svs", out="s3://lab/out")
    assert sorted(os.listdir()) == ["a.svs", "headless.csv"]

    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setattr(remote, "_storage", remote._storage.__wrapped__)
    with pytest.raises(wsi_pipeline.UsageError, match=r"pip install .s3fs"):
        find_slides(["s3://lab/a.svs"])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from(["https://", "https:/", "s3://"]),
    st.sampled_from(["", f"{SECRET}@", f"me:{SECRET}@", f"me:p@{SECRET}@", f"me:p?#{SECRET}@", f"me:p/{SECRET}@"]),
    st.sampled_from(["host/a.svs", "host:8080/x y/a@2.svs", "[::1]:80/a.svs"]),
    st.sampled_from(["", f"?sig={SECRET}", f"?a=b@c&d=/{SECRET}"]),
)
def test_an_address_keeps_its_place_and_loses_its_secrets(scheme, user, place, query):
    assert without_secrets(f"at {scheme}{user}{place}{query} it failed") == f"at {scheme}{place} it failed"
