"""One trained fold. It is also a worker's unit of training, and goes on from its last finished epoch."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.models.model_records import MEAN_FEATURES, Fold, Learning
from wsi_pipeline.models.runs import run_places
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.runner.checkpoints import read_checkpoint, write_checkpoint
from wsi_pipeline.runner.files import write_array, write_atomic
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import digest
from wsi_pipeline.runner.step import Step, ensure, find_anywhere
from wsi_pipeline.runner.stored import Damaged, Place, Stored
from wsi_pipeline.runner.workers.worker import TILES_WORTH_THREADS, Worker, use_threads
from wsi_pipeline.stages.aggregate.stopping import has_fitted
from wsi_pipeline.stages.common.errors import Diverged
from wsi_pipeline.stages.common.gpu_errors import is_out_of_memory
from wsi_pipeline.stages.evaluate.confidence.familiarity import mean_feature
from wsi_pipeline.stages.evaluate.parts import fold_outputs

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.training.loop import FoldTrainer

BAGS_WORTH_A_PROCESS = 200  # A fold on fewer small bags ends about as soon as another process has imported torch.
NO_COMPARABLE_PAIR = (
    "no validation patient has an event while another is at risk, so Cox's loss cannot choose one. "
    "Raise split.validation_share, or use survival_loss=discrete."
)
NEVER_FITTED = "A low score does not rule out a signal in a few tiles: compare other aggregators, or raise --epochs."


def runs_with_model(folder: OutputFolder, model_key: str) -> Iterator[Place]:
    """Yield the training runs whose folds have this key. Looking for its text spares parsing their predictions."""
    text = f'"model_key": "{model_key}"'.encode()
    for run in run_places(folder):
        with suppress(FileNotFoundError):
            if text in run.file(run.record).read_bytes():
                yield run


@dataclass(frozen=True)
class OutOfMemory:
    """The outcome of a fold for which a bag did not fit on the device."""

    device: str


@dataclass(frozen=True)
class FoldStep(Step[Fold]):
    """It lies among the checkpoints until its run is published, and from then on in any run that holds it."""

    experiment: Experiment
    fold: int
    wait: bool = False
    kind, reuse = Fold, "read"

    @property
    def label(self) -> str:
        return f"{self.experiment.name} fold {self.experiment.splits[self.fold].name}"

    @property
    def one_core(self) -> bool:
        """Tell whether it keeps one core busy for a while, and no more than one."""
        experiment = self.experiment
        long = len(experiment.splits[self.fold].train) >= BAGS_WORTH_A_PROCESS
        return long and experiment.typical_tiles < TILES_WORTH_THREADS and not experiment.settings.network.is_linear

    @property
    def weights(self) -> str:
        return f"model/fold-{self.fold}.safetensors"

    @property
    def place(self) -> Place:
        return Place(self.folder.checkpoints(self.experiment.model_key), f"folds/fold-{self.fold}.json")

    @property
    def subject(self) -> tuple[str, ...]:
        return "fold", self.experiment.model_key, str(self.fold)

    def accepts(self, record: Fold) -> bool:
        return record.model_key == self.experiment.model_key and (bool(record.model) or self.experiment.trial)

    def left(self) -> "list[FoldStep]":
        """Return the training that it still takes."""
        return [] if find_anywhere(self) else [self]

    @contextmanager
    def finished(self) -> Iterator[Stored[Fold]]:
        with self.folder.lock("runs"):  # It may lie in a run that is about to be renamed.
            if not (fold := find_anywhere(self)):
                raise Damaged(f"The result of {self.label} was damaged or removed just now. Run the command again.")
            yield fold

    def copy_to(self, root: Path) -> Fold:
        with self.finished() as fold:
            fold.copy_to(root)
            return fold.record

    def record(self) -> Fold:
        with self.finished() as fold:
            return fold.record

    def copies(self) -> Iterator[Place]:
        for run in runs_with_model(self.folder, self.experiment.model_key):
            yield Place(run.root, self.place.record)

    def __call__(self, worker: Worker) -> str | OutOfMemory:
        try:
            fold = ensure(self, worker, wait=self.wait)
        except (MemoryError, RuntimeError) as error:
            # torch reports a failed allocation on the CPU as a plain RuntimeError.
            if isinstance(error, MemoryError) or is_out_of_memory(error) or "DefaultCPUAllocator" in str(error):
                return OutOfMemory(worker.device)
            raise
        self._checkpoint.unlink(missing_ok=True)
        learnt = (
            f"{len(fold.record.history)} epochs, best was {fold.record.best_epoch}" if fold.record.history else "fitted"
        )
        return learnt if fold.fresh else "trained by another job"

    def fill(self, partial: Path, worker: Worker) -> Fold:
        import safetensors.torch

        from wsi_pipeline.stages.aggregate.training.linear_fit import fit_linear
        from wsi_pipeline.stages.aggregate.training.loop import FoldTrainer

        experiment, split, settings = self.experiment, self.experiment.splits[self.fold], self.experiment.settings
        use_threads(experiment.typical_tiles, worker.cores)
        source, samples = BagSource(self.folder, experiment.features.name, experiment.stamps), experiment.cohort.samples
        held_as = digest(source.feature_set, source.stamps, [sample.slides for sample in samples])
        if settings.network.reads_only_the_mean:
            bags = source.means(samples)
        else:
            bags = worker.keep(held_as, lambda: source.bags(samples, worker.memory * settings.train.memory_share))
        inputs = (experiment.task, experiment.cohort, split, bags, settings.network, settings.train)
        if settings.network.is_linear:
            (model, inner), learnt = fit_linear(*inputs), Learning(device="cpu")
        else:
            try:
                trainer = self._train(FoldTrainer(*inputs, worker.device), worker)
            except Diverged:
                if not experiment.trial:
                    raise
                worker.send({"warning": f"{self.label} diverged, and is left out of the search."})
                return Fold(model_key=experiment.model_key, model={}, outputs={})
            model, inner = trainer.best, {}
            learnt = Learning(history=trainer.history, best_epoch=trainer.best_epoch, device=worker.device)
        if self.fold == 0:  # They are the same for every fold, and here the bags are at hand.
            everyone = bags.stream(range(len(samples)))
            write_array(partial / MEAN_FEATURES, np.stack([mean_feature(bag.features) for bag in everyone]))
        state = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
        write_atomic(partial / self.weights, safetensors.torch.save(state))
        outputs = fold_outputs(experiment.task, model, split, bags) | inner
        return Fold(
            model_key=experiment.model_key,
            model=model.describe(),
            outputs={part: output.tolist() for part, output in outputs.items()},
            **dict(learnt) | {"backend": model.network.backend},
        )

    @property
    def _checkpoint(self) -> Path:
        return self.place.root / f"fold-{self.fold}.checkpoint"

    def _train(self, trainer: "FoldTrainer", worker: Worker) -> "FoldTrainer":
        split, settings = self.experiment.splits[self.fold], self.experiment.settings.train
        if saved := read_checkpoint(self._checkpoint):
            trainer.resume(*saved)
            worker.send({"message": f"{self.label}: resuming after epoch {len(trainer.history)}"})
        while not trainer.finished:
            began = time.monotonic()
            trainer.run_epoch()
            write_checkpoint(self._checkpoint, *trainer.snapshot())
            last, done = trainer.history[-1], len(trainer.history)
            note = f"epoch {done}, {len(split.train) / (time.monotonic() - began):.0f} bags/s"
            note += "" if last.validation_loss is None else f", validation loss {last.validation_loss:.3f}"
            worker.progress(self.label, done, settings.epochs, note)
        if settings.await_fit and not has_fitted(trainer.history, trainer.chance_loss):
            worker.send({"warning": f"{self.label} never fitted its training bags. {NEVER_FITTED}"})
        if split.validation and not trainer.can_validate:
            worker.send({"warning": f"{self.label} keeps its last epoch: {NO_COMPARABLE_PAIR}"})
        if trainer.witness_auc is not None:
            found = f"a few tiles explain the labels (AUC {trainer.witness_auc:.2f} on training patients held back)"
            worker.send({"message": f"{self.label}: {found}, so training started from them."})
        return trainer
