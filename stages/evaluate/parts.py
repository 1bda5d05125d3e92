"""From models' outputs to parts: combining them with covariates, and calibrating them.

Whatever is fitted for a fold is fitted on that fold's own training and validation patients, with outputs of models
that never saw its test patients. Only a saved model, which has no test patients, is calibrated on all of the folds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from wsi_pipeline.stages.aggregate.bags import Bags
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.common.errors import PipelineError, UsageError
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.combining import Combiner, OutputScale
from wsi_pipeline.stages.evaluate.predictions import COVARIATES, SLIDES, Calibration, Part
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model
    from wsi_pipeline.stages.aggregate.training.linear_fit import LinearFit

Outputs = Mapping[str, np.ndarray | list[Any]]
"""A fold's outputs for its `test`, `validation` and `train` samples.

`inner`, where there is one, is for the `train` samples too, from inner models that were not trained on them.
"""

FINAL_SPARE = 1
"""The margin of a final model's prediction sets, in patients. It is calibrated only on other models' outputs."""
OUTPUT = "output"
Calibrations = dict[str, Calibration]
"""The calibration of a model's `OUTPUT` and, with covariates, those of the `SLIDES` and the `COVARIATES` alone."""


class Fitted(NamedTuple):
    """What is fitted on top of one trained model."""

    combiner: Combiner | None
    calibrations: Calibrations


def fold_outputs(task: Task, model: "Model | LinearFit", split: Split, bags: Bags) -> dict[str, np.ndarray]:
    """Return a trained model's `Outputs`. Those for its training samples are empty unless they are needed."""
    is_final = not split.test
    train = split.train if is_final or task.scoring.outputs_are_relative else ()
    rows = {"test": split.test, "validation": split.validation, "train": train}
    return {name: model.predict(bags.stream(indices)) for name, indices in rows.items()}


def output_scale(task: Task, outputs: Outputs) -> OutputScale:
    """Return what puts a model's outputs on one scale with other models'."""
    if not task.scoring.outputs_are_relative:
        return OutputScale(0.0, 1.0)
    return OutputScale(float(np.mean(outputs["train"])), float(np.std(outputs["train"])) or 1.0)


@dataclass(frozen=True)
class CrossValidated:
    """The folds' outputs. `balanced` says whether their training weighted the classes."""

    task: Task
    cohort: Cohort
    splits: Sequence[Split]
    outputs: Sequence[Outputs]
    evidence: EvidenceSettings
    balanced: bool = True

    def fit_folds(self) -> list[Fitted]:
        """Fit each fold's combiner and calibration."""
        fitted = []
        for split, outputs in zip(self.splits, self.outputs, strict=True):
            fitted.append(self._fit(split, outputs, _held_out(split, outputs)))
        return fitted

    def parts(self, fitted: Sequence[Fitted]) -> list[Part]:
        """Return each fold's predictions for its test samples."""
        parts = []
        for number, (split, outputs) in enumerate(zip(self.splits, self.outputs, strict=True)):
            combiner, calibrations = fitted[number]
            samples = self._samples(split.test)
            part = Part(split.name, number, samples, np.array(outputs["test"]), list(range(len(samples))))
            if combiner:
                both, clinical = combiner.outputs(self.task, samples, part.output)
                part = replace(part, output=both, alone={SLIDES: part.output, COVARIATES: clinical})
            parts.append(with_confidence(self.task, part, calibrations, self.cohort.classes, self.evidence))
        return parts

    def calibrate_ensemble(self, fitted: Sequence[Fitted], parts: Sequence[Part]) -> Calibrations:
        """Return the calibrations of the folds' mean, which is what a saved model gives new slides."""
        scoring = self.task.scoring
        calibrations = {}
        for source in fitted[0].calibrations:
            tested = Scored.pooled([part.of_source(source).scored(scoring, self.cohort.classes) for part in parts])
            of_folds = [fold.calibrations[source] for fold in fitted]
            calibrations[source] = scoring.ensemble_calibration(of_folds, tested, self.evidence)
        return calibrations

    def fit_final(self, own: Outputs) -> Fitted:
        """Fit the combiner and calibration of a model of all patients, whose outputs are `own`.

        Its own inner models are used if it has any. Otherwise the folds' models stand in for it, and their outputs
        for their `train` samples are needed.
        """
        everyone = Split("all", tuple(range(len(self.cohort.samples))), (), ())
        return self._fit(
            everyone, own, _held_out(everyone, own) or self._stand_ins(np.array(own["train"])), FINAL_SPARE
        )

    def _stand_ins(self, final: np.ndarray) -> dict[int, np.ndarray]:
        """Return the folds' test outputs on the scale of the `final` model, which is surer of itself than they are.

        Each fold's logits are moved and stretched until, on its training samples, they match the final model's.
        """
        family = self.task.objective.fit_family(self.cohort.classes, self.cohort.samples, self.balanced)
        stand_ins: dict[int, np.ndarray] = {}
        for split, outputs in zip(self.splits, self.outputs, strict=True):
            theirs = family.link(np.array(outputs["train"]))
            ours = family.link(final[list(split.train)])
            stretch = np.sqrt(ours.var(0).sum() / (theirs.var(0).sum() or 1.0))
            tested = family.link(np.array(outputs["test"]))
            moved = family.predict((tested - theirs.mean(0)) * stretch + ours.mean(0))
            stand_ins |= dict(zip(split.test, moved, strict=True))
        return stand_ins

    def _fit(self, split: Split, own: Outputs, held_out: Mapping[int, np.ndarray], spare: int = 0) -> Fitted:
        """`held_out` has outputs by sample, from models that were not trained on that sample."""
        scoring = self.task.scoring
        indices = sorted(held_out)
        shape = np.shape(self.outputs[0]["test"])[1:]
        sources = {OUTPUT: np.reshape([held_out[index] for index in indices], (len(indices), *shape))}
        training = np.array(own["train"]) if scoring.outputs_are_relative else None

        combiner = None
        if self.cohort.covariates:
            if not indices:
                raise UsageError("--covariates needs validation patients in every fold. Raise split.validation_share.")
            slides = sources[OUTPUT]
            combiner, both, clinical = Combiner.fit(
                self.task,
                self.cohort,
                fitting=sorted({*split.train, *split.validation}),
                held_out=dict(zip(indices, slides, strict=True)),
                scale=output_scale(self.task, own),
                balanced=self.balanced,
            )
            sources = {OUTPUT: both}
            if training is None:
                sources |= {SLIDES: slides, COVARIATES: clinical}
            else:
                training, _ = combiner.outputs(self.task, self._samples(split.train), training)

        trained_on = None if training is None else self._scored(split.train, training)
        calibrations = {
            source: scoring.fit_calibration(self._scored(indices, output), trained_on, self.evidence, spare)
            for source, output in sources.items()
        }
        return Fitted(combiner, calibrations)

    def _samples(self, indices: Sequence[int]) -> list[Sample]:
        return [self.cohort.samples[index] for index in indices]

    def _scored(self, indices: Sequence[int], output: np.ndarray) -> Scored:
        return self.task.scoring.scored(self.cohort.classes, self._samples(indices), output)


