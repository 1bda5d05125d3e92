"""One model of all patients, for deployment. No patient is left to choose with, so the folds' choices are taken."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.models.derived import DerivedStep
from wsi_pipeline.models.model_folder import saved_fold, shareable, weights_file, write_model
from wsi_pipeline.models.prediction.inference import Inference, InferenceTask
from wsi_pipeline.models.run_records import Derived
from wsi_pipeline.models.run_step import on_a_worker
from wsi_pipeline.models.runs import FINAL, ScoredRun
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.models.training.external import validate_final
from wsi_pipeline.models.training.fold import runs_with_model
from wsi_pipeline.models.training.merged_fold import fold_steps
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.workers.choice import Engines
from wsi_pipeline.runner.workers.worker import Worker, use_threads
from wsi_pipeline.stages.aggregate.training.linear_fit import fit_linear
from wsi_pipeline.stages.cohort.samples import Split
from wsi_pipeline.stages.evaluate.choosing import best_overall, usual_members
from wsi_pipeline.stages.evaluate.parts import OUTPUT, Outputs, fold_outputs


class FinalModel(NamedTuple):
    """A model that was trained on all patients, before it is calibrated. `settings` are the sections that made it."""

    weights: bytes
    description: Json
    outputs: Outputs
    settings: dict[str, Json]

    @classmethod
    def trained(cls, folder: OutputFolder, final: Experiment) -> "FinalModel":
        """Take the one finished fold of an experiment that `on_all_patients` gave."""
        (step,) = fold_steps(folder, final)
        with step.finished() as fold:
            return cls(fold.read(step.weights), fold.record.model, fold.record.outputs, final.settings.recorded())


def on_all_patients(folder: OutputFolder, experiment: Experiment) -> Experiment:
    """Return the final model's experiment: the folds' usual members, their best trial, and their median choices."""
    folds = [step.record() for step in fold_steps(folder, experiment)]
    final = replace(experiment.redivided(lambda whole: [_everyone(whole)]), trial=False)
    tables = [fold.candidates for fold in folds]
    if experiment.averages:
        kept = [on_all_patients(folder, experiment.candidates[number]) for number in usual_members(tables)]
        return replace(final, candidates=tuple(kept))
    if experiment.candidates:
        return replace(on_all_patients(folder, experiment.candidates[best_overall(tables)]), varied=experiment.varied)
    epochs = [fold.best_epoch for fold in folds if fold.best_epoch]
    shares = [fold.floor_share for fold in folds if fold.floor_share is not None]
    choices: dict[str, float] = {}
    if epochs:
        choices["epochs"] = round(median(epochs))
    if shares:
        choices["floor_share"] = median(shares)
    train = experiment.settings.train.model_copy(update=choices)
    return replace(final, settings=experiment.settings.model_copy(update={"train": train}))


def finished_final(folder: OutputFolder, experiment: Experiment) -> SavedModel | None:
    """Return the final model of another run with the same folds, such as one with another --coverage."""
    for run in runs_with_model(folder, experiment.model_key):
        model = SavedModel.at(run.root / FINAL)
        if model and not model.damaged_file():
            return replace(model, code=experiment.settings.network.code)
    return None


@dataclass(frozen=True)
class ReuseFinalTask:
    """On a worker, gives a finished final model the outputs that it is calibrated on. Its weights stay as they are."""

    folder: OutputFolder
    experiment: Experiment
    model: SavedModel

    def __call__(self, worker: Worker) -> FinalModel:
        experiment = self.experiment
        settings = experiment.settings
        everyone = _everyone(experiment)
        use_threads(experiment.typical_tiles, worker.cores)
        bags = BagSource(self.folder, experiment.features.name, experiment.stamps).bags(experiment.cohort.samples, 0)
        (network,) = self.model.load_ensemble(worker.device)
        outputs = fold_outputs(experiment.task, network, everyone, bags)
        if settings.network.is_linear:
            _, inner = fit_linear(experiment.task, experiment.cohort, everyone, bags, settings.network, settings.train)
            outputs |= inner
        record = self.model.record
        return FinalModel(self.model.stored.read(weights_file(0)), record.folds[0].model, outputs, record.settings)


@dataclass(frozen=True)
class FinalStep(DerivedStep[Derived]):
    """A model folder inside its run. It has the run's card and its summary of the cohort."""

    run: ScoredRun
    kind = Derived

    def fill(self, partial: Path, experiment: Experiment, final: FinalModel, engines: Engines) -> Derived:
        task = experiment.task
        ensemble = self.run.saved_model()
        folds = self._fold_outputs(experiment, engines)
        combiner, calibrations = experiment.cross_validated(folds).fit_final(final.outputs)
        own_settings = {
            "network": final.settings["network"],
            "train": final.settings["train"],
            FINAL: {"bags": len(experiment.cohort.samples)},
        }
        own = shareable(ensemble.record, own_settings) | {
            "folds": [saved_fold(task, final.description, combiner)],
            "calibrations": calibrations,
            "extras": task.scoring.extras_at(
                calibrations[OUTPUT], ensemble.record.classes, experiment.settings.evidence
            ),
        }
        write_atomic(partial / FINAL / weights_file(0), final.weights)
        write_model(partial / FINAL, ensemble.record.model_copy(update=own), ensemble.reference())
        validate_final(partial / FINAL, self.run, experiment, engines)
        return Derived(key=self.key)

    def _fold_outputs(self, experiment: Experiment, engines: Engines) -> list[Outputs]:
        """Networks' folds stand in for the final model. That takes their outputs for their own training samples."""
        folds: list[Outputs] = [step.record().outputs for step in fold_steps(self.folder, experiment)]
        if experiment.settings.network.is_linear or experiment.task.scoring.outputs_are_relative:
            return folds
        task = InferenceTask(self.run.model(), self.run.bags, experiment.cohort.samples)
        inference: Inference = on_a_worker(task, engines, "Calibration")
        return [
            {**outputs, "train": everyone[list(split.train)]}
            for outputs, everyone, split in zip(folds, inference.outputs, experiment.splits, strict=True)
        ]


def _everyone(experiment: Experiment) -> Split:
    return Split("all", train=tuple(range(len(experiment.cohort.samples))), validation=(), test=())
