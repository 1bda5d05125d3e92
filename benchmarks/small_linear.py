"""The CPU seconds of a whole `train --aggregator linear` on 40 tiny bags, against an earlier commit's in the same run.

    python benchmarks/small_linear.py --against 40f3f47

The fit takes a moment, so this measures what every command pays: starting up, scoring, and drawing the report.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import h5py
import numpy as np
from measuring import PIPELINE, checkout, children_seconds

BAGS = 40


def write_cohort(folder: Path) -> None:
    (folder / "bags").mkdir()
    rng = np.random.default_rng(0)
    lines = ["slide_id,case_id,label"]
    for number in range(BAGS):
        with h5py.File(folder / "bags" / f"s{number}.h5", "w") as file:
            file["features"] = rng.normal(0.3 * (number % 2), size=(8, 16)).astype(np.float32)
        lines.append(f"s{number},p{number},{'ab'[number % 2]}")
    (folder / "labels.csv").write_text("\n".join(lines))


def seconds(env: dict[str, str], folder: Path, *words: str) -> float:
    before = children_seconds()
    subprocess.run([*PIPELINE, *words], cwd=folder, env=env, check=True, capture_output=True)
    return children_seconds() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", default="40f3f47", help="a commit")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_cohort(folder)
        sides = {"then": checkout(arguments.against, folder / "code"), "now": dict(os.environ)}
        for side, env in sides.items():
            seconds(env, folder, "import", "bags", "--as", "tiny", "--out", side)
        taken: dict[str, list[float]] = {side: [] for side in sides}
        for _ in range(arguments.repeats):
            for side, env in sides.items():
                shutil.rmtree(folder / side / "runs", ignore_errors=True)
                training = ["--aggregator", "linear", "--labels", "labels.csv", "--target", "label"]
                taken[side].append(seconds(env, folder, "train", *training, "--out", side))
    then, now = map(statistics.median, taken.values())
    print(f"CPU seconds, the median of {arguments.repeats}: {then:.1f} then, {now:.1f} now, which is {now / then:.0%}")


if __name__ == "__main__":
    main()