def _held_out(split: Split, outputs: Outputs) -> dict[int, np.ndarray]:
    """Return, by sample, the outputs that come from a model which was not trained on that sample."""
    held_out = dict(zip(split.validation, np.array(outputs["validation"]), strict=True))
    if "inner" in outputs:
        held_out |= dict(zip(split.train, np.array(outputs["inner"]), strict=True))
    return held_out


def ensemble_part(
    task: Task, samples: Sequence[Sample], outputs: np.ndarray, combiners: Sequence[Combiner], seen: Sequence[bool]
) -> Part:
    """Average a saved model's outputs for new samples. The part has no confidence yet.

    Args:
        outputs: Those of its networks, [folds, samples, ...].
        combiners: One for each fold, if the model has covariates.
        seen: Which samples the model was fitted on. They count towards no score.
    """
    if not np.isfinite(outputs).all():
        raise PipelineError(
            "The model's outputs are not finite for these features. Check that they are the right ones."
        )
    alone = {}
    if combiners:
        combined = [combiner.outputs(task, samples, own) for combiner, own in zip(combiners, outputs, strict=True)]
        alone = {SLIDES: outputs.mean(0), COVARIATES: np.mean([clinical for _, clinical in combined], axis=0)}
        outputs = np.array([both for both, _ in combined])
    scored_rows = [row for row, sample in enumerate(samples) if task.outcome.is_labelled(sample) and not seen[row]]
    return Part("ensemble", None, samples, outputs.mean(0), scored_rows, fold_outputs=outputs, alone=alone)


def with_confidence(
    task: Task, part: Part, calibrations: Calibrations, classes: Sequence[str], evidence: EvidenceSettings
) -> Part:
    """Give a part its confidence, at the coverage, operating point and horizons that `evidence` asks for."""
    confidence = {source: task.scoring.confidence_at(fitted, evidence) for source, fitted in calibrations.items()}
    return replace(
        part,
        confidence=confidence.pop(OUTPUT),
        alone_confidence=confidence,
        extras=task.scoring.extras_at(calibrations[OUTPUT], classes, evidence),
    )


def with_distances(part: Part, distances: np.ndarray) -> Part:
    """Add the columns that say how far each bag lies from the cohort that the model knows."""
    columns = {"distance": distances.round(4).tolist(), "unfamiliar": (distances > 1).astype(int).tolist()}
    return replace(part, columns=columns | dict(part.columns))
