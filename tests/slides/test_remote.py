"""Slides behind a web server and an S3 server, both on loopback."""

import os
import shutil
import tempfile
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fixtures import tissue_pixels, write_svs
from hypothesis import given, settings
from hypothesis import strategies as st
from loopback import s3_server, web_server
from slide_files import whole, write_czi, write_dicom, write_ome, write_zarr
from support import cli, stores

import wsi_pipeline
from wsi_pipeline.features.identity import fingerprint
from wsi_pipeline.features.sources import find_slides
from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.formats.sampling import companions
from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.remote import requests as remote
from wsi_pipeline.stages.slides.remote import retrying, scratch
from wsi_pipeline.stages.slides.remote.location import locate
from wsi_pipeline.stages.slides.remote.redaction import without_secrets
from wsi_pipeline.stages.slides.slide import DamagedPixels

SECRET = "hunter2"
SIGNATURE = f"Expires=1&Signature=a%2F{SECRET}%3D"
PIXELS = tissue_pixels(600, 520)
IDS = ["a b", "dicom", "scenes", "sharded", "z", "zeiss"]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("lab") / "slides").mkdir()
    write_svs(folder / "deep/a b.svs", PIXELS)
    write_ome(folder / "scenes.ome.tif", (PIXELS, "1", 0.5), (PIXELS[::-1], "2", 0.5))
    write_dicom(folder / "dicom/1.dcm", PIXELS)
    write_dicom(folder / "dicom/0.dcm", PIXELS[:99], kind="LABEL")
    write_zarr(folder / "z.ome.zarr", PIXELS[:200, :300], axes="yxc")
    write_zarr(folder / "sharded.zarr", PIXELS[:200, :300], "0.5", "cyx", shards=(3, 512, 512))
    write_czi(folder / "zeiss.czi", {(0, 0): PIXELS})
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
            expected = {"deep/a b.svs": ["a b"], "**/*.svs": ["a b"], "z*": ["z", "zeiss"], "dicom/0.dcm": ["dicom"]}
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
        rows += [signed(line, "slides/zeiss.czi"), signed(line, "gone.svs"), signed(line, "cohort/s03.svs") + "0"]
        Path("list.csv").write_text("\n".join(["path", *rows]))
        line.drop_every = bucket.drop_every = 4
        command = ["extract", "list.csv", signed(line, "cohort/s02.svs"), "--tile-size", 256, *tiny, "--verbose"]
        command += ["--set", f"labels={signed(line, 'labels.csv')}"]  # It is not read, but it is recorded.
        said = cli(*command, status=1).stderr
        bucket.drop_every = 0
    assert line.drops and bucket.drops and "4 computed, 0 cached, 3 failed" in said
    assert "gone.svs does not exist" in said and "s03.svs is refused (403" in said
    found, expected = stores("wsi-out"), stores(finished / "wsi-out")
    assert all(found[name] == expected[name] for name in ("s00", "s01", "s02"))
    assert_no_secret("wsi-out", said)
    assert not list(Path().glob("wsi-pipeline-scratch-*/*"))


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
        with scratch.scratch_copy(companions(slide.path), slide.path) as copy:
            assert [(copy.parent / name).read_text() for name in names] == names


def test_a_server_that_is_down_is_waited_for_once(lab, monkeypatch):
    with web_server(lab) as line:
        address = f"{line.url}/a.svs"
    monkeypatch.setattr(retrying.time, "sleep", (paused := []).append)
    for _ in range(3):
        with pytest.raises(SlideError, match="kept failing"):
            open_slide(locate(address))
    assert [pause for pause in paused if pause] == list(retrying.PAUSES)


def test_scratch_copies_are_shared_bounded_and_kept_while_open(lab, tmp_path, monkeypatch):
    size = (lab / "slides/zeiss.czi").stat().st_size
    for name in "abc":
        shutil.copy(lab / "slides/zeiss.czi", tmp_path / f"{name}.czi")

    def copies():
        return sorted(path.stem for path in tmp_path.glob("wsi-pipeline-scratch-*/*/files/*"))

    monkeypatch.setenv(scratch.LIMIT, str(2.5 * size / 1e9))
    with web_server(tmp_path) as line, open_slide(locate(f"{line.url}/a.czi")):
        for name in "abc":
            open_slide(locate(f"{line.url}/{name}.czi")).close()
        assert copies() == ["a", "c"] and sum(line.carried) < 3.2 * size
        scratch.clear_scratch()
        assert copies() == ["a"]
        monkeypatch.setenv(scratch.LIMIT, str(0.5 * size / 1e9))
        with pytest.raises(SlideError, match=scratch.LIMIT):
            open_slide(locate(f"{line.url}/b.czi"))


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

    def not_installed(scheme, **_):
        raise ImportError

    monkeypatch.setattr(fsspec, "filesystem", not_installed)
    monkeypatch.setattr(remote, "_storage", remote._storage.__wrapped__)
    with pytest.raises(wsi_pipeline.UsageError, match=r"wsi-pipeline\[s3\]"):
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
