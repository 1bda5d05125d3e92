"""One model of all patients, for deployment. No patient is left to choose with, so the folds' choices are taken."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from wsi_pipeline.models.derived import DerivedStep
from wsi_pipeline.models.model_records import SavedFold
from wsi_pipeline.models.run_records import Derived
from wsi_pipeline.models.runs import FINAL, ScoredRun
from wsi_pipeline.models.saved_model import REFERENCE_FILE, SLIDES_FILE
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.models.training.merged_fold import fold_steps
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.stored import seal
from wsi_pipeline.stages.cohort.samples import Split
from wsi_pipeline.stages.evaluate.choosing import best_overall, usual_members


def on_all_patients(folder: OutputFolder, experiment: Experiment) -> Experiment:
    """Take the folds' usual members, their best trial, and the median of their best epochs."""
    folds, everyone = [step.record() for step in fold_steps(folder, experiment)], range(len(experiment.cohort.samples))
    final = replace(experiment, splits=(Split("all", tuple(everyone), (), ()),), trial=False)
    tables = [fold.candidates for fold in folds]
    if experiment.averages:
        kept = [on_all_patients(folder, experiment.candidates[number]) for number in usual_members(tables)]
        return replace(final, candidates=tuple(kept))
    if experiment.candidates:
        return replace(on_all_patients(folder, experiment.candidates[best_overall(tables)]), varied=experiment.varied)
    epochs = [fold.best_epoch for fold in folds if fold.best_epoch]
    train = experiment.settings.train.model_copy(update={"epochs": round(median(epochs))} if epochs else {})
    return replace(final, settings=experiment.settings.model_copy(update={"train": train}))


@dataclass(frozen=True)
class FinalStep(DerivedStep[Derived]):
    """It is a model folder inside its run, whose held-out predictions calibrate it."""

    run: ScoredRun
    kind = Derived

    def fill(self, partial: Path, experiment: Experiment, final: Experiment) -> Derived:
        saved, (step,) = self.run.model().stored, fold_steps(self.folder, final)
        with step.finished() as stored:
            write_atomic(partial / FINAL / Path(step.weights).name, stored.read(step.weights))
        for name in (REFERENCE_FILE, SLIDES_FILE):
            write_atomic(partial / FINAL / name, saved.read(name))
        folds = experiment.cross_validated([each.record().outputs for each in fold_steps(self.folder, experiment)])
        confidence, combiner = folds.for_final(stored.record.outputs)
        fold = SavedFold(name="all", model=stored.record.model, confidence=confidence, combiner=combiner)
        settings = final.settings.recorded() | {FINAL: {"bags": len(final.cohort.samples)}}
        seal(partial / FINAL, "model.json", saved.record.model_copy(update={"folds": [fold], "settings": settings}))
        return Derived(key=self.key)
