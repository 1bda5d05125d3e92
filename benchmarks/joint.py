"""`--joint` against separate models, on the BRCA cohort with HIPT features.

    python benchmarks/joint.py FOLDER

    cost      One gene alone, and twenty jointly. A gene is a random direction of a slide's mean feature, with as much
              noise again, and a tenth of the patients lack it.
    markers   ER, HER2 and TP53, jointly and apart, on the folds that the table has.

The workers' CPU seconds are the training. The job's own are the rest: each target's scores, site check and report.
"""

import argparse
import csv
import resource
import shutil
from pathlib import Path

import numpy as np
from measuring import data_folder

import wsi_pipeline

GENES = 20
MARKERS = {"target": ["er", "her2", "TP53"], "ignore": ["Equivocal", "Indeterminate"], "fold_column": "fold"}


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def write_genes(folder: Path, table: Path) -> Path:
    features = wsi_pipeline.open_features(out=folder)
    rows = [row for row in read_rows(table) if row["slide_id"] in features]
    rows = list({row["case_id"]: row for row in rows}.values())
    means = np.stack([features[row["slide_id"]].features.mean(0, dtype=np.float64) for row in rows])
    rng = np.random.default_rng(0)
    signal = (means / means.std(0)) @ rng.normal(size=(means.shape[1], GENES))
    values = (signal - signal.mean(0)) / signal.std(0) + rng.normal(size=signal.shape)
    lines = [",".join(["slide_id", "case_id", *(f"gene_{number}" for number in range(GENES))])]
    for row, genes in zip(rows, values, strict=True):
        cells = ["" if rng.random() < 0.1 else f"{value:.4f}" for value in genes]
        lines.append(",".join([row["slide_id"], row["case_id"], *cells]))
    (folder / "genes.csv").write_text("\n".join(lines))
    return folder / "genes.csv"


def cpu_seconds() -> np.ndarray:
    return np.array([sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_CHILDREN, resource.RUSAGE_SELF)])


def train(folder: Path, name: str, **flags: object) -> None:
    """Train from nothing, and print a row of the table."""
    for cached in ("runs", "checkpoints"):
        shutil.rmtree(folder / cached, ignore_errors=True)
    before = cpu_seconds()
    result = wsi_pipeline.train(out=folder, name=name, device="cpu", workers=1, **flags)
    training, rest = cpu_seconds() - before
    if (table := result.runs[0] / "screen.csv").exists():
        scores = [float(row["score"]) for row in read_rows(table)]
    else:
        scores = [result.metrics["r2"]["mean"]]
    shown = ", ".join(f"{score:.3f}" for score in scores[:3])
    print(f"| {name} | {training:.0f} | {rest:.0f} | {shown} | {np.mean(scores):.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="keeps the imported bags; its runs are removed")
    parser.add_argument("--cases", nargs="+", choices=("cost", "markers"), default=["cost", "markers"])
    parser.add_argument("--aggregator", default="deltamil")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    folder = arguments.folder
    table = data_folder() / "tcga" / "panel" / "brca.csv"
    if not folder.exists():
        wsi_pipeline.import_features(data_folder() / "tcga" / "features", "hipt", out=folder)
    shared = {"aggregator": arguments.aggregator, "seed": arguments.seed}
    print("| Case | Training, CPU s | The rest | First scores | Mean score |\n|---|--:|--:|---|--:|")
    if "cost" in arguments.cases:
        genes = write_genes(folder, table)
        train(folder, "one", labels=genes, target="gene_0", task="regression", **shared)
        train(folder, "twenty", labels=genes, target="gene_*", joint=True, **shared)
    if "markers" in arguments.cases:
        train(folder, "apart", labels=table, **MARKERS, **shared)
        train(folder, "jointly", labels=table, joint=True, **MARKERS, **shared)


if __name__ == "__main__":
    main()
