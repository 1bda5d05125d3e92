"""Do prediction sets, intervals, thresholds and the unfamiliar flag hold for new patients?

    python benchmarks/new_patients.py FOLDER sets intervals shift hospitals

`sets`, `intervals` and `shift` are simulations. `hospitals` uses TCGA, whose features are imported into FOLDER.
"""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.stats import norm

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from simulated import TASK, Population, set_coverage, train_linear, train_network

from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.confidence.familiarity import Reference, mean_feature
from wsi_pipeline.stages.evaluate.parts import OUTPUT, CrossValidated, ensemble_part, with_confidence
from wsi_pipeline.stages.evaluate.predictions import Predictions
from wsi_pipeline.stages.evaluate.recalibration import LocalCohort, take_rows
from wsi_pipeline.stages.evaluate.scores.intervals import summarise
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings

LOCAL_PATIENTS = 60
MEASURES = ("sensitivity", "specificity", "coverage")


def sets(folder: Path, cohorts: int) -> None:
    print("| Model | Patients | Classes | A fold | `model/` | `final/` |")
    for name, train, patients in (("network", train_network, 120), ("linear", train_linear, 60)):
        for classes in (2, 3, 6):
            found = [list(set_coverage(classes, patients, train, seed).values()) for seed in range(cohorts)]
            cells = " | ".join(f"{share:.1%}" for share in np.mean(found, axis=0))
            print(f"| {name} | {patients} | {classes} | {cells} |", flush=True)


def intervals(folder: Path, cohorts: int) -> None:
    print("| Positives in 30 | AUC 0.65 | AUC 0.8 | AUC 0.95 |")
    rng = np.random.default_rng(0)
    for positives in (4, 15):
        truth = (np.arange(30) < positives).astype(int)
        cells = []
        for auc in (0.65, 0.8, 0.95):
            covered = []
            for _ in range(10 * cohorts):
                score = rng.normal(size=30) + truth * norm.ppf(auc) * 2**0.5
                fold = Scored(np.arange(30), truth, np.c_[-score, score])
                low, high = summarise(TASK.scoring, [fold], draws=200)["auc"]["ci95"]
                covered.append(low <= auc <= high)
            cells.append(f"{np.mean(covered):.1%}")
        print(f"| {positives} | {' | '.join(cells)} |", flush=True)


def before_and_after(cohort, splits, outputs, samples, new_outputs, means, evidence, draws, rng):
    """Calibrate on some of a new hospital's patients, and return the MEASURES on the others, before and after."""
    cross_validated = CrossValidated(TASK, cohort, splits, outputs, evidence)
    fitted = cross_validated.fit_folds()
    sent = cross_validated.calibrate_ensemble(fitted, cross_validated.parts(fitted))
    everyone = ensemble_part(TASK, samples, new_outputs, [], [False] * len(samples))
    found = []
    for _ in range(draws):
        local, later = np.split(rng.permutation(len(samples)), [LOCAL_PATIENTS])
        refitted, _ = LocalCohort(TASK, cohort.classes, everyone, means, evidence).fit(local)
        row = []
        for calibrations in (sent, refitted):
            own = {OUTPUT: calibrations[OUTPUT]}
            part = with_confidence(TASK, take_rows(everyone, later), own, cohort.classes, evidence)
            predictions = Predictions([part], cohort.classes, "slide", True, True, evidence.coverage)
            scores = TASK.scoring.calibration_scores(predictions)
            row.append([scores[name] for name in MEASURES])
        found.append(row)
    return np.nanmean(np.array(found, float), axis=0)


def print_row(name, found):
    cells = " | ".join(f"{before:.3f} to {after:.3f}" for before, after in found.T)
    print(f"| {name} | {cells} |", flush=True)


def shift(folder: Path, cohorts: int) -> None:
    """At the new hospital, every bag is moved from the positive class towards the negative one."""
    evidence = EvidenceSettings(positive="b", sensitivity=0.9)
    found = []
    for seed in range(cohorts):
        population = Population(2, np.random.default_rng(seed))
        features, truth = population.draw(200)
        cohort = Cohort(TASK.name, "slide", population.samples(truth), population.names)
        splits, _ = make_splits(TASK, cohort, SplitSettings(), seed)
        folds = [train_linear(cohort, features, split) for split in splits]
        new, new_truth = population.draw(LOCAL_PATIENTS + 500)
        new += 0.8 * (population.centres[0] - population.centres[1])
        new_outputs = np.array([fold.predict(new) for fold in folds])
        samples = population.samples(new_truth, "n")
        outputs = [fold.outputs for fold in folds]
        found.append(before_and_after(cohort, splits, outputs, samples, new_outputs, new, evidence, 1, population.rng))
    print_row("Simulated shift", np.mean(found, axis=0))


def hospitals(folder: Path, cohorts: int) -> None:
    """Predict ER status at each of BRCA's two largest hospitals, with `linear` from all of the others."""
    from levels import cross_validate, open_study

    asked = {"covariates": "", "positive": "Positive", "sensitivity": 0.9}
    settings, whole, bags = open_study(folder, "er", "linear", **asked)
    means = np.stack([mean_feature(bag.features) for bag in bags])
    sites = np.array([sample.patient.split("-")[1] for sample in whole.samples])
    rng = np.random.default_rng(0)
    for site, count in Counter(sites).most_common(2):
        old = np.flatnonzero(sites != site)
        new = np.flatnonzero(sites == site)
        cohort = replace(whole, samples=tuple(whole.samples[row] for row in old))
        splits, models, outputs = cross_validate(cohort, [bags[row] for row in old], settings, 0)
        new_outputs = np.array([model.predict(bags[row] for row in new) for model in models])
        samples = [whole.samples[row] for row in new]
        found = before_and_after(
            cohort, splits, outputs, samples, new_outputs, means[new], settings.evidence, cohorts, rng
        )
        print_row(f"TCGA hospital {site}, {count} patients", found)

    kidneys = np.stack([mean_feature(bag.features) for bag in open_study(folder, "survival", "linear")[2]])
    print("| BRCA patients | Other BRCA flagged | KIRC flagged |")
    for patients in (40, 150, 600):
        shares = []
        for _ in range(6):
            known, others = np.split(means[rng.permutation(len(means))], [patients])
            reference = Reference.fit(known, np.arange(patients))
            shares.append([(reference.distances(group) > 1).mean() for group in (others, kidneys)])
        print(f"| {patients} | {' | '.join(f'{share:.1%}' for share in np.mean(shares, axis=0))} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (sets, intervals, shift, hospitals)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--cohorts", type=int, default=40)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.folder, arguments.cohorts)


if __name__ == "__main__":
    main()
