"""Does the evidence find the class, and does the prediction rest on it? For finished runs with two classes.

    python benchmarks/evidence.py FOLDER/colon-out deltamil abmil --positive tumour

`colon.py FOLDER --aggregators abmil` makes those runs.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from wsi_pipeline.models.runs import Run, open_run
from wsi_pipeline.reports.maps.attending import Attender
from wsi_pipeline.reports.maps.evidence import EvidenceStep
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.stages.aggregate.bags import Bag, join_slides

DROPPED, DRAWS = 0.1, 3


def figures(run: Run, positive: str) -> list[float]:
    attender, rng, index = Attender(run, "cpu"), np.random.default_rng(0), run.record.classes.index(positive)
    truth, highest, hot, moves = [], [], [], []
    for part in run.predictions.parts:
        for sample in part.samples:
            step = EvidenceStep.of(run, part, sample, attender.saved.key)
            slides = step.slides(ensure(step, attender)).values()
            evidence = np.concatenate([slide.evidence[positive] for slide in slides])
            truth.append(sample.label == positive)
            highest.append(evidence.max())
            hot.append((evidence > 0).mean())
            if truth[-1]:
                bag, count = join_slides(list(attender.slides(sample).values())), math.ceil(DROPPED * len(evidence))
                orders = [np.argsort(-evidence), *(rng.permutation(len(evidence)) for _ in range(DRAWS))]
                kept = [np.sort(order[count:]) for order in orders]
                bags = [
                    bag,
                    *(Bag(bag.features[rows], None if bag.cells is None else bag.cells[rows]) for rows in kept),
                ]
                logs = np.log(attender.models(part)[0].predict(bags).clip(1e-30))
                whole, strongest, *random = logs[:, index] - logs[:, 1 - index]
                moves.append((whole - strongest, np.abs(whole - np.array(random)).mean()))
    return [roc_auc_score(truth, highest), np.mean(hot, where=~np.array(truth)), *np.mean(moves, axis=0)]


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
