"""Simulated cohorts, cross-validated in NumPy by the pipeline's own folds and calibration.

Each bag is one vector, and the true chances are known, so coverage is measured on as many new patients as one likes.
"""

from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from wsi_pipeline.stages.aggregate.ridge import fit_ridge
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.evaluate.parts import OUTPUT, CrossValidated
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.tasks.catalogue import TASKS
from wsi_pipeline.stages.tasks.classification.calibration import ClassConfidence

TASK = TASKS["classification"]
WIDTH = 16
EPOCHS = 60
NEW_PATIENTS = 1000


class Population:
    """Classes of unequal size, whose features differ by about `signal` standard deviations."""

    def __init__(self, classes, rng, signal=1.3):
        self.rng = rng
        self.names = tuple("abcdef"[:classes])
        self.shares = softmax(np.linspace(0.8, 0, classes))
        self.centres = signal * np.eye(classes, WIDTH)

    def draw(self, count):
        """Return features and class indices."""
        truth = self.rng.choice(len(self.names), count, p=self.shares)
        return self.centres[truth] + self.rng.normal(size=(count, WIDTH)), truth

    def samples(self, truth, prefix="p"):
        ids = [f"{prefix}{row:04}" for row in range(len(truth))]
        return tuple(Sample(name, (name,), name, self.names[index]) for name, index in zip(ids, truth, strict=True))


class Trained(NamedTuple):
    weights: np.ndarray
    bias: np.ndarray
    outputs: dict
    best_epoch: int

    def predict(self, features):
        return softmax(features @ self.weights + self.bias, axis=1)


def train_linear(cohort, features, split, epochs=None):
    """Fit the ridge model as `linear` does."""
    rows = [*split.train, *split.validation]
    samples = [cohort.samples[row] for row in rows]
    family = TASK.objective.fit_family(cohort.classes, samples, True)
    ridge = fit_ridge(TASK, family, features[rows], samples)
    inner, validation = np.split(family.predict(ridge.held_out), [len(split.train)])
    model = Trained(ridge.weights, ridge.bias, {"inner": inner, "validation": validation, "train": []}, 1)
    model.outputs["test"] = model.predict(features[list(split.test)])
    return model


def train_network(cohort, features, split, epochs=EPOCHS):
    """Stand in for a network: gradient descent, which overfits unless the validation patients stop it."""
    train, validation = list(split.train), list(split.validation)
    samples = [cohort.samples[row] for row in train]
    family = TASK.objective.fit_family(cohort.classes, samples, True)
    loss = family.loss(samples)
    judge = family.loss([cohort.samples[row] for row in validation]) if validation else None
    weights, bias = np.zeros((WIDTH, family.outputs)), np.zeros(family.outputs)
    history = []
    for epoch in range(1, epochs + 1):
        slopes = loss(features[train] @ weights + bias)[1] / 200
        weights, bias = weights - features[train].T @ slopes, bias - slopes.sum(0)
        badness = judge(features[validation] @ weights + bias)[0] if judge else -epoch
        history.append((badness, Trained(weights, bias, {}, epoch)))
    model = min(history, key=lambda pair: pair[0])[1]
    for part in ("train", "validation", "test"):
        model.outputs[part] = model.predict(features[list(getattr(split, part))])
    return model


def set_coverage(classes, patients, train, seed):
    """Return the coverage of 90% sets on new patients: of a fold, of the folds' mean, and of the final model."""
    population = Population(classes, np.random.default_rng(seed))
    features, truth = population.draw(patients)
    cohort = Cohort(TASK.name, "slide", population.samples(truth), population.names)
    splits, _ = make_splits(TASK, cohort, SplitSettings(), seed)
    folds = [train(cohort, features, split) for split in splits]
    everyone = Split("all", tuple(range(patients)), (), ())
    final = train(cohort, features, everyone, round(median(fold.best_epoch for fold in folds)))

    evidence = EvidenceSettings(coverage=0.9)
    cross_validated = CrossValidated(TASK, cohort, splits, [fold.outputs for fold in folds], evidence)
    fitted = cross_validated.fit_folds()
    of_ensemble = cross_validated.calibrate_ensemble(fitted, cross_validated.parts(fitted))
    new, new_truth = population.draw(NEW_PATIENTS)

    def covered(calibrations, output):
        (confidence,) = TASK.scoring.confidence_at(calibrations[OUTPUT], evidence)
        return ClassConfidence(**confidence).sets(output)[np.arange(NEW_PATIENTS), new_truth].mean()

    outputs = [fold.predict(new) for fold in folds]
    return {
        "folds": np.mean([covered(own.calibrations, output) for own, output in zip(fitted, outputs, strict=True)]),
        "model": covered(of_ensemble, np.mean(outputs, axis=0)),
        "final": covered(cross_validated.fit_final(final.outputs).calibrations, final.predict(new)),
    }
