"""A saved model, calibrated again on local patients. Its networks stay as they are."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.models.model_folder import (
    cohort_facts,
    saved_fold,
    shareable,
    weights_file,
    write_model,
    write_origin,
)
from wsi_pipeline.models.model_records import LocalFacts
from wsi_pipeline.models.prediction.inference import Inference, InferenceTask
from wsi_pipeline.models.prediction.new_bags import BagsCommand, Made, NewBags
from wsi_pipeline.models.prediction.overlap import Overlap
from wsi_pipeline.models.run_records import Account, CalibrationRecord, RunRecord, Scores
from wsi_pipeline.models.run_step import RunStep, account_of, on_a_worker
from wsi_pipeline.models.runs import CALIBRATION, run_of
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.files import write_atomic, write_record
from wsi_pipeline.runner.job import Counts, Job
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.runner.workers.choice import Engines
from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.parts import OUTPUT
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions, Row
from wsi_pipeline.stages.evaluate.recalibration import (
    LocalCohort,
    calibration_metrics,
    calibration_scores,
    check_local_cohort,
    take_rows,
)
from wsi_pipeline.stages.evaluate.results import prediction_rows
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings

VERSION = 1
"""Part of every calibration's key. Raise it when the same call would give another model."""


@dataclass(frozen=True)
class CalibrationStep(RunStep):
    """Every sample of its `bags` is labelled. Those that the model was trained on are left out."""

    model: SavedModel
    bags: NewBags
    evidence: EvidenceSettings
    overlap: Overlap

    def fill(self, partial: Path, account: Account, engines: Engines) -> RunRecord:
        model = self.model
        samples = self.bags.cohort.samples
        inference: Inference = on_a_worker(InferenceTask(model, self.bags.source, samples), engines, "Predictions")
        seen = self.overlap.seen(samples, inference.slide_means)
        seen_ids = [sample.id for sample, is_seen in zip(samples, seen, strict=True) if is_seen]
        notes = self.overlap.notes(seen_ids, fate="are left out")

        everyone = model.uncalibrated_part(samples, inference.outputs, seen)
        rows = np.array(everyone.scored_rows, int)
        part = take_rows(everyone, rows)
        try:
            check_local_cohort(model.task, part.samples, model.record.classes, self.evidence)
        except UsageError as error:
            raise UsageError(" ".join([str(error), *notes])) from None
        local = LocalCohort(model.task, model.record.classes, part, inference.bag_means[rows], self.evidence)
        table = self._write_tables(partial, local)
        self._write_model(partial / "model", local, table)
        slide_means = (inference.slide_means[slide] for sample in part.samples for slide in sample.slides)
        write_origin(partial, self.bags.features, part.samples, self.bags.cohort.patients_known, slide_means)

        return self.record(
            CalibrationRecord,
            account,
            **self.bags.run_fields(model, self.evidence),
            table=table,
            notes=notes,
        )

    def _write_tables(self, partial: Path, local: LocalCohort) -> list[Row]:
        """Write the cross-validated predictions and the figures before and after, and return those figures."""
        task = self.model.task
        cross_validated = self._predictions(local.cross_validated())
        before = calibration_scores(task, self._predictions([self._as_it_was(local)]))
        after = calibration_scores(task, cross_validated)
        table = [{"measure": name, "before": before.get(name), "after": value} for name, value in after.items()]
        write_atomic(partial / CALIBRATION, write_csv(table))
        write_atomic(partial / "predictions.csv", write_csv(prediction_rows(task, cross_validated)))
        sections = {"metrics": calibration_metrics(table), "before": before, "after": after}
        write_record(partial / "metrics.json", Scores.model_validate(sections))
        return table

    def _as_it_was(self, local: LocalCohort) -> Part:
        """The model may have had too few patients for the operating point or horizons that are asked for now."""
        try:
            return self.model.calibrated(local.part, local.mean_features, self.evidence)
        except UsageError:
            plain = EvidenceSettings(coverage=self.evidence.coverage)
            return self.model.calibrated(local.part, local.mean_features, plain)

    def _write_model(self, folder: Path, local: LocalCohort, table: list[Row]) -> None:
        task = self.model.task
        record = self.model.record
        calibrations, reference = local.fit(np.arange(len(local.part.samples)))
        cohort = cohort_facts(task, local.part.samples, record.classes, self.bags.cohort.patients_known)
        own = shareable(record, {"evidence": self.evidence.model_dump(mode="json")}) | {
            "folds": [saved_fold(task, fold.model, fold.combiner) for fold in record.folds],
            "calibrations": calibrations,
            "extras": task.scoring.extras_at(calibrations[OUTPUT], record.classes, self.evidence),
            "local": LocalFacts(cohort=cohort, table=table),
            "origin": None,
        }
        for name in map(weights_file, range(len(record.folds))):
            write_atomic(folder / name, self.model.stored.read(name))
        write_model(folder, record.model_copy(update=own), reference)

    def _predictions(self, parts: list[Part]) -> Predictions:
        cohort = self.bags.cohort
        return Predictions(
            parts=parts,
            classes=self.model.record.classes,
            level=cohort.level,
            patients_known=cohort.patients_known,
            labelled=True,
            coverage=self.evidence.coverage,
            covariates=self.model.record.covariates,
        )


@dataclass(frozen=True)
class Calibrate(BagsCommand):
    model: SavedModel
    command = "calibrate"
    default_name = "calibrated"

    def read_cohort(self, slides: list[str]) -> Cohort:
        """Return the labelled samples alone."""
        if not self.settings.labels.file:
            raise UsageError("`calibrate` needs the local patients' outcomes. Give them with --labels FILE.")
        task = self.model.task
        classes = tuple(self.model.record.classes)
        evidence = self.model.evidence(self.settings.evidence)
        cohort = self.model.cohort(self.settings, slides)
        labelled = tuple(filter(task.outcome.is_labelled, cohort.samples))
        cohort = replace(cohort, samples=labelled, classes=classes)
        task.scoring.check_flags(evidence, classes)
        check_local_cohort(task, labelled, classes, evidence)
        task.scoring.check_evidence(evidence, cohort)
        return cohort

    def make(self, job: Job, features: FeatureSet) -> Made:
        evidence = self.model.evidence(self.settings.evidence)
        bags = self.open_bags(features)
        # An earlier calibration is replaced whole, so its patients may be used again.
        training = self.model.origins(job.folder.root).of_training()
        overlap = Overlap.find(training, bags.cohort, features, evidence.match_ids)
        key = digest(VERSION, "calibrate", self.model.key, bags.key(), evidence.content(), overlap.key())
        step = CalibrationStep(
            job.folder, name=self.name, key=key, model=self.model, bags=bags, evidence=evidence, overlap=overlap
        )
        account = account_of(features, bags.cohort, bags.warnings)
        stored = ensure(step, account, job.engines)
        assert isinstance(stored.record, CalibrationRecord)
        for note in stored.record.notes:
            warn(note)
        job.count("Predictions", Counts.all_of(len(bags.cohort.samples), stored.fresh))
        account = account.model_copy(update={"warnings": [*bags.warnings, *stored.record.notes]})
        return Made(run_of(job.folder, stored), account)
