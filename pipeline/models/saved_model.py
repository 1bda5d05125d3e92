"""A saved model: the folds' weights as safetensors, and all else in model.json. It is complete in itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.features.importing import UNNAMED
from wsi_pipeline.features.records import Features, Identity, Import
from wsi_pipeline.models.cohorts import reading_context
from wsi_pipeline.models.model_records import ModelRecord
from wsi_pipeline.models.run_records import RunRecord, TrainingRecord
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.files import read_record
from wsi_pipeline.runner.records import digest
from wsi_pipeline.runner.stored import Damaged, Place, Stored
from wsi_pipeline.settings.config import Values, build_settings, flatten
from wsi_pipeline.settings.sections import Settings, Upstream
from wsi_pipeline.stages.aggregate.networks.settings import BUILT_IN
from wsi_pipeline.stages.cohort.new_slides import TrainedOn, cohort_for_model
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.user_code import UserCode, beside, blaming_user_code, locate_code, registered
from wsi_pipeline.stages.evaluate.confidence.familiarity import Reference
from wsi_pipeline.stages.evaluate.confidence.recognition import Members
from wsi_pipeline.stages.evaluate.confidence.tiling import tiling_doubt
from wsi_pipeline.stages.evaluate.parts import ensemble_part
from wsi_pipeline.stages.evaluate.predictions import Part
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.extract.encoders.catalogue import find_encoder
from wsi_pipeline.stages.tasks.catalogue import TASKS, task_for
from wsi_pipeline.upgrade.weight_names import upgrade_weight_names

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model

REFERENCE_FILE, SLIDES_FILE = "cohort.safetensors", "slides.safetensors"
OF_THE_COHORT = (
    "labels.", "name", "features", "network.", "slides.", "segment.", "tile.", "extract.extractor", "extract.read",
    "extract.stain", "evidence.positive", "evidence.sensitivity", "evidence.specificity", "evidence.horizons",
    "evidence.subgroups", "extract.colour", "tune", "final",
)  # fmt: skip


@dataclass(frozen=True)
class SavedModel:
    """A model folder names a user's code, and never makes it run: `code` is set only by `trusting`."""

    stored: Stored[ModelRecord]
    code: UserCode | None = None

    @classmethod
    def open(cls, path: Path) -> "SavedModel":
        """Open a model folder, or the run that holds one, and check its files."""
        for folder in (path, path / "model"):
            if stored := Place(folder.absolute(), "model.json").open(ModelRecord):
                for name in stored.record.files:
                    try:
                        stored.read(name)
                    except Damaged:
                        remedy = "Copy the whole folder again, or repeat the training to rebuild it."
                        raise UsageError(f"--model {path}: {name} is missing or damaged. {remedy}") from None
                return cls(stored)
        raise UsageError(
            f"--model {path} has no readable model.json. Give a folder such as wsi-out/runs/deltamil/model."
        )

    @property
    def record(self) -> ModelRecord:
        return self.stored.record

    @cached_property
    def key(self) -> str:
        return digest(self.record.text(), self.code and self.code.recorded())

    @property
    def task(self) -> Task:
        return TASKS[self.record.task]

    @property
    def aggregator(self) -> str:
        return self.record.settings["network"]["aggregator"]

    def trusting(self, named: str | UserCode | None, by_hash: bool = False) -> "SavedModel":
        """Add its aggregator's code: what the user has `named`, an installed entry point or, `by_hash`, a file here."""
        name, sha256 = self.aggregator, self.record.settings["network"].get("code", {}).get("sha256", "")
        if name in BUILT_IN:
            return self
        if by_hash and (here := beside(name, sha256)):
            return replace(self, code=here)
        if not named or named in BUILT_IN:
            named = name if name in registered("aggregator") else None
        if not named:
            absent = " No file in this folder has its hash: it is elsewhere, or has changed." * by_hash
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
        """Return a call's settings, with the model's own working point and horizons unless it asks for others."""
        own = EvidenceSettings(**self.record.settings["evidence"])
        aims = () if given.sensitivity or given.specificity else ("sensitivity", "specificity")
        return given.model_copy(
            update={n: getattr(given, n) or getattr(own, n) for n in ("positive", "horizons", *aims)}
        )

    def part(
        self,
        samples: Sequence[Sample],
        outputs: np.ndarray,
        distances: np.ndarray,
        seen: Sequence[bool],
        evidence: EvidenceSettings,
    ) -> Part:
        """Turn its networks' outputs [folds, samples, ...] into predictions."""
        task, record = self.task, self.record
        confidence = task.scoring.ensemble_confidence(
            [f.confidence for f in record.folds], record.held_out, evidence.coverage
        )
        extras = task.scoring.fit_extras(task.scoring.kept_rows(record.held_out), record.classes, evidence)
        combiners = [fold.combiner for fold in record.folds if fold.combiner]
        return ensemble_part(task, samples, outputs, confidence, distances, seen, extras, combiners)

    def members(self) -> Members | None:
        """Return its training cohort's ids. In format 1, only the run that it was trained in has them."""
        if self.record.members:
            return self.record.members
        run = read_record(self.stored.place.root.parent / "run.json", RunRecord)
        if not isinstance(run, TrainingRecord) or any(
            run.files.get(f"model/{name}") != facts for name, facts in self.record.files.items()
        ):
            return None
        samples = [sample for part in run.parts for sample in part.samples]  # Supplied folds may never test some.
        complete = {slide for sample in samples for slide in sample.slides} == set(run.stamps)
        return Members.of(samples, run.patients_known) if complete else None

    def settings_for(self, configured: Values, given: Values, from_slides: bool) -> Settings:
        """Return a call's settings. What a config file says about the training cohort is left out."""
        general = {name: value for name, value in configured.items() if not name.startswith(OF_THE_COHORT)}
        if "labels.exclude_slides" in configured:  # A withdrawn slide is withdrawn from every use.
            general["labels.exclude_slides"] = configured["labels.exclude_slides"]
        if configured.get("network.aggregator") == self.aggregator:
            general["network.aggregator"] = self.aggregator
        if not from_slides:
            return build_settings(general, given)
        if isinstance(self.record.features.identity, Import):
            raise UsageError(
                "This model was trained on imported features, which wsi-pipeline cannot make from slides. "
                "Import the new slides' features too, and predict with --features NAME."
            )
        saved = flatten(self.record.features.settings, str(self.stored.place.root))
        saved = {name: value for name, value in saved.items() if name.partition(".")[0] in Upstream.model_fields}
        allowed = {*registered("extractor"), *build_settings(configured).extract.extractor}
        for name in () if "extract.extractor" in given else build_settings(saved).extract.extractor:
            if name not in allowed and find_encoder(name).library == "own":
                raise UsageError(
                    f"This model's encoder is {name!r}, and a model folder never runs code by itself. "
                    "If you have that code and trust it, name it with --extractor."
                )
        weights = [path for path in saved.pop("extract.weights") if Path(path).exists()]
        if not weights and list(build_settings(configured).extract.extractor) == saved["extract.extractor"]:
            weights = configured.get("extract.weights", [])
        if "extract.extractor" in given and list(build_settings(given).extract.extractor) != saved["extract.extractor"]:
            weights = []
        fallback = {name: value for name, value in configured.items() if name == "slides.fallback_mpp"}
        return build_settings(general, saved, {"extract.weights": weights}, fallback, given)

    def check_features(self, identity: Identity, name: str) -> None:
        """Refuse features that mean something else. Equal width proves nothing."""
        trained, given = dict(self.record.features.identity), dict(identity)
        keys = list({**trained, **given})
        if isinstance(identity, Import) and "imported_from" in trained:
            # A bare .pt file has lost what its twin says, which `doubts` points out.
            unknown = ["imported_from"] * ("pt" in (given["imported_from"], trained["imported_from"]))
            unknown += [key for key in ("tile_size", "mpp") if None in (given[key], trained[key])]
            keys = [key for key in keys if key not in unknown]
        if differences := [
            f"{key} {str(given.get(key))[:40]}, not {str(trained.get(key))[:40]}"
            for key in keys
            if given.get(key) != trained.get(key)
        ]:
            remedy = "Give `predict` the slides with no feature flags, and it extracts the right ones."
            if len(differences) == 1 and differences[0].startswith("weights"):
                remedy = "Use the very --weights, and for your own encoder the very code, that made its features."
            if "imported_from" in trained:
                remedy = "Import features of the same encoder and tiling; `import --encoder NAME` says which it was."
            raise UsageError(f"The model was trained on other features: {name} has {'; '.join(differences)}. {remedy}")

    def doubts(self, features: Features) -> list[str]:
        """Say what is different, or unknown, about features that `check_features` lets through."""
        trained, identity = self.record.features, features.identity
        if not isinstance(identity, Import):
            other = _tissue_rules(features) != _tissue_rules(trained)
            return [
                "These tiles were chosen with other segmentation settings or --include than the training slides'."
            ] * other
        unnamed = "The encoder of these features is unknown, so it may not be the model's. `import --encoder` names it."
        stated = all((each.tile_size and each.mpp) for each in (identity, trained.identity))
        found = [
            identity.encoder.startswith(UNNAMED) and unnamed,
            not stated and tiling_doubt(trained.tiling, features.tiling),
        ]
        return [doubt for doubt in found if doubt]

    def load_ensemble(self, device: str) -> "list[Model]":
        import safetensors.torch

        from wsi_pipeline.stages.aggregate.ensemble import restore_model

        models = []
        for number, fold in enumerate(self.record.folds):
            weights = safetensors.torch.load(self.stored.read(f"fold-{number}.safetensors"))
            weights = upgrade_weight_names(fold.model, weights)
            with blaming_user_code(f"Loading the model's weights into {self.code}" if self.code else None):
                models.append(restore_model(self.task, fold.model, weights, self.code).to(device))
        return models

    def reference(self) -> Reference:
        return Reference(**self._arrays(REFERENCE_FILE))

    def slide_signatures(self) -> np.ndarray:
        """Return its training slides' mean features. Format 1 kept those of one bag for each patient."""
        return self._arrays(SLIDES_FILE if SLIDES_FILE in self.record.files else REFERENCE_FILE)["signatures"]

    def _arrays(self, name: str) -> dict[str, np.ndarray]:
        import safetensors.numpy

        return safetensors.numpy.load(self.stored.read(name))


def _tissue_rules(features: Features) -> list[object]:
    return [features.settings.get("segment"), features.settings.get("tile"), "include" in features.masks]
