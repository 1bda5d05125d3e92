"""Files that hold several images."""

import json

import numpy as np
import pytest
import tifffile
import zarr
from fixtures import tissue_pixels
from hypothesis import given, settings
from hypothesis import strategies as st
from slide_files import LOSSLESS, whole, write_converted_zarr, write_dicom, write_leica, write_ome, write_zarr

from wsi_pipeline.features.sources import find_slides
from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.codecs import shrink
from wsi_pipeline.stages.slides.formats.mosaic import corners_in_rows
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.formats.stored_image import StoredImage
from wsi_pipeline.upgrade.misread import why_misread

SCAN, OTHER, LABEL = tissue_pixels(1024, 768), tissue_pixels(768, 512, 1, 0.8), tissue_pixels(300, 120, 2)
STRIPS = {"tile": None}


def was_read_whole_by_format_1(path):
    (slide,) = find_slides([path])
    return not why_misread(slide, first_image_only=True, fallback_mpp=None, made=0, out=path.parent)


@pytest.mark.parametrize(
    "images",
    [
        [(SCAN, "a.czi #1", 0.5), (LABEL, "label image", 0.5), (OTHER, "macro image", 0.5)],
        [(LABEL, "a.vsi - label", None), (np.tile(OTHER, (2, 2, 1)), "overview", 2.0), (SCAN, "20x_BF_01", 0.5)],
        [(OTHER, "", 8.0), (SCAN, "", 0.5)],
        [(SCAN, "", 0.5), (shrink(SCAN, 2), "", 1.0), (shrink(SCAN, 4), "", 2.0)],
        [(SCAN, "", 0.5), (SCAN[::2, ::2], "", 0.5), (SCAN[::4, ::4], "", None)],
        [(SCAN, "", 0.5), (np.pad(shrink(SCAN, 2), ((0, 128), (0, 0), (0, 0))), "", 1.0)],
        [(SCAN, "case 7 macro", 0.5), (LABEL, "label", None), (shrink(SCAN, 8), "", None)],
    ],
)
def test_labels_overviews_and_levels_are_not_scenes_wherever_they_stand(tmp_path, images):
    with open_slide(path := write_ome(tmp_path / "a.ome.tif", *images)) as slide:
        assert np.array_equal(whole(slide), SCAN) and slide.mpp == (0.5, 0.5) and not slide.warnings
    assert was_read_whole_by_format_1(path) == (images[0][0] is SCAN)


@pytest.mark.parametrize("other", [(LABEL, "x", None, STRIPS), (SCAN[..., 0], "x", 0.5, {"photometric": "minisblack"})])
def test_an_image_that_the_file_does_not_explain_is_named(tmp_path, other):
    with open_slide(path := write_ome(tmp_path / "a.ome.tif", (SCAN, "", 0.5), other)) as slide:
        assert np.array_equal(whole(slide), SCAN) and "image 2 'x'" in slide.warnings[0]
    assert was_read_whole_by_format_1(path)


def two_pyramids(path):
    pyramids = []
    for name, pixels in {"one": SCAN, "two": OTHER}.items():
        (pyramid,) = zarr.open_group(write_zarr(path / name, pixels)).attrs["multiscales"]
        pyramids.append(pyramid | {"datasets": [it | {"path": f"{name}/{it['path']}"} for it in pyramid["datasets"]]})
    (path / ".zattrs").write_text(json.dumps({"multiscales": pyramids}))
    return path


def two_pages(path):
    with tifffile.TiffWriter(path) as tiff:
        for pixels in (SCAN, OTHER):
            tiff.write(pixels, metadata=None, **LOSSLESS)
    return path


@pytest.mark.parametrize(
    "write",
    [
        lambda to: write_ome(to / "a.ome.tif", (SCAN, "1", 0.5), (LABEL, "label", 4), (OTHER, "2", 0.5), levels=1),
        lambda to: two_pages(to / "a.tif"),
        lambda to: two_pyramids(to / "a.zarr"),
        lambda to: write_converted_zarr(to / "a.zarr", one=SCAN, two=OTHER, macro=LABEL),
    ],
)
def test_every_scene_lies_on_one_canvas_at_each_level(tmp_path, write):
    with open_slide(write(tmp_path)) as slide:
        assert "2 scenes" in slide.warnings[0] and "at (4096, 0)" in slide.warnings[0]
        for level in range(len(slide.levels)):
            expected = np.full((768, 4096 + 768, 3), 255, np.uint8)
            expected[:, :1024], expected[:512, 4096:] = SCAN, OTHER
            assert np.array_equal(whole(slide, level), shrink(expected, 2**level))


