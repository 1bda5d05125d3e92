"""A saved model: the folds' weights as safetensors, and all else in model.json. It is complete in itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from wsi_pipeline.models.cohorts import reading_context
from wsi_pipeline.models.hub import HUB_PREFIX, download_model
from wsi_pipeline.models.model_folder import MODEL_FILE, REFERENCE_FILE, weights_file
from wsi_pipeline.models.model_records import ModelRecord
from wsi_pipeline.models.origins import Origins
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.stored import Damaged, Place, Stored
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.aggregate.networks.settings import BUILT_IN
from wsi_pipeline.stages.cohort.new_slides import TrainedOn, cohort_for_model
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.digests import checksum, digest
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.user_code import UserCode, beside, blaming_user_code, locate_code, registered
from wsi_pipeline.stages.evaluate.confidence.familiarity import Reference
from wsi_pipeline.stages.evaluate.parts import OUTPUT, ensemble_part, with_confidence, with_distances
from wsi_pipeline.stages.evaluate.predictions import Part
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.tasks.catalogue import TASKS, task_for
from wsi_pipeline.upgrade.format_2_models import upgrade_reference
from wsi_pipeline.upgrade.weight_names import upgrade_weight_names

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model


@dataclass(frozen=True)
class SavedModel:
    """A model folder that has been opened.

    Attributes:
        checksum: That of its model.json, which vouches for its other files. Runs refer to the model by it.
        code: A user's aggregator. A folder names such code and never makes it run, so only `trusting` sets this.
    """

    stored: Stored[ModelRecord]
    checksum: str
    code: UserCode | None = None

    @classmethod
    def open(cls, location: PathLike) -> "SavedModel":
        """Open a model folder, the run that holds one, or hf:OWNER/NAME, and check its files."""
        name = str(location)
        path = download_model(name) if name.startswith(HUB_PREFIX) else Path(name).expanduser()
        model = cls.at(path) or cls.at(path / "model")
        if not model:
            raise UsageError(
                f"--model {name} has no readable model.json. Give a folder such as wsi-out/runs/deltamil/model."
            )
        if damaged := model.damaged_file():
            remedy = "Copy the whole folder again, or repeat the training to rebuild it."
            raise UsageError(f"--model {name}: {damaged} is missing or damaged. {remedy}")
        return model

    @classmethod
    def at(cls, folder: Path) -> "SavedModel | None":
        """Return the model in a folder, if its model.json is whole. Its other files are not looked at yet."""
        place = Place(folder.absolute(), MODEL_FILE)
        try:
            content = place.file(MODEL_FILE).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        record = ModelRecord.parse(content, place.file(MODEL_FILE))
        return cls(Stored(place, record), checksum(content)) if record else None

    def damaged_file(self) -> str | None:
        """Return the name of a file that is missing or is not the one that model.json lists, if there is one."""
        for name in {*self.record.files, REFERENCE_FILE, *map(weights_file, range(len(self.record.folds)))}:
            try:
                self.stored.read(name)
            except (Damaged, KeyError):
                return name
        return None

    @property
    def record(self) -> ModelRecord:
        return self.stored.record

    @property
    def folder(self) -> Path:
        return self.stored.place.root

    @property
    def key(self) -> str:
        """Covers all that its outputs depend on."""
        return digest(self.checksum, self.code and self.code.recorded())

    @property
    def task(self) -> Task:
        return TASKS[self.record.task]

    @property
    def aggregator(self) -> str:
        return self.record.settings["network"]["aggregator"]

    def trusting(self, named: str | UserCode | None, by_hash: bool = False) -> "SavedModel":
        """Add its aggregator's code: what the user has `named`, an installed entry point or, `by_hash`, a file here."""
        name = self.aggregator
        if name in BUILT_IN:
            return self
        sha256 = self.record.settings["network"].get("code", {}).get("sha256", "")
        if by_hash and (here := beside(name, sha256)):
            return replace(self, code=here)
        if not named or named in BUILT_IN:
            named = name if name in registered("aggregator") else None
        if not named:
            absent = " No file in this folder has its hash: it is elsewhere, or has changed." if by_hash else ""
            raise UsageError(
                f"This model's aggregator is {name!r}, and a model folder never runs code by itself.{absent} "
                f"If you have that code and trust it, name it with --aggregator."
            )
        code = locate_code(named, "aggregator") if isinstance(named, str) else named
        if code.sha256 != sha256:
            warn(f"{code} has changed since training (hash {code.sha256[:12]}, not {sha256[:12]}), so results may too.")
        return replace(self, code=code)

    def cohort(self, settings: Settings, slides: list[str], with_covariates: bool = True) -> Cohort:
        """Return the bags that the model makes of these slides, reading their tables as training read its own."""
        trained = TrainedOn(
            task=self.task,
            labels=LabelSettings(**self.record.settings["labels"]),
            level=self.record.level,
            classes=tuple(self.record.classes),
            covariates=tuple(self.record.covariates) if with_covariates else (),
        )
        return cohort_for_model(trained, settings.labels, slides, task_for, reading_context(settings))

    def evidence(self, given: EvidenceSettings) -> EvidenceSettings:
        """Return a call's settings, with the model's coverage, operating point and horizons unless it gives others."""
        own = EvidenceSettings(**self.record.settings["evidence"])
        inherited = [name for name in ("positive", "horizons") if not getattr(given, name)]
        if not (given.sensitivity or given.specificity):
            inherited += ["sensitivity", "specificity"]
        if "coverage" not in given.model_fields_set:
            inherited.append("coverage")
        return given.model_copy(update={name: getattr(own, name) for name in inherited})

    def check_evidence(self, evidence: EvidenceSettings) -> None:
        """Refuse an operating point or a horizon that its calibration cannot give."""
        self.task.scoring.check_flags(evidence, self.record.classes)
        self.task.scoring.extras_at(self.record.calibrations[OUTPUT], self.record.classes, evidence)

    def uncalibrated_part(self, samples: Sequence[Sample], outputs: np.ndarray, seen: Sequence[bool]) -> Part:
        """Combine its networks' `outputs` [folds, samples, ...] with any covariates, and average them."""
        combiners = [fold.combiner for fold in self.record.folds if fold.combiner]
        return ensemble_part(self.task, samples, outputs, combiners, seen)

    def calibrated(self, part: Part, mean_features: np.ndarray, evidence: EvidenceSettings) -> Part:
        """Give a part its confidence, and each bag its distance from the model's cohort."""
        part = with_confidence(self.task, part, self.record.calibrations, self.record.classes, evidence)
        return with_distances(part, self.reference().distances(mean_features))

    def origins(self, out: Path | None) -> Origins:
        """Find the patients behind it, in its own run or in the output folder `out`."""
        return Origins.of(self.stored, out)

    def load_ensemble(self, device: str) -> "list[Model]":
        """Rebuild each fold's model on a device."""
        import safetensors.torch

        from wsi_pipeline.stages.aggregate.ensemble import restore_model

        models = []
        for number, fold in enumerate(self.record.folds):
            weights = safetensors.torch.load(self.stored.read(weights_file(number)))
            weights = upgrade_weight_names(fold.model, weights)
            with blaming_user_code(f"Loading the model's weights into {self.code}" if self.code else None):
                models.append(restore_model(self.task, fold.model, weights, self.code).to(device))
        return models

    def reference(self) -> Reference:
        """Return the summary of its cohort that tells an unfamiliar bag."""
        return Reference(**upgrade_reference(safetensors.numpy.load(self.stored.read(REFERENCE_FILE))))
