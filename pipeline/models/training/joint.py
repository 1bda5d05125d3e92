"""`--joint`: one network is trained for all of a screen's targets, and each target's folds are cut from it.

The shared network's folds lie among the checkpoints, like those of `auto`'s members. A target's fold is the shared
aggregator under that target's head and floor, and from there on is like any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import safetensors.numpy

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.keys import VERSIONS
from wsi_pipeline.models.model_records import MEAN_FEATURES, Fold
from wsi_pipeline.models.training.experiment import Divide, Experiment
from wsi_pipeline.models.training.fold import FoldStep, MadeFold
from wsi_pipeline.models.training.trials import trials_of
from wsi_pipeline.runner.files import write_array, write_atomic
from wsi_pipeline.runner.workers.worker import Worker
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.aggregate.bags import Bags
from wsi_pipeline.stages.aggregate.heads import SharedNetwork
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Split
from wsi_pipeline.stages.cohort.splits.joint import JointCohort, labelled_for
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.task import Task

FOR_ONE_TARGET = ("clam", "dsmil")


def check_joint(settings: Settings) -> None:
    """Refuse an aggregator that cannot be shared, and the ways to train that follow one target's labels."""
    network = settings.network.located()
    if network.code:
        from wsi_pipeline.stages.aggregate.networks.own import class_and_options

        has_own_logits = hasattr(class_and_options(network.code, network)[0], "with_logits")
    else:
        has_own_logits = network.aggregator in FOR_ONE_TARGET
    if has_own_logits:
        raise UsageError(
            f"{network.aggregator} scores single tiles for one target, so targets cannot share it. "
            "Choose another --aggregator, such as deltamil or abmil, or leave out --joint."
        )
    for train in (settings.train, *(trial.settings.train for trial in trials_of(settings))):
        if train.balance == "sampling":
            raise UsageError("balance=sampling draws bags by one target's classes. Use balance=loss with --joint.")
        if train.witnesses:
            raise UsageError("witnesses=true searches for one target's lesions. Leave it out, or leave out --joint.")


def joint_protocol(settings: Settings, typical_tiles: int) -> TrainSettings:
    """Return how all targets are trained. `linear` has no aggregator, so its targets share only their folds."""
    if settings.network.is_linear:
        return settings.train.model_copy(update={"joint": False})
    return settings.train.model_copy(update={"witnesses": False}).for_bags(typical_tiles)


@dataclass(frozen=True, kw_only=True)
class SharedExperiment(Experiment):
    """The network that the targets share, on the bags that have any of them. It becomes no run."""

    joint: JointCohort
    is_shared = True

    @property
    def task(self) -> Task:
        return self.joint.task

    @cached_property
    def model_key(self) -> str:
        data = [self.features.name, self.stamps, self.joint.key, [vars(split) for split in self.splits]]
        return digest(VERSIONS["train"], data, self.settings.network.content(), self.settings.train.content())


