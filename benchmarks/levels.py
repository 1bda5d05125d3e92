"""How often intervals and tests err on cohorts with no signal, and how often they find a real one.

    python benchmarks/levels.py FOLDER --cohorts 400
    python benchmarks/levels.py FOLDER --cohorts 100 --aggregator mean

A cohort is 120 patients drawn from TCGA, cross-validated by the pipeline's own code. Under "null", their slides are
dealt out at random. Each cell is the share of cohorts in which chance was rejected at 5%, by four methods: the plain
bootstrap, its variance doubled, its variance times Nadeau and Bengio's factor, which the pipeline uses, and
their t-test on the folds' scores.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from measuring import data_folder
from scipy import stats

import wsi_pipeline
from wsi_pipeline.models.cohorts import training_cohort, training_reader
from wsi_pipeline.settings.config import load_settings
from wsi_pipeline.stages.aggregate.bags import Bag, Bags
from wsi_pipeline.stages.aggregate.training.linear_fit import fit_linear
from wsi_pipeline.stages.aggregate.training.loop import FoldTrainer
from wsi_pipeline.stages.cohort.samples import one_each
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.evaluate.effects import effect_rows
from wsi_pipeline.stages.evaluate.parts import CrossValidated, fold_outputs
from wsi_pipeline.stages.evaluate.predictions import Predictions
from wsi_pipeline.stages.evaluate.scores.intervals import Z, above_chance, inflation_of, paired_difference, summarise
from wsi_pipeline.stages.tasks.catalogue import TASKS
from wsi_pipeline.stages.tasks.survival.risks import high_risk, log_rank

PATIENTS, FOLDS = 120, 5
NADEAU_BENGIO = inflation_of(FOLDS)
FACTORS = {"Plain": 1.0, "Doubled": 2.0, "Nadeau-Bengio factor": NADEAU_BENGIO}
STUDIES = {
    "survival": ("kirc.csv", {"time": "survival_months", "censored": "censorship", "covariates": "age,stage,grade"}),
    "subtype": ("brca.csv", {"target": "subtype", "covariates": "age,stage"}),
    "grade": ("kirc.csv", {"target": "grade", "task": "ordinal", "ignore": "G1", "covariates": "age,stage"}),
    "er": ("brca.csv", {"target": "er", "ignore": "Indeterminate", "covariates": "age,stage"}),
    "age": ("brca.csv", {"target": "age", "task": "regression", "covariates": "stage"}),
}


def cross_validate(cohort, bags, settings, seed):
    """Return the folds, and each one's model and outputs."""
    task, models, outputs = TASKS[cohort.task], [], []
    splits, _ = make_splits(task, cohort, settings.split, seed)
    for split in splits:
        inputs, inner = (task, cohort, split, Bags(bags.__getitem__), settings.network, settings.train), {}
        if settings.network.is_linear:
            model, inner = fit_linear(*inputs)
        else:
            trainer = FoldTrainer(*inputs, "cpu")
            while not trainer.finished:
                trainer.run_epoch()
            model = trainer.best
        models.append(model)
        outputs.append(fold_outputs(task, model, split, inputs[3]) | inner)
    return splits, models, outputs


def predictions_of(cohort, splits, outputs, settings):
    cross_validated = CrossValidated(TASKS[cohort.task], cohort, splits, outputs, settings.evidence)
    parts = cross_validated.parts(cross_validated.fit_folds())
    return Predictions(parts, cohort.classes, cohort.level, True, True, 0.9, cohort.covariates)


