"""One trained fold. It is also a worker's unit of training, and goes on from its last finished epoch."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.models.model_records import MEAN_FEATURES, Fold, Learning
from wsi_pipeline.models.runs import run_places
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.runner.checkpoints import read_checkpoint, write_checkpoint
from wsi_pipeline.runner.files import write_array, write_atomic
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.step import Step, ensure, find_anywhere
from wsi_pipeline.runner.stored import Damaged, Place, Stored
from wsi_pipeline.runner.workers.worker import TILES_WORTH_THREADS, Worker, use_threads
from wsi_pipeline.stages.aggregate.bags import Bags
from wsi_pipeline.stages.aggregate.training.linear_fit import LinearFit, fit_linear
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import Diverged
from wsi_pipeline.stages.common.gpu_errors import is_out_of_memory
from wsi_pipeline.stages.evaluate.confidence.familiarity import mean_feature
from wsi_pipeline.stages.evaluate.parts import fold_outputs
from wsi_pipeline.upgrade.weight_names import upgrade_checkpoint

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model
    from wsi_pipeline.stages.aggregate.training.loop import FoldTrainer

BAGS_WORTH_A_PROCESS = 200  # A fold on fewer small bags ends about as soon as another process has imported torch.
NO_COMPARABLE_PAIR = (
    "no validation patient has an event while another is at risk, so Cox's loss cannot choose one. "
    "Raise split.validation_share, or use survival_loss=discrete."
)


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
    """Trains one fold of an experiment. With `wait`, it waits for another job that is at the same fold.

    The result lies among the checkpoints until its run is published, and from then on in any run that holds it.
    """

    experiment: Experiment
    fold: int
    wait: bool = False
    kind = Fold
    reuse = "read"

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
    def brief(self) -> bool:
        """Tell whether it needs no torch and no memory to speak of, and ends before a worker would have started."""
        experiment = self.experiment
        return experiment.settings.network.reads_only_the_mean and len(experiment.stamps) < BAGS_WORTH_A_PROCESS

    @property
    def weights(self) -> str:
        """The name of its file of weights, among its files and in its run."""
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
        """Hold the trained fold in place while its files are read."""
        with self.folder.lock("runs"):  # It may lie in a run that is about to be renamed.
            fold = find_anywhere(self)
            if not fold:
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
        if not fold.fresh:
            return "trained by another job"
        if not fold.record.history:
            return "fitted"
        return f"{len(fold.record.history)} epochs, best was {fold.record.best_epoch}"

    def fill(self, partial: Path, worker: Worker) -> Fold:
        experiment = self.experiment
        bags = self._bags(worker)
        if not experiment.settings.network.is_linear:
            use_threads(experiment.typical_tiles, worker.cores)
        try:
            fold = self._fit(partial, bags, worker)
        except Diverged:
            if not experiment.trial:
                raise
            worker.send({"warning": f"{self.label} diverged, and is left out of the search."})
            return Fold(model_key=experiment.model_key, model={}, outputs={})
        if self.fold == 0:  # They are the same for every fold, and here the bags are at hand.
            everyone = bags.stream(range(len(experiment.cohort.samples)))
            write_array(partial / MEAN_FEATURES, np.stack([mean_feature(bag.features) for bag in everyone]))
        return fold

    def _fit(self, partial: Path, bags: Bags, worker: Worker) -> Fold:
        """Train the model, write its weights, and return its record."""
        experiment = self.experiment
        settings = experiment.settings
        split = experiment.splits[self.fold]
        model: Model | LinearFit
        if settings.network.is_linear:
            model, inner = fit_linear(experiment.task, experiment.cohort, split, bags, settings.network, settings.train)
            learning = Learning(device="cpu", backend="numpy")
        else:
            model, inner, learning = self._fit_network(bags, worker)
        write_atomic(partial / self.weights, safetensors.numpy.save(model.weights()))
        not_yet_predicted = replace(split, validation=()) if "validation" in inner else split
        outputs = fold_outputs(experiment.task, model, not_yet_predicted, bags) | inner
        return Fold(
            model_key=experiment.model_key,
            model=model.describe(),
            outputs={part: output.tolist() for part, output in outputs.items()},
            **dict(learning),
        )

    def _fit_network(self, bags: Bags, worker: Worker) -> tuple["Model", dict[str, np.ndarray], Learning]:
        """Return the trained model, the outputs that inner models had a share in, and how the training went."""
        from wsi_pipeline.stages.aggregate.training.floor import shrink_toward_floor
        from wsi_pipeline.stages.aggregate.training.loop import FoldTrainer

        experiment = self.experiment
        settings = experiment.settings
        inputs = (experiment.task, experiment.cohort, experiment.splits[self.fold], bags)
        trainer = FoldTrainer(*inputs, settings.network, settings.train, worker.device)
        learning = self._train(trainer, worker)
        if not trainer.needs_floor:
            return trainer.best, {}, learning
        shrunk = shrink_toward_floor(trainer.best, *inputs, settings.train)
        return (
            trainer.best,
            {"validation": shrunk.validation},
            learning.model_copy(update={"floor_share": shrunk.share}),
        )

    def _bags(self, worker: Worker) -> Bags:
        """The worker keeps them in memory for the cohort's next fold."""
        experiment = self.experiment
        samples = experiment.cohort.samples
        source = BagSource(self.folder, experiment.features.name, experiment.stamps)
        if experiment.settings.network.reads_only_the_mean:
            return source.means(samples)
        memory = worker.memory * experiment.settings.train.memory_share
        key = digest(source.feature_set, source.stamps, [sample.slides for sample in samples])
        return worker.keep(key, lambda: source.bags(samples, memory))

    @property
    def _checkpoint(self) -> Path:
        return self.place.root / f"fold-{self.fold}.checkpoint"

    def _train(self, trainer: "FoldTrainer", worker: Worker) -> Learning:
        """Run the epochs that are left, and say how the training went, before any floor is blended in."""
        split = self.experiment.splits[self.fold]
        settings = self.experiment.settings.train
        if saved := read_checkpoint(self._checkpoint):
            trainer.resume(*upgrade_checkpoint(trainer.model.describe(), *saved))
            worker.send({"message": f"{self.label}: resuming after epoch {len(trainer.history)}"})
        while not trainer.finished:
            began = time.monotonic()
            trainer.run_epoch()
            write_checkpoint(self._checkpoint, *trainer.snapshot())
            history = [asdict(epoch) for epoch in trainer.history]
            worker.send({"model_key": self.experiment.model_key, "fold": split.name, "history": history})
            done = len(trainer.history)
            loss = trainer.history[-1].validation_loss
            note = f"epoch {done}, {len(split.train) / (time.monotonic() - began):.0f} bags/s"
            if loss is not None:
                note += f", validation loss {loss:.3f}"
            worker.progress(self.label, done, settings.epochs, note)
        if split.validation and not trainer.can_validate:
            worker.send({"warning": f"{self.label} keeps its last epoch: {NO_COMPARABLE_PAIR}"})
        if trainer.witness_auc is not None:
            found = f"a few tiles explain the labels (AUC {trainer.witness_auc:.2f} on training patients held back)"
            worker.send({"message": f"{self.label}: {found}, so training started from them."})
        return Learning(
            history=trainer.history,
            best_epoch=trainer.best_epoch,
            floor_share=0.0,
            device=worker.device,
            backend=trainer.best.network.backend,
        )


class MadeFold(FoldStep):
    """A fold that no worker trains. It is made of its `sources` when it is first read."""

    @property
    @abstractmethod
    def sources(self) -> list[FoldStep]: ...

    @abstractmethod
    def fill(self, partial: Path) -> Fold: ...  # type: ignore[override]

    def left(self) -> list[FoldStep]:
        return [] if find_anywhere(self) else [step for source in self.sources for step in source.left()]

    @contextmanager
    def finished(self) -> Iterator[Stored[Fold]]:
        ensure(self)
        with super().finished() as fold:
            yield fold
