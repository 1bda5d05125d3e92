"""`status` and a cached `run` over 10,000 small slides against 1,000.

    python benchmarks/many_slides.py FOLDER

One small slide is really processed, and then it and its results are copied under the other ids.
"""

import argparse
import shutil
from pathlib import Path

from fixtures import tiny_encoder_flags, tissue_pixels, write_svs
from measuring import PIPELINE, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--counts", type=int, nargs=2, default=[1_000, 10_000])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    flags = tiny_encoder_flags(arguments.folder)
    commands = {}
    for count in arguments.counts:
        slides = arguments.folder / f"slides-{count}"
        out = arguments.folder / f"out-{count}"
        commands[count] = {"cached run": ["run", slides, "--out", out, *flags], "status": ["status", "--out", out]}
        if not slides.exists():
            write_svs(slides / "00000.svs", tissue_pixels(512, 512))
            measure(*PIPELINE, *commands[count]["cached run"])
            for original in [*slides.glob("00000.*"), *out.glob("*/*/00000.*")]:
                copy = shutil.copytree if original.is_dir() else shutil.copy2
                for index in range(1, count):
                    copy(original, original.with_stem(f"{index:05}"))
        assert f"0 computed, {count} cached" in measure(*PIPELINE, *commands[count]["cached run"]).output
    few, many = arguments.counts
    print(f"| Command | {few:,} slides, s | {many:,} slides, s | Ratio |\n|---|--:|--:|--:|")
    for name in commands[few]:
        small, large = (min(measure(*PIPELINE, *commands[n][name]).seconds for _ in range(2)) for n in (few, many))
        print(f"| {name} | {small:.1f} | {large:.1f} | {large / small:.1f}× |", flush=True)


if __name__ == "__main__":
    main()
