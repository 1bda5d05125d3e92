"""The rule on pictures painted in optical density, where the truth is known."""

import cv2
import numpy as np
import pytest

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.segment.tissue import find_tissue

MPP, SHAPE = 12, (400, 560)
HAEMATOXYLIN, EOSIN, DAB = np.array([0.65, 0.70, 0.29]), np.array([0.15, 0.85, 0.5]), np.array([0.27, 0.57, 0.78])
COUNTERSTAIN = np.array([0.8, 0.55, 0.3])
INKS = {
    "black": (20, 20, 22),
    "grey": (120, 120, 120),
    "blue": (40, 90, 200),
    "pale blue": (150, 185, 228),
    "green": (30, 150, 110),
    "red": (210, 25, 40),
    "thin red": (220, 130, 155),
    "orange": (240, 140, 30),
    "yellow": (240, 225, 60),
    "brown": (120, 75, 40),
    "violet": (110, 45, 170),
    "pink": (230, 70, 170),
}


def ellipse(centre=(190, 200), axes=(140, 150)):
    return cv2.ellipse(np.zeros(SHAPE, np.uint8), centre, axes, 0, 0, 360, 1, cv2.FILLED) > 0


def line(start, end, microns):
    return cv2.line(np.zeros(SHAPE, np.uint8), start, end, 1, round(microns / MPP)) > 0


def stain(where, dye, amount, seed=0):
    """The density of a dye that varies from cell to cell."""
    cells = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=SHAPE), (0, 0), 0.7)
    return (where * amount * np.exp(0.35 * cells / cells.std()))[..., None] * dye


def he(where, strength=1.0):
    return stain(where, HAEMATOXYLIN, 0.35 * strength, 1) + stain(where, EOSIN, 0.45 * strength, 2)


def pen(where, colour):
    """The density of ink, blurred because it lies above the plane of focus."""
    return cv2.GaussianBlur(where.astype(float), (0, 0), 30 / MPP)[..., None] * np.log(243 / np.array(colour))


def scan(density, glass=(243, 243, 243), noise=0.5):
    light = np.array(glass) * np.exp(-density) + np.random.default_rng(9).normal(0, noise, (*SHAPE, 3))
    return np.clip(light, 0, 255).round().astype(np.uint8)


def segment(picture, **settings):
    return find_tissue(picture, MPP, SegmentSettings(**settings))


def assert_finds(found, tissue):
    assert found.mask[tissue].mean() > 0.97
    assert not found.mask[cv2.dilate(tissue.astype(np.uint8), np.ones((9, 9))) == 0].any()


@pytest.mark.parametrize("glass", [(243, 243, 243), (255, 255, 255), (215, 215, 215), (240, 228, 235), (238, 236, 215)])
def test_plain_section_on_any_glass(glass):
    found = segment(scan(he(ellipse()), glass))
    assert_finds(found, ellipse())
    assert (found.artefact_fraction, found.warnings) == (0, ())


def test_faded_sections_are_found_beside_a_dark_one():
    dark, faded, small = ellipse((120, 200), (90, 150)), ellipse((350, 120), (100, 80)), ellipse((400, 320), (25, 25))
    found = segment(scan(he(dark, 2.5) + he(faded | small, 0.1)))
    assert_finds(found, dark | faded | small)
    assert found.mask[small].mean() > 0.95


def test_a_wholly_faded_slide_is_found_with_a_warning():
    found = segment(scan(he(ellipse(), 0.1)))
    assert_finds(found, ellipse())
    assert "faint" in found.warnings[0]


@pytest.mark.parametrize("dab", [0.1, 0.2, 0.6, 2.0])
def test_ihc_keeps_brown_and_the_pale_tissue_beside_it(dab):
    positive = ellipse() & (np.arange(SHAPE[1]) < 190)
    found = segment(scan(stain(ellipse(), COUNTERSTAIN, 0.15) + stain(positive, DAB, dab, 1)))
    assert_finds(found, ellipse())


