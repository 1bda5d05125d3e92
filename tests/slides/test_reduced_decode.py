"""A reduced decode with its matched resize gives nearly the pixels of a full decode, wherever a tile lies."""

import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from fixtures import tissue_pixels, write_svs
from slide_files import apart

from wsi_pipeline.stages.extract.encoder import Encoder, resize_tiles
from wsi_pipeline.stages.extract.encoders.backbones import load_backbone
from wsi_pipeline.stages.extract.encoders.catalogue import Preprocessing
from wsi_pipeline.stages.extract.feed import Feed
from wsi_pipeline.stages.extract.matched_resize import ReducedTiles
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.reading.readers import ReaderPool
from wsi_pipeline.stages.slides.reading.tiles import open_reduced_tiles

PIXELS = tissue_pixels(720, 600, dark=0.8)
SMALL = Preprocessing(resize=56, crop=56)
CODINGS = {
    "9/7": {"compression": 33005, "compressionargs": {"level": 45, "reversible": False, "codecformat": "j2k"}},
    "5/3": {"compression": 33005, "compressionargs": {"reversible": True, "codecformat": "j2k"}},
}


def full_decode(slide, corners, footprint, form):
    return resize_tiles(
        torch.from_numpy(np.stack([slide.read(0, x, y, footprint, footprint) for x, y in corners])), form
    )


@pytest.mark.parametrize("codec_filter", CODINGS)
@pytest.mark.parametrize("stored", [(240, 240), (256, 128)])
def test_any_footprint_and_stored_tile_gives_the_full_decodes_pixels(tmp_path, codec_filter, stored):
    cropped = Preprocessing(resize=64, interpolation="bicubic", crop=56)
    with open_slide(write_svs(tmp_path / "a.svs", PIXELS, tile=stored, **CODINGS[codec_filter])) as slide:
        for footprint, form, reduction in [(256, SMALL, 4), (273, SMALL, 4), (199, SMALL, 2), (299, cropped, 4)]:
            corners = [(0, footprint), (footprint, 0), (footprint, footprint)]
            tiles, decode = open_reduced_tiles(slide, footprint, 512, None, form.resize)
            assert (decode.filter, decode.reduction) == (codec_filter, 2 if codec_filter == "5/3" else reduction)
            reduced = torch.from_numpy(np.stack([tiles.read(x, y) for x, y in corners]))
            expected = full_decode(slide, corners, footprint, form).numpy()
            error = apart(ReducedTiles(decode, corners).resize(reduced, form).numpy(), expected)
            assert error < 1.5 and error < apart(resize_tiles(reduced, form).numpy(), expected)


def test_other_codecs_and_large_inputs_get_no_reduced_decode(tmp_path):
    for codec in ("zlib", "jpeg"):
        with open_slide(write_svs(tmp_path / f"{codec}.svs", PIXELS, compression=codec)) as slide:
            assert open_reduced_tiles(slide, 1024, 512, None, 224) is None
    with open_slide(write_svs(tmp_path / "b.svs", PIXELS, **CODINGS["9/7"])) as slide:
        assert open_reduced_tiles(slide, 1024, 512, None, 518) is None


@pytest.mark.parametrize("accelerated", [False, True])
def test_the_feed_gives_the_full_decodes_features(tmp_path, tiny_weights, accelerated):
    path = write_svs(tmp_path / "a.svs", np.tile(PIXELS, (2, 2, 1)), **CODINGS["9/7"])
    encoder = Encoder(partial(load_backbone, tiny_weights), "cpu", "float32")
    encoder.accelerated = encoder._resizes = accelerated
    encoder.batch_limit = 3
    corners = [(0, 0), (431, 0), (862, 431), (431, 431)]
    with open_slide(path) as slide, closing(ReaderPool(1, 120)) as readers:
        expected = encoder(full_decode(slide, corners, 431, encoder.preprocessing))
        feed = Feed([encoder], readers, 1, 4)
        source = readers.source(path, 431, 512, "exact", encoder_side=feed.largest_input)
        (batch,) = feed.batches(source, np.array(corners), {0: np.ones(4, bool)}, time.monotonic())
    assert source.decode.reduction == 2
    assert np.abs(batch.features[0] - expected).max() < 0.02 * np.abs(expected).max()
