"""A whole `run` with an encoder that costs next to nothing, against an earlier commit's. This is a GPU's limit.

    python benchmarks/whole_read.py jpeg.svs j2k.svs --against 40f3f47

Times are the CPU seconds of all of a job's processes. Start-up is the same command on a slide of one tile.
"""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fixtures import tiny_encoder_flags, tissue_pixels, write_svs
from measuring import PIPELINE, checkout, children_seconds


def cpu_seconds(slide: Path, encoder: list[str], env: Mapping[str, str]) -> float:
    with tempfile.TemporaryDirectory() as out:
        before = children_seconds()
        subprocess.run([*PIPELINE, "run", slide.resolve(), *encoder], cwd=out, env=env, check=True, capture_output=True)
        return children_seconds() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", type=Path, nargs="+")
    parser.add_argument("--against", default="40f3f47", help="a commit")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        encoder = tiny_encoder_flags(Path(scratch))
        sides = (checkout(arguments.against, Path(scratch) / "code"), os.environ)
        smallest = write_svs(Path(scratch, "a.svs"), tissue_pixels(512, 512))
        # The first run of a fresh checkout also compiles it.
        start_then, start_now = (min(cpu_seconds(smallest, encoder, env) for _ in range(2)) for env in sides)
        print(f"Start-up: {start_then:.1f} s then, {start_now:.1f} s now.")
        print(f"| Slide | {arguments.against}, s | Now, s | Ratio | Start-up aside |\n|---|--:|--:|--:|--:|")
        for slide in arguments.slides:
            then, now = (cpu_seconds(slide, encoder, env) for env in sides)
            net = (then - start_then) / (now - start_now)
            print(f"| {slide.name} | {then:.1f} | {now:.1f} | {then / now:.2f}× | {net:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