@dataclass(frozen=True, kw_only=True)
class JointTarget(Experiment):
    """One target of a joint training. Its `stamps` cover every slide that the shared network learns from.

    Attributes:
        number: Its place among the joint cohort's targets.
        joint_splits: The folds of the joint cohort, of which its own are a part.
        screen: The name of the screen, and `run` that of the target's run.
    """

    joint: JointCohort
    number: int
    joint_splits: tuple[Split, ...]
    screen: str
    run: str

    @classmethod
    def of(
        cls,
        alone: Experiment,
        joint: JointCohort,
        target: str,
        splits: Sequence[Split],
        screen: str,
        features: FeatureSet,
    ) -> "JointTarget":
        """Make a target's experiment, which is on its part of the joint cohort's `splits`, a part of the joint one."""
        shared: dict[str, Any] = {
            "joint": joint,
            "number": joint.names.index(target),
            "joint_splits": tuple(splits),
            "screen": screen,
            "run": alone.name,
            "stamps": features.stamps(joint.cohort.slides),
        }

        def joined(experiment: Experiment) -> JointTarget:
            own = {field.name: getattr(experiment, field.name) for field in fields(experiment)}
            return replace(cls(**own | shared), candidates=tuple(map(joined, experiment.candidates)))

        return joined(alone)

    @property
    def is_a_head(self) -> bool:
        """Whether its folds are cut from a shared network's. `linear`, as a member of `auto`, has nothing to share."""
        return not self.candidates and not self.settings.network.is_linear

    @cached_property
    def shared(self) -> SharedExperiment:
        own = tuple(self.joint.own_split(self.number, split) for split in self.joint_splits)
        assert own == self.splits, "A joint target's folds are changed with `redivided`."
        train = self.settings.train
        if train.floor_share:  # Each target's floor gets its share later, so one network serves all shares.
            train = train.model_copy(update={"floor_share": None})
        return SharedExperiment(
            name=self.screen + self.name.removeprefix(self.run),
            settings=self.settings.model_copy(update={"train": train}),
            features=self.features,
            stamps=self.stamps,
            cohort=self.joint.cohort,
            splits=self.joint_splits,
            typical_tiles=self.typical_tiles,
            warnings=(),
            trial=self.trial,
            joint=self.joint,
        )

    @property
    def trained(self) -> list[Experiment]:
        return [self.shared] if self.is_a_head else super().trained

    @property
    def learnt_from(self) -> Experiment:
        return self.shared

    @cached_property
    def model_key(self) -> str:
        if not self.is_a_head:
            return super().model_key
        return digest(self.shared.model_key, self.number, self.settings.train.floor_share)

    def redivided(self, divide: Divide, suffix: str = "") -> Self:
        """Divide the joint cohort anew, so that all targets still share their networks."""
        joint_splits = tuple(divide(self.shared))
        own = tuple(self.joint.own_split(self.number, split) for split in joint_splits)
        candidates = tuple(candidate.redivided(lambda _: joint_splits, suffix) for candidate in self.candidates)
        return replace(self, name=self.name + suffix, splits=own, joint_splits=joint_splits, candidates=candidates)


@dataclass(frozen=True)
class SharedFold(FoldStep):
    """Trains one fold of the shared network, and fits each target's floor."""

    experiment: SharedExperiment

    def _fit(self, partial: Path, bags: Bags, worker: Worker) -> Fold:
        from wsi_pipeline.stages.aggregate.training.joint import JointTrainer

        experiment = self.experiment
        settings = experiment.settings
        split = experiment.splits[self.fold]
        trainer = JointTrainer(experiment.joint, split, bags, settings.network, settings.train, worker.device)
        learning = self._train(trainer, worker)
        description, arrays = trainer.shared_network().stored()
        write_atomic(partial / self.weights, safetensors.numpy.save(arrays))
        return Fold(model_key=experiment.model_key, model=description, outputs={}, **dict(learning))


@dataclass(frozen=True)
class HeadFold(MadeFold):
    """One target's fold, cut from the shared network's. Its history has the shared losses and its own score."""

    experiment: JointTarget

    @property
    def sources(self) -> list[FoldStep]:
        return [SharedFold(self.folder, self.experiment.shared, self.fold)]

    def fill(self, partial: Path) -> Fold:  # type: ignore[override]
        experiment = self.experiment
        cohort = experiment.cohort
        own = {"model_key": experiment.model_key}
        with self.sources[0].finished() as stored:
            shared = stored.record
            if not shared.model:  # a trial that diverged
                return shared.model_copy(update=own)
            network = SharedNetwork.restored(shared.model, safetensors.numpy.load(stored.read(self.weights)))
            if self.fold == 0:
                places, _ = labelled_for(experiment.number, experiment.joint.cohort.samples)
                write_array(partial / MEAN_FEATURES, stored.array(MEAN_FEATURES)[places])

        head = network.heads[experiment.number]
        share = experiment.settings.train.floor_share
        if share is None:
            share = head.likely_share
        write_atomic(partial / self.weights, safetensors.numpy.save(head.whole_model(network.aggregator, share)))
        training = [cohort.samples[index] for index in experiment.splits[self.fold].train]
        family = experiment.task.objective.fit_family(cohort.classes, training, balanced=False)
        outputs = {part: output.tolist() for part, output in head.outputs(family, share).items()}
        scores = head.scores or [None] * len(shared.history)
        history = [replace(epoch, validation_metric=score) for epoch, score in zip(shared.history, scores, strict=True)]
        return shared.model_copy(
            update=own | {"model": head.model, "outputs": outputs, "history": history, "floor_share": share}
        )
