"""DeltaMIL's survival table, with its baselines and its protocol, on the KIRC and LUAD bags of HIPT features.

    python benchmarks/survival_table.py FOLDER

FOLDER is the output folder, so finished folds are never trained again.
"""

import argparse
from pathlib import Path

import pandas
from measuring import data_folder

import wsi_pipeline


def survival_table(tcga: Path, out: Path, **flags: object) -> str:
    """Return the table as Markdown. `tcga` holds features/ and labels/, and `flags` are those of `compare`."""
    wsi_pipeline.import_features(tcga / "features", "hipt", out=out)
    cohorts = [
        pandas.read_csv(tcga / f"labels/{name}_survival.csv", dtype=str).assign(cohort=name.upper())
        for name in ("kirc", "luad")
    ]
    pandas.concat(cohorts).to_csv(out / "survival.csv", index=False)
    result = wsi_pipeline.compare(
        config=["none", "deltamil-survival"],
        labels=out / "survival.csv",
        time="survival_months",
        censored="censorship",
        by="cohort",
        name="survival",
        out=out,
        **flags,
    )
    return (result.runs[0] / "table.md").read_text()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--epochs", type=int, help="the most for a fold; the recipe's are 40 to 200")
    arguments = parser.parse_args()
    print(survival_table(data_folder() / "tcga", arguments.folder, workers=arguments.workers, epochs=arguments.epochs))
