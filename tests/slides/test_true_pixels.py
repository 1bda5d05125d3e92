"""Files whose headers mislead, or that are incomplete: their true pixels come back, or they are refused.

Each test also asks whether the results of an earlier release would have to be made again.
"""

import json
import shutil
import time

import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
import zarr
from fixtures import tissue_pixels, write_svs
from PIL import Image, ImageCms
from slide_files import LOSSLESS, apart, whole, write_dicom, write_ome, write_zarr

from wsi_pipeline.features.sources import find_slides
from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.find.sampling import sample_files
from wsi_pipeline.stages.slides.formats.codecs import shrink
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.reading.plane import Plane
from wsi_pipeline.stages.slides.reading.tiles import open_tiles
from wsi_pipeline.stages.slides.slide import DamagedPixels
from wsi_pipeline.upgrade.misread import why_misread

PIXELS = tissue_pixels(512, 384, dark=0.8)  # With haematoxylin, red and blue differ.


def misread(path, fallback_mpp=None, made=0):
    (slide,) = find_slides([path])
    return why_misread(slide, first_image_only=False, fallback_mpp=fallback_mpp, made=made, out=path.parent)


def ycbcr(pixels):
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]].copy()


def jpeg(pixels, **options):
    return bytes(imagecodecs.jpeg8_encode(pixels, level=95, **options))


def unmarked(stream):
    """Drop the JFIF or Adobe segment, and name the components 0, 1 and 2, as Aperio does."""
    stream = bytearray(stream[:2] + stream[4 + int.from_bytes(stream[4:6]) :])
    frame = stream.index(b"\xff\xc0")
    scan = stream.index(b"\xff\xda")
    stream[frame + 10 : frame + 19 : 3] = stream[scan + 5 : scan + 11 : 2] = b"\0\1\2"
    return bytes(stream)


def rgb_jpeg(pixels):
    return jpeg(pixels, outcolorspace="RGB", subsampling=(1, 1))


