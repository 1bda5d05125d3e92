import imagecodecs
import numpy as np
import pytest
import tifffile
from fixtures import tissue_pixels, write_svs
from slide_files import apart
from support import corrupt

import wsi_pipeline
from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.segment.geojson import read_outlines
from wsi_pipeline.stages.slides.formats.codecs import shrink
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.formats.openslide_reader import OpenSlideReader
from wsi_pipeline.stages.slides.formats.tiff.reader import TiffReader
from wsi_pipeline.stages.slides.reading import direct
from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.reading.overview import read_overview
from wsi_pipeline.stages.slides.reading.plane import Plane
from wsi_pipeline.stages.slides.reading.tiles import open_tiles
from wsi_pipeline.stages.slides.slide import DamagedPixels

PIXELS = tissue_pixels(1100, 900)
HALF_MICRON = {"resolution": (20_000, 20_000), "resolutionunit": "CENTIMETER", "photometric": "rgb"}
CODINGS = {
    "ycbcr jpeg": {"compression": "jpeg"},
    "rgb jpeg": {"compression": "jpeg", "compressionargs": {"outcolorspace": "RGB"}, "subsampling": (1, 1)},
    "jpeg 2000": {"compression": "jpeg2000"},
    "webp": {"compression": "webp"},
    "lzw": {"compression": "lzw", "predictor": True},
    "deflate": {"compression": "zlib"},
    "strips": {"compression": "zlib", "tile": None, "rowsperstrip": 64},
}


def write_pyramid(path, pixels, downsamples=(1, 4), mpp=0.25):
    with tifffile.TiffWriter(path) as tiff:
        for by in downsamples:
            header = f"Aperio Image Library v12\n|MPP = {mpp}"
            tiff.write(shrink(pixels, by), tile=(240, 240), compression="jpeg", description=header, metadata=None)
    return path


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif", "misnamed.svs"])
def test_every_coding_reads_directly_and_gives_the_written_pixels(tmp_path, coding, name):
    tifffile.imwrite(tmp_path / name, PIXELS, **{"tile": (256, 256), **HALF_MICRON, **CODINGS[coding]})
    rng = np.random.default_rng(0)
    with open_slide(tmp_path / name) as slide:
        assert slide.mpp == pytest.approx((0.5, 0.5))
        for reduction in (1, 2):
            padded = np.pad(shrink(PIXELS, reduction), ((300, 300), (300, 300), (0, 0)), constant_values=255)
            plane = open_plane(slide, 0, reduction)
            assert plane.method == "direct"
            for x, y in rng.integers(-300, 900 // reduction, (6, 2)).tolist():
                expected = padded[y + 300 : y + 600, x + 300 : x + 600]
                assert apart(plane.read(x, y, 300, 300), expected) < 4
                assert apart(Plane(slide, 0, reduction).read(x, y, 300, 300), expected) < 4


@pytest.mark.parametrize(
    "name",
    [
        "CMU-1-Small-Region.svs",
        "CMU-1-Small-Region.jpeg.tiff",
        "luna-1065626.svs",
        "TCGA-CR-7395-01A-01-TS1.svs",
        "CropBreastSlide.tiff",
        "OS-2-ndpi.ome.tif",
    ],
)
def test_the_direct_read_gives_the_general_readers_pixels_on_real_slides(data, name):
    with open_slide(data / "slides" / name) as slide:
        plane = open_plane(slide, 0, 1)
        x, y = slide.levels[0].width // 2 - 301, slide.levels[0].height // 2 - 299
        assert plane.method == "direct"
        assert apart(plane.read(x, y, 600, 600), slide.read(0, x, y, 600, 600)) < 0.5


def test_a_decoder_that_disagrees_is_not_used(tmp_path, monkeypatch):
    swapped = [lambda data, index, reduction: imagecodecs.jpeg8_decode(data)[..., ::-1]]
    monkeypatch.setattr(direct, "fast_decoders", lambda page, file: swapped)
    with open_slide(write_svs(tmp_path / "a.svs", PIXELS)) as slide:
        assert open_plane(slide, 0, 1).method == "openslide"


def test_each_stored_tile_is_decoded_once(tmp_path, monkeypatch):
    with open_slide(write_svs(tmp_path / "a.svs", PIXELS)) as slide:
        plane = open_plane(slide, 0, 1)
        decoded, decode = [], plane.stored_tile
        monkeypatch.setattr(plane, "stored_tile", lambda index: decoded.append(index) or decode(index))
        for y, x in np.ndindex(2, 3):
            plane.read(x * 512, y * 512, 512, 512)
    assert sorted(decoded) == list(range(20))


def test_ome_pyramid_planar_colour_and_units(tmp_path):
    facts = {"axes": "CYX", "PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.25}
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        options = {"tile": (256, 256), "photometric": "minisblack"}
        tiff.write(PIXELS.transpose(2, 0, 1), subifds=1, metadata=facts, **options)
        tiff.write(shrink(PIXELS, 3).transpose(2, 0, 1), subfiletype=1, **options)
    with open_slide(tmp_path / "a.ome.tif") as slide:
        plane = open_plane(slide, 1, 1)
        assert slide.mpp == pytest.approx((0.25, 0.25))
        for corner in (0, 1, 77, 200):
            assert np.array_equal(plane.read(corner, corner, 90, 90), shrink(PIXELS, 3)[corner:, corner:][:90, :90])


@pytest.mark.parametrize("reader", [OpenSlideReader, TiffReader])
def test_unscanned_tiles_are_background_never_black(tmp_path, reader):
    tiles = [np.full((256, 256, 3), 120, np.uint8), None, None, np.full((256, 256, 3), 120, np.uint8)]
    tifffile.imwrite(
        tmp_path / "a.tif",
        iter(tiles),
        shape=(512, 512, 3),
        dtype="uint8",
        tile=(256, 256),
        compression="zlib",
        **HALF_MICRON,
    )
    with reader(tmp_path / "a.tif") as slide:
        plane = open_plane(slide, 0, 2)
        assert slide.read(0, 255, 0, 2, 1).tolist() == [[[120] * 3, [255] * 3]]
        assert plane.read(127, 0, 2, 1).tolist() == [[[120] * 3, [255] * 3]]
        assert slide.read(0, 511, 511, 2, 1).tolist() == [[[120] * 3, [255] * 3]]


@pytest.mark.parametrize("how", ["zeros", "middle"])
@pytest.mark.parametrize("make_plane", [open_plane, Plane])
def test_a_corrupt_tile_costs_only_the_reads_that_touch_it(tmp_path, how, make_plane):
    corrupt(path := write_svs(tmp_path / "a.svs", PIXELS), [6], how=how)
    with open_slide(path) as slide:
        plane = make_plane(slide, 0, 1)
        with pytest.raises(DamagedPixels):
            plane.read(200, 200, 100, 100)
        assert apart(plane.read(480, 240, 240, 240), PIXELS[240:480, 480:720]) < 4


def test_tiles_span_the_same_tissue_whatever_the_pyramid_and_the_mode(tmp_path):
    pixels = tissue_pixels(2048, 2048)
    with open_slide(write_pyramid(tmp_path / "a.svs", pixels, (1, 4, 16))) as slide:
        for read, chosen, by in (("exact", (0, 2), 2), ("fast", (1, 1), 4)):
            tiles = open_tiles(slide, 1024, 512, read)
            assert (tiles.plane.level, tiles.plane.reduction) == chosen
            assert apart(tiles.read(1024, 0), shrink(pixels[:1024, 1024:], by)) < 8


def test_the_overview_steps_past_a_damaged_coarse_level(tmp_path):
    pixels = tissue_pixels(4096, 2048)
    corrupt(path := write_pyramid(tmp_path / "a.svs", pixels), [1], page=1)
    with open_slide(path) as slide:
        overview = read_overview(slide, 0.25, 8)
    assert not overview.damaged
    assert apart(overview.pixels, shrink(pixels, int(overview.downsample))) < 3


def test_the_overview_is_bounded_and_placed_at_the_slides_bounds(tmp_path):
    with open_slide(write_svs(tmp_path / "a.svs", PIXELS)) as slide:
        slide.bounds = (400, 200, 600, 400)
        overview = read_overview(slide, 0.5, 8)
        assert overview.origin == (400, 200)
        assert apart(overview.pixels, shrink(PIXELS[200:600, 400:1000], int(overview.downsample))) < 3
        slide.bounds = (0, 0, 20_000, 100)
        assert max(read_overview(slide, 0.5, 0.5).pixels.shape) <= 4096


def declare_width(path, width):
    tifffile.imwrite(path, PIXELS, tile=(256, 256), **HALF_MICRON)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["ImageWidth"].overwrite(width)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_text("not a slide"), "no reader can open it"),
        (
            lambda path: tifffile.imwrite(
                path, np.zeros((5, 300, 300), np.uint16), tile=(256, 256), metadata={"axes": "CYX"}, ome=True
            ),
            "fluorescence",
        ),
        (lambda path: declare_width(path, 2_000_000_000), "declares a size"),
        (lambda path: declare_width(path, 90_000), "declares a size"),
    ],
)
def test_an_unreadable_file_gets_its_cause(tmp_path, write, cause):
    write(tmp_path / "a.tif")
    with pytest.raises(SlideError, match=cause):
        open_slide(tmp_path / "a.tif")


