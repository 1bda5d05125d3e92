"""A saved model: the folds' weights as safetensors, and all else in model.json. It is complete in itself."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from wsi_pipeline.config import Values, flatten
from wsi_pipeline.files import Record, digest, read_record
from wsi_pipeline.stages.cohort.new_cohort import TrainedOn, new_cohort
from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.errors import UsageError
from wsi_pipeline.stages.evaluate.familiarity import Reference
from wsi_pipeline.stages.tasks.catalogue import TASKS, Task, task_for

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model

REFERENCE_FILE = "cohort.safetensors"


@dataclass(frozen=True)
class SavedModel:
    path: Path
    record: Record

    @classmethod
    def open(cls, path: Path) -> "SavedModel":
        """Open a model folder, or the run that holds one, and check its files."""
        for folder in (path, path / "model"):
            if record := read_record(folder / "model.json"):
                if broken := [name for name, sha256 in record["files"].items() if file_hash(folder / name) != sha256]:
                    raise UsageError(f"--model {path}: {broken[0]} is missing or damaged. Copy the whole folder again.")
                return cls(folder.absolute(), record)
        raise UsageError(
            f"--model {path} has no readable model.json. Give a folder such as wsi-out/runs/deltamil/model."
        )

    @property
    def key(self) -> str:
        return digest(self.record)

    @property
    def task(self) -> Task:
        return TASKS[self.record["task"]]

    def cohort(self, labels: LabelSettings, slides: list[str]) -> Cohort:
        """Return the bags that the model makes of these slides."""
        record = self.record
        own = LabelSettings(**record["settings"]["labels"])
        return new_cohort(
            TrainedOn(self.task, own, record["level"], tuple(record["classes"])), labels, slides, task_for
        )

    def upstream_settings(self) -> Values:
        """Return the settings that turn a new slide into a bag like the training ones."""
        return flatten(self.record["features"]["settings"], str(self.path))

    def check_features(self, identity: Record, name: str) -> None:
        """Refuse features that mean something else. Equal width proves nothing."""
        trained = self.record["features"]["identity"]
        if differences := [
            f"{key} {str(identity.get(key))[:40]}, not {str(trained.get(key))[:40]}"
            for key in {**trained, **identity}
            if identity.get(key) != trained.get(key)
        ]:
            remedy = "Give `predict` the slides with no feature flags, and it extracts the right ones."
            if len(differences) == 1 and differences[0].startswith("weights"):
                remedy = "Give --weights the very file that the training features were made with."
            if "imported_from" in trained:
                remedy = "Import features of the same encoder and tiling; `import --encoder NAME` says which it was."
            raise UsageError(f"The model was trained on other features: {name} has {'; '.join(differences)}. {remedy}")

    def load_fold(self, fold: int, device: str) -> "Model":
        import safetensors.torch

        from wsi_pipeline.stages.aggregate.model import Model

        weights = safetensors.torch.load_file(self.path / f"fold-{fold}.safetensors")
        return Model.restore(self.task, self.record["folds"][fold]["model"], weights).to(device)

    def load_ensemble(self, device: str) -> "list[Model]":
        return [self.load_fold(fold, device) for fold in range(len(self.record["folds"]))]

    def reference(self) -> Reference:
        import safetensors.numpy

        return Reference(**safetensors.numpy.load_file(self.path / REFERENCE_FILE))


def file_hash(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
