"""Formats beyond those that OpenSlide reads: the written pixels come back, or a refusal names its cause."""

import sys
import zipfile

import numpy as np
import pytest
import tifffile
from fixtures import tissue_pixels, write_svs
from PIL import Image
from slide_files import LOSSLESS, apart, whole, write_czi, write_dicom, write_ome, write_zarr

import wsi_pipeline
from wsi_pipeline.features.identity import fingerprint
from wsi_pipeline.features.sources import find_slides
from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.codecs import shrink
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.formats.tiff.reader import TiffReader
from wsi_pipeline.stages.slides.slide import DamagedPixels

PIXELS = tissue_pixels(600, 520)


@pytest.mark.parametrize("name", ["CropBreastSlide.tiff", "OS-1-detail.ome.tif", "luna-1065626.svs"])
def test_real_tiffs_give_tifffiles_own_pixels(data, name):
    with TiffReader(data / "slides" / name) as slide, tifffile.TiffFile(data / "slides" / name) as tiff:
        levels = tiff.series[0].levels
        assert [(level.height, level.width, 3) for level in slide.levels] == [level.shape for level in levels]
        assert np.array_equal(whole(slide, len(levels) - 1), levels[-1].asarray())


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
@pytest.mark.parametrize(
    "layout", [{}, {"tile": None, "rowsperstrip": 48}, {"compression": "jpeg", "compressionargs": {}}]
)
def test_rgb_stored_plane_by_plane(tmp_path, name, layout):
    options = LOSSLESS | layout | {"planarconfig": "separate", "metadata": {"axes": "SYX"}}
    with tifffile.TiffWriter(tmp_path / name) as tiff:
        tiff.write(PIXELS.transpose(2, 0, 1), subifds=1, **options)
        tiff.write(shrink(PIXELS, 2).transpose(2, 0, 1), subfiletype=1, **options)
    with open_slide(tmp_path / name) as slide:
        for level in (0, 1):
            assert apart(whole(slide, level), shrink(PIXELS, 2**level)) <= 2 * ("compression" in layout)


def test_pictures_need_a_resolution_and_are_tiled_like_a_slide(tmp_path, inline):
    write_ome(tmp_path / "slide.ome.tif", (PIXELS, "", 0.5))
    (tmp_path / "in").mkdir()
    for name in ("a.png", "b.JPG"):
        Image.fromarray(PIXELS).save(tmp_path / "in" / name, dpi=(300, 300), quality=95)
    options = {"out": tmp_path / "in/out", "tile_size": 128}
    assert all("--fallback-mpp" in slide.message for slide in wsi_pipeline.tile(tmp_path / "in", **options).slides)
    result = wsi_pipeline.tile([tmp_path / "in", tmp_path / "slide.ome.tif"], fallback_mpp=0.5, **options)
    assert {slide.id: slide.tiles for slide in result.slides} == dict.fromkeys(
        ["a", "b", "slide"], result.slides[2].tiles
    )
    assert [slide.id for slide in find_slides([tmp_path / "in"])] == ["a", "b"]  # not their previews


def test_a_transparent_picture_lies_on_white(tmp_path):
    Image.fromarray(np.array([[[0, 0, 0, 0], [10, 20, 30, 255]]], np.uint8)).save(tmp_path / "a.png")
    with open_slide(tmp_path / "a.png") as slide:
        assert whole(slide).tolist() == [[[255, 255, 255], [10, 20, 30]]]


@pytest.mark.parametrize("jpeg", [True, False])
def test_dicom_in_ybr_full(tmp_path, jpeg):
    write_dicom(tmp_path / "0.dcm", PIXELS[:100], jpeg=jpeg, kind="LABEL")
    write_dicom(tmp_path / "1.dcm", shrink(PIXELS, 2), 1.0, jpeg)
    write_dicom(tmp_path / "2.dcm", PIXELS, 0.5, jpeg)
    with open_slide(find_slides([tmp_path])[0].path) as slide:
        assert slide.mpp == (0.5, 0.5)
        assert apart(whole(slide), PIXELS) < 2 and apart(whole(slide, 1), shrink(PIXELS, 2)) < 3


def test_sparse_dicom_frames_lie_where_they_say(tmp_path):
    with open_slide(write_dicom(tmp_path / "a.dcm", PIXELS, only=[(256, 128), (128, 256)])) as slide:
        expected = np.full_like(PIXELS, 255)
        expected[128:256, 256:384], expected[256:384, 128:256] = PIXELS[128:256, 256:384], PIXELS[256:384, 128:256]
        assert apart(whole(slide), expected) < 0.5


