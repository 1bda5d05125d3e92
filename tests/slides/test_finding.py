"""What a search of folders takes, names and keeps quiet about."""

import shutil
from pathlib import Path

import pytest
import zarr
from fixtures import tissue_pixels
from slide_files import write_zarr

from wsi_pipeline.features.sources import find_slides

pytestmark = pytest.mark.usefixtures("here")

NAMED = (
    "x.isyntax", "batch.zip", "more.tar.gz", "b.svs.crdownload", ".c.svs", "a.jpg", "IM0001", "d.unheard",
    ".trash/e.svs", "orphan/Slidedat.ini",
)  # fmt: skip
HARMLESS = ("._a.svs", "labels.csv", "a.geojson", "m/Slidedat.ini", "m/Data0000.dat", "v(1,0).jpg", ".git/HEAD")


def write(*names, size=20_000):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(bytes(size))


def ids(*sources):
    return [slide.id for slide in find_slides(sources)]


def test_whatever_could_be_or_hold_a_slide_is_named_and_nothing_else(capsys):
    write(*(f"in/{name}" for name in ("a.svs", "m.mrxs", "v.vms", *NAMED, *HARMLESS)), "elsewhere/f.svs")
    write("in/README", size=100)
    Path("in/linked").symlink_to("../elsewhere")
    Path("in/unmounted").symlink_to("../nowhere")
    zarr.open_group("in/features.zarr")
    write_zarr(Path("in/a.ome.zarr"), tissue_pixels(64, 64))
    write_zarr(Path("in/deep/z"), tissue_pixels(64, 64))
    assert ids("in") == ["a", "m", "v", "z"]
    named = {name for line in capsys.readouterr().err.splitlines() for name in line.rpartition(": ")[2].split(", ")}
    assert named == {name.partition("/")[0] for name in NAMED} | {"linked", "unmounted", "features.zarr", "a.ome.zarr"}
    assert ids("in", "in/linked", "in/.c.svs") == [".c", "a", "f", "m", "v", "z"]
    assert not any(name in capsys.readouterr().err for name in ("linked", ".c.svs"))


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("b.svs.crdownload", "unfinished"),
        ("b.ndpi.part", "unfinished"),
        ("b.svs.partial", "unfinished"),
        ("b.zip.part", "unfinished"),
        ("Unconfirmed 123.crdownload", "unfinished"),
        ("b.svs.3Fa9c01B", "unfinished"),
        (".b.svs.Xy12ab", "unfinished"),
        ("b.svs.download/b.svs", "unfinished"),
        (".b.svs.icloud", "iCloud"),
        ("b.svs.gz", "archives"),
        ("b.svs.lnk", "shortcuts"),
        ("b.bmp", "convert to PNG"),
        ("b.unheard", "extension is not a slide's"),
    ],
)
def test_advice_about_a_skipped_file_fits_its_cause(capsys, name, advice):
    write("in/a.svs", f"in/{name}")
    assert ids("in") == ["a"]
    said = capsys.readouterr().err
    assert advice in said and "DICOM" not in said


def test_dicom_files_and_broken_links_are_told_by_what_they_are(capsys):
    write("in/a.svs")
    Path("in/IM0001").write_bytes(bytes(128) + b"DICM" + bytes(20_000))
    Path("in/unmounted").symlink_to("../nowhere")
    assert ids("in") == ["a"]
    said = capsys.readouterr().err
    assert "not named .dcm; rename them: IM0001" in said and "what they point to: unmounted" in said


def test_pictures_are_slides_where_they_are_alone_or_asked_for():
    write("in/a.svs", "in/b.png", "in/exports/c.jpeg")
    Path("list.csv").write_text("path\nin/b.png\nin/a.svs\n")
    assert ids("in") == ids("in/**/*") == ["a"]
    assert ids("in/exports") == ["c"]
    assert ids("in/*.png", "in/a.svs") == ids("list.csv") == ["a", "b"]


@pytest.mark.parametrize("out", ["in/results", "in"])
@pytest.mark.parametrize("source", ["in", "in/**/*"])
def test_our_own_results_are_neither_taken_nor_named(finished, capsys, out, source):
    shutil.copytree(finished / "wsi-out", out, ignore=shutil.ignore_patterns(".locks"))
    write("in/a.png", f"{out}/runs/deltamil/attention/s00.png")
    assert ids(source) == ["a"] and not capsys.readouterr().err
    write(f"{out}/tissue/real.svs")
    assert ids(source) == ["real"]
