import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from fixtures import tissue_pixels, write_svs
from stand_in import StandIn
from support import corrupt

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.extract.encoder import Encoder, resize_tiles
from wsi_pipeline.stages.extract.encoders.backbones import load_backbone
from wsi_pipeline.stages.extract.feed import Feed
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.reading.readers import ReaderPool

SIDE = 256
COORDS = np.argwhere(np.ones((6, 5)))[:, ::-1] * SIDE
ALL = {0: np.ones(len(COORDS), bool)}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def readers():
    with closing(ReaderPool(3, stall_seconds=120)) as pool:
        yield pool


@pytest.fixture
def slide(readers, tmp_path):
    def write(seed, **options):
        path = write_svs(tmp_path / f"{seed}.svs", tissue_pixels(5 * SIDE, 6 * SIDE, seed, seed / 4), **options)
        with open_slide(path) as opened:
            plane = open_plane(opened, 0, 1)
            tiles = np.stack([plane.read(x, y, SIDE, SIDE) for x, y in COORDS.tolist()])
        return readers.source(path, SIDE, SIDE, "exact"), torch.from_numpy(tiles)

    return write


def rows(batches, index=0):
    return np.concatenate([batch.features[index] for batch in batches if index in batch.features])


@pytest.mark.parametrize(
    ("device", "accelerated"), [("cpu", False), ("cpu", True), pytest.param("cuda", True, marks=needs_cuda)]
)
@pytest.mark.parametrize("codec", ["jpeg", "jpeg2000"])
def test_rows_match_coordinates_however_many_processes_read(slide, readers, tiny_weights, device, accelerated, codec):
    encoder, (source, tiles) = (
        Encoder(partial(load_backbone, tiny_weights), device, "float32"),
        slide(0, compression=codec),
    )
    encoder.accelerated, expected = accelerated, encoder(resize_tiles(tiles, encoder.preprocessing))
    wanted = ALL | {1: np.arange(len(COORDS)) >= 12}
    batches = list(Feed([encoder, encoder], readers, 3, 12).batches(source, COORDS, wanted, time.monotonic()))
    np.testing.assert_allclose(rows(batches), expected, atol=2e-3)
    np.testing.assert_allclose(rows(batches, 1), expected[12:], atol=2e-3)


def test_buffers_are_reused_only_once_the_device_has_read_them(slide, readers, tiny_weights):
    device = StandIn(partial(load_backbone, tiny_weights), "cpu", seconds=0.02)
    feed, slides = Feed([device], readers, 1, 2), [slide(seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda each: rows(feed.batches(each[0], COORDS, ALL, 0)), slides))
    for features, (_, tiles) in zip(found, slides, strict=True):
        assert np.array_equal(features, tiles.flatten(1)[:, : device.width])


def test_the_next_slide_reaches_the_device_before_the_last_one_has_left_it(slide, readers, tiny_weights):
    class Holding(StandIn):
        """Finishes nothing until it has been given two batches."""

        def start(self, images, *options):
            result = super().start(images, *options)
            if self.spans is None:
                return result
            if len(self.spans) == 2:
                both_given.set()
            return lambda: result() if both_given.wait(60) else None

    both_given = threading.Event()
    feed = Feed([Holding(partial(load_backbone, tiny_weights), "cpu")], readers, 2, None)
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda each: rows(feed.batches(each[0], COORDS, ALL, 0)), [slide(0), slide(1)]))
    assert [len(features) for features in found] == [len(COORDS)] * 2


def test_a_slow_writer_does_not_hold_up_the_device(slide, readers, tiny_weights):
    device = StandIn(partial(load_backbone, tiny_weights), "cpu")
    feed = Feed([device], readers, 1, 2)
    with closing(feed.batches(slide(0)[0], COORDS, ALL, 0)) as stuck:
        next(stuck)
        list(feed.batches(slide(1)[0], COORDS, ALL, 0))
        assert len(device.spans) == len(COORDS)


def test_damage_is_named_and_a_failure_leaves_the_feed_usable(slide, readers, tiny_weights):
    device, (source, _) = StandIn(partial(load_backbone, tiny_weights), "cpu"), slide(0, tile=(SIDE, SIDE))
    feed, start = Feed([device], readers, 1, 16), device.start
    corrupt(source.path, [11, 27])

    def fail(*_, **__):
        raise SlideError("no memory")

    for device.start in [fail] * 5:
        with pytest.raises(SlideError):
            list(feed.batches(source, COORDS, ALL, 0))
    device.start = start
    assert [batch.damaged for batch in feed.batches(source, COORDS, ALL, 0)] == [[11], [27]]


def test_a_feed_that_is_dropped_frees_its_encoders(slide, readers, tiny_weights):
    feed = Feed([Encoder(partial(load_backbone, tiny_weights), "cpu")], readers, 2, None)
    list(feed.batches(slide(0)[0], COORDS, ALL, 0))
    encoder = weakref.ref(feed.encoders[0])
    del feed
    deadline = time.monotonic() + 20
    while encoder() and time.monotonic() < deadline:  # A thread may still be leaving its last task.
        gc.collect()
    assert encoder() is None
