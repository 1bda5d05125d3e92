"""A whole `run` with an encoder that costs next to nothing, against an earlier commit's. This is a GPU's limit.

    python benchmarks/whole_read.py jpeg.svs j2k.svs --against 40f3f47

With `--repeat N`, a small Aperio slide is first made N times as wide and as high, and called ×40. Its stored tiles are
copied as they are, so they cost what the scanner's do to decode.

Times are seconds on the clock, so run it alone. Start-up is the same command on a slide of one tile.
"""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import openslide
import tifffile
from fixtures import tissue_pixels, write_svs
from make_slide import CODECS
from measuring import PIPELINE, checkout

ENCODER = """
from torch import nn

def build():
    return nn.Sequential(nn.AvgPool2d(56), nn.Flatten())
"""


OVERVIEW = 16  # the downsample of a repeated slide's second level


def repeated(slide: Path, times: int, path: Path) -> Path:
    """Write an SVS in which the slide's whole stored tiles recur, across and down."""
    with tifffile.TiffFile(slide) as source, tifffile.TiffWriter(path) as tiff:
        page = source.pages[0]
        side = page.tilewidth
        rows, columns = (length // side for length in page.shape[:2])
        content = slide.read_bytes()
        stored = [content[at : at + size] for at, size in zip(page.dataoffsets, page.databytecounts, strict=True)]
        indices = np.arange(len(stored)).reshape(page.chunked[:2])[:rows, :columns]
        header = {"description": "Aperio Image Library v12\n|AppMag = 40|MPP = 0.25", "metadata": None}
        tiff.write(
            (stored[index] for index in np.tile(indices, (times, times)).ravel()),
            shape=(times * rows * side, times * columns * side, 3),
            dtype="uint8",
            tile=(side, side),
            photometric=page.photometric,
            jpegtables=page.jpegtables,
            **(CODECS["jpeg"] if page.jpegtables else {"compression": page.compression}),
            **header,
        )
        with openslide.OpenSlide(slide) as opened:
            whole = opened.read_region((0, 0), 0, (columns * side, rows * side))
        overview = np.asarray(whole.convert("RGB").reduce(OVERVIEW))
        tiff.write(overview, **header)  # Aperio keeps an untiled thumbnail as the second page.
        tiff.write(np.tile(overview, (times, times, 1)), tile=(side, side), **CODECS["jpeg"], **header)
    return path


def seconds(slide: Path, env: Mapping[str, str]) -> float:
    with tempfile.TemporaryDirectory() as out:
        Path(out, "cheap.py").write_text(ENCODER)
        command = [*PIPELINE, "run", slide.resolve(), "--extractor", "cheap:build"]
        began = time.perf_counter()
        subprocess.run(command, cwd=out, env=env, check=True, capture_output=True)
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", type=Path, nargs="+")
    parser.add_argument("--against", default="40f3f47", help="a commit")
    parser.add_argument("--repeat", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sides = (checkout(arguments.against, Path(scratch) / "code"), os.environ)
        smallest = write_svs(Path(scratch, "a.svs"), tissue_pixels(512, 512))
        # The first run of a fresh checkout also compiles it.
        start_then, start_now = (min(seconds(smallest, env) for _ in range(2)) for env in sides)
        print(f"Start-up: {start_then:.1f} s then, {start_now:.1f} s now.")
        print(f"| Slide | {arguments.against}, s | Now, s | Ratio | Start-up aside |\n|---|--:|--:|--:|--:|")
        for slide in arguments.slides:
            timed = repeated(slide, arguments.repeat, Path(scratch, slide.name)) if arguments.repeat else slide
            then, now = (seconds(timed, env) for env in sides)
            net = (then - start_then) / (now - start_now)
            print(f"| {slide.name} | {then:.1f} | {now:.1f} | {then / now:.2f}× | {net:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
