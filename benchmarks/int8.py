"""What `--precision int8` does to features, and to models trained on them, on the composed colon cohort.

python benchmarks/int8.py FOLDER
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import zarr
from colon import SIZE
from make_cohort import write_cohort
from measuring import cosines, data_folder

import wsi_pipeline

OUTCOMES = {"auc": ({"target": "label"}, "p_tumour"), "c_index": ({"time": "months", "event": "event"}, "risk")}
PRECISIONS = ("auto", "int8")


def features(slides: object, out: Path, precision: str) -> np.ndarray:
    result = wsi_pipeline.extract(slides, out=out, precision=precision, fallback_mpp=0.5)
    return np.concatenate([zarr.open_group(result.features[0] / f"{s.id}.zarr")["features"][:] for s in result.slides])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not (labels := folder / "cohort/labels.csv").exists():
        write_cohort(labels.parent, 60, *SIZE, 0)
    lines = []
    for name, slides in {"colon": folder / "cohort/slides", "real": data_folder() / "slides/*.svs"}.items():
        usual, int8 = (features(slides, folder / name, precision).astype(float) for precision in PRECISIONS)
        raw, centred = cosines(usual, int8), cosines(usual - usual.mean(0), int8 - int8.mean(0))
        lines.append(f"{name}, {len(raw)} tiles: cosine {raw.mean():.4f}, least {raw.min():.4f}")
        lines.append(f"  centred {centred.mean():.4f}, least {centred.min():.4f}")
    for metric, (outcome, column) in OUTCOMES.items():
        common, outputs = {"out": folder / "colon", "labels": labels, "fold_column": "fold", **outcome}, []
        for precision in PRECISIONS:
            result = wsi_pipeline.train(precision=precision, name=f"{metric}-{precision}", **common)
            rows = csv.DictReader((result.runs[0] / "predictions.csv").read_text().splitlines())
            outputs.append([float(row[column]) for row in rows])
            lines.append(f"DeltaMIL on {precision} features: {metric} {result.metrics[metric]['mean']:.3f}")
        shift = np.abs(np.subtract(*outputs))
        lines.append(f"  {column}: correlation {np.corrcoef(outputs)[0, 1]:.4f}, largest change {shift.max():.3f}")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