def rejections(cohort, splits, outputs, settings, rival):
    """Yield each test, method and verdict. `rival` is another model's held-out folds, no better under the null."""
    task, metric = TASKS[cohort.task], TASKS[cohort.task].scoring.headline
    both, slides = (
        predictions_of(each, splits, outputs, settings) for each in (cohort, replace(cohort, covariates=()))
    )
    folds, clinical = slides.scored(task.scoring), both.alone("covariates").scored(task.scoring)
    effect = effect_rows(task, both)[0]["p"] or 1
    for method, factor in FACTORS.items():
        low, high = summarise(task.scoring, folds, draws=400, inflation=factor)[metric]["ci95"] or (-np.inf, np.inf)
        # A model of noise really has an R² below 0.
        yield "interval", method, low > task.scoring.chance or (high < task.scoring.chance and metric != "r2")
        yield "screen's p", method, (above_chance(task.scoring, folds, factor) or 1) < 0.05
        gain = paired_difference(task.scoring, both.scored(task.scoring), clinical, draws=400, inflation=factor)[metric]
        yield "gain over covariates", method, (gain["p"] or 1) < 0.1 and gain["mean"] > 0
        yield "slides' effect", method, stats.norm.isf(effect / 2) * (NADEAU_BENGIO / factor) ** 0.5 > Z
        if rival and [list(fold.patients) for fold in rival] == [list(fold.patients) for fold in folds]:
            paired = paired_difference(task.scoring, folds, rival, draws=400, inflation=factor)[metric]
            yield "paired test", method, (paired["p"] or 1) < 0.05
        if folds[0].events is not None:
            groups = np.concatenate([high_risk(part, part.output) for part in slides.parts])
            times, events = (np.concatenate([getattr(fold, name) for fold in folds]) for name in ("truth", "events"))
            yield "log-rank", method, (log_rank(times, events, groups, factor) or 1) < 0.05
    scores = np.array(summarise(task.scoring, folds, draws=1)[metric]["folds"], float)
    t = (np.nanmean(scores) - task.scoring.chance) / (
        (np.nanstd(scores, ddof=1) or np.inf) * (NADEAU_BENGIO / FOLDS) ** 0.5
    )
    yield "interval", "Nadeau-Bengio t-test", (t if metric == "r2" else abs(t)) > stats.t.ppf(0.975, FOLDS - 1)


def open_study(folder, name, aggregator, **more):
    tcga = data_folder() / "tcga"
    if not (folder / "features").exists():
        wsi_pipeline.import_features(tcga / "features", "hipt", out=folder)
    table, flags = STUDIES[name]
    settings = load_settings([], {"labels": tcga / "panel" / table, "aggregator": aggregator} | flags | more, {})
    stored = wsi_pipeline.open_features(folder)
    cohort = training_cohort(training_reader(settings, list(stored), {}), settings)
    samples = tuple(one_each(cohort.samples))
    return settings, replace(cohort, samples=samples), [Bag(stored[each.slides[0]].features) for each in samples]


def simulate(whole, bags, settings, count, null):
    """Null cohorts come in pairs with the same patients and folds, whose two models are then compared."""
    verdicts, rival = defaultdict(list), None
    for number in range(count):
        seed = number // 2 if null else number
        chosen = np.sort(np.random.default_rng(seed).choice(len(bags), PATIENTS, replace=False))
        dealt = np.random.default_rng([1, number]).choice(len(bags), PATIENTS, replace=False) if null else chosen
        cohort = replace(whole, samples=tuple(whole.samples[index] for index in chosen))
        splits, _, outputs = cross_validate(cohort, [bags[index] for index in dealt], settings, seed)
        for test, method, verdict in rejections(cohort, splits, outputs, settings, rival if number % 2 else None):
            verdicts[test, method].append(verdict)
        rival = null and predictions_of(replace(cohort, covariates=()), splits, outputs, settings).scored(
            TASKS[whole.task].scoring
        )
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cohorts", type=int, default=400, help="with no signal; a quarter as many have one")
    parser.add_argument("--aggregator", default="linear")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=["survival", "subtype", "grade", "age"])
    arguments, methods = parser.parse_args(), [*FACTORS, "Nadeau-Bengio t-test"]
    torch.set_num_threads(1)
    print(f"| Study | Signal | Test | Cohorts | {' | '.join(methods)} |\n|---|---|---|--:|{'--:|' * len(methods)}")
    for name in arguments.studies:
        settings, whole, bags = open_study(arguments.folder, name, arguments.aggregator)
        for null, count in ((True, arguments.cohorts), (False, arguments.cohorts // 4)):
            verdicts = simulate(whole, bags, settings, count, null)
            for test in dict.fromkeys(test for test, _ in verdicts):
                cells = [f"{np.mean(verdicts[test, m]):.1%}" if (test, m) in verdicts else "" for m in methods]
                row = [name, "null" if null else "real", test, str(len(verdicts[test, "Plain"])), *cells]
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