@pytest.mark.parametrize("dye", [COUNTERSTAIN, (1.0, 0.65, 0.25), (0.9, 0.3, 0.15), (0.6, 0.6, 0.6), (0.1, 0.9, 0.7)])
def test_grainy_tissue_in_the_colour_of_a_pen_is_kept(dye):
    assert_finds(segment(scan(stain(ellipse(), np.array(dye), 1.2))), ellipse())


def test_thin_biopsy():
    core = line((20, 60), (540, 330), 200)
    assert_finds(segment(scan(he(core))), core)


def test_fat_is_kept_whole():
    assert_finds(segment(scan(stain(fat_walls() & ellipse(), EOSIN, 0.08))), ellipse())


def fat_walls():
    centres = np.random.default_rng(0).random(SHAPE) < (MPP / 80) ** 2
    cells = cv2.distanceTransformWithLabels((~centres).astype(np.uint8), cv2.DIST_L2, 3)[1]
    return (cells != np.roll(cells, 1, 0)) | (cells != np.roll(cells, 1, 1))


@pytest.mark.parametrize("noise", [0, 0.5])
@pytest.mark.parametrize("with_stained_part", [True, False])
@pytest.mark.parametrize("kind", ["stroma", "fat"])
def test_ihc_keeps_tissue_that_has_no_colour(kind, with_stained_part, noise):
    grey = stain(ellipse(), np.ones(3), 0.03) if kind == "stroma" else stain(fat_walls() & ellipse(), np.ones(3), 0.03)
    stained = ellipse() & (np.arange(SHAPE[1]) < 110) & with_stained_part
    mask = segment(scan(grey + stain(stained, COUNTERSTAIN, 0.3), noise=noise)).mask
    assert mask[ellipse()].mean() > 0.97
    assert not mask[~ellipse(axes=(155, 165))].any()


def test_a_shadow_beside_an_ihc_section_is_not_tissue():
    shadow = cv2.GaussianBlur(ellipse((400, 200), (100, 150)).astype(float), (0, 0), 10)[..., None] * 0.05
    assert_finds(segment(scan(stain(ellipse(), COUNTERSTAIN, 0.3) + shadow, noise=1)), ellipse())


def specks(where, per_mm2):
    return where & (np.random.default_rng(3).random(SHAPE) < per_mm2 * MPP**2 / 1e6)


@pytest.mark.parametrize("per_mm2", [30, 300])
@pytest.mark.parametrize("dye", [COUNTERSTAIN, HAEMATOXYLIN + EOSIN])
def test_scattered_cells_are_kept(dye, per_mm2):
    cells = specks(ellipse(), per_mm2)
    mask = segment(scan(stain(cells, dye, 0.25))).mask
    assert mask[cells].mean() > 0.95
    assert not mask[~ellipse(axes=(160, 170))].any()


def test_dust_is_not_cells():
    assert not segment(scan(stain(specks(True, 5), np.ones(3), 0.3))).mask.any()


@pytest.mark.parametrize("glass", [(135, 135, 135), (80, 80, 80), (205, 170, 120), (120, 140, 175)])
def test_dim_or_coloured_light_changes_nothing(glass):
    found = segment(scan(he(ellipse()), glass))
    assert_finds(found, ellipse())
    assert found.artefact_fraction == 0


def test_a_smooth_pool_of_colloid_is_not_ink():
    pool = ellipse(axes=(45, 40))
    found = segment(scan(he(ellipse() & ~pool) + pool[..., None] * np.array([0.1, 0.7, 0.48])))
    assert_finds(found, ellipse())


@pytest.mark.parametrize("colour", INKS)
def test_pen_beside_tissue_is_dropped(colour):
    found = segment(scan(he(ellipse()) + pen(line((420, 40), (480, 360), 700), INKS[colour])))
    assert_finds(found, ellipse())
    assert found.artefact_fraction == pytest.approx(0.26, abs=0.04)
    assert "dropped as ink" in found.warnings[0]


@pytest.mark.parametrize("colour", ["black", "pale blue", "thin red", "violet"])
def test_pen_alone_gives_no_tissue(colour):
    assert not segment(scan(pen(line((60, 80), (480, 300), 700), INKS[colour]))).mask.any()


