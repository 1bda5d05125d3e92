"""The one training loop. It sees training and validation samples, never the reported fold."""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from wsi_pipeline.stages.aggregate.bags import Bag, Bags
from wsi_pipeline.stages.aggregate.model import Model
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.aggregate.stopping import Epoch, best_epoch, should_stop
from wsi_pipeline.stages.aggregate.training.gradients import accumulate_gradients, validation_logits
from wsi_pipeline.stages.aggregate.training.optimiser import branch_gains, make_optimiser
from wsi_pipeline.stages.aggregate.training.witnesses import find_witnesses, small_bag
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.common.errors import Diverged
from wsi_pipeline.stages.common.task import Task

UPDATES_PER_EPOCH = 40
LARGEST_WINDOW = 16
WARM_UP = (8, 16, 32, 64, 128, 250)  # the random tiles that a bag holds beside its witnesses, pass by pass
# Shares of the learning rate, in the warm-up and after it. At the full rate the tiles' scores soon saturate, and then
# one odd tile counts as much as a lesion.
WARM_UP_RATE, WARMED_RATE = 0.2, 0.05
SOLVED = 0.5  # of the chance loss


class FoldTrainer:
    """Trains one fold an epoch at a time. An epoch depends only on the state before it and on the seed."""

    def __init__(
        self,
        task: Task,
        cohort: Cohort,
        split: Split,
        bags: Bags,
        network: NetworkSettings,
        settings: TrainSettings,
        device: str,
    ) -> None:
        self.task, self.cohort, self.bags, self.settings = task, cohort, bags, settings
        self.training, self.validation = split.train, split.validation
        self.seed = [settings.seed, *split.name.encode()]
        self.history: list[Epoch] = []
        self.updates = 0
        self.witness_auc: float | None = None  # Set if training started from witnesses.

        objective = task.objective.fit_objective(
            cohort.classes, [cohort.samples[index] for index in self.training], settings
        )
        first = next(bags.stream(self.training[:1]))
        torch.manual_seed(int(np.random.default_rng(self.seed).integers(2**62)))
        self.model = Model(network, objective, first.features.shape[1]).to(device)
        if settings.standardise:
            self.model.scaler.fit(bags.stream(self.training))
        gains = branch_gains(self.model, settings, placed=first.cells is not None)
        for parameter in (*gains, *self.model.network.head_parameters()):
            parameter.data *= gains.get(parameter, settings.branch_gain)
        self.averaged = copy.deepcopy(self.model) if settings.averaging else self.model
        self.best = copy.deepcopy(self.model)
        self.optimiser = make_optimiser(self.model, settings, gains)
        # Small cohorts step on every bag; large ones can afford steadier gradients.
        automatic = min(max(len(self.training) // UPDATES_PER_EPOCH, 1), LARGEST_WINDOW)
        self.window = objective.window(settings) or automatic
        self.chance_loss = self._chance_loss()
        self._at_hand = _on_device(bags, self.model.scaler.mean.device, settings.memory_share)
        self._parameters, self._averages = list(self.model.parameters()), list(self.averaged.parameters())

    @property
    def best_epoch(self) -> int:
        return best_epoch(self.history, self.settings)

    @property
    def finished(self) -> bool:
        # The warm-up has given a small cohort the many passes that it would otherwise be waiting for.
        bags = len(self.training) * (len(WARM_UP) if self._warmed else 1)
        return should_stop(self.history, self.settings, self.task.objective.near_chance, bags, self.chance_loss)

    def run_epoch(self) -> None:
        if self.settings.witnesses and not self.history:
            self._warm_up()
        self._scale_rate(WARMED_RATE if self._warmed else 1)
        rng = np.random.default_rng([*self.seed, 256 + len(self.history)])
        order = self._order(rng)
        epoch = Epoch(self._learn(order, self._at_hand.stream(order), rng, self.settings), *self._validate())
        if not math.isfinite(epoch.train_loss + (epoch.validation_loss or 0)):
            raise Diverged("Training diverged: the loss is not finite. Lower --set train.learning_rate.")
        self.history.append(epoch)
        if self.best_epoch == len(self.history):
            self.best.load_state_dict(self.averaged.state_dict())

    def snapshot(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return all that `resume` needs: tensors, and facts that fit in JSON."""
        tensors = {
            f"{part}/{name}": tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            for part, state in self._states().items()
            for name, tensor in state.items()
        }
        return tensors, {
            "updates": self.updates,
            "history": [asdict(epoch) for epoch in self.history],
            "witness_auc": self.witness_auc,
        }

    def resume(self, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        states: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            part, name = key.split("/", 1)
            states.setdefault(part, {})[name] = tensor
        for part in ("model", "averaged", "best"):
            getattr(self, part).load_weights(states.pop(part))
        moments = {int(part): state for part, state in states.items()}
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": moments})
        self.updates, self.history = facts["updates"], [Epoch(**epoch) for epoch in facts["history"]]
        self.witness_auc = facts.get("witness_auc")

    @property
    def _warmed(self) -> bool:
        """Tell whether the warm-up left only fine-tuning to do. If the first epoch denies it, training is as usual."""
        fitted = not self.history or self.history[0].train_loss < SOLVED * self.chance_loss
        return self.witness_auc is not None and fitted

    def _warm_up(self) -> None:
        """Train on small bags around the witnesses, if there is evidence for any."""
        samples, device = [self.cohort.samples[index] for index in self.training], self.model.scaler.mean.device
        groups = dict(zip(self.training, self.model.objective.groups(samples), strict=True))
        witnesses = find_witnesses(self.bags, groups, [sample.patient for sample in samples], self.seed, device)
        if witnesses is None:
            return
        self.witness_auc, rng = witnesses.auc, np.random.default_rng([*self.seed, 255])
        self._scale_rate(WARM_UP_RATE)
        for others in WARM_UP:
            order = self._order(rng)
            whole = zip(order, self._at_hand.stream(order), strict=True)
            small = (small_bag(bag, witnesses.rows[index], others, rng) for index, bag in whole)
            self._learn(order, small, rng, self.settings.model_copy(update={"tile_dropout": 0}))

    def _scale_rate(self, share: float) -> None:
        for group in self.optimiser.param_groups:
            group["lr"] = share * group.setdefault("initial_lr", group["lr"])

    def _learn(self, order: list[int], bags: Iterator[Bag], rng: np.random.Generator, settings: TrainSettings) -> float:
        """Make one pass over the bags, and return its mean loss."""
        losses = []
        self.model.train()
        for samples in self._windows(order):
            window, seeds = list(islice(bags, len(samples))), rng.integers(2**62, size=len(samples)).tolist()
            if self.model.objective.learns_from(samples):
                losses.append(accumulate_gradients(self.model, window, samples, seeds, settings))
                self._update()
        return float(torch.stack(losses).mean()) if losses else 0.0

    def _states(self) -> dict[str, dict[str, Tensor]]:
        moments = {str(index): state for index, state in self.optimiser.state_dict()["state"].items()}
        return {part: getattr(self, part).state_dict() for part in ("model", "averaged", "best")} | moments

    def _windows(self, order: list[int]) -> list[list[Sample]]:
        windows = np.array_split(order, math.ceil(len(order) / self.window))
        return [[self.cohort.samples[index] for index in window] for window in windows]

    def _chance_loss(self) -> float:
        """Return the training loss of zero logits. It is taken by window, since Cox's grows with the window."""
        objective, windows = self.model.objective, self._windows(self._order(np.random.default_rng(self.seed)))
        losses = [float(objective.loss(torch.zeros(len(samples), objective.outputs), samples)) for samples in windows]
        return float(np.mean([loss for loss in losses if loss or not objective.couples_samples] or [0.0]))

    def _order(self, rng: np.random.Generator) -> list[int]:
        if self.settings.balance != "sampling":
            return rng.permutation(self.training).tolist()
        strata = [self.model.objective.stratum(self.cohort.samples[index]) for index in self.training]
        sizes = Counter(strata)
        return rng.choice(
            self.training, len(strata), p=[1 / sizes[stratum] / len(sizes) for stratum in strata]
        ).tolist()

    @torch.no_grad()
    def _update(self) -> None:
        self.updates += 1
        if self.settings.clip_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters, self.settings.clip_norm, foreach=True)
        self.optimiser.step()
        self.optimiser.zero_grad()
        if self.settings.averaging:
            # Early on the average reaches back over half of the updates so far, forgetting the random start.
            share = 1 / min(self.settings.averaging, (self.updates + 1) / 2)
            get_ema_multi_avg_fn(1 - share)(self._averages, self._parameters, None)
            if self.model.settings.code:  # A user's network may learn in buffers too, as batch norm does.
                for kept, now in zip(self.averaged.buffers(), self.model.buffers(), strict=True):
                    kept.copy_(now)

    def _validate(self) -> tuple[float | None, float | None]:
        if not self.validation:
            return None, None
        samples, objective = [self.cohort.samples[index] for index in self.validation], self.model.objective
        logits = validation_logits(self.averaged, self._at_hand.stream(self.validation), self.settings)
        loss = float(objective.loss(logits, samples))
        if not math.isfinite(loss):
            return loss, None
        return loss, self.task.scoring.headline_score(
            self.cohort.classes, samples, objective.predict(logits).double().numpy()
        )


def _on_device(bags: Bags, device: torch.device, memory_share: float) -> Bags:
    """On a GPU, bags stay there in their stored precision while they fit in a share of its free memory."""
    if device.type != "cuda":
        return bags

    def moved(bag: Bag) -> Bag:
        parts: list[Any] = [None if x is None else torch.as_tensor(x, device=device) for x in (bag.features, bag.cells)]
        return Bag(*parts)

    return bags.converted(moved, memory_share * torch.cuda.mem_get_info(device)[0])
