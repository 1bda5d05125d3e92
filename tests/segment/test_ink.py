"""Pathologists' real marks, and black fill. Only the development half is used here."""

import subprocess
import sys

import cv2
import numpy as np
import pytest
from ink import as_it_is, enlarged, in_red, score, translucent_red
from pen_slides import KNOWN_FAILURES, halves, load_pen_slide
from segmentation import load_overview

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.segment.tissue import find_tissue


def test_the_halves_share_no_slide(data):
    development, held_out = halves(data).values()
    assert (len(development), len(held_out), len({*development, *held_out})) == (32, 31, 63)
    assert set(KNOWN_FAILURES) < set(development)


@pytest.mark.parametrize(
    ("name", "form"),
    [("00085", enlarged), ("00147", enlarged), ("00175", as_it_is), ("00187", in_red), ("00187", translucent_red)],
)
def test_circled_tissue_is_kept_and_the_circle_is_not(data, name, form):
    found = score(form(load_pen_slide(data, name)))
    assert found.tissue_lost < 0.02
    assert found.ink_kept < 0.1


def test_blood_in_a_vessel_is_not_red_ink(data):
    slide = load_pen_slide(data, "00079")
    red, green, _ = np.moveaxis(slide.pixels.astype(int), 2, 0)
    blood = cv2.erode(((red > 170) & (red > green + 75)).astype(np.uint8), np.ones((5, 5), np.uint8)) > 0
    assert blood.sum() > 300
    assert find_tissue(slide.pixels, slide.mpp, SegmentSettings()).mask[blood].mean() > 0.99


@pytest.mark.parametrize("dye", [(0.6, 1, 1.3), (1.2, 1.9, 2.4), (1.3, 1.5, 1.6), (1.1, 0.8, 0.4), (0.25, 1.3, 0.9)])
def test_smooth_tumour_is_kept_in_the_colour_of_dab_melanin_trichrome_or_blood(data, dye):
    slide, window = load_pen_slide(data, "00217"), np.s_[:, 250:800]
    amount = (np.log(243 / slide.pixels[..., 1].clip(1, 243)) * slide.circled)[window]
    tissue = slide.circled_tissue[window]
    pixels = (243 * np.exp(-amount[..., None] / np.median(amount[tissue]) * dye)).astype(np.uint8)
    assert find_tissue(pixels, 20, SegmentSettings()).mask[tissue].mean() > 0.95


@pytest.mark.parametrize("settings", [{}, {"remove_artefacts": False}, {"method": "all"}])
@pytest.mark.parametrize("margin", [10, 600])
def test_black_fill_is_neither_tissue_nor_ink(data, settings, margin):
    section = cv2.resize(load_overview(data, "purple.png").pixels, (240, 150), interpolation=cv2.INTER_AREA)
    section[10:30, 10:30] = 0  # a tile that was skipped
    found = find_tissue(np.pad(section, ((margin, 0), (0, margin), (0, 0))), 12, SegmentSettings(**settings))
    scanned = found.mask[margin:, :-margin]
    assert found.mask.sum() == scanned.sum() and not scanned[10:30, 10:30].any()
    assert scanned[section[..., 1].clip(0, 200) % 200 > 0].mean() > 0.98
    assert (found.artefact_fraction, found.warnings) == (0, ())


@pytest.mark.parametrize("colour", [(0, 60, 220), (200, 40, 160)])
def test_fluorescence_on_pure_black_is_still_refused(colour):
    picture = cv2.circle(np.zeros((200, 200, 3), np.uint8), (100, 100), 50, colour, cv2.FILLED)
    with pytest.raises(SlideError, match="fluorescence"):
        find_tissue(picture, 8, SegmentSettings())


def test_the_network_needs_no_torch():
    program = (
        "import sys, numpy; from wsi_pipeline.stages.segment.tissue import *;"
        "find_tissue(numpy.full((9, 9, 3), 240, 'u1'), 8, SegmentSettings()); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
