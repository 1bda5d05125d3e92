"""Models' outputs to parts, with their confidence."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from wsi_pipeline.stages.aggregate.bags import Bags
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.common.errors import PipelineError, UsageError
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.combining import Combiner
from wsi_pipeline.stages.evaluate.predictions import Confidence, Part
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model

Outputs = Mapping[str, np.ndarray | list[Any]]
"""A fold's outputs for `test`, `validation` and `train`. `inner` ones are for `train` too, but held out."""


def fold_outputs(task: Task, model: "Model", split: Split, bags: Bags) -> dict[str, np.ndarray]:
    rows = {
        "test": split.test,
        "validation": split.validation,
        "train": split.train * task.scoring.confidence_needs_training,
    }
    return {name: model.predict(bags.stream(indices)) for name, indices in rows.items()}


def output_scale(task: Task, outputs: Outputs) -> tuple[float, float]:
    """Risks have no scale of their own. That of a model's training patients is taken off before models are pooled."""
    if not task.scoring.confidence_needs_training:
        return 0.0, 1.0
    return float(np.mean(outputs["train"])), float(np.std(outputs["train"])) or 1.0


@dataclass(frozen=True)
class CrossValidated:
    """The folds' outputs. `balanced` says whether their training weighted the classes."""

    task: Task
    cohort: Cohort
    splits: Sequence[Split]
    outputs: Sequence[Outputs]
    evidence: EvidenceSettings
    balanced: bool = True

    def parts(self) -> list[Part]:
        """Return each fold's test predictions. Whatever is fitted for them is fitted on other patients."""
        task, cohort, parts = self.task, self.cohort, []
        moves = [output_scale(task, each) if cohort.covariates else (0.0, 1.0) for each in self.outputs]
        for fold, (split, own) in enumerate(zip(self.splits, self.outputs, strict=True)):
            samples, output, alone = [cohort.samples[index] for index in split.test], np.array(own["test"]), {}
            honest = _honest_outputs(fold, self.splits, self.outputs, moves)
            confidence, combiner, judged = self._fit(split, own, honest)
            if combiner:
                both, clinical = combiner.outputs(task, samples, output)
                alone, output = {"slides": output, "covariates": clinical}, both
            extras, rows = task.scoring.fit_extras(judged, cohort.classes, self.evidence), list(range(len(samples)))
            kept = asdict(combiner) if combiner else None
            parts.append(
                Part(split.name, fold, samples, output, rows, confidence, extras=extras, alone=alone, combiner=kept)
            )
        return parts

    def for_final(self, own: Outputs) -> tuple[Confidence, dict[str, Any] | None]:
        """Return the confidence and combiner of a model of all patients. The folds stand in for its validation."""
        honest: dict[int, np.ndarray] = {}
        for split, outputs in zip(self.splits, self.outputs, strict=True):
            centre, scale = output_scale(self.task, outputs)
            honest |= dict(zip(split.test, (np.array(outputs["test"]) - centre) / scale, strict=True))
        honest, (centre, scale) = dict(sorted(honest.items())), output_scale(self.task, own)
        split = Split("all", tuple(range(len(self.cohort.samples))), tuple(honest), ())
        as_its_own = [output * scale + centre for output in honest.values()]
        confidence, combiner, _ = self._fit(split, {**own, "validation": as_its_own}, honest)
        return confidence, asdict(combiner) if combiner else None

    def _fit(
        self, split: Split, own: Outputs, honest: Mapping[int, np.ndarray]
    ) -> tuple[Confidence, Combiner | None, Scored]:
        """Return a model's confidence, its combiner if there are covariates, and its `honest` rows as it gives them."""
        task, coverage = self.task, self.evidence.coverage
        if not self.cohort.covariates:
            training = self._scored(split.train, own["train"]) if task.scoring.confidence_needs_training else None
            confidence = task.scoring.fit_confidence(
                training, self._scored(split.validation, own["validation"]), coverage
            )
            return confidence, None, self._scored(list(honest), list(honest.values()))
        if not honest:
            raise UsageError("With one test set, --covariates needs validation patients. Raise split.validation_share.")
        fitting = sorted({*split.train, *split.validation})
        combiner, combined = Combiner.fit(task, self.cohort, fitting, honest, output_scale(task, own), self.balanced)
        judged = self._scored(list(honest), combined)
        return task.scoring.fit_confidence(judged, judged, coverage), combiner, judged

    def _scored(self, indices: Sequence[int], output: ArrayLike) -> Scored:
        shaped = np.reshape(output, (len(indices), *np.shape(self.outputs[0]["test"])[1:]))
        return self.task.scoring.scored(self.cohort.classes, [self.cohort.samples[index] for index in indices], shaped)


def _honest_outputs(
    fold: int, splits: Sequence[Split], outputs: Sequence[Outputs], moves: Sequence[tuple[float, float]]
) -> dict[int, np.ndarray]:
    """Return, for a fold's training and validation samples, outputs of models that were not trained on them.

    A network has its validation part, and borrows the other folds' test outputs for the rest.
    """
    split, found = splits[fold], dict[int, np.ndarray]()
    sources = [(other, "test", each.test) for other, each in enumerate(splits) if other != fold]
    own = [(fold, "inner", split.train)] if "inner" in outputs[fold] else sources
    for number, part, indices in (*own, (fold, "validation", split.validation)):
        centre, scale = moves[number]
        found |= dict(zip(indices, (np.array(outputs[number][part]) - centre) / scale, strict=True))
    return {index: found[index] for index in sorted(found.keys() & {*split.train, *split.validation})}


def ensemble_part(
    task: Task,
    samples: Sequence[Sample],
    outputs: np.ndarray,
    confidence: Confidence,
    distances: np.ndarray,
    seen: Sequence[bool],
    extras: Mapping[str, Any] | None = None,
    combiners: Sequence[Mapping[str, Any]] = (),
) -> Part:
    """Average `outputs` [folds, samples, ...]. Samples that were `seen` in training count towards no score."""
    if not np.isfinite(outputs).all():
        raise PipelineError(
            "The model's outputs are not finite for these features. Check that they are the right ones."
        )
    alone = {}
    if combiners:
        pairs = [
            Combiner.restore(each).outputs(task, samples, own) for each, own in zip(combiners, outputs, strict=True)
        ]
        alone = {"slides": outputs.mean(0), "covariates": np.mean([clinical for _, clinical in pairs], axis=0)}
        outputs = np.array([both for both, _ in pairs])
    scored_rows = [row for row, sample in enumerate(samples) if task.outcome.is_labelled(sample) and not seen[row]]
    columns = {
        "distance": distances.round(4).tolist(),
        "unfamiliar": (distances > 1).astype(int).tolist(),
        "seen_in_training": list(map(int, seen)),
    }
    return Part(
        "ensemble", None, samples, outputs.mean(0), scored_rows, confidence, outputs, columns, extras or {}, alone
    )
