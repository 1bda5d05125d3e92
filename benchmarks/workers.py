"""Two one-core dask workers against one, on the same slides. Each cluster is real, and on loopback.

    python benchmarks/workers.py cohort/slides

Needs Linux, for pinning each worker to a core.
"""

import argparse
import tempfile

from clusters import dask_cluster
from measuring import PIPELINE, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", nargs="+")
    slides = parser.parse_args().slides
    seconds = {}
    print("| Workers | Whole command, s | Ratio |\n|--:|--:|--:|")
    for workers in (1, 2):
        with dask_cluster(workers, pinned=True) as (address, _), tempfile.TemporaryDirectory() as out:
            seconds[workers] = measure(*PIPELINE, "extract", *slides, "--out", out, "--scheduler", address).seconds
        print(f"| {workers} | {seconds[workers]:.1f} | {seconds[1] / seconds[workers]:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
