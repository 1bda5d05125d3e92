"""The unit of training for a worker: one fold, from its last finished epoch."""

import io
import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from wsi_pipeline.engines.worker import Worker
from wsi_pipeline.files import FORMAT, Busy, Record, check_format, digest, disk_errors, write_atomic, write_record
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.stages.aggregate.stopping import has_fitted
from wsi_pipeline.stages.evaluate.parts import fold_outputs
from wsi_pipeline.stages.gpu_errors import is_out_of_memory
from wsi_pipeline.training.experiment import Experiment
from wsi_pipeline.training.fold_files import fold_is_done, result_file, signatures_file, trained_run, weights_file
from wsi_pipeline.training.threads import use_threads

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.training import FoldTrainer

NEVER_FITTED = "A low score does not rule out a signal in a few tiles: compare other aggregators, or raise --epochs."


@dataclass(frozen=True)
class OutOfMemory:
    """The result of a fold for which a bag did not fit on the device."""

    device: str


@dataclass(frozen=True)
class FoldTask:
    folder: OutputFolder
    experiment: Experiment
    fold: int
    wait: bool = False

    @property
    def label(self) -> str:
        return f"{self.experiment.name} fold {self.experiment.splits[self.fold].name}"

    @property
    def root(self) -> Path:
        return self.folder.checkpoints(self.experiment.model_key)

    def __call__(self, worker: Worker) -> str | Busy | OutOfMemory:
        key, folds = self.experiment.model_key, len(self.experiment.splits)
        try:
            with disk_errors(self.folder.root), self.folder.lock("fold", key, str(self.fold), wait=self.wait):
                # In this order: another job publishes its run first, and removes the checkpoints after.
                if fold_is_done(self.root, self.fold) or trained_run(self.folder, key, folds):
                    return "trained by another job"
                return self._train(worker)
        except Busy as busy:
            return busy
        except (MemoryError, RuntimeError) as error:
            # torch reports a failed allocation on the CPU as a plain RuntimeError.
            if isinstance(error, MemoryError) or is_out_of_memory(error) or "DefaultCPUAllocator" in str(error):
                return OutOfMemory(worker.device)
            raise

    def _train(self, worker: Worker) -> str:
        import safetensors.torch

        from wsi_pipeline.stages.aggregate.training import FoldTrainer
        from wsi_pipeline.training.bag_source import open_bags

        experiment, settings = self.experiment, self.experiment.settings
        use_threads(experiment.typical_tiles, worker.cores)
        source = (self.folder, experiment.features["name"], experiment.stamps, experiment.cohort.samples)
        held_as = digest(source[1], source[2], [sample.slides for sample in source[3]])
        bags = worker.keep(held_as, lambda: open_bags(*source, worker.memory * settings.train.memory_share))
        split, checkpoint = experiment.splits[self.fold], self.root / f"fold-{self.fold}.checkpoint"
        trainer = FoldTrainer(
            experiment.task, experiment.cohort, split, bags, settings.network, settings.train, worker.device
        )
        if _resume(trainer, checkpoint):
            worker.send({"message": f"{self.label}: resuming after epoch {len(trainer.history)}"})
        while not trainer.finished:
            began = time.monotonic()
            trainer.run_epoch()
            tensors, facts = trainer.snapshot()
            write_atomic(checkpoint, safetensors.torch.save(tensors, {"facts": json.dumps(facts | {"format": FORMAT})}))
            last, done = trainer.history[-1], len(trainer.history)
            note = f"epoch {done}, {len(split.train) / (time.monotonic() - began):.0f} bags/s"
            note += "" if last.validation_loss is None else f", validation loss {last.validation_loss:.3f}"
            worker.progress(self.label, done, settings.train.epochs, note)
        if settings.train.await_fit and not has_fitted(trainer.history, trainer.chance_loss):
            worker.send({"warning": f"{self.label} never fitted its training bags. {NEVER_FITTED}"})
        self._store(trainer, worker.device)
        checkpoint.unlink(missing_ok=True)
        return f"{len(trainer.history)} epochs, best was {trainer.best_epoch}"

    def _store(self, trainer: "FoldTrainer", device: str) -> None:
        import numpy as np
        import safetensors.torch

        from wsi_pipeline.stages.evaluate.familiarity import signature

        cohort, split, bags = self.experiment.cohort, self.experiment.splits[self.fold], trainer.bags
        if self.fold == 0:  # They are the same for every fold, and here the bags are at hand.
            signatures = [signature(bag.features) for bag in bags.stream(range(len(cohort.samples)))]
            np.save(buffer := io.BytesIO(), np.stack(signatures))
            write_atomic(signatures_file(self.root), buffer.getvalue())
        outputs = fold_outputs(self.experiment.task, trainer.best, split, bags)
        state = {name: tensor.cpu().contiguous() for name, tensor in trainer.best.state_dict().items()}
        weights = safetensors.torch.save(state)
        result: Record = {
            "model": trainer.best.describe(),
            "outputs": {part: output.tolist() for part, output in outputs.items()},
            "history": [asdict(epoch) for epoch in trainer.history],
            "best_epoch": trainer.best_epoch,
            "device": device,
            "backend": trainer.model.network.backend,
            "weights_bytes": len(weights),
        }
        write_atomic(weights_file(self.root, self.fold), weights)
        write_record(result_file(self.root, self.fold), result, indent=None)


def _resume(trainer: "FoldTrainer", checkpoint: Path) -> bool:
    import safetensors.torch

    try:
        with safetensors.safe_open(checkpoint, "pt") as file:
            facts = check_format(json.loads(file.metadata()["facts"]), checkpoint)
        trainer.resume(safetensors.torch.load(checkpoint.read_bytes()), facts)
    except (FileNotFoundError, safetensors.SafetensorError):
        return False
    return True