def jpeg_2000(pixels, transform=False):
    return bytes(imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", mct=transform, reversible=True))


JPEGS = {
    "YCbCr 4:2:0": jpeg,
    "YCbCr 4:4:4": lambda tile: jpeg(tile, subsampling=(1, 1)),
    "YCbCr unmarked": lambda tile: unmarked(jpeg(tile, subsampling=(1, 1))),
    "RGB": rgb_jpeg,
    "RGB unmarked": lambda tile: unmarked(rgb_jpeg(tile)),
    "RGB called JFIF": lambda tile: jpeg(tile)[:20] + unmarked(rgb_jpeg(tile))[2:],
}
JPEG_2000S = {
    "YCbCr": lambda tile: jpeg_2000(ycbcr(tile)),
    "RGB": jpeg_2000,
    "RGB transformed": lambda tile: jpeg_2000(tile, transform=True),
}


def write_coded(path, encode, compression, photometric="rgb"):
    """Write tiles that are already compressed, under any tags. An .svs is Aperio's."""
    tiles = (encode(PIXELS[y : y + 128, x : x + 128].copy()) for y in range(0, 384, 128) for x in range(0, 512, 128))
    description = "Aperio Image Library v12\n|MPP = 0.5" if path.suffix == ".svs" else None
    layout = {"shape": PIXELS.shape, "dtype": "uint8", "tile": (128, 128), "metadata": None, "subsampling": (1, 1)}
    tifffile.imwrite(path, tiles, compression=compression, photometric="ycbcr", description=description, **layout)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(2 if photometric == "rgb" else 6)
    return path


def assert_true_pixels(path, expected=PIXELS):
    with open_slide(path) as slide:
        assert apart(whole(slide), expected) < 3
        assert apart(open_plane(slide, 0, 2).read(0, 0, 256, 192), shrink(expected, 2)) < 6


@pytest.mark.parametrize("coding", JPEGS)
@pytest.mark.parametrize("header", ["rgb", "ycbcr"])
def test_jpeg_tiles_have_their_true_colours_whatever_the_header_says(tmp_path, coding, header):
    photometric = "RGB" if header == "rgb" else "YBR_FULL_422"
    svs = write_coded(tmp_path / "a.svs", JPEGS[coding], "jpeg", header)
    dicom = write_dicom(tmp_path / "a.dcm", PIXELS, encode=JPEGS[coding], PhotometricInterpretation=photometric)
    for path in (svs, dicom, write_coded(tmp_path / "a.tif", JPEGS[coding], "jpeg", header)):
        assert_true_pixels(path)
    is_mislabelled = not coding.lower().startswith(header)
    assert bool(misread(svs)) == bool(misread(dicom)) == is_mislabelled
    assert bool(misread(tmp_path / "a.tif")) == (apart(tifffile.imread(tmp_path / "a.tif"), PIXELS) > 10)


@pytest.mark.parametrize("coding", JPEG_2000S)
@pytest.mark.parametrize(("compression", "photometric"), [(33003, "YBR_FULL"), (33005, "RGB"), (33005, "YBR_ICT")])
def test_jpeg_2000_tiles_have_their_true_colours_whatever_the_header_says(tmp_path, coding, compression, photometric):
    svs = write_coded(tmp_path / "a.svs", JPEG_2000S[coding], compression)
    assert_true_pixels(svs)
    assert_true_pixels(
        write_dicom(tmp_path / "a.dcm", PIXELS, encode=JPEG_2000S[coding], PhotometricInterpretation=photometric)
    )
    assert bool(misread(svs)) == ((coding == "YCbCr") != (compression == 33003))


def test_no_real_slide_counts_as_misread(data):
    paths = sorted((data / "slides").iterdir())
    assert len(paths) >= 10 and not any(map(misread, paths))


@pytest.mark.parametrize("overlap", [0, 24])
def test_a_ventana_file_is_refused_if_its_tiles_overlap_and_openslide_cannot_stitch_them(tmp_path, overlap):
    joint = f'<TileJointInfo Direction="LEFT" Tile1="1" Tile2="2" OverlapX="{overlap}" OverlapY="0" Confidence="99"/>'
    notes = [b'<iScan Magnification="20" ScanRes="0.5"/>', f"<EncodeInfo>{joint}</EncodeInfo>".encode()]
    with tifffile.TiffWriter(tmp_path / "a.bif", bigtiff=True) as tiff:
        for pixels, description, xmp in zip(
            [PIXELS[:99], PIXELS], ["Label Image", "level=0 mag=20"], notes, strict=True
        ):
            tiff.write(pixels, description=description, extratags=[(700, 1, len(xmp), xmp)], metadata=None, **LOSSLESS)
    assert bool(misread(tmp_path / "a.bif")) == bool(overlap)
    if overlap:
        with pytest.raises(SlideError, match="need stitching"):
            open_slide(tmp_path / "a.bif")
    else:
        assert_true_pixels(tmp_path / "a.bif")


@pytest.mark.parametrize("compression", ["lzw", "packbits", "zlib", None])
@pytest.mark.parametrize("layout", [{"tile": (128, 128)}, {"rowsperstrip": 32}])
def test_a_cut_off_tile_is_damage(tmp_path, compression, layout):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, PIXELS, compression=compression, **layout)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        sizes = list(tiff.pages[0].databytecounts)
        sizes[5] //= 2
        tiff.pages[0].tags["TileByteCounts" if "tile" in layout else "StripByteCounts"].overwrite(sizes)
    with open_slide(path) as slide:
        for plane in (Plane(slide, 0, 1), open_plane(slide, 0, 1)):
            assert np.array_equal(plane.read(0, 0, 512, 128), PIXELS[:128])
            with pytest.raises(DamagedPixels):
                plane.read(130, 170, 8, 8)


@pytest.mark.parametrize(("release", "padded"), [("2026.3.3", False), ("2026.11.12", True)])
def test_a_cut_off_tile_was_misread_only_by_a_tifffile_that_pads(tmp_path, release, padded):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/2026.json").write_text(json.dumps({"format": 2, "versions": {"tifffile": release}}))
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, compression="lzw", tile=(128, 128))
    assert not misread(tmp_path / "a.tif")
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+b") as tiff:
        tiff.pages[0].tags["TileByteCounts"].overwrite([9, *tiff.pages[0].databytecounts[1:]])
    assert bool(misread(tmp_path / "a.tif")) == padded


def two_images(path):
    with tifffile.TiffWriter(path) as tiff:
        header = "Aperio Image Library v12\n|MPP = 0.5" if path.suffix == ".svs" else None
        tiff.write(PIXELS, description=header, metadata=None, **LOSSLESS)
        tiff.write(PIXELS[:200, ::-1], metadata=None, **LOSSLESS)


