"""A whole `run` on one core and on all of them, with an encoder that costs next to nothing.

python benchmarks/scaling.py jpeg.svs j2k.svs

Start-up is the time of the same command on a slide of one tile, and is taken off.
"""

import argparse
import os
import tempfile
from pathlib import Path

from fixtures import tiny_encoder_flags, tissue_pixels, write_svs
from measuring import PIPELINE, measure


def seconds(slide: Path, cores: list[int], encoder: list[str]) -> float:
    with tempfile.TemporaryDirectory() as out:
        pinned = ["taskset", "--cpu-list", ",".join(map(str, cores))]
        return measure(*pinned, *PIPELINE, "run", slide, "--out", out, *encoder).seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", type=Path, nargs="+")
    arguments, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        encoder, smallest = (
            tiny_encoder_flags(Path(scratch)),
            write_svs(Path(scratch, "a.svs"), tissue_pixels(512, 512)),
        )
        start_up = [min(seconds(smallest, given, encoder) for _ in range(2)) for given in (cores[:1], cores)]
        print(f"Start-up: {start_up[0]:.1f} s on one core, {start_up[1]:.1f} s on {len(cores)}.")
        print(f"| Slide | One core, s | {len(cores)} cores, s | Ratio |\n|---|--:|--:|--:|")
        for slide in arguments.slides:
            one, many = seconds(slide, cores[:1], encoder) - start_up[0], seconds(slide, cores, encoder) - start_up[1]
            print(f"| {slide.name} | {one:.1f} | {many:.1f} | {one / many:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
