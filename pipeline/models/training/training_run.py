"""A training run: its folds' held-out predictions and their scores, and the folds as one saved model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.models.model_folder import (
    cohort_facts,
    encoder_weights,
    saved_fold,
    shareable,
    write_model,
    write_origin,
)
from wsi_pipeline.models.model_records import MEAN_FEATURES, Fold, Learning, ModelRecord, TrainingFacts
from wsi_pipeline.models.run_records import Account, PartRecord, RunRecord, Scores, TrainingRecord
from wsi_pipeline.models.run_step import RunStep, write_tables
from wsi_pipeline.models.runs import CANDIDATES
from wsi_pipeline.models.training.curves import HISTORY, history_text
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.models.training.external import validate_externally
from wsi_pipeline.models.training.inner import inner_experiments, inner_outputs
from wsi_pipeline.models.training.merged_fold import fold_steps
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.workers.choice import Engines
from wsi_pipeline.stages.cohort.samples import Sample, Split
from wsi_pipeline.stages.cohort.splits.folds import shared_patients
from wsi_pipeline.stages.cohort.splits.own_file import SPLITS_FILE, splits_text
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.confidence.familiarity import Reference
from wsi_pipeline.stages.evaluate.parts import OUTPUT, Outputs
from wsi_pipeline.stages.evaluate.predictions import SLIDES, Part, Predictions
from wsi_pipeline.stages.evaluate.results import left_out_note
from wsi_pipeline.stages.evaluate.scores.metrics import patients_of
from wsi_pipeline.stages.evaluate.scores.permutation import linear_p
from wsi_pipeline.stages.evaluate.sites import site_check

SHARED_OF_A_SCORE = ("mean", "ci95", "p")


@dataclass(frozen=True)
class TrainingStep(RunStep):
    """It is made once the experiment's folds are trained."""

    experiment: Experiment

    def accepts(self, record: RunRecord) -> bool:
        """Imported bags can come back under another encoder's name, which their model must then carry."""
        return super().accepts(record) and record.features.identity == self.experiment.features.identity

    def fill(self, partial: Path, features: FeatureSet, account: Account, engines: Engines) -> RunRecord:
        experiment = self.experiment
        cohort = experiment.cohort
        task = experiment.task
        folds = [step.copy_to(partial) for step in fold_steps(self.folder, experiment)]
        cross_validated = experiment.cross_validated(self._outputs(folds))
        fitted = cross_validated.fit_folds()
        parts = cross_validated.parts(fitted)

        record = self._record(account, parts, folds)
        of_bags = np.load(partial / MEAN_FEATURES)
        of_sites = site_check(task, cohort, of_bags, experiment.settings.split, experiment.settings.train)
        scores = write_tables(
            partial, record, permutation_p([experiment], record.predictions(), of_bags), site_check=of_sites
        )
        write_atomic(partial / SPLITS_FILE, splits_text(cohort, experiment.splits))
        write_atomic(partial / HISTORY, history_text(record.parts))
        if candidates := [{"fold": part.name} | row for part in record.parts for row in part.candidates]:
            write_atomic(partial / CANDIDATES, write_csv(candidates))

        calibrations = cross_validated.calibrate_ensemble(fitted, parts)
        model = ModelRecord(
            **shareable(record),
            folds=[saved_fold(task, fold.model, own.combiner) for fold, own in zip(folds, fitted, strict=True)],
            calibrations=calibrations,
            extras=task.scoring.extras_at(calibrations[OUTPUT], cohort.classes, experiment.settings.evidence),
            own_weights=bool(encoder_weights(experiment.features)),
            training=self._facts(record, scores),
        )
        write_model(partial / "model", model, Reference.fit(of_bags, patients_of(cohort.samples)))
        seen = experiment.learnt_from.cohort
        write_origin(partial, features, seen.samples, seen.patients_known, self._slide_means(seen.samples, of_bags))
        return validate_externally(partial, record, scores, experiment, features, engines)

    def _outputs(self, folds: list[Fold]) -> list[Outputs]:
        outputs: list[Outputs] = [fold.outputs for fold in folds]
        for fold, inner in inner_experiments(self.experiment).items():
            outputs[fold] = {**outputs[fold], "inner": inner_outputs(self.folder, inner, self.experiment.splits[fold])}
        return outputs

    def _record(self, account: Account, parts: list[Part], folds: list[Fold]) -> TrainingRecord:
        experiment = self.experiment
        cohort = experiment.cohort
        unseen = "held-out slides, whose patients may be in training"
        whole = experiment.learnt_from
        if whole.cohort.patients_known and not shared_patients(whole.cohort, whole.splits):
            unseen = "patients that the model never saw"
        return self.record(
            TrainingRecord,
            account,
            task=cohort.task,
            level=cohort.level,
            classes=list(cohort.classes),
            features=experiment.features,
            settings=experiment.settings.recorded(),
            covariates=list(cohort.covariates),
            model_key=experiment.model_key,
            patients_known=cohort.patients_known,
            unseen=unseen,
            stamps=experiment.stamps,
            samples=list(cohort.samples),
            parts=list(map(_part_record, parts, experiment.splits, folds)),
            corrected=len(parts) > 1,
            validation_score=self._validation_score(folds),
        )

    def _validation_score(self, folds: list[Fold]) -> float | None:
        """Return the mean of the headline metric on validation patients, over the folds in which it is defined."""
        experiment = self.experiment
        scores = []
        for number, fold in enumerate(folds):
            if samples := experiment.validation(number):
                output = np.array(fold.outputs["validation"])
                scores.append(experiment.task.scoring.headline_score(experiment.cohort.classes, samples, output))
        defined = [score for score in scores if score is not None]
        return float(np.mean(defined)) if defined else None

    def _facts(self, record: TrainingRecord, scores: Scores) -> TrainingFacts:
        task = self.experiment.task
        confidence = scores.model_dump().get("confidence")
        remarks = [task.presenting.confidence_text(confidence, record.classes) if confidence else ""]
        remarks.append(left_out_note(scores.metrics))
        return TrainingFacts(
            cohort=cohort_facts(task, record.samples, record.classes, record.patients_known),
            folds=len(record.parts),
            scored_on=record.unseen,
            metrics={
                name: {key: score[key] for key in SHARED_OF_A_SCORE if key in score}
                for name, score in scores.metrics.items()
            },
            confidence=" ".join(filter(None, remarks)),
            site_check=scores.model_dump().get("site_check"),
        )

    def _slide_means(self, samples: Sequence[Sample], of_bags: np.ndarray) -> Iterator[np.ndarray]:
        """Return the mean feature of each slide of `samples`. One that is a bag of the run's own is not read again."""
        experiment = self.experiment
        known = dict(zip((sample.slides for sample in experiment.cohort.samples), of_bags, strict=True))
        singly = [replace(sample, slides=(slide,)) for sample in samples for slide in sample.slides]
        unknown = [sample for sample in singly if sample.slides not in known]
        read = BagSource(self.folder, experiment.features.name, experiment.stamps).means(unknown)
        for sample, mean in zip(unknown, read.stream(range(len(unknown))), strict=True):
            known[sample.slides] = mean.features[0]
        return (known[sample.slides] for sample in singly)


def permutation_p(experiments: Sequence[Experiment], predictions: Predictions, means: np.ndarray) -> float | None:
    """Return the p-value of the slides alone, if the model is one that a permutation test can fit again.

    Args:
        experiments: One model's experiment with each seed.
        predictions: Those of all of their folds.
        means: Each sample's mean feature.
    """
    first = experiments[0]
    if not first.settings.network.reads_only_the_mean:
        return None
    return linear_p(
        first.task,
        first.cohort,
        splits=[split for experiment in experiments for split in experiment.splits],
        means=means,
        tested=predictions.alone(SLIDES).scored(first.task.scoring),
        inflation=predictions.inflation,
        standardise=first.settings.train.standardise,
    )


def _part_record(part: Part, split: Split, fold: Fold) -> PartRecord:
    sizes = {"train": len(split.train), "validation": len(split.validation), "test": len(split.test)}
    return PartRecord.of(part, sizes=sizes, **{name: getattr(fold, name) for name in Learning.model_fields})