@pytest.mark.parametrize("name", ["a.tif", "a.svs", "a.ome.tif"])
def test_a_tiff_that_is_cut_short_anywhere_is_refused(tmp_path, name):
    path = tmp_path / name
    write_ome(path, (PIXELS, "", 0.5), levels=1) if "ome" in name else two_images(path)
    content = path.read_bytes()
    with tifffile.TiffFile(path) as tiff:
        second = (tiff.pages[0].subifds or [tiff.pages[-1].offset])[0]
    for end in (len(content) - 20, second + 30, second + 1, second - 1, len(content) // 4):
        path.write_bytes(content[:end])
        with pytest.raises(SlideError, match="it is cut short"):
            open_slide(path)


def remove_chunks(folder, pattern):
    chunks = list(folder.glob(pattern))
    assert chunks
    for chunk in chunks:
        chunk.unlink()


@pytest.mark.parametrize("missing", ["s0/?.1.1", "s0/2.1.1", "s1/?.0.0", "s0/?.?.?", "s1/?.?.?", "s?/?.[1-9].?"])
def test_an_ome_zarr_that_lacks_chunks_inside_its_tissue_is_refused(tmp_path, missing):
    remove_chunks(write_zarr(tmp_path / "a.zarr", tissue_pixels(768, 768), axes="cyx"), missing)
    with pytest.raises(SlideError, match="Let its copy finish"), open_slide(tmp_path / "a.zarr") as slide:
        whole(slide, 1)
        whole(slide, 0)
    assert bool(misread(tmp_path / "a.zarr")) == (not missing.startswith("s1"))


def test_an_ome_zarr_whose_writer_left_out_the_glass_is_read(tmp_path):
    pixels = np.pad(PIXELS, ((0, 0), (0, 512), (0, 0)), constant_values=243)
    remove_chunks(write_zarr(tmp_path / "a.zarr", pixels, axes="cyx"), "s0/?.?.[23]")
    with open_slide(tmp_path / "a.zarr") as slide:
        assert np.array_equal(whole(slide)[:, :512], PIXELS) and whole(slide)[:, 512:].min() == 255


def test_an_ome_zarr_is_another_slide_once_any_chunk_that_nothing_vouched_for_arrives(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    group.create_array("0", data=PIXELS[:96, :128], chunks=(16, 16, 3))
    group.attrs["multiscales"] = [{"axes": list("yxc"), "datasets": [{"path": "0"}]}]
    (slide,) = find_slides([tmp_path / "a.zarr"])
    finished = sample_files(slide)
    for column in range(1, 4):
        chunk = tmp_path / f"a.zarr/0/2.{column}.0"
        chunk.rename(tmp_path / "late")
        assert sample_files(slide) != finished
        (tmp_path / "late").rename(chunk)
    assert sample_files(slide) == finished


def test_an_ome_zarr_was_misread_if_chunks_arrived_after_its_results(tmp_path):
    chunk = write_zarr(tmp_path / "a.zarr", PIXELS, axes="cyx") / "s0/1.1.1"
    made = time.time() + 0.02
    assert not misread(tmp_path / "a.zarr", made=made)
    time.sleep(0.05)
    chunk.write_bytes(chunk.read_bytes())
    assert "unfinished" in misread(tmp_path / "a.zarr", made=made)
    assert not misread(shutil.copytree(tmp_path / "a.zarr", tmp_path / "moved.zarr"), made=made)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
def test_ome_channels_are_ordered_by_their_colours(tmp_path, order):
    colours = np.array([-16776961, 16711935, 65535])[list(order)].tolist()
    facts = {"axes": "CYX", "Channel": {"Color": colours}}
    planes = PIXELS.transpose(2, 0, 1)[list(order)]
    tifffile.imwrite(tmp_path / "a.ome.tif", planes, photometric="minisblack", tile=(128, 128), metadata=facts)
    assert_true_pixels(tmp_path / "a.ome.tif")
    assert bool(misread(tmp_path / "a.ome.tif")) == (order != (0, 1, 2))


@pytest.mark.parametrize(
    ("kind", "value", "was_wrong"),
    [("unspecified", 0, True), ("unspecified", 90, True), ("unspecified", 255, False), ("unassalpha", 0, True)],
)
def test_a_fourth_sample_that_is_no_alpha_is_ignored(tmp_path, kind, value, was_wrong):
    samples = np.dstack([PIXELS, np.full(PIXELS.shape[:2], value, np.uint8)])
    tifffile.imwrite(tmp_path / "a.tif", samples, extrasamples=[kind], **LOSSLESS)
    assert_true_pixels(tmp_path / "a.tif")
    assert bool(misread(tmp_path / "a.tif")) == was_wrong


@pytest.mark.parametrize(("kind", "stored"), [("unassalpha", 100), ("assocalpha", 20)])
def test_true_alpha_lies_on_white(tmp_path, kind, stored):
    samples = np.array([[[stored] * 3 + [51], [0, 0, 0, 0]]], np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", samples, extrasamples=[kind], photometric="rgb")
    with open_slide(tmp_path / "a.tif") as slide:
        assert whole(slide).tolist() == [[[224] * 3, [255] * 3]]


def without_unit(path, dots):
    Image.fromarray(PIXELS).save(path, x_resolution=dots, y_resolution=dots)


def imagej(path, unit, per_unit):
    tags = {"resolution": (per_unit, per_unit), "resolutionunit": "NONE", "metadata": None}
    tifffile.imwrite(path, PIXELS, description=f"ImageJ=1.54f\nunit={unit}\n", **tags)


RESOLUTIONS = {
    "no unit.tif": (lambda path: without_unit(path, 50_800), 0.5),
    "no unit, a printer's.tif": (lambda path: without_unit(path, 72), None),
    "fiji.tif": (lambda path: imagej(path, "micron", 2), 0.5),
    "qupath.tif": (lambda path: imagej(path, "\\u00B5m", 2), 0.5),
    "nanometres.tif": (lambda path: imagej(path, "nm", 1 / 500), 0.5),
    "pixels.tif": (lambda path: imagej(path, "pixel", 1), None),
    "editor.png": (lambda path: Image.fromarray(PIXELS).save(path, dpi=(50_800, 50_800)), 0.5),
    "editor.jpg": (lambda path: Image.fromarray(PIXELS).save(path, dpi=(50_800, 50_800)), 0.5),
    "printer.png": (lambda path: Image.fromarray(PIXELS).save(path, dpi=(300, 300)), None),
    "centimetres.zarr": (lambda path: write_zarr(path, PIXELS, axes="cyx", unit="centimeter", scale=5e-5), 0.5),
    "angstroms.zarr": (lambda path: write_zarr(path, PIXELS, axes="cyx", unit="angstrom", scale=5000), 0.5),
}


@pytest.mark.parametrize("name", RESOLUTIONS)
def test_a_resolution_is_found_however_it_is_stated(tmp_path, name):
    write, mpp = RESOLUTIONS[name]
    write(tmp_path / name)
    with open_slide(tmp_path / name) as slide:
        assert slide.mpp == (pytest.approx((mpp, mpp), rel=1e-4) if mpp else None)
    assert not misread(tmp_path / name, fallback_mpp=0.5)
    assert bool(misread(tmp_path / name, fallback_mpp=0.25)) == bool(mpp)


def test_a_png_may_carry_a_scanners_large_profile(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png", icc_profile=bytes(13 << 20), compress_level=1)
    assert_true_pixels(tmp_path / "a.png")


def test_icc_colour_applies_the_scanners_profile_in_each_format(data, tmp_path):
    with openslide.OpenSlide(data / "slides/luna-1065626.svs") as scan:
        region = scan.read_region((4608, 6144), 0, (512, 512)).convert("RGB")
        expected = np.asarray(ImageCms.profileToProfile(region, scan.color_profile, ImageCms.createProfile("sRGB")))
    assert apart(expected, np.asarray(region)) > 8
    region.save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tif", np.asarray(region), iccprofile=region.info["icc_profile"])
    corners = {data / "slides/luna-1065626.svs": (4608, 6144), tmp_path / "a.png": (0, 0), tmp_path / "a.tif": (0, 0)}
    for path, corner in corners.items():
        with open_slide(path) as slide:
            assert apart(open_tiles(slide, 512, 512, "exact", "icc").read(*corner), expected) < 1
            assert apart(open_tiles(slide, 512, 512, "exact").read(*corner), np.asarray(region)) < 1


def test_icc_colour_says_if_a_profile_is_missing_and_refuses_a_bad_one(tmp_path):
    with open_slide(write_svs(tmp_path / "none.svs", PIXELS)) as slide:
        assert "no colour profile" in open_tiles(slide, 256, 256, "exact", "icc").warnings[0]
    with open_slide(write_svs(tmp_path / "bad.svs", PIXELS, iccprofile=b"rubbish" * 40)) as slide:
        assert not open_tiles(slide, 256, 256, "exact").warnings
        with pytest.raises(SlideError, match="without --colour icc"):
            open_tiles(slide, 256, 256, "exact", "icc")
