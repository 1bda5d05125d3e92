"""Aggregators on nine TCGA tasks with HIPT features, five folds held out by patient.

    python benchmarks/tcga.py FOLDER --aggregators auto,deltamil,querent,abmil,max --seeds 0

FOLDER is the output folder, so finished folds are never trained again. --shuffle permutes the patients' labels, and
--trials searches that many settings inside each fold. --patients draws that many from each task.
"""

import argparse
import csv
import random
from pathlib import Path
from statistics import mean

from measuring import data_folder, headline_cells

import wsi_pipeline

SURVIVAL = {"time": "survival_months", "censored": "censorship"}
TASKS = {
    "nsclc": ("labels/nsclc_subtype.csv", {"target": "label"}),
    "brca": ("labels/brca_subtype.csv", {"target": "label"}),
    "kirc": ("labels/kirc_survival.csv", SURVIVAL),
    "luad": ("labels/luad_survival.csv", SURVIVAL),
    "brca-er": ("panel/brca.csv", {"target": "er"}),
    "brca-her2": ("panel/brca.csv", {"target": "her2"}),
    "brca-tp53": ("panel/brca.csv", {"target": "TP53"}),
    "kirc-grade": ("panel/kirc.csv", {"target": "grade"}),
    "luad-tp53": ("panel/luad.csv", {"target": "TP53"}),
}
RECODED = {"G1": "low", "G2": "low", "G3": "high", "G4": "high", "GX": "", "Equivocal": "", "Indeterminate": ""}
SEARCH = {"learning_rate": {"low": 1e-4, "high": 1e-2}, "dropout": [0, 0.2, 0.4, 0.6], "tile_dropout": [0, 0.5]}


def write_labels(table: Path, columns: list[str], shuffle: bool, target: Path, patients: int | None = None) -> Path:
    """Copy the table with two-class targets. With `shuffle`, each patient has another's outcome."""
    rows = list(csv.DictReader(table.read_text().splitlines()))
    outcomes = {row["case_id"]: {column: RECODED.get(row[column], row[column]) for column in columns} for row in rows}
    if patients:
        labelled = [patient for patient, outcome in outcomes.items() if all(outcome.values())]
        drawn = set(random.Random(0).sample(labelled, patients))
        rows = [row for row in rows if row["case_id"] in drawn]
    if shuffle:
        outcomes = dict(zip(outcomes, random.Random(0).sample(list(outcomes.values()), len(outcomes)), strict=True))
    with target.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | outcomes[row["case_id"]] for row in rows)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--aggregators", default="auto,deltamil,querent,abmil,max")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--trials", type=int)
    parser.add_argument("--patients", type=int)
    parser.add_argument("--shuffle", action="store_true")
    arguments = parser.parse_args()
    tcga, scores = data_folder() / "tcga", {}
    wsi_pipeline.import_features(tcga / "features", "hipt", out=arguments.folder)
    flags = {name: getattr(arguments, name) for name in ("aggregators", "seeds", "epochs", "workers")}
    flags["tune"] = SEARCH | {"trials": arguments.trials} if arguments.trials else None
    for task in arguments.tasks:
        (table, columns), name = TASKS[task], task + "-shuffled" * arguments.shuffle
        labels = arguments.folder / f"{name}.csv"
        write_labels(tcga / table, list(columns.values()), arguments.shuffle, labels, arguments.patients)
        result = wsi_pipeline.compare(out=arguments.folder, name=name, labels=labels, **columns, **flags)
        for model, cell in headline_cells(result.runs[0]).items():
            scores.setdefault(model, []).append(cell)
    print(f"| Task | {' | '.join(f'`{model}`' for model in scores)} |\n|---|{'---|' * len(scores)}")
    for task, *cells in zip(arguments.tasks, *scores.values(), strict=True):
        print(f"| {task} | {' | '.join(cells)} |")
    means = [mean(float(cell.split()[0]) for cell in cells) for cells in scores.values()]
    print("| Mean | " + " | ".join(f"{each:.4f}" for each in means) + " |")


if __name__ == "__main__":
    main()
