"""Disks that fail for a while, and the memory that readers share."""

import errno
import mmap
import os
from pathlib import Path

import numpy as np
import openslide
import pytest
from fixtures import tissue_pixels, write_svs
from hypothesis import given, settings
from hypothesis import strategies as st

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.slides.formats.openslide_reader import OpenSlideReader
from wsi_pipeline.stages.slides.formats.tiff.reader import TiffReader
from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.reading.plane import Plane
from wsi_pipeline.stages.slides.reading.shared_tiles import HEADER, SharedTiles
from wsi_pipeline.stages.slides.remote import retrying
from wsi_pipeline.stages.slides.slide import DamagedPixels

STALE = OSError(errno.ESTALE, "Stale file handle")
# For each way of reading: the calls that fail during an outage, and how.
OUTAGES = {
    "direct": (OpenSlideReader, open_plane, [(os, "pread", STALE)]),
    "tifffile": (TiffReader, Plane, [(os, "pread", STALE)]),
    "openslide": (
        OpenSlideReader,
        Plane,
        [(openslide.OpenSlide, "read_region", openslide.OpenSlideError("Cannot read raw tile")), (Path, "open", STALE)],
    ),
}


@pytest.mark.parametrize("method", OUTAGES)
@pytest.mark.parametrize("pauses", [2, 99])
def test_an_outage_is_waited_out_or_fails_the_slide_and_is_never_damage(tmp_path, monkeypatch, method, pauses):
    reader, plane_of, failing = OUTAGES[method]
    paused = []

    def during_outage(real, error):
        def call(*arguments, **options):
            if len(paused) < pauses:
                raise error
            return real(*arguments, **options)

        return call

    with reader(write_svs(tmp_path / "a.svs", tissue_pixels(480, 480))) as slide:
        plane = plane_of(slide, 0, 1)
        expected = plane.read(0, 0, 480, 480)
    with reader(tmp_path / "a.svs") as slide:
        plane = plane_of(slide, 0, 1)
        monkeypatch.setattr(retrying.time, "sleep", paused.append)
        for owner, name, error in failing:
            monkeypatch.setattr(owner, name, during_outage(getattr(owner, name), error))
        if pauses <= len(retrying.PAUSES):
            assert np.array_equal(plane.read(0, 0, 480, 480), expected) and len(paused) == pauses
        else:
            with pytest.raises(SlideError, match="disk kept failing") as raised:
                plane.read(0, 0, 480, 480)
            assert not isinstance(raised.value, DamagedPixels)
        monkeypatch.undo()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 30), st.integers(-1, 999)), max_size=40))
def test_shared_memory_gives_the_right_tile_or_none(writes):
    memory, sides = mmap.mmap(-1, 1000), (4, 7)
    views = [SharedTiles(memory, bytes([plane] * 16), side * side * 3) for plane, side in enumerate(sides)]

    def tile(plane, index):
        return np.random.default_rng([plane, index]).integers(256, size=(sides[plane], sides[plane], 3), dtype=np.uint8)

    for plane, index, torn in writes:
        views[plane].put(index, tile(plane, index))
        assert np.array_equal(views[plane].get(index), tile(plane, index))
        if torn >= HEADER.size:
            memory[torn] ^= 0xFF
    for plane, index, _ in writes:
        assert (found := views[plane].get(index)) is None or np.array_equal(found, tile(plane, index))