@pytest.mark.parametrize("colour", ["black", "blue", "green", "red"])
@pytest.mark.parametrize("section", [he(ellipse()), stain(ellipse(), COUNTERSTAIN, 0.3)], ids=["H&E", "IHC"])
def test_pen_across_tissue_costs_only_what_it_covers(colour, section):
    stroke = line((250, 200), (520, 220), 700)
    found = segment(scan(section + pen(stroke, INKS[colour])))
    assert found.mask[stroke].mean() < 0.1
    assert found.mask[ellipse() & ~stroke].mean() > 0.96


def test_grey_matter_that_is_left_out_gives_a_warning():
    scratch = line((20, 60), (540, 330), 150)
    found = segment(scan(stain(scratch, np.ones(3), 0.4)))
    assert not found.mask.any()
    assert "left out" in found.warnings[0]


def test_artefacts_can_be_kept():
    stroke = line((420, 40), (480, 360), 700)
    found = segment(scan(he(ellipse()) + pen(stroke, INKS["black"])), remove_artefacts=False)
    assert found.mask[stroke | ellipse()].mean() > 0.99
    assert found.artefact_fraction == 0


@pytest.mark.parametrize("glass", [(255, 255, 255), (236, 218, 230), (232, 230, 200), (205, 215, 235)])
@pytest.mark.parametrize(("noise", "vignette"), [(0, 0), (4, 0), (0.5, 0.3), (3, 0.2)])
def test_blank_slide_has_no_tissue(glass, noise, vignette):
    y, x = np.indices(SHAPE)
    shade = vignette * 2 * ((y / SHAPE[0] - 0.5) ** 2 + (x / SHAPE[1] - 0.5) ** 2)
    assert not segment(scan(shade[..., None] * np.array([0.9, 1, 1.1]), glass, noise)).mask.any()


@pytest.mark.parametrize("glass", [(228, 228, 228), (238, 226, 234)])
def test_glass_beside_unscanned_white_is_not_tissue(glass):
    picture = scan(he(ellipse(axes=(60, 60))), glass, noise=1.5)
    picture[:, 290:] = picture[:90] = 255
    assert_finds(segment(picture), ellipse(axes=(60, 60)))


@pytest.mark.parametrize("strength", [0.15, 1, 3])
def test_a_picture_with_no_glass_is_all_tissue(strength):
    found = segment(scan(he(np.ones(SHAPE), strength)))
    assert found.mask.mean() > 0.99
    assert "no clear glass" in found.warnings[-1]


def test_piece_and_hole_sizes_are_physical():
    hole, piece = ellipse(axes=(20, 20)), ellipse((450, 200), (20, 20))  # 0.18 mm² each
    picture = scan(he(ellipse() & ~hole | piece))
    for mm2, small in ((0.08, False), (0.3, True)):
        mask = segment(picture, min_piece_mm2=mm2, min_hole_mm2=mm2).mask
        assert (mask[200, 190], mask[200, 450]) == (small, not small)


@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (40, 40)])
def test_tiny_blank_pictures(shape):
    mask = find_tissue(np.full((*shape, 3), 240, np.uint8), 2, SegmentSettings()).mask
    assert mask.shape == shape
    assert not mask.any()


def test_fluorescence_is_refused_even_beside_white_fill():
    picture = np.clip(stain(ellipse(), np.array([0, 0.3, 1]), 150) + 8, 0, 254).astype(np.uint8)
    picture[:, 400:] = 255
    with pytest.raises(SlideError, match="fluorescence"):
        segment(picture)
    assert "fluorescence" in segment(picture, method="all").warnings[0]


def test_method_all_takes_the_glass_too():
    assert segment(scan(he(ellipse())), method="all").mask.all()


def test_region_folders_stay_out_of_the_key():
    assert SegmentSettings(include="a", exclude="b").content() == SegmentSettings().content()
    assert SegmentSettings(method="all").content() != SegmentSettings().content()
