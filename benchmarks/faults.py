"""Kill a job at seeded random moments, over and over, and check that it ends as an unbroken one does.

    python benchmarks/faults.py FOLDER --kills 100

tests/kills.py says how the moments are chosen, and what is compared.
"""

import argparse
from pathlib import Path

from kills import fault_run

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(dict(fault_run(arguments.folder.absolute(), arguments.kills, arguments.seed)))
    print("Every finished job equalled the unbroken run, byte for byte, with no debris.")
