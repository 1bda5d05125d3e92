"""A slide behind a loopback web server: what a cached run fetches, and how fast tiles are read across a lag.

python benchmarks/remote.py SLIDE [--lag 0.03]
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from loopback import web_server

import wsi_pipeline
from wsi_pipeline.stages.slides.reading.readers import ReaderPool
from wsi_pipeline.stages.slides.remote.location import Location, locate

TILES, BATCH = 160, 8


def tiles_a_second(path: Location, corners: list[list[int]], footprint: int) -> tuple[float, int]:
    """Return one reader's pace, and the sum of the pixels that it read."""
    pool, total = ReaderPool(1, 600), 0
    source, began = pool.source(path, footprint, 512, "exact"), time.monotonic()
    for first in range(0, len(corners), BATCH):
        with pool.tiles(source, corners[first : first + BATCH]) as (pixels, _):
            total += int(pixels[:, ::7].sum())
    seconds = time.monotonic() - began
    pool.close()
    return len(corners) / seconds, total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--lag", type=float, default=0.03, help="seconds added to each request")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as out, web_server(asked.slide.parent) as line:
        address, size = f"{line.url}/{asked.slide.name}", asked.slide.stat().st_size
        for run in ("first", "cached"):
            line.carried.clear()
            wsi_pipeline.tile(address, out=out)
            print(f"{run} `tile` run: {sum(line.carried) / 1e6:.2f} MB, {sum(line.carried) / size:.2%} of the file")
        coords = np.load(next(Path(out).glob("tiles/*/*.npy")))
        footprint, corners = int(np.diff(np.unique(coords[:, 0])).min()), coords[len(coords) // 2 :][:TILES].tolist()
        line.lag = asked.lag
        (near, expected), (far, found) = (
            tiles_a_second(locate(at), corners, footprint) for at in (asked.slide, address)
        )
        print(f"one reader: {near:.0f} tiles/s from disk, {far:.0f} across the lag ({far / near:.2f}×)")
        print(f"the same pixels: {found == expected}")


if __name__ == "__main__":
    main()
