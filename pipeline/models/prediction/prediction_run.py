"""A saved model's predictions for new bags. Those of its own patients count towards no score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.models.kept_models import keep_model
from wsi_pipeline.models.prediction.inference import InferenceTask
from wsi_pipeline.models.prediction.known_outputs import infer
from wsi_pipeline.models.prediction.new_bags import BagsCommand, Made, NewBags
from wsi_pipeline.models.prediction.overlap import Overlap, seen_column
from wsi_pipeline.models.run_records import Account, PartRecord, PredictionRecord, RunRecord
from wsi_pipeline.models.run_step import RunStep, account_of, write_tables
from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.console import say, warn
from wsi_pipeline.runner.job import Counts, Job
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import listing
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings

VERSION = 4
"""Part of every prediction's key. Raise it when the same call would give another table."""
FAILURE = "failure"


@dataclass(frozen=True)
class Failures:
    """Why slides have no prediction. At the level of patients, one whose other slides remain has a `note` instead."""

    rows: list[Row]
    notes: dict[str, str]  # by the sample's id


@dataclass(frozen=True)
class PredictionStep(RunStep):
    model: SavedModel
    bags: NewBags
    evidence: EvidenceSettings
    overlap: Overlap
    failures: Failures

    def fill(self, partial: Path, account: Account, job: Job) -> RunRecord:
        model = self.model
        cohort = self.bags.cohort
        task = InferenceTask(model, self.bags.source, cohort.samples)
        inference, computed = infer(task, VERSION, job.engines, self.folder, partial)
        job.count("Predictions", Counts(computed=computed, cached=len(cohort.samples) - computed))
        seen = self.overlap.seen(cohort.samples, inference.slide_means)
        columns: dict[str, Sequence[object]] = {"seen_in_training": seen_column(self.overlap.origins, seen)}
        if self.failures.rows or self.failures.notes:
            columns[FAILURE] = [self.failures.notes.get(sample.id) for sample in cohort.samples]
        part = replace(model.uncalibrated_part(cohort.samples, inference.outputs, seen), columns=columns)
        record = self.record(
            PredictionRecord,
            account,
            **self.bags.run_fields(model, self.evidence),
            model=model.checksum,
            labelled=any(map(model.task.outcome.is_labelled, cohort.samples)),
            patients_known=cohort.patients_known,
            unseen=self.overlap.unseen,
            parts=[PartRecord.of(model.calibrated(part, inference.bag_means, self.evidence))],
            failures=self.failures.rows,
        )
        write_tables(partial, record)
        return record


@dataclass(frozen=True)
class Predict(BagsCommand):
    model: SavedModel
    command = "predict"
    default_name = "predict"

    def read_cohort(self, slides: list[str]) -> Cohort:
        self.model.check_evidence(self.model.evidence(self.settings.evidence))
        return self.model.cohort(self.settings, slides)

    def make(self, job: Job, features: FeatureSet) -> Made:
        evidence = self.model.evidence(self.settings.evidence)
        bags = self.open_bags(features)
        cohort = bags.cohort
        overlap = Overlap.find(self.model.origins(job.folder.root), cohort, features, evidence.match_ids)
        failures = self._failures(bags)
        key = digest(VERSION, self.model.key, bags.key(), evidence.content(), overlap.key(), vars(failures))
        step = PredictionStep(
            job.folder,
            name=self.name,
            key=key,
            model=self.model,
            bags=bags,
            evidence=evidence,
            overlap=overlap,
            failures=failures,
        )
        account = account_of(features, cohort, bags.warnings)
        keep_model(job.folder, self.model)
        run = ScoredRun(job.folder, ensure(step, account, job))
        if not run.stored.fresh:
            job.count("Predictions", Counts(cached=len(cohort.samples)))

        (part,) = run.record.parts
        notes = overlap.notes(_marked(part, "seen_in_training"), fate="count towards no score")
        for note in notes:
            warn(note)
        if unfamiliar := _marked(part, "unfamiliar"):
            advice = "unlike the model's cohort, so do not trust the prediction"
            warn(f"{len(unfamiliar)} unfamiliar: {advice}: {listing(unfamiliar)}")
        if part.scored_rows and (self.settings.evidence.sensitivity or self.settings.evidence.specificity):
            say("The threshold comes from the model's own patients. To set it on these, use `wsi-pipeline calibrate`.")
        return Made(run, account.model_copy(update={"warnings": [*bags.warnings, *notes]}))

    def _failures(self, bags: NewBags) -> Failures:
        """The tables are asked about the slides that have no bag too, since they may leave those out anyway."""
        reasons = {state.id: _reason(state) for state in bags.features.left_out}
        failures = Failures([], {})
        if not reasons:
            return failures
        everyone = self.model.cohort(self.settings, [*bags.features.stores, *reasons], with_covariates=False)
        predicted = {sample.id for sample in bags.cohort.samples}
        for sample in everyone.samples:
            failed = [slide for slide in sample.slides if slide in reasons]
            if not failed:
                continue
            if bags.cohort.level == "slide":
                patient = {"case_id": sample.patient} if bags.cohort.patients_known and everyone.patients_known else {}
                failures.rows.extend({"slide_id": slide, **patient, FAILURE: reasons[slide]} for slide in failed)
                continue
            why = "; ".join(f"{slide}: {reasons[slide]}" for slide in failed)
            if sample.id in predicted:
                failures.notes[sample.id] = f"predicted without {why}"
            else:
                failures.rows.append({"case_id": sample.patient, FAILURE: why})
        return failures


def _reason(state: SlideState) -> str:
    if state.status == "failed":
        return state.message
    if state.status == "no_tissue":
        return f"no tissue: {state.message}" if state.message else "no tissue"
    return "its features are not finished"


def _marked(part: PartRecord, column: str) -> list[str]:
    return [sample.id for sample, mark in zip(part.samples, part.columns[column], strict=True) if mark]
