"""The study of docs/external.md on TCGA-BRCA, and what the site check costs on TCGA-NSCLC.

    python benchmarks/external.py study FOLDER
    python benchmarks/external.py cost FOLDER

`study` cuts the BRCA table in two, makes a second feature set of HIPT's first 16 channels, and runs the page's own
commands in FOLDER. `cost` times the site check beside the default training that it is part of, in CPU seconds.
"""

import argparse
import re
import shlex
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pandas
from measuring import PIPELINE, children_seconds, data_folder

import wsi_pipeline
from wsi_pipeline.models.model_records import MEAN_FEATURES
from wsi_pipeline.models.runs import open_run
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.evaluate.sites import site_check

PAGE = Path(__file__).parents[1] / "docs/external.md"
NARROW = 16


def study(folder: Path) -> None:
    tcga = data_folder() / "tcga"
    table = pandas.read_csv(tcga / "panel/brca.csv", dtype=str)
    table[["slide_id", "case_id"]].to_csv(folder / "slides.csv", index=False)
    table.drop(columns=["slide_id", "fold", "site"]).drop_duplicates().to_csv(folder / "clinical.csv", index=False)
    for name in ("hipt", "narrow"):
        (folder / f"{name}-features").mkdir(exist_ok=True)
    slides = set(table["slide_id"])
    for path in (tcga / "features").iterdir():
        if path.stem in slides and not (folder / "hipt-features" / path.name).exists():
            with h5py.File(folder / "narrow-features" / f"{path.stem}.h5", "w") as narrow:
                narrow["features"] = read_bag(path)[:, :NARROW]
            (folder / "hipt-features" / path.name).symlink_to(path.resolve())

    blocks = "".join(re.findall(r"^```bash\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE))
    for line in blocks.replace("\\\n", " ").splitlines():
        print(f"$ {line}", flush=True)
        subprocess.run([*PIPELINE, *shlex.split(line)[1:]], cwd=folder, check=True)


def read_bag(path: Path) -> np.ndarray:
    import torch

    return torch.load(path, weights_only=True).numpy()


def cost(folder: Path) -> None:
    tcga = data_folder() / "tcga"
    out = folder / "wsi-out"
    if not out.exists():
        wsi_pipeline.import_features(tcga / "features", "hipt", out=out)
    if (out / "runs/deltamil").exists():
        raise SystemExit(f"{out} has that training already. Give a new folder.")
    labels = tcga / "labels/nsclc_subtype.csv"
    before = children_seconds()
    subprocess.run([*PIPELINE, "train", "--out", out, "--labels", labels, "--target", "label"], check=True)
    training = children_seconds() - before

    run = open_run(OutputFolder(out), "deltamil")
    cohort = Cohort(run.record.task, run.record.level, tuple(run.record.samples), tuple(run.record.classes))
    before = time.process_time()
    site_check(run.task, cohort, run.stored.array(MEAN_FEATURES), SplitSettings(), TrainSettings())
    check = time.process_time() - before
    print(
        f"Training {training:.0f} CPU s, of which the site check {check:.1f}: it adds {check / (training - check):.1%}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["study", "cost"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    {"study": study, "cost": cost}[arguments.what](arguments.folder)


if __name__ == "__main__":
    main()
