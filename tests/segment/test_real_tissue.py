"""The rule on real pictures, against model-labelled outlines and published artefact masks."""

import zipfile

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from segmentation import LABELS, STAINS, load_overview, load_stain

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.segment.tissue import find_tissue

MOST_ARTEFACT = {"coverslip.png": 0.2, "needle-biopsy.jpeg": 0.3}
# What counts as glass in these two includes sparse fat and ink that the outlines leave out.
MOST_GLASS = {"pen-blue-pale.png": 0.3, "pen-three-colours.png": 0.15}


def segment(pixels, mpp, overview_mpp):
    overview = cv2.resize(pixels, None, fx=mpp / overview_mpp, fy=mpp / overview_mpp, interpolation=cv2.INTER_AREA)
    return find_tissue(overview, overview_mpp, SegmentSettings())


def read(data, name, level=0):
    return tifffile.imread(data / "slides" / name, level=level)


@pytest.mark.parametrize("name", LABELS)
def test_overview(data, name):
    overview = load_overview(data, name)
    mask = find_tissue(overview.pixels, overview.mpp, SegmentSettings()).mask
    assert mask[overview.tissue].sum() >= 0.9 * overview.tissue.sum()
    assert mask[overview.artefact].sum() <= MOST_ARTEFACT.get(name, 0.1) * overview.artefact.sum()
    assert mask[overview.glass].mean() <= MOST_GLASS.get(name, 0.06)


@pytest.mark.parametrize("factor", [0.5, 2])
@pytest.mark.parametrize("name", ["coverslip.png", "faint.png", "pen-green.png"])
def test_a_wrong_estimate_of_the_resolution_changes_little(data, name, factor):
    overview = load_overview(data, name)
    mask = find_tissue(overview.pixels, overview.mpp * factor, SegmentSettings()).mask
    assert mask[overview.tissue].mean() >= 0.9
    assert mask[overview.artefact].sum() <= 1.2 * MOST_ARTEFACT.get(name, 0.1) * overview.artefact.sum()
    assert mask[overview.glass].mean() <= 0.08


@pytest.mark.parametrize("dye", [(1.1, 0.8, 0.4), (1.2, 1.9, 2.4), (0.12, 1.1, 0.75)], ids=["blue", "brown", "red"])
def test_real_tissue_restained_in_the_colour_of_a_pen_is_kept(data, dye):
    overview = load_overview(data, "coverslip.png")
    amount = np.log(243 / overview.pixels[..., 1:2].clip(1, 243))
    pixels = (243 * np.exp(-amount / np.median(amount[overview.tissue]) * dye)).astype(np.uint8)
    assert find_tissue(pixels, overview.mpp, SegmentSettings()).mask[overview.tissue].mean() > 0.95


def test_a_blurred_section_is_not_taken_for_violet_ink(data):
    overview = load_overview(data, "purple.png")
    blurred = cv2.GaussianBlur(overview.pixels, (0, 0), 1.5)
    assert find_tissue(blurred, overview.mpp, SegmentSettings()).mask[overview.tissue].mean() > 0.9


@pytest.mark.parametrize(
    ("name", "level", "mpp", "overview_mpp", "least", "most"),
    [
        ("CMU-1-Small-Region.svs", 0, 0.5, 2, 0.36, 0.5),
        ("luna-1065626.svs", 1, 2, 8, 0.006, 0.013),
        ("TCGA-CR-7395-01A-01-TS1.svs", 1, 8, 8, 0.6, 0.68),
        ("OS-1-detail.ome.tif", 0, 0.227, 2, 0.99, 1),
        ("OS-2-ndpi.ome.tif", 0, 0.227, 2, 0.88, 1),
        ("CropBreastSlide.tiff", 0, 0.5, 2, 0.99, 1),
    ],
)
def test_share_of_a_slide_that_is_tissue(data, name, level, mpp, overview_mpp, least, most):
    found = segment(read(data, name, level), mpp, overview_mpp)
    assert least <= found.mask.mean() <= most
    assert found.artefact_fraction < 0.01


def test_dapi_is_refused(data):
    with pytest.raises(SlideError, match="fluorescence"):
        segment(read(data, "test3-DAPI-2-(387).ndpi", 1), 0.9, 2)


@pytest.mark.parametrize("overview_mpp", [2, 16])
@pytest.mark.parametrize("kind", ["lymphocytes", "tumour", "stroma", "mucosa"])
def test_dense_colon_tiles_are_never_ink(data, kind, overview_mpp):
    with zipfile.ZipFile(data / "colon-tiles.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.startswith(kind))
        tiles = [imagecodecs.jpeg8_decode(archive.read(name))[:128, :128] for name in names]
    tiles = [cv2.resize(tile, (32, 32), interpolation=cv2.INTER_AREA) for tile in tiles]
    # Alike tiles side by side make the broad dark and red fields that could pass for a stroke.
    tiles.sort(key=lambda tile: tile[..., 1].mean())
    mosaic = np.vstack([np.hstack(tiles[row : row + 25]) for row in range(0, 625, 25)])
    found = segment(np.pad(mosaic, ((160, 160), (160, 160), (0, 0)), constant_values=243), 2, overview_mpp)
    margin = 320 // overview_mpp
    assert found.mask[margin:-margin, margin:-margin].mean() > 0.995
    assert found.artefact_fraction == 0


@pytest.mark.parametrize("overview_mpp", [4, 8, 20])
def test_an_ellipse_of_repeated_tissue_is_kept_whole(data, overview_mpp):
    crop = cv2.resize(read(data, "OS-1-detail.ome.tif"), (68, 68), interpolation=cv2.INTER_AREA)
    pixels = np.pad(crop, ((0, 932), (0, 932), (0, 0)), mode="symmetric")
    pixels[np.hypot(*(np.indices((1000, 1000)) - 499.5)) > 450] = 243
    mask = segment(pixels, 4, overview_mpp).mask
    radius = np.hypot(*((np.indices(mask.shape) + 0.5) / len(mask) - 0.5))
    assert mask[radius < 0.445].all()
    assert not mask[radius > 0.465].any()


@pytest.mark.parametrize("mpp", [8, 20])
@pytest.mark.parametrize("name", STAINS)
def test_stains_beyond_he(data, name, mpp):
    picture = load_stain(data, name)
    mask = find_tissue(picture.pixels, mpp, SegmentSettings()).mask
    assert mask[picture.tissue].mean() > 0.85
    assert mask[picture.artefact].sum() <= 0.05 * picture.artefact.sum()
    # Stray cells lie outside a cytospin's disc too, and some tinted glass is kept.
    assert mask[picture.glass].mean() < (0.65 if "cytospin" in name else 0.2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("light", [0.3, 0.55, (0.8, 0.7, 0.5)])
@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "CropBreastSlide.tiff"])
def test_a_photograph_in_poor_light_has_the_same_tissue(data, name, light):
    pixels = cv2.resize(read(data, name), None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    bright = segment(pixels, 2, 2)
    dim = segment((pixels * np.array(light)).astype(np.uint8), 2, 2)
    assert (dim.mask == bright.mask).mean() > 0.95
    assert dim.artefact_fraction == 0
