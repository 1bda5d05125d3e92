"""Do prediction sets and a working point hold for new patients?

    python benchmarks/new_patients.py FOLDER --aggregator mean

They are fitted on single folds' outputs, but applied to the mean of the folds. Each model is trained on 200 BRCA
patients, and predicts all the others.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from levels import cross_validate, open_study, predictions_of

from wsi_pipeline.stages.evaluate.parts import ensemble_part
from wsi_pipeline.stages.tasks.catalogue import TASKS

TRAINED_ON = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", type=int, default=20)
    parser.add_argument("--aggregator", default="linear")
    arguments, found = parser.parse_args(), []
    torch.set_num_threads(1)
    asked = {"covariates": "", "positive": "ILC", "sensitivity": 0.9}
    settings, whole, bags = open_study(arguments.folder, "subtype", arguments.aggregator, **asked)
    task = TASKS[whole.task]
    for seed in range(arguments.models):
        old, new = map(np.sort, np.split(np.random.default_rng(seed).permutation(len(bags)), [TRAINED_ON]))
        cohort = replace(whole, samples=tuple(whole.samples[index] for index in old))
        splits, models, outputs = cross_validate(cohort, [bags[index] for index in old], settings, seed)
        held_out = predictions_of(cohort, splits, outputs, settings)
        kept = task.scoring.kept_for_new_slides(held_out.scored(task.scoring))
        part = ensemble_part(
            task,
            [whole.samples[index] for index in new],
            np.array([model.predict(bags[index] for index in new) for model in models]),
            task.scoring.ensemble_confidence([], kept, 0.9),
            np.zeros(len(new)),
            [False] * len(new),
            task.scoring.fit_extras(task.scoring.kept_rows(kept), whole.classes, settings.evidence),
        )
        predicted = replace(held_out, parts=[part])
        found.append(
            [
                task.scoring.confidence_scores(predicted)["coverage"],
                task.scoring.extra_metrics(predicted)["sensitivity"]["mean"],
            ]
        )
    for name, values in zip(("Coverage of 90% sets", "Sensitivity, set for 90%"), np.transpose(found), strict=True):
        print(f"{name}: mean {values.mean():.1%}, from {values.min():.1%} to {values.max():.1%}")


if __name__ == "__main__":
    main()
