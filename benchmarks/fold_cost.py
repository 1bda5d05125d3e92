"""What a default DeltaMIL fold costs on real, slide-sized bags, against one epoch of an earlier commit.

    python benchmarks/fold_cost.py --against 40f3f47

The bags are those of real_bags.py, with subtype as the label and the panel's fold 0 left out. For ten times the tiles,
each bag is laid ten times side by side. Times are CPU seconds of training and validating, without prediction.
Each line is measured in a process of its own.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import numpy as np
from measuring import checkout, data_folder
from real_bags import CLASSES, read_maps, read_rows

VALIDATED = 10  # one patient in so many


def train(copies: int, one_epoch: bool) -> tuple[int, float, float]:
    """Return the epochs, the CPU seconds and the peak gigabytes. This also runs in the earlier commit's checkout."""
    from wsi_pipeline.stages.aggregate.bags import Bag, Bags
    from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
    from wsi_pipeline.stages.aggregate.settings import TrainSettings
    from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
    from wsi_pipeline.stages.tasks.catalogue import TASKS

    training = import_module("wsi_pipeline.stages.aggregate.training")
    is_package = hasattr(training, "__path__")
    trainer_class = (import_module(f"{training.__name__}.loop") if is_package else training).FoldTrainer
    import_module(f"wsi_pipeline.runner.{'workers' if is_package else 'engines'}.worker")._keep_freed_memory()

    rows = {row["slide_id"]: row for row in read_rows(data_folder() / "tcga/panel/brca.csv")}
    samples = []
    bags = []
    for slide, features, cells in read_maps():
        row = rows.get(slide)
        if row and row["subtype"] in CLASSES["subtype"] and row["fold"] != "0":
            samples.append(Sample(slide, (slide,), row["case_id"], row["subtype"]))
            step = np.array([cells[:, 0].max() + 2, 0])
            laid = np.concatenate([cells + copy * step for copy in range(copies)])
            bags.append(Bag(np.tile(features, (copies, 1)), laid))
    validated = set(sorted({sample.patient for sample in samples})[::VALIDATED])
    validation = tuple(index for index, sample in enumerate(samples) if sample.patient in validated)
    split = Split("0", tuple(index for index in range(len(samples)) if index not in validation), validation, ())
    cohort = Cohort("classification", "slide", tuple(samples), CLASSES["subtype"])
    settings = TrainSettings(witnesses=False) if one_epoch else TrainSettings()
    settings = settings.for_bags(int(np.median([len(bag.features) for bag in bags])))

    began = time.process_time()
    trainer = trainer_class(
        TASKS[cohort.task], cohort, split, Bags(bags.__getitem__), NetworkSettings(), settings, "cpu"
    )
    if one_epoch:
        began = time.process_time()
    trainer.run_epoch()
    while not (one_epoch or trainer.finished):
        trainer.run_epoch()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return len(trainer.history), time.process_time() - began, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", default="40f3f47", help="a commit")
    against = parser.parse_args().against
    print("| Measured | Epochs | CPU seconds | Peak, GB |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        cases = {
            f"One epoch of {against}": (checkout(against, Path(scratch) / "code"), 1, True),
            "A fold": (os.environ, 1, False),
            "A fold with ten times the tiles": (os.environ, 10, False),
        }
        for name, (env, copies, one_epoch) in cases.items():
            program = f"import fold_cost, json; print(json.dumps(fold_cost.train({copies}, {one_epoch})))"
            printed = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent, env=env)
            epochs, seconds, gigabytes = json.loads(printed)
            print(f"| {name} | {epochs} | {seconds:.0f} | {gigabytes:.1f} |", flush=True)


if __name__ == "__main__":
    main()
