"""How busy a whole `run` keeps a stand-in GPU over many small slides, from its first batch to its last.

python benchmarks/feeding.py --slides 20 --seconds 0.4

It is compared with the same job holding one slide at a time.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import stand_in
from fixtures import tiny_encoder_flags
from make_slide import write_slide
from measuring import PIPELINE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slides", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=0.4, help="the device's time for a batch of 64 tiles")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "slides").mkdir()
        for index in range(arguments.slides):
            write_slide(folder / f"slides/{index}.svs", 6000 + 60 * index, 6000, 0.5, [1, 4, 16], "jpeg", 240)
        command = [*PIPELINE, "run", folder / "slides", *tiny_encoder_flags(folder)]
        print("| Next slide read ahead | Batches | Seconds | Device busy |\n|---|--:|--:|--:|")
        for ahead in (True, False):
            flags = ["--out", folder / str(ahead), "--set", f"read_ahead={ahead}"]
            env = stand_in.environment(folder, arguments.seconds)
            done = subprocess.run([*command, *flags], env=env, check=True, capture_output=True, text=True)
            spans = np.loadtxt(folder / "spans.txt")
            (folder / "spans.txt").unlink()
            whole, busy = np.ptp(spans), np.ptp(spans, axis=1).sum()
            print(f"| {ahead} | {len(spans)} | {whole:.1f} | {busy / whole:.1%} |")
            print(*(line for line in done.stderr.splitlines() if line.startswith("Encoded")), flush=True)


if __name__ == "__main__":
    main()
