"""Trying out this machine's readers and device on drawn pictures and random weights."""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import product, repeat
from pathlib import Path

import imagecodecs
import tifffile
import torch

from wsi_pipeline.stages.common.errors import PipelineError
from wsi_pipeline.stages.extract.encoder import PROBE_SIDE, Encoder, native_precision, resize_tiles
from wsi_pipeline.stages.extract.encoders.backbones import random_backbone
from wsi_pipeline.stages.extract.encoders.catalogue import EncoderSpec, Preprocessing
from wsi_pipeline.stages.extract.encoders.drawn_tiles import drawn_tiles
from wsi_pipeline.stages.extract.feed import ACCELERATOR_BATCH
from wsi_pipeline.stages.extract.tuning import plain_network
from wsi_pipeline.stages.slides.reading.readers import ReaderPool

SECONDS = 3.0  # for which an encoder is timed
CHECKED_TILES = 4
# The drawn slide: the side of its stored tiles, that of the tiles that are read, and how many of those it holds.
STORED_SIDE = 240
FOOTPRINT = 1024
ACROSS, DOWN = 8, 6
CODECS = {  # TIFF's number for each, and its encoder
    "JPEG": (7, partial(imagecodecs.jpeg8_encode, level=70)),
    "JPEG 2000": (33005, partial(imagecodecs.jpeg2k_encode, level=30, codecformat="j2k")),
}


@dataclass(frozen=True)
class EncoderTrial:
    """How an encoder ran. `cosine` is the least of a few tiles', to the plain float32 network on the CPU."""

    precision: str
    cosine: float
    tiles_per_second: float


def try_encoder(spec: EncoderSpec, device: str, precision: str, cores: int, compiled: bool = False) -> EncoderTrial:
    """Run the encoder as extraction does: batches queued behind each other on a GPU, a batch a core on the CPU."""
    torch.set_num_threads(cores)
    encoder = Encoder(partial(random_backbone, spec), device, precision, compiled)
    wanted = native_precision(encoder.device, spec) if precision == "auto" else precision
    if encoder.fell_back:
        raise PipelineError(f"its {wanted} form {encoder.fell_back}, so it would run slowly, in plain float32.")
    tiles = drawn_tiles(CHECKED_TILES, PROBE_SIDE)
    resized = not encoder.resizes(PROBE_SIDE)
    inputs = resize_tiles(tiles, encoder.preprocessing)
    with torch.inference_mode():
        expected = plain_network(random_backbone(spec), torch.device("cpu"))(inputs)
    batch = inputs if resized else tiles
    if encoder.accelerated:
        batch = batch.repeat(ACCELERATOR_BATCH // CHECKED_TILES, 1, 1, 1)
        batch = batch.pin_memory() if encoder.device.type == "cuda" else batch
    found = torch.from_numpy(encoder(batch, resized)).view(-1, *expected.shape)

    def rate(_: int) -> float:
        began = time.monotonic()
        running = encoder.start(batch, resized)
        done = 1
        while time.monotonic() - began < SECONDS:
            queued = encoder.start(batch, resized)
            running()
            running = queued
            done += 1
        running()
        return done * len(batch) / (time.monotonic() - began)

    with ThreadPoolExecutor(cores, initializer=partial(torch.set_num_threads, 1)) as pool:
        speed = rate(0) if encoder.accelerated else sum(pool.map(rate, range(cores)))
    return EncoderTrial(encoder.precision, float(torch.cosine_similarity(found, expected, -1).min()), speed)


def reading_rate(codec: str, folder: Path, cores: int) -> float:
    """Return the tiles a second that so many readers take from a ×40 slide, after checking their pixels."""
    compression, encode = CODECS[codec]
    picture = drawn_tiles(1, STORED_SIDE)[0].numpy()
    path = folder / "trial.svs"
    height, width = DOWN * FOOTPRINT, ACROSS * FOOTPRINT
    tifffile.imwrite(
        path,
        repeat(bytes(encode(picture)), math.ceil(height / STORED_SIDE) * math.ceil(width / STORED_SIDE)),
        shape=(height, width, 3),
        dtype="uint8",
        tile=(STORED_SIDE, STORED_SIDE),
        compression=compression,
        photometric="rgb",
        description="Aperio Image Library v12\n|MPP = 0.25",
        metadata=None,
    )
    corners = [(x * FOOTPRINT, y * FOOTPRINT) for y, x in product(range(DOWN), range(ACROSS))]
    with closing(ReaderPool(cores, stall_seconds=300)) as readers, ThreadPoolExecutor(cores) as pool:
        source = readers.source(path, FOOTPRINT, PROBE_SIDE, "exact", encoder_side=Preprocessing().resize)

        def read(_: int) -> float:
            # With a token of its own, no reader finds tiles that another has decoded.
            with readers.tiles(replace(source, token=os.urandom(16)), corners) as (pixels, damaged):
                corner = pixels[0, : STORED_SIDE // source.reduction, : STORED_SIDE // source.reduction]
                if damaged or abs(corner.mean((0, 1)) - picture.mean((0, 1))).max() > 4:
                    raise PipelineError(f"{codec} gives wrong pixels. Install wsi-pipeline in a new environment.")
            return len(corners)

        list(pool.map(read, range(cores)))  # Starts the readers.
        began = time.monotonic()
        return sum(pool.map(read, range(3 * cores))) / (time.monotonic() - began)
