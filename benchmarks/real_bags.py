"""Aggregators on real, slide-sized bags with coordinates, over the five folds of the TCGA-BRCA panel.

    python benchmarks/real_bags.py FOLDER --targets subtype er TP53 --aggregators deltamil querent mean linear

The bags come from maps of 778 slides, which hold two networks' probabilities of cancer and of lymphocytes for each
small patch. A square of patches makes a tile, and their probabilities are its features. So outlines, sizes, layout and
labels are real, but the features are not an encoder's. Finished folds in FOLDER are never trained again.
"""

import argparse
import csv
import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import cv2
import h5py
import numpy as np
from measuring import data_folder
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.utils.class_weight import compute_sample_weight

import wsi_pipeline

CLASSES = {"subtype": ("IDC", "ILC"), "er": ("Negative", "Positive"), "TP53": ("0", "1")}
SIDE = 8  # patches along a tile
LEAST_TISSUE = 0.2
FOOTPRINT = 512


def read_maps() -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each slide's id, features and cells. A map's channels are tissue, cancer and lymphocytes."""
    with zipfile.ZipFile(data_folder() / "tcga" / "brca-maps.zip") as maps:
        for name in maps.namelist():
            patches = cv2.imdecode(np.frombuffer(maps.read(name), "uint8"), cv2.IMREAD_COLOR)
            rows, columns = (length // SIDE for length in patches.shape[:2])
            tiles = patches[: rows * SIDE, : columns * SIDE].reshape(rows, SIDE, columns, SIDE, 3).swapaxes(1, 2)
            tissue = tiles[..., 0] > 128
            kept = tissue.mean((2, 3)) >= LEAST_TISSUE
            probabilities = tiles[..., 1:] * tissue[..., None] / 255
            features = probabilities[kept].reshape(kept.sum(), -1).astype("float16")
            yield Path(name).stem, features, np.argwhere(kept)[:, ::-1]


def import_maps(folder: Path) -> None:
    """Write the bags as CLAM would, and import them."""
    with tempfile.TemporaryDirectory() as scratch:
        for slide, features, cells in read_maps():
            with h5py.File(Path(scratch) / f"{slide}.h5", "w") as file:
                file["features"] = features
                file["coords"] = cells * FOOTPRINT
        wsi_pipeline.import_features(scratch, "maps", out=folder)


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def write_labels(folder: Path, target: str) -> Path:
    rows = [row for row in read_rows(data_folder() / "tcga" / "panel" / "brca.csv") if row[target] in CLASSES[target]]
    lines = [",".join(row[column] for column in ("slide_id", "case_id", "fold", target)) for row in rows]
    path = folder / f"{target}.csv"
    path.write_text("\n".join([f"slide_id,case_id,fold,{target}", *lines, ""]))
    return path


def scores(run: Path, positive: str) -> tuple[float, float]:
    """Return the folds' mean AUC, and the log loss of the uncalibrated outputs with classes weighted equally."""
    rows = read_rows(run / "predictions.csv")
    truth = np.array([row["label"] == positive for row in rows])
    found = np.array([float(row[f"p_{positive}"]) for row in rows])
    folds = np.array([row["fold"] for row in rows])
    auc = np.mean([roc_auc_score(truth[folds == fold], found[folds == fold]) for fold in set(folds)])
    return float(auc), log_loss(truth, found, sample_weight=compute_sample_weight("balanced", truth))


def cpu_seconds() -> float:
    """Return those of this process, and of the workers that have ended."""
    return sum(os.times()[:4])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", nargs="+", choices=CLASSES, default=list(CLASSES))
    parser.add_argument("--aggregators", nargs="+", default=["deltamil", "querent", "mean", "linear"])
    parser.add_argument("--config", type=Path, help="other settings")
    arguments = parser.parse_args()
    if not (arguments.folder / "features").exists():
        import_maps(arguments.folder)
    print("| Target | Model | AUC | Log loss | Epochs | Floor's share | CPU seconds |\n|---|---|--:|--:|---|---|--:|")
    for target in arguments.targets:
        for aggregator in arguments.aggregators:
            began = cpu_seconds()
            (run,) = wsi_pipeline.train(
                out=arguments.folder,
                name=f"{target}-{aggregator}",
                aggregator=aggregator,
                config=arguments.config,
                labels=write_labels(arguments.folder, target),
                target=target,
                fold_column="fold",
                workers=1,
            ).runs
            seconds = cpu_seconds() - began
            auc, loss = scores(run, CLASSES[target][1])
            parts = json.loads((run / "run.json").read_text())["parts"]
            epochs = [len(part["history"]) for part in parts]
            shares = [part["floor_share"] for part in parts]
            row = f"{target} | `{aggregator}` | {auc:.3f} | {loss:.3f} | {epochs} | {shares} | {seconds:.0f}"
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    main()
