"""Aggregators on four TCGA cohorts of HIPT features, five folds held out by patient.

    python benchmarks/tcga.py FOLDER --aggregators deltamil,querent --seeds 0,1,2

FOLDER is the output folder, so finished folds are never trained again. --shuffle permutes the patients' labels.
"""

import argparse
import csv
import random
from pathlib import Path

from measuring import data_folder, headline_cells

import wsi_pipeline

SURVIVAL = {"time": "survival_months", "censored": "censorship"}
COHORTS = {
    "nsclc": ("nsclc_subtype.csv", {"target": "label"}),
    "brca": ("brca_subtype.csv", {"target": "label"}),
    "kirc": ("kirc_survival.csv", SURVIVAL),
    "luad": ("luad_survival.csv", SURVIVAL),
}


def shuffled(table: Path, columns: list[str], target: Path) -> Path:
    """Write a copy of the table in which each patient has another's outcome."""
    rows = list(csv.DictReader(table.read_text().splitlines()))
    outcomes = {row["case_id"]: {column: row[column] for column in columns} for row in rows}
    dealt = dict(zip(outcomes, random.Random(0).sample(list(outcomes.values()), len(outcomes)), strict=True))
    with target.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | dealt[row["case_id"]] for row in rows)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cohorts", nargs="+", choices=COHORTS, default=list(COHORTS))
    parser.add_argument("--aggregators", default="all")
    parser.add_argument("--seeds", default="0")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--shuffle", action="store_true")
    arguments = parser.parse_args()
    tcga, scores = data_folder() / "tcga", {}
    wsi_pipeline.import_features(tcga / "features", "hipt", out=arguments.folder)
    flags = {name: getattr(arguments, name) for name in ("aggregators", "seeds", "epochs", "workers")}
    for cohort in arguments.cohorts:
        table, columns = COHORTS[cohort]
        labels, name = tcga / "labels" / table, cohort + "-shuffled" * arguments.shuffle
        if arguments.shuffle:
            labels = shuffled(labels, list(columns.values()), arguments.folder / f"{name}.csv")
        result = wsi_pipeline.compare(out=arguments.folder, name=name, labels=labels, **columns, **flags)
        for model, cell in headline_cells(result.runs[0]).items():
            scores.setdefault(model, []).append(cell)
    print(f"| Aggregator | {' | '.join(arguments.cohorts)} |\n|---|{'---|' * len(arguments.cohorts)}")
    print("\n".join(f"| `{model}` | {' | '.join(cells)} |" for model, cells in scores.items()))


if __name__ == "__main__":
    main()