def test_rgb_tiles_in_a_dicom_file_that_calls_them_ybr_keep_their_colours(data):
    with open_slide(find_slides([data / "slides/dicom-ybr-full"])[0].path) as slide:
        assert np.array_equal(whole(slide), tifffile.imread(data / "slides/CMU-1-Small-Region.svs"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"version": "0.5", "axes": "cyx", "shards": (3, 512, 512)},
        {"version": "0.5", "axes": "yxc"},
        {"colours": ["0000FF", "00FF00", "FF0000"]},
    ],
)
def test_ome_zarr(tmp_path, options):
    stored = PIXELS[..., ::-1].copy() if "colours" in options else PIXELS.copy()
    stored[:256, :256], expected = 0, PIXELS.copy()  # zarr stores no chunk for these
    expected[:256, :256] = 255
    (found,) = find_slides([write_zarr(tmp_path / "a.1.ome.zarr", stored, **options).parent])
    with open_slide(found.path) as slide:
        assert (found.id, slide.mpp, slide.levels[1].downsample) == ("a.1", (0.5, 0.5), 2)
        assert np.array_equal(whole(slide), expected)
        assert np.array_equal(slide.read(1, 256, 0, 40, 260), shrink(PIXELS, 2)[:, 256:296])
    before = fingerprint(found)
    write_zarr(found.path, 255 - stored, **options)
    assert fingerprint(found) != before


def test_a_zarr_scale_without_a_unit_is_no_resolution_and_a_bad_chunk_is_damage(tmp_path):
    (write_zarr(tmp_path / "a.zarr", PIXELS, unit=None) / "s0/0.1.0.1.1").write_bytes(b"rubbish" * 9)
    with open_slide(tmp_path / "a.zarr") as slide:
        assert slide.mpp is None and np.array_equal(slide.read(0, 0, 0, 256, 256), PIXELS[:256, :256])
        with pytest.raises(DamagedPixels):
            whole(slide)


def test_czi_scenes_lie_where_they_are_on_the_glass(tmp_path, monkeypatch):
    pytest.importorskip("pylibCZIrw")
    path = write_czi(tmp_path / "a.czi", {(-900, 40): PIXELS, (700, 240): PIXELS[::-1]})
    expected = np.full((720, 2200, 3), 255, np.uint8)
    expected[:520, :600], expected[200:, 1600:] = PIXELS, PIXELS[::-1]
    with open_slide(path) as slide:
        assert slide.mpp == pytest.approx((0.5, 0.5)) and np.array_equal(whole(slide), expected)
        assert apart(shrink(whole(slide, 1), 5), shrink(expected, 20)) < 2
        assert slide.read(0, -3, -3, 2, 2).min() == 255
    monkeypatch.setitem(sys.modules, "pylibCZIrw", None)
    with pytest.raises(SlideError, match=r"pip install .pylibCZIrw"):
        open_slide(path)


def cut_short(path, write):
    write(path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.svs", "")


REFUSED = {
    "grey.png": (lambda path: Image.fromarray(PIXELS[..., 0]).save(path), "greyscale"),
    "print.jpg": (lambda path: Image.fromarray(PIXELS).convert("CMYK").save(path), "CMYK"),
    "short.png": (lambda path: cut_short(path, Image.fromarray(PIXELS).save), "truncated"),
    "short.svs": (lambda path: cut_short(path, lambda to: write_svs(to, PIXELS)), "cut short"),
    "short.dcm": (lambda path: cut_short(path, lambda to: write_dicom(to, PIXELS)), "is cut short"),
    "short.ome.tif": (lambda path: cut_short(path, lambda to: write_ome(to, *[(PIXELS, "", 0.5)] * 2)), "is cut short"),
    "label.dcm": (lambda path: write_dicom(path, PIXELS, kind="LABEL"), "only labels"),
    "focus.dcm": (lambda path: write_dicom(path, PIXELS, only=[(0, 0), (0, 0)]), "stack"),
    "focus.czi": (lambda path: write_czi(path, {(0, 0): PIXELS}, planes=2), r"stack of images \(axes ZYX"),
    "grey.czi": (lambda path: write_czi(path, {(0, 0): PIXELS[..., :1]}), "Gray8"),
    "deep.zarr": (lambda path: write_zarr(path, PIXELS.astype(np.uint16)), "uint16"),
    "other.zarr": (lambda path: path.mkdir(), "not OME-Zarr"),
    "lab.tif": (lambda path: tifffile.imwrite(path, PIXELS, photometric="cielab"), "CIELAB"),
    "zipped.svs": (zipped, "archive"),
    "pointer.svs": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "Git pointer"),
    "login.svs": (lambda path: path.write_text("<!DOCTYPE html>"), "web page"),
    "expired.svs": (lambda path: path.write_text('<?xml version="1.0"?><Error/>'), "server's error message"),
    "reserved.svs": (lambda path: path.write_bytes(bytes(5000)), "unfinished download"),
    "lone.mrxs": (lambda path: Image.fromarray(PIXELS).save(path, "JPEG"), "folder lone beside it"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_cause(tmp_path, name):
    if name.endswith(".czi"):
        pytest.importorskip("pylibCZIrw")
    write, cause = REFUSED[name]
    write(tmp_path / name)
    with pytest.raises(SlideError, match=cause), open_slide(tmp_path / name) as slide:
        whole(slide)
