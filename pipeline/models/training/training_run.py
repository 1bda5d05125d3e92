"""A training run: its folds as one saved model, their held-out predictions, and the scores."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.models.model_records import SIGNATURES, Described, Learning, ModelRecord, SavedFold
from wsi_pipeline.models.run_records import Account, PartRecord, RunRecord, TrainingRecord
from wsi_pipeline.models.run_step import RunStep, write_tables
from wsi_pipeline.models.runs import CANDIDATES
from wsi_pipeline.models.saved_model import REFERENCE_FILE, SLIDES_FILE
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.models.training.fold import FoldStep
from wsi_pipeline.models.training.merged_fold import fold_steps
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.job_records import versions
from wsi_pipeline.runner.stored import seal
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.confidence.familiarity import Reference, signature
from wsi_pipeline.stages.evaluate.confidence.recognition import Members


@dataclass(frozen=True)
class TrainingStep(RunStep):
    experiment: Experiment

    @property
    def folds(self) -> list[FoldStep]:
        return fold_steps(self.folder, self.experiment)

    def accepts(self, record: RunRecord) -> bool:
        """Imported bags can come back under another encoder's name, which their model must then carry."""
        return super().accepts(record) and record.features.identity == self.experiment.features.identity

    def fill(self, partial: Path, features: FeatureSet, account: Account) -> RunRecord:
        experiment, cohort, settings = self.experiment, self.experiment.cohort, self.experiment.settings
        task, folds = experiment.task, [step.copy_to(partial) for step in self.folds]
        held_out = experiment.cross_validated([fold.outputs for fold in folds]).parts()
        parts = [
            PartRecord.of(
                found,
                sizes={part: len(getattr(split, part)) for part in ("train", "validation", "test")},
                **{name: getattr(fold, name) for name in Learning.model_fields},
            )
            for found, split, fold in zip(held_out, experiment.splits, folds, strict=True)
        ]
        described = Described(
            task=cohort.task,
            level=cohort.level,
            classes=list(cohort.classes),
            features=experiment.features,
            settings=settings.recorded(),
            versions=versions(),
            covariates=list(cohort.covariates),
        )
        apart = cohort.patients_known and not settings.split.allow_patient_overlap
        record = self.record(
            TrainingRecord,
            account,
            **dict(described),
            model_key=experiment.model_key,
            patients_known=cohort.patients_known,
            unseen="patients that the model never saw"
            if apart
            else "held-out slides, whose patients may be in training",
            stamps=experiment.stamps,
            samples=list(cohort.samples),
            parts=parts,
            corrected=len(parts) > 1,
        )
        self._write_signatures(partial / "model", np.load(partial / SIGNATURES))
        kept = task.scoring.kept_for_new_slides(record.predictions().scored(task.scoring))
        model = ModelRecord(
            **dict(described),
            folds=[
                SavedFold(name=part.name, model=fold.model, confidence=part.confidence, combiner=part.combiner)
                for part, fold in zip(held_out, folds, strict=True)
            ],
            trained_on=sorted(features.stores[slide].fingerprint for slide in experiment.stamps),
            members=Members.of(cohort.samples, cohort.patients_known),
            held_out=kept,
            extras=task.scoring.fit_extras(task.scoring.kept_rows(kept), cohort.classes, settings.evidence),
        )
        seal(partial / "model", "model.json", model)
        if rows := [{"fold": part.name} | row for part in parts for row in part.candidates]:
            write_atomic(partial / CANDIDATES, write_csv(rows))
        return write_tables(partial, record)

    def _write_signatures(self, model: Path, of_bags: np.ndarray) -> None:
        """Keep what tells an unfamiliar bag, and what recognises a training slide."""
        import safetensors.numpy

        samples, source = (
            self.experiment.cohort.samples,
            BagSource(self.folder, self.experiment.features.name, self.experiment.stamps),
        )
        reference = Reference.fit(of_bags, np.array([sample.patient for sample in samples]))
        write_atomic(model / REFERENCE_FILE, safetensors.numpy.save(asdict(reference)))
        of_slides = [row for row, sample in zip(of_bags, samples, strict=True) if len(sample.slides) == 1]
        for sample in (sample for sample in samples if len(sample.slides) > 1):
            of_slides += [signature(slide.features) for slide in source.slides(sample).values()]
        write_atomic(model / SLIDES_FILE, safetensors.numpy.save({"signatures": np.stack(of_slides)}))
