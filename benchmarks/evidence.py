"""Does the evidence find the class, and does the prediction rest on it? For finished runs with two classes.

    python benchmarks/evidence.py FOLDER/colon-out deltamil abmil --positive tumour

`colon.py FOLDER --aggregators abmil` makes those runs.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from wsi_pipeline.models.runs import ScoredRun, open_run
from wsi_pipeline.reports.maps.run_models import RunModels, predicted_bags
from wsi_pipeline.reports.maps.tile_scores import TileScoresStep
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.step import ensure

DROPPED_SHARE = 0.1
RANDOM_DRAWS = 3


def figures(run: ScoredRun, positive: str) -> list[float]:
    """Return one run's row of the table."""
    models = RunModels(run, "cpu")
    rng = np.random.default_rng(0)
    index = run.record.classes.index(positive)
    is_positive, highest, warm_shares, falls, random_changes = [], [], [], [], []
    for bag in predicted_bags(run).values():
        step = TileScoresStep.of(run, bag, models.saved.key)
        slides = step.by_slide(ensure(step, models)).values()
        evidence = np.concatenate([slide.evidence[positive] for slide in slides])
        is_positive.append(bag.sample.label == positive)
        highest.append(evidence.max())
        if bag.sample.label != positive:
            warm_shares.append((evidence > 0).mean())
            continue
        whole = models.load_bag(bag.sample)
        dropped = math.ceil(DROPPED_SHARE * len(evidence))
        orders = [np.argsort(-evidence), *(rng.permutation(len(evidence)) for _ in range(RANDOM_DRAWS))]
        smaller = [whole.take(np.sort(order[dropped:])) for order in orders]
        logs = np.log(models.of(bag.part)[0].predict([whole, *smaller]).clip(1e-30))
        with_all, without_strongest, *without_random = logs[:, index] - logs[:, 1 - index]
        falls.append(with_all - without_strongest)
        random_changes.append(np.abs(with_all - np.array(without_random)).mean())
    return [roc_auc_score(is_positive, highest), np.mean(warm_shares), np.mean(falls), np.mean(random_changes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--positive", default="tumour")
    arguments = parser.parse_args()
    print(
        "| Run | AUC of a slide's highest evidence | Share of the other class's tiles above zero "
        "| Fall in log odds without the strongest 10% | Change without a random 10% |\n|---|--:|--:|--:|--:|"
    )
    for name in arguments.runs:
        found = figures(open_run(OutputFolder(arguments.out.absolute()), name), arguments.positive)
        print(f"| `{name}` | " + " | ".join(f"{value:.3f}" for value in found) + " |")


if __name__ == "__main__":
    main()
