"""Training's speed against an earlier commit's, in the same run.

    python benchmarks/training_speed.py FOLDER --against 8eaec55

    step    Forward, backward and update of DeltaMIL on one bag of 10,000 tiles, through the trainer, with none hidden.
    train   A whole default `wsi-pipeline train` on the NSCLC cohort, from start-up to the report.

Each side runs in processes of its own. Leave the machine idle, or read the CPU seconds.
"""

import argparse
import inspect
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from measuring import PIPELINE, checkout, children_seconds, data_folder

TILES, WIDTH, WARM_UP, STEPS = 10_000, 1024, 2, 5
Seconds = tuple[float, float]  # by the clock, and of the CPU


def time_steps() -> Seconds:
    """Return the median step. An epoch over one bag, with no validation, is one step."""
    import numpy as np

    from wsi_pipeline.stages.aggregate.bags import Bag, Bags
    from wsi_pipeline.stages.aggregate.grid import square_cells
    from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
    from wsi_pipeline.stages.aggregate.settings import TrainSettings
    from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split

    # This also runs in the checkout of an earlier commit, whose modules have other names.
    training = import_module("wsi_pipeline.stages.aggregate.training")
    is_package = hasattr(training, "__path__")
    trainer_class = (import_module(f"{training.__name__}.loop") if is_package else training).FoldTrainer
    first_layout = "task" not in inspect.signature(trainer_class).parameters  # before tasks had packages of their own
    workers = "engines" if first_layout else "runner.workers" if is_package else "runner.engines"
    import_module(f"wsi_pipeline.{workers}.worker")._keep_freed_memory()
    bag = Bag(np.random.default_rng(0).standard_normal((TILES, WIDTH)).astype(np.float16), square_cells(TILES))
    cohort = Cohort("regression", "slide", (Sample("s", ("s",), "p", value=1.0),), ())
    settings = TrainSettings(tile_dropout=0, earliest_kept=1).for_bags(TILES).model_copy(update={"epoch_tiles": 0})
    inputs = [cohort, Split("0", (0,), (), ()), Bags(lambda _: bag), NetworkSettings()]
    if not first_layout:
        inputs.insert(0, import_module("wsi_pipeline.stages.tasks.catalogue").TASKS[cohort.task])
    trainer, times = trainer_class(*inputs, settings, "cpu"), []
    for _ in range(WARM_UP + STEPS):
        wall, cpu = time.perf_counter(), time.process_time()
        trainer.run_epoch()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    walls, cpus = zip(*times[WARM_UP:], strict=True)
    return statistics.median(walls), statistics.median(cpus)


def step(env: dict[str, str]) -> Seconds:
    command = [sys.executable, "-c", "from training_speed import *; print(json.dumps(time_steps()))"]
    wall, cpu = json.loads(subprocess.check_output(command, cwd=Path(__file__).parent, env=env))
    return wall, cpu


def train(env: dict[str, str], imported: Path, out: Path) -> Seconds:
    shutil.copytree(imported, out)
    labels = data_folder() / "tcga" / "labels" / "nsclc_subtype.csv"
    command = [*PIPELINE, "train", "--labels", labels, "--target", "label", "--device", "cpu", "--out", out]
    wall, cpu = time.perf_counter(), children_seconds()
    subprocess.run(command, cwd=out, env=env, check=True, capture_output=True)
    return time.perf_counter() - wall, children_seconds() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="keeps the imported bags")
    parser.add_argument("--against", default="8eaec55", help="a commit")
    parser.add_argument("--cases", nargs="+", choices=("step", "train"), default=["step", "train"])
    arguments = parser.parse_args()
    imported = arguments.folder.resolve() / f"imported-{arguments.against}"
    print(f"| Case | {arguments.against}, s | Now, s | Ratio | CPU seconds, then | Now | Ratio |\n|---|{'--:|' * 6}")
    with tempfile.TemporaryDirectory() as scratch:
        sides = {"then": checkout(arguments.against, Path(scratch) / "code"), "now": dict(os.environ)}
        if "train" in arguments.cases and not imported.exists():
            command = [*PIPELINE, "import", data_folder() / "tcga" / "features", "--as", "hipt", "--out", imported]
            subprocess.run(command, cwd=scratch, env=sides["then"], check=True, capture_output=True)
        for case in arguments.cases:
            then, now = (
                step(env) if case == "step" else train(env, imported, Path(scratch) / side)
                for side, env in sides.items()
            )
            cells = [f"{a:.2f} | {b:.2f} | {a / b:.1f}×" for a, b in zip(then, now, strict=True)]
            print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
