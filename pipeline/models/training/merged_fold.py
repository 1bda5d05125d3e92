"""A fold that is made of others: the average of `auto`'s members, or the best trial of a search."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from wsi_pipeline.models.model_records import MEAN_FEATURES, Fold
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.models.training.fold import FoldStep, MadeFold
from wsi_pipeline.models.training.joint import HeadFold, JointTarget, SharedExperiment, SharedFold
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.evaluate.choosing import averaged, best_candidate, worth_averaging
from wsi_pipeline.stages.evaluate.predictions import Row


def fold_steps(folder: OutputFolder, experiment: Experiment) -> list[FoldStep]:
    """Return the step of each of an experiment's folds."""
    folds = range(len(experiment.splits))
    if isinstance(experiment, SharedExperiment):
        return [SharedFold(folder, experiment, fold) for fold in folds]
    if isinstance(experiment, JointTarget) and experiment.is_a_head:
        return [HeadFold(folder, experiment, fold) for fold in folds]
    kind = MergedFold if experiment.candidates else FoldStep
    return [kind(folder, experiment, fold) for fold in folds]


class _Candidate(NamedTuple):
    """A candidate's trained fold, and its score on the fold's validation patients."""

    step: FoldStep
    fold: Fold
    score: float | None


class MergedFold(MadeFold):
    """Chooses among its candidates' folds. Those are ordinary ones, which any other training may make or use."""

    @property
    def sources(self) -> list[FoldStep]:
        return [fold_steps(self.folder, candidate)[self.fold] for candidate in self.experiment.candidates]

    def fill(self, partial: Path) -> Fold:  # type: ignore[override]
        experiment = self.experiment
        candidates = [self._judged(step) for step in self.sources]
        converged = [candidate for candidate in candidates if candidate.fold.model]
        if not converged:
            raise UsageError(f"Every trial of {self.label} diverged. Try lower learning rates in [tune].")
        used = [converged[number] for number in self._choose(converged)]
        self._write_files(partial, used)
        table = [self._row(candidate, used=candidate in used) for candidate in candidates]
        own = {"model_key": experiment.model_key, "candidates": table}
        if not experiment.averages:
            return used[0].fold.model_copy(update=own)
        outputs, scales = averaged(experiment.task, [member.fold.outputs for member in used])
        model = {
            "network": experiment.settings.network.content(),
            "members": [member.fold.model for member in used],
            "moves": [list(scale) for scale in scales],
        }
        shares = [member.fold.floor_share for member in converged if member.fold.floor_share is not None]
        learning = {"device": used[0].fold.device, "floor_share": float(np.mean(shares)) if shares else None}
        return Fold.model_validate(own | learning | {"model": model, "outputs": outputs})

    def _write_files(self, partial: Path, used: list[_Candidate]) -> None:
        """An average keeps its members' weights in one file, each under its number."""
        weights: dict[str, np.ndarray] = {}
        for number, candidate in enumerate(used):
            prefix = f"{number}/" if self.experiment.averages else ""
            with candidate.step.finished() as stored:
                own = safetensors.numpy.load(stored.read(self.weights))
                weights |= {prefix + name: values for name, values in own.items()}
                if self.fold == 0 and number == 0:
                    write_atomic(partial / MEAN_FEATURES, stored.read(MEAN_FEATURES))
        write_atomic(partial / self.weights, safetensors.numpy.save(weights))

    def _judged(self, step: FoldStep) -> _Candidate:
        fold = step.record()
        output = np.array(fold.outputs.get("validation", []))
        score = None
        if output.size:
            samples = self.experiment.validation(self.fold)
            score = self.experiment.task.scoring.headline_score(self.experiment.cohort.classes, samples, output)
        return _Candidate(step, fold, score)

    def _choose(self, candidates: list[_Candidate]) -> list[int]:
        """Return the places of the members to average, or that of the best trial."""
        experiment = self.experiment
        folds = [candidate.fold for candidate in candidates]
        if not experiment.averages:
            losses = [fold.history[(fold.best_epoch or 0) - 1].validation_loss for fold in folds]
            return [best_candidate([candidate.score for candidate in candidates], losses)]
        samples = experiment.validation(self.fold)
        if not samples:
            return list(range(len(candidates)))
        task = experiment.task
        outputs = [np.array(fold.outputs["validation"]) for fold in folds]
        return worth_averaging(task, [task.scoring.scored(experiment.cohort.classes, samples, own) for own in outputs])

    def _row(self, candidate: _Candidate, used: bool) -> Row:
        """Return its row of candidates.csv. A member that was tuned also shows the settings that it took."""
        tuned = next((row for row in candidate.fold.candidates if row["used"]), {})
        return candidate.step.experiment.varied | tuned | {"validation_score": candidate.score, "used": int(used)}
