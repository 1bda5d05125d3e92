"""A whole `wsi-pipeline run` against the whole baseline process, on the same tiles of each slide.

python benchmarks/make_slide.py big.svs --width 80000 --height 60000
python benchmarks/extraction.py big.svs --also "--precision int8" --also "--precision int8 --read fast"
python benchmarks/extraction.py small.svs --uni
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import zarr
from fixtures import write_random_uni
from measuring import PIPELINE, cosines, measure

COLUMNS = "Slide|Flags|Tiles|Run, s|Peak, GB|Baseline, s|Ratio|Cosine, mean and least|Centred|Held back by"


def compare(slide: Path, variants: list[str], uni: Path | None, scratch: Path) -> None:
    encoder, theirs = ["--extractor", "uni", "--weights", uni] if uni else [], None
    for number, flags in enumerate(variants):
        ours = measure(*PIPELINE, "run", slide, "--out", scratch / str(number), *encoder, *flags.split())
        (path,) = (scratch / str(number)).glob("features/*/*.zarr")
        store = zarr.open_group(path, mode="r")
        if theirs is None:
            options = ["--footprint", store.attrs["footprint"], "--save", scratch / "plain.npy"]
            script = Path(__file__).with_name("baseline.py")
            theirs = measure(sys.executable, script, slide, path, *options, *(["--uni", uni] if uni else []))
        found, plain = store["features"][:].astype(float), np.load(scratch / "plain.npy")
        raw, centred = cosines(found, plain), cosines(found - found.mean(0), plain - plain.mean(0))
        limit = next(line for line in ours.output.splitlines() if line.startswith("Encoded")).split(". ")[1]
        print(
            f"| {slide.name} | {flags} | {len(found)} | {ours.seconds:.0f} | {ours.gigabytes:.2f} "
            f"| {theirs.seconds:.0f} | {theirs.seconds / ours.seconds:.2f}× | {raw.mean():.4f}, {raw.min():.4f} "
            f"| {centred.mean():.3f} | {limit.split(';')[0]} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", type=Path, nargs="+")
    parser.add_argument("--also", action="append", default=[], help="flags for another run, beside the default")
    parser.add_argument("--uni", action="store_true", help="UNI's architecture with random weights, on both sides")
    arguments = parser.parse_args()
    measure(*PIPELINE, "download", "resnet50")
    print(f"|{COLUMNS}|\n" + "|---" * len(COLUMNS.split("|")) + "|")
    for slide in arguments.slides:
        with tempfile.TemporaryDirectory() as scratch:
            uni = write_random_uni(Path(scratch, "uni.bin")) if arguments.uni else None
            compare(slide, ["", *arguments.also], uni, Path(scratch))


if __name__ == "__main__":
    main()
