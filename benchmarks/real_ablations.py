"""DeltaMIL's and Querent's ablations on the subtype task of `real_bags.py`. Each is trained without the floor.

python benchmarks/real_ablations.py FOLDER deltamil querent
"""

import argparse
import csv
from pathlib import Path

from real_bags import import_maps, write_labels

import wsi_pipeline

ABLATIONS = {
    "deltamil": {"no-local": {"local": False}, "no-gated": {"gated": False}, "no-delta": {"delta": False}},
    "querent": {
        "fixed-regions": {"selection": "fixed"},
        "random-regions": {"selection": "random"},
        "max-only": {"metadata": "max"},
    },
}
COLUMNS = ("mean", "difference", "difference_ci_low", "difference_ci_high")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("aggregators", nargs="+", choices=ABLATIONS)
    arguments = parser.parse_args()
    if not (arguments.folder / "features").exists():
        import_maps(arguments.folder)
    print("| Model | AUC | Difference | From | To |\n|---|--:|--:|--:|--:|")
    for aggregator in arguments.aggregators:
        variants = {aggregator: {}} | ABLATIONS[aggregator]
        result = wsi_pipeline.compare(
            out=arguments.folder,
            name=f"{aggregator}-ablations",
            aggregator=aggregator,
            settings={"compare.variants": variants, "train.floor_share": 0},
            labels=write_labels(arguments.folder, "subtype"),
            target="subtype",
            fold_column="fold",
            workers=1,
        )
        for row in csv.DictReader((result.runs[0] / "comparison.csv").read_text().splitlines()):
            if row["metric"] == "auc":
                cells = " | ".join(f"{float(row[column] or 0):.3f}" for column in COLUMNS)
                print(f"| {row['model']} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
