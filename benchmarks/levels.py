"""How often intervals and tests err on cohorts with no signal, and how often they find a real one.

    python benchmarks/levels.py FOLDER --cohorts 400 --seeds 2 --penalties 3
    python benchmarks/levels.py FOLDER --cohorts 200 --real --studies survival
    python benchmarks/levels.py FOLDER --cohorts 100 --covariates --aggregator mean

A cohort is 120 patients drawn from TCGA, cross-validated and tested by the pipeline's own code. Unless `--real`, their
slides are dealt out at random. Each figure is the share of cohorts in which a test at 5% rejected chance.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measuring import data_folder

import wsi_pipeline
from wsi_pipeline.models.cohorts import training_cohort, training_reader
from wsi_pipeline.settings.config import load_settings
from wsi_pipeline.stages.aggregate import ridge
from wsi_pipeline.stages.aggregate.bags import Bag, Bags
from wsi_pipeline.stages.aggregate.training.linear_fit import fit_linear
from wsi_pipeline.stages.cohort.samples import one_each
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.confidence.familiarity import mean_feature
from wsi_pipeline.stages.evaluate.effects import effect_rows
from wsi_pipeline.stages.evaluate.parts import CrossValidated, fold_outputs
from wsi_pipeline.stages.evaluate.predictions import COVARIATES, Predictions
from wsi_pipeline.stages.evaluate.scores.intervals import above_chance, inflation_of, paired_difference, summarise
from wsi_pipeline.stages.evaluate.scores.permutation import linear_p
from wsi_pipeline.stages.tasks.catalogue import TASKS
from wsi_pipeline.stages.tasks.classification.calibration import Scaling
from wsi_pipeline.stages.tasks.survival.risks import high_risk, log_rank

PATIENTS = 120
INFLATION = inflation_of(5)
LEVEL = 0.05
DRAWS = 400
RIVALS = 4  # null cohorts that have the same patients and folds, so that their models can be compared
STUDIES = {
    "survival": ("kirc.csv", {"time": "survival_months", "censored": "censorship", "covariates": "age,stage,grade"}),
    "subtype": ("brca.csv", {"target": "subtype", "covariates": "age,stage"}),
    "grade": ("kirc.csv", {"target": "grade", "task": "ordinal", "ignore": "G1", "covariates": "age,stage"}),
    "er": ("brca.csv", {"target": "er", "ignore": "Indeterminate", "covariates": "age,stage"}),
    "age": ("brca.csv", {"target": "age", "task": "regression", "covariates": "stage"}),
}


class Trained(NamedTuple):
    """The folds of one seed or of several, with their outputs and their scored test patients."""

    splits: list
    outputs: list
    tested: list


def train_fold(cohort, split, bags, settings):
    """Return a fold's model and its outputs."""
    task = TASKS[cohort.task]
    inputs = (task, cohort, split, bags, settings.network, settings.train)
    inner = {}
    if settings.network.is_linear:
        model, inner = fit_linear(*inputs)
    else:
        from wsi_pipeline.stages.aggregate.training.loop import FoldTrainer

        trainer = FoldTrainer(*inputs, "cpu")
        while not trainer.finished:
            trainer.run_epoch()
        model = trainer.best
    return model, fold_outputs(task, model, split, bags) | inner


def cross_validate(cohort, bags, settings, seed):
    """Return the folds, and each one's model and outputs."""
    splits, _ = make_splits(TASKS[cohort.task], cohort, settings.split, seed)
    held = Bags(bags.__getitem__)
    models, outputs = zip(*(train_fold(cohort, split, held, settings) for split in splits), strict=True)
    return splits, list(models), list(outputs)


def predictions_of(cohort, splits, outputs, settings):
    cross_validated = CrossValidated(TASKS[cohort.task], cohort, splits, outputs, settings.evidence)
    parts = cross_validated.parts(cross_validated.fit_folds())
    return Predictions(parts, cohort.classes, cohort.level, True, True, 0.9, cohort.covariates)


def scored_fold(cohort, split, outputs):
    """Return a fold's test patients. Of its whole calibration, only what kappa depends on is fitted."""

    def scored(indices, output):
        return TASKS[cohort.task].scoring.scored(cohort.classes, [cohort.samples[index] for index in indices], output)

    tested = scored(split.test, outputs["test"])
    if cohort.task != "ordinal":
        return tested
    held_out = scored(split.validation, outputs["validation"])
    if "inner" in outputs:
        held_out = Scored.pooled([held_out, scored(split.train, outputs["inner"])])
    return replace(tested, calls=Scaling.fit(held_out.output, held_out.truth).probabilities(tested.output).argmax(1))


def train(cohort, splits, bags, settings):
    outputs = [train_fold(cohort, split, bags, settings)[1] for split in splits]
    return Trained(splits, outputs, [scored_fold(cohort, *fold) for fold in zip(splits, outputs, strict=True)])


def is_significant(p):
    return p is not None and p <= LEVEL


def tests_of_the_slides(cohort, trained, means, settings):
    """Yield the name and the verdict of each test of the headline score."""
    task = TASKS[cohort.task]
    scoring = task.scoring
    interval = summarise(scoring, trained.tested, draws=DRAWS, inflation=INFLATION)[scoring.tested]["ci95"]
    yield "interval", bool(interval) and not interval[0] <= scoring.chance <= interval[1]
    yield "corrected p", is_significant(above_chance(scoring, trained.tested, INFLATION))
    if settings.network.is_linear:
        yield "permutation p", is_significant(linear_p(task, cohort, trained.splits, means, trained.tested, INFLATION))


