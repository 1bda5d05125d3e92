"""What `--stain macenko` costs, and what it does when new slides are stained differently.

    python benchmarks/stain.py FOLDER

A model of the composed colon cohort predicts another seed's slides, as they are and with a simulated shift: more
haematoxylin, less eosin, and both of another hue.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import tifffile
from colon import SIZE
from make_cohort import write_cohort, write_slide

import wsi_pipeline

USUAL = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
OTHER = np.array([[0.72, 0.62, 0.30], [0.16, 0.93, 0.33], [0.27, 0.57, 0.78]]) * np.array([[1.5], [0.6], [1]])


def shift(source: Path, target: Path) -> None:
    density = -np.log((tifffile.imread(source) + np.float32(1)) / 256)
    light = 256 * np.exp(-density @ (np.linalg.inv(USUAL) @ OTHER).astype(np.float32)) - 1
    write_slide(target, light.round().clip(0, 255).astype(np.uint8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for name, slides, seed in (("cohort", 60, 0), ("fresh", 20, 1)):
        if not (folder / name / "labels.csv").exists():
            write_cohort(folder / name, slides, *SIZE, seed)
    (folder / "shifted").mkdir(exist_ok=True)
    for path in (folder / "fresh/slides").iterdir():
        shift(path, folder / "shifted" / path.name)
    print("| `--stain` | Extraction, s | Held-out AUC | New slides | AUC | Accuracy | Unfamiliar |")
    for stain in (None, "macenko"):
        out, began = folder / f"stain-{stain}", time.perf_counter()
        wsi_pipeline.extract(folder / "cohort/slides", out=out, stain=stain)
        seconds = time.perf_counter() - began
        trained = wsi_pipeline.train(out=out, labels=folder / "cohort/labels.csv", target="label", fold_column="fold")
        for name in ("fresh/slides", "shifted"):
            others = {"labels": folder / "fresh/labels.csv", "out": out, "match_ids": False}
            new = wsi_pipeline.predict(folder / name, model=trained.runs[0], **others)
            scores = " | ".join(f"{new.metrics[metric]['mean']:.3f}" for metric in ("auc", "accuracy"))
            strange = new.predictions["unfamiliar"].sum()
            print(f"| {stain} | {seconds:.0f} | {trained.metrics['auc']['mean']:.3f} | {name} | {scores} | {strange} |")


if __name__ == "__main__":
    main()
