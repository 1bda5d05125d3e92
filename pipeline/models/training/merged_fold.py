"""A fold that is made of others: the average of `auto`'s members, or the best trial of a search."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from wsi_pipeline.models.model_records import MEAN_FEATURES, Fold
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.models.training.fold import FoldStep
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.step import ensure, find_anywhere
from wsi_pipeline.runner.stored import Stored
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.evaluate.choosing import averaged, best_candidate, worth_averaging
from wsi_pipeline.stages.evaluate.predictions import Row


def fold_steps(folder: OutputFolder, experiment: Experiment) -> list[FoldStep]:
    kind = MergedFold if experiment.candidates else FoldStep
    return [kind(folder, experiment, fold) for fold in range(len(experiment.splits))]


class _Candidate(NamedTuple):
    step: FoldStep
    fold: Fold
    score: float | None


class MergedFold(FoldStep):
    """Its candidates' folds are ordinary ones, which any other training may have made or may use."""

    @property
    def _sources(self) -> list[FoldStep]:
        return [fold_steps(self.folder, each)[self.fold] for each in self.experiment.candidates]

    def left(self) -> list[FoldStep]:
        return [] if find_anywhere(self) else [step for source in self._sources for step in source.left()]

    @contextmanager
    def finished(self) -> Iterator[Stored[Fold]]:
        ensure(self)
        with super().finished() as fold:
            yield fold

    def fill(self, partial: Path) -> Fold:  # type: ignore[override]
        experiment, found = self.experiment, [self._judged(step) for step in self._sources]
        if not (sound := [each for each in found if each.fold.model]):
            raise UsageError(f"Every trial of {self.label} diverged. Try lower learning rates in [tune].")
        used, weights = [sound[number] for number in self._choose(sound)], dict[str, np.ndarray]()
        for number, each in enumerate(used):
            with each.step.finished() as stored:
                prefix = f"{number}/" if experiment.averages else ""
                weights |= {prefix + name: v for name, v in safetensors.numpy.load(stored.read(self.weights)).items()}
                if self.fold == 0 and number == 0:
                    write_atomic(partial / MEAN_FEATURES, stored.read(MEAN_FEATURES))
        write_atomic(partial / self.weights, safetensors.numpy.save(weights))
        own = {"model_key": experiment.model_key, "candidates": [self._row(each, each in used) for each in found]}
        if not experiment.averages:
            return used[0].fold.model_copy(update=own)
        outputs, moves = averaged(experiment.task, [each.fold.outputs for each in used])
        members = [each.fold.model for each in used]
        model = {"network": experiment.settings.network.content(), "members": members, "moves": moves}
        return Fold.model_validate(own | {"model": model, "outputs": outputs, "device": used[0].fold.device})

    def _judged(self, step: FoldStep) -> _Candidate:
        fold, cohort, samples = step.record(), self.experiment.cohort, self.experiment.validation(self.fold)
        output = np.array(fold.outputs.get("validation", []))
        return _Candidate(
            step,
            fold,
            self.experiment.task.scoring.headline_score(cohort.classes, samples, output) if output.size else None,
        )

    def _choose(self, candidates: list[_Candidate]) -> list[int]:
        experiment, folds = self.experiment, [each.fold for each in candidates]
        if not experiment.averages:
            losses = [fold.history[(fold.best_epoch or 0) - 1].validation_loss for fold in folds]
            return [best_candidate([each.score for each in candidates], losses)]
        if not (samples := experiment.validation(self.fold)):
            return list(range(len(candidates)))
        task, classes = experiment.task, experiment.cohort.classes
        return worth_averaging(
            task, [task.scoring.scored(classes, samples, np.array(f.outputs["validation"])) for f in folds]
        )

    def _row(self, candidate: _Candidate, used: bool) -> Row:
        """A member that was tuned also shows the settings that it took."""
        row = next((row for row in candidate.fold.candidates if row["used"]), {})
        return candidate.step.experiment.varied | row | {"validation_score": candidate.score, "used": int(used)}