def gains_over_covariates(scoring, both):
    clinical = both.alone(COVARIATES).scored(scoring)
    gains = paired_difference(scoring, both.scored(scoring), clinical, draws=DRAWS, inflation=both.inflation)
    gain = gains[scoring.headline]
    return gain["p"] is not None and gain["mean"] > 0 and is_significant(gain["p"] / 2)


def tests_with_covariates(cohort, of_seeds, settings):
    """Yield the name, seeds and verdict of the tests that take the whole calibration, and so several times as long.

    Under `--seeds`, only the gain is tested over all seeds. Each seed's own run has the other tests.
    """
    task = TASKS[cohort.task]
    both = [predictions_of(cohort, trained.splits, trained.outputs, settings) for trained in of_seeds]
    for seeds, predictions in {1: both[0], len(both): Predictions.repeated(dict(enumerate(both)))}.items():
        yield "gain over covariates", seeds, gains_over_covariates(task.scoring, predictions)
    yield "slides' effect", 1, is_significant(effect_rows(task, both[0])[0]["p"])
    first = of_seeds[0]
    rows = Scored.pooled(first.tested)
    if rows.events is not None:
        slides = predictions_of(replace(cohort, covariates=()), first.splits, first.outputs, settings)
        groups = np.concatenate([high_risk(part, part.output) for part in slides.parts])
        yield "log-rank", 1, is_significant(log_rank(rows.truth, rows.events, groups, INFLATION))


def open_study(folder, name, aggregator, **more):
    tcga = data_folder() / "tcga"
    if not (folder / "features").exists():
        wsi_pipeline.import_features(tcga / "features", "hipt", out=folder)
    table, flags = STUDIES[name]
    settings = load_settings([], {"labels": tcga / "panel" / table, "aggregator": aggregator} | flags | more, {})
    stored = wsi_pipeline.open_features(folder)
    cohort = training_cohort(training_reader(settings, list(stored), {}), settings)
    samples = tuple(one_each(cohort.samples))
    return settings, replace(cohort, samples=samples), [Bag(stored[sample.slides[0]].features) for sample in samples]


def simulate(whole, bags, settings, arguments):
    """Return every cohort's verdict, by the test and the number of seeds."""
    task = TASKS[whole.task]
    means = np.stack([mean_feature(bag.features) for bag in bags])
    if settings.network.is_linear:
        bags = [Bag(mean[None]) for mean in means]
    rivals = 1 if arguments.real else RIVALS
    verdicts = defaultdict(list)
    for number in range(arguments.cohorts // rivals):
        random = np.random.default_rng(number)
        chosen = np.sort(random.choice(len(bags), PATIENTS, replace=False))
        cohort = replace(whole, samples=tuple(whole.samples[index] for index in chosen))
        folds = [make_splits(task, cohort, settings.split, 100 * number + seed)[0] for seed in range(arguments.seeds)]
        tested = defaultdict(list)
        for _ in range(rivals):
            dealt = chosen if arguments.real else random.choice(len(bags), PATIENTS, replace=False)
            held = Bags([bags[index] for index in dealt].__getitem__)
            of_seeds = [train(cohort, splits, held, settings) for splits in folds]
            together = Trained(*([fold for own in column for fold in own] for column in zip(*of_seeds, strict=True)))
            for seeds, trained in {1: of_seeds[0], arguments.seeds: together}.items():
                tested[seeds].append(trained.tested)
                for test, verdict in tests_of_the_slides(cohort, trained, means[dealt], settings):
                    verdicts[test, seeds].append(verdict)
            if arguments.covariates:
                for test, seeds, verdict in tests_with_covariates(cohort, of_seeds, settings):
                    verdicts[test, seeds].append(verdict)
        for seeds, models in tested.items() if rivals > 1 else ():
            for ours, theirs in zip(models, [*models[1:], models[0]], strict=True):
                difference = paired_difference(task.scoring, ours, theirs, draws=DRAWS, inflation=INFLATION)
                verdicts["two models", seeds].append(is_significant(difference[task.scoring.headline]["p"]))
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cohorts", type=int, default=400)
    parser.add_argument("--real", action="store_true", help="give the patients their own slides")
    parser.add_argument("--seeds", type=int, default=1, help="also test this many seeds together")
    parser.add_argument("--covariates", action="store_true", help="add the tests with covariates, and the log-rank")
    parser.add_argument("--penalties", type=int, help="save time: `linear` tries only so many of its heaviest")
    parser.add_argument("--aggregator", default="linear")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=["survival", "subtype", "grade", "age"])
    arguments = parser.parse_args()
    ridge.PENALTIES = ridge.PENALTIES[: arguments.penalties]
    print("| Study | Test | Seeds | Cohorts | Rejected |\n|---|---|--:|--:|--:|")
    for name in arguments.studies:
        settings, whole, bags = open_study(arguments.folder, name, arguments.aggregator)
        for (test, seeds), verdicts in sorted(simulate(whole, bags, settings, arguments).items()):
            print(f"| {name} | {test} | {seeds} | {len(verdicts)} | {np.mean(verdicts):.2%} |", flush=True)


if __name__ == "__main__":
    main()