def test_a_scene_that_is_half_as_large_as_another_is_not_its_level(tmp_path):
    half = tissue_pixels(512, 384, 5)
    with open_slide(write_ome(tmp_path / "a.ome.tif", (SCAN, "", 0.5), (half, "", 0.5))) as slide:
        assert np.array_equal(slide.read(0, 4096, 0, 512, 384), half)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.tuples(st.integers(500, 60_000), st.integers(500, 60_000)), min_size=2, max_size=9))
def test_scenes_never_come_within_a_tile_of_each_other(sizes):
    scans = [StoredImage(number, "", *size, mpp=None, layers=list) for number, size in enumerate(sizes)]
    corners = list(zip(corners_in_rows(scans), scans, strict=True))
    assert corners[0][0] == (0, 0) and len(corners) == len(sizes)
    for index, ((x, y), scan) in enumerate(corners):
        assert all(u >= x + scan.width + 2048 or v >= y + scan.height + 2048 for (u, v), _ in corners[index + 1 :])


def test_scenes_of_different_resolutions_are_refused_by_name(tmp_path):
    path = write_ome(tmp_path / "a.ome.tif", (SCAN, "left", 0.5), (OTHER, "right", 0.25))
    with pytest.raises(SlideError, match=r"'left' \(1024 × 768 at 0.5 µm/px\), image 2 'right'"):
        open_slide(path)
    assert not was_read_whole_by_format_1(path)


def test_a_dicom_series_with_two_scans_is_refused(tmp_path):
    write_dicom(tmp_path / "a/1.dcm", SCAN)
    with pytest.raises(SlideError, match="2 scanned images"):
        open_slide(write_dicom(tmp_path / "a/2.dcm", OTHER))
    assert not was_read_whole_by_format_1(tmp_path / "a")


def test_each_file_of_an_ome_set_gives_its_own_image(tmp_path):
    images = "".join(
        f"""<Image ID="Image:{n}"><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="{pixels.shape[1]}"
        SizeY="{pixels.shape[0]}" SizeC="3" SizeZ="1" SizeT="1" PhysicalSizeX="{mpp}"><Channel SamplesPerPixel="3"/>
        <TiffData IFD="0" PlaneCount="1"><UUID FileName="{n}.ome.tif">urn:{n}</UUID></TiffData></Pixels></Image>"""
        for n, (pixels, mpp) in enumerate(((SCAN, 0.5), (OTHER, 0.25)))
    )
    for n, pixels in enumerate((SCAN, OTHER)):
        xml = f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:{n}">'
        tifffile.imwrite(
            tmp_path / f"{n}.ome.tif", pixels, description=f"{xml}{images}</OME>", metadata=None, **LOSSLESS
        )
    with open_slide(tmp_path / "1.ome.tif") as slide:
        assert np.array_equal(whole(slide), OTHER) and slide.mpp == (0.25, 0.25)
    assert not was_read_whole_by_format_1(tmp_path / "1.ome.tif")


def test_a_versa_file_has_the_geometry_that_openslide_gives_other_leica_files(tmp_path):
    scans = [(SCAN, 500, (512_000, 256_000), 20), (OTHER, 500, (2_048_000, 1_024_000), 20)]
    glass = np.full((300, 400, 3), 240, np.uint8)
    usual = write_leica(tmp_path / "usual.scn", (glass, 10_000, (0, 0), 0.6), *scans)
    versa = write_leica(tmp_path / "versa.scn", (glass, 9_000, (100_000, 50_000), 0.6), *scans)
    with open_slide(usual) as theirs, open_slide(versa) as ours:
        assert (theirs.reader, ours.reader) == ("openslide", "tifffile")
        assert (ours.levels, ours.bounds, ours.mpp, ours.objective) == (theirs.levels, theirs.bounds, (0.5, 0.5), 20)
        assert np.array_equal(ours.read(0, 4000, 2000, 900, 600), theirs.read(0, 4000, 2000, 900, 600))
        assert np.array_equal(whole(ours, 1), whole(theirs, 1))
