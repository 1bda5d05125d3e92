"""Accuracy and evidence on the composed colon cohort, from raw slides and with default settings.

    python benchmarks/colon.py FOLDER

The tissue is real, but the slides are composed and the task is easy: this shows that the parts work together.
"""

import argparse
import csv
import json
from pathlib import Path

from make_cohort import write_cohort
from measuring import data_folder

import wsi_pipeline

SIZE = (3584, 2560)


def rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fresh", type=int, default=20, help="slides in the cohort made with another seed")
    parser.add_argument("--aggregators", help="also train these, or all, and predict the fresh cohort with each")
    arguments = parser.parse_args()
    cohort, fresh, out = (arguments.folder / name for name in ("cohort", "fresh", "colon-out"))
    for folder, slides, seed in ((cohort, 60, 0), (fresh, arguments.fresh, 1)):
        if not (folder / "labels.csv").exists():
            write_cohort(folder, slides, *SIZE, seed)

    # The table's folds share no source tile. Folds drawn at random would.
    common = {"out": out, "labels": cohort / "labels.csv", "fold_column": "fold"}
    trained = wsi_pipeline.run(cohort / "slides", target="label", **common)
    figures = {"Held-out AUC": trained.metrics["auc"]["mean"]}
    survival = wsi_pipeline.train(time="months", event="event", name="survival", **common)
    figures["Held-out C-index"] = survival.metrics["c_index"]["mean"]

    (run,) = wsi_pipeline.explain(out=out, name="deltamil", annotations=cohort / "lesions").runs
    hits = [int(row["top_tile_touches"]) for row in rows(run / "annotations.csv")]
    figures["Share of tumour slides whose top tile touches the lesion"] = sum(hits) / len(hits)
    for row in rows(run / "retention.csv"):
        if row["share"] == "0.1":
            figures[f"AUC from the {row['strategy']} 10% of tiles"] = float(row["auc"])

    new = [fresh / "slides", data_folder() / "slides/luna-1065626.svs"]
    others = {"labels": fresh / "labels.csv", "out": fresh / "out", "match_ids": False}  # Both cohorts count from 0.
    scored = wsi_pipeline.predict(new, model=run / "model", **others)
    *colon, luna = rows(scored.runs[0] / "predictions.csv")
    figures["Share of the fresh cohort flagged as unfamiliar"] = sum(int(r["unfamiliar"]) for r in colon) / len(colon)
    figures["Distance of an IHC slide (flagged above 1)"] = float(luna["distance"])
    print("| Figure | Value |\n|---|--:|")
    print("\n".join(f"| {name} | {value:.3f} |" for name, value in figures.items()))

    if arguments.aggregators:
        _, *runs = wsi_pipeline.compare(aggregators=arguments.aggregators, target="label", **common).runs
        table = ["| Aggregator | Held-out AUC | AUC of the saved model on the fresh cohort |", "|---|--:|--:|"]
        for run in runs:
            held_out = json.loads((run / "metrics.json").read_text())["metrics"]
            reloaded = wsi_pipeline.predict(fresh / "slides", model=run / "model", name=run.name, **others)
            table.append(f"| `{run.name}` | {held_out['auc']['mean']:.3f} | {reloaded.metrics['auc']['mean']:.3f} |")
        print("\n".join(table))


if __name__ == "__main__":
    main()
