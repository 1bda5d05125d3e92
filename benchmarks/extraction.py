"""A whole `wsi-pipeline run` against the whole baseline process, on the same tiles of each slide.

python benchmarks/make_slide.py big.svs --width 80000 --height 60000
python benchmarks/extraction.py big.svs
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import zarr
from measuring import PIPELINE, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", type=Path, nargs="+")
    parser.add_argument("--no-baseline", action="store_true", help="only time and memory, for scaling")
    arguments = parser.parse_args()
    measure(*PIPELINE, "download", "resnet50")
    print("| Slide | Tiles | Run, s | Peak, GB | Held back by | Baseline, s | Ratio | Cosine, mean | Cosine, least |")
    print("|---|--:|--:|--:|---|--:|--:|--:|--:|")
    for slide in arguments.slides:
        with tempfile.TemporaryDirectory() as out:
            ours = measure(*PIPELINE, "run", slide, "--out", out)
            (store,) = Path(out).glob("features/*/*.zarr")
            facts = zarr.open_group(store, mode="r").attrs
            limit = (
                next(line for line in ours.output.splitlines() if "held it back" in line).split(". ")[1].split(";")[0]
            )
            row = f"| {slide.name} | {facts['tiles']} | {ours.seconds:.1f} | {ours.gigabytes:.2f} | {limit} |"
            if not arguments.no_baseline:
                script = Path(__file__).with_name("baseline.py")
                theirs = measure(sys.executable, script, slide, store, "--footprint", facts["footprint"])
                cosine = json.loads(theirs.output.splitlines()[-1])
                row += f" {theirs.seconds:.1f} | {theirs.seconds / ours.seconds:.2f}× |"
                row += f" {cosine['cosine_mean']:.5f} | {cosine['cosine_min']:.5f} |"
            print(row, flush=True)


if __name__ == "__main__":
    main()
