"""Tiles per CPU second from the reader alone, up to the encoder's 224-pixel input, against OpenSlide and Pillow.

python benchmarks/reading.py big.svs
"""

import argparse
import time
from pathlib import Path

import numpy as np
import openslide
import torch
from PIL import Image

from wsi_pipeline.stages.extract.encoder import resize_tiles
from wsi_pipeline.stages.extract.encoders.catalogue import Preprocessing
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.geometry import footprint
from wsi_pipeline.stages.slides.reading.tiles import open_tiles


def central_tiles(path: Path, side: int) -> tuple[list[tuple[int, int]], int]:
    """Return a square of the grid in the middle of the slide, where make_slide.py puts tissue, in row order."""
    with open_slide(path) as slide:
        step = footprint(512, 0.5, slide.mpp[0])
        left, top = (length // step // 2 - side // 2 for length in slide.bounds[2:])
    return [((left + x) * step, (top + y) * step) for y, x in np.ndindex(side, side)], step


def with_openslide(path: Path, corners: list[tuple[int, int]], step: int) -> None:
    with openslide.OpenSlide(path) as slide:
        for corner in corners:
            tile = slide.read_region(corner, 0, (step, step)).convert("RGB")
            np.asarray(tile.resize((224, 224), Image.Resampling.BILINEAR))


def with_ours(path: Path, corners: list[tuple[int, int]], step: int, read: str) -> None:
    with open_slide(path) as slide:
        tiles = open_tiles(slide, step, 512, read)
        for x, y in corners:
            resize_tiles(torch.from_numpy(tiles.read(x, y))[None], Preprocessing())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", type=Path, nargs="+")
    parser.add_argument("--side", type=int, default=16, help="read this many tiles across and down")
    parser.add_argument("--repeats", type=int, default=3, help="keep each reader's best")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    readers = {
        "OpenSlide": with_openslide,
        "exact": lambda *tiles: with_ours(*tiles, "exact"),
        "fast": lambda *tiles: with_ours(*tiles, "fast"),
    }
    print("| Slide | Reader | Tiles per CPU second | Ratio |\n|---|---|--:|--:|")
    for path in arguments.slides:
        corners, step = central_tiles(path, arguments.side)
        rates = dict.fromkeys(readers, 0.0)
        for name, read in list(readers.items()) * arguments.repeats:
            began = time.process_time()
            read(path, corners, step)
            rates[name] = max(rates[name], len(corners) / (time.process_time() - began))
        for name, rate in rates.items():
            print(f"| {path.name} | {name} | {rate:.0f} | {rate / rates['OpenSlide']:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
