"""Training one network for several targets: its logits are theirs side by side, and the loop is the usual one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.bags import Bags
from wsi_pipeline.stages.aggregate.heads import Head, SharedNetwork
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.objective import Objective
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.aggregate.training.floor import Axes, bag_means, fit_floor, likely_share
from wsi_pipeline.stages.aggregate.training.loop import FoldTrainer
from wsi_pipeline.stages.cohort.samples import Sample, Split
from wsi_pipeline.stages.cohort.splits.joint import JointCohort, labelled_for


@dataclass(frozen=True)
class JointObjective(Objective):
    """The targets' objectives together. Every label counts alike, and a missing one not at all.

    `labels_a_bag` is the mean over the training bags. Dividing by it keeps the loss on the scale of one target's.
    """

    kind = "joint"
    heads: Sequence[Objective]
    labels_a_bag: float

    @property
    def outputs(self) -> int:
        return sum(head.outputs for head in self.heads)

    @property
    def columns(self) -> list[slice]:
        """Each head's part of the logits."""
        ends = accumulate((head.outputs for head in self.heads), initial=0)
        return [slice(start, end) for start, end in pairwise(ends)]

    def by_target(self, logits: Tensor, samples: Sequence[Sample]) -> Iterator[tuple[Objective, Tensor, list[Sample]]]:
        """Yield each target's objective, with the logits and the samples of the bags that have a label for it."""
        of_heads = logits.split([head.outputs for head in self.heads], dim=1)
        for number, (head, own_logits) in enumerate(zip(self.heads, of_heads, strict=True)):
            places, own = labelled_for(number, samples)
            yield head, own_logits if len(own) == len(samples) else own_logits[places], own

    def loss(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        labelled = [(head, rows, own) for head, rows, own in self.by_target(logits, samples) if own]
        losses = torch.stack([head.loss(rows, own) for head, rows, own in labelled])
        return losses @ losses.new_tensor([len(own) for _, _, own in labelled]) / (len(samples) * self.labels_a_bag)

    def weight(self, sample: Sample) -> float:
        weights = (
            head.weight(own) for number, head in enumerate(self.heads) for own in labelled_for(number, [sample])[1]
        )
        return sum(weights) / self.labels_a_bag

    def predict(self, logits: Tensor) -> Tensor:
        raise TypeError("Each target predicts with a model of its own.")


class JointTrainer(FoldTrainer):
    """Trains one fold of a joint cohort. The epoch that it keeps is the best for all targets together.

    Attributes:
        scores: For each validated epoch, each target's headline score.
    """

    def __init__(
        self,
        joint: JointCohort,
        split: Split,
        bags: Bags,
        network: NetworkSettings,
        settings: TrainSettings,
        device: str,
    ) -> None:
        self.joint = joint
        self.split = split
        self.scores: list[list[float | None]] = []
        training = [joint.cohort.samples[index] for index in split.train]
        own = [labelled_for(number, training)[1] for number in range(len(joint.targets))]
        heads = [
            task.objective.fit_objective(cohort.classes, samples, settings)
            for (task, cohort), samples in zip(joint.targets, own, strict=True)
        ]
        self.objective = JointObjective(heads, labels_a_bag=sum(map(len, own)) / len(training))
        super().__init__(joint.task, joint.cohort, split, bags, network, settings, device)

    def snapshot(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, facts = super().snapshot()
        return tensors, facts | {"scores": self.scores}

    def resume(self, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        super().resume(tensors, facts)
        self.scores = facts["scores"]

    def shared_network(self) -> SharedNetwork:
        """Return the finished network in parts, with a floor for each target unless the settings turn floors off."""
        model = self.best
        split = self.split
        # Only the final model, which has no test patients, is calibrated with its outputs for those that it trained on.
        parts = {"test": split.test, "validation": split.validation, "train": () if split.test else split.train}
        logits = {part: model.logits(self.bags.stream(indices)) for part, indices in parts.items()}
        weights = model.weights()
        in_head = {id(parameter) for parameter in model.network.head_parameters()}
        of_heads = {name: weights.pop(name) for name, weight in model.named_parameters() if id(weight) in in_head}

        heads = []
        for number, columns in enumerate(self.objective.columns):
            places = {part: labelled_for(number, self._samples(indices))[0] for part, indices in parts.items()}
            head = Head(
                model={"network": model.settings.content(), "task": self.objective.heads[number].describe()},
                weights={name: values[columns] for name, values in of_heads.items()},
                logits={part: logits[part][places[part], columns].numpy() for part in parts},
                scores=[of_epoch[number] for of_epoch in self.scores],
            )
            heads.append(head)
        if self.needs_floor:
            means = bag_means(self.bags, range(len(self.cohort.samples)))
            axes = Axes.of(means[[*split.train, *split.validation]])
            for number, head in enumerate(heads):
                self._add_floor(head, number, means, axes)
        return SharedNetwork(weights, heads)

    def _add_floor(self, head: Head, number: int, of_all: Tensor, axes: Axes) -> None:
        """Fit a target's floor on its own patients, from the means of all bags."""
        task, cohort = self.joint.targets[number]
        split = self.joint.own_split(number, self.split)
        means = of_all[labelled_for(number, self.cohort.samples)[0]]
        scaler = self.best.scaler
        fitted_on = means[[*split.train, *split.validation]]
        floor = fit_floor(scaler, task, cohort, split, fitted_on, self.settings, axes)
        logits = F.linear((means - scaler.mean.cpu()) * scaler.gain.cpu(), floor.weight, floor.bias)
        head.floor_logits = {
            "test": logits[list(split.test)].numpy(),
            "validation": floor.validation.numpy(),
            "train": logits[[] if self.split.test else list(split.train)].numpy(),
        }
        head.weights["network.floor.weight"] = floor.weight.numpy()
        head.weights["network.floor.bias"] = floor.bias.numpy()
        validation = [cohort.samples[index] for index in split.validation]
        network = torch.from_numpy(head.logits["validation"])
        head.likely_share = likely_share(self.objective.heads[number], network, floor.validation, validation)

    def _fit_objective(self) -> Objective:
        return self.objective

    @property
    def _near_chance(self) -> float:
        return fmean(target.task.objective.near_chance for target in self.joint.targets)

    def _score(self, logits: Tensor, samples: list[Sample]) -> float | None:
        """Return the mean of the targets' headline scores, and keep each one's."""
        scores = []
        of_targets = self.objective.by_target(logits, samples)
        for (task, cohort), (head, rows, own) in zip(self.joint.targets, of_targets, strict=True):
            outputs = head.predict(rows).double().numpy()
            scores.append(task.scoring.headline_score(cohort.classes, own, outputs) if own else None)
        self.scores.append(scores)
        defined = [score for score in scores if score is not None]
        return float(np.mean(defined)) if defined else None