LEICA = """<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection name="c" sizeX="2000000" sizeY="2000000"><barcode>YQ==</barcode><image name="i">
<pixels sizeX="1100" sizeY="900"><dimension sizeX="1100" sizeY="900" r="0" ifd="0"/></pixels>
<view sizeX="550000" sizeY="450000" offsetX="1024000" offsetY="512000"/><scanSettings>
<objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>
</scanSettings></image></collection></scn>"""


def test_a_slide_with_bounds_has_level_0_tiles_and_outlines_that_count_from_the_bounds(tmp_path):
    options = {"tile": (256, 256), "compression": "jpeg", "description": LEICA, "metadata": None, **HALF_MICRON}
    tifffile.imwrite(tmp_path / "a.scn", PIXELS, **options)
    wsi_pipeline.tile(tmp_path / "a.scn", out=tmp_path)
    coords = np.load(next(tmp_path.glob("tiles/*/a.npy"))).tolist()
    assert coords == [[2048, 1024], [2560, 1024], [2048, 1536], [2560, 1536]]
    assert read_outlines(next(tmp_path.glob("tissue/*/a.geojson")).read_bytes()).centroid.coords[0] == pytest.approx(
        (550, 450), abs=20
    )
    with open_slide(tmp_path / "a.scn") as slide:
        assert slide.bounds == (2048, 1024, 1100, 900)
        assert apart(open_tiles(slide, 512, 512, "exact").read(2560, 1024), PIXELS[:512, 512:1024]) < 4
