"""The one training loop. It sees training and validation samples, never the reported fold."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from wsi_pipeline.stages.aggregate.bags import Bag, Bags
from wsi_pipeline.stages.aggregate.layers.local_conv import LocalConv
from wsi_pipeline.stages.aggregate.model import Model, features_on
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.objective import Objective
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.aggregate.stopping import Epoch, best_epoch, should_stop
from wsi_pipeline.stages.aggregate.training.gradients import accumulate_gradients, validation_logits
from wsi_pipeline.stages.aggregate.training.lesion_margin import Jitter, with_decoys
from wsi_pipeline.stages.aggregate.training.optimiser import branch_gains, make_optimiser
from wsi_pipeline.stages.aggregate.training.sampling import Sampler
from wsi_pipeline.stages.aggregate.training.witnesses import favoured_rows, find_witnesses, small_bag
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.common.errors import Diverged
from wsi_pipeline.stages.common.task import Task

UPDATES_PER_EPOCH = 40
LARGEST_WINDOW = 16  # bags in one update
WARM_UP = (8, 16, 28, 56, 92)  # the random tiles that a bag holds beside its witnesses, pass by pass
BARE_PASSES = 2  # in which the witnesses come without their neighbours, so that they stand out
# Shares of the learning rate, in the warm-up and after it. At the full rate the tiles' scores soon saturate, and then
# one odd tile counts as much as a lesion.
WARM_UP_RATE = 0.2
WARMED_RATE = 0.05
POOLING_RATE = 0.4  # of those, for a pooling that saturates: the input layer must find the lesion first
BRANCH_SHARE = 0.1  # of `branch_gain`, around witnesses: freer branches give more normal bags a high score
# Shares of the chance loss that the first epoch must stay under, for the rest to be only fine-tuning. Decoys and hard
# negatives keep the loss high even where the lesion has been learnt.
SOLVED = 0.5
SOLVED_AMONG_DECOYS = 0.9


class FoldTrainer:
    """Trains one fold an epoch at a time. An epoch depends only on the state before it and on the seed.

    Attributes:
        model: The network that the optimiser moves.
        averaged: The moving average of its weights, which is what is validated.
        best: The average as it was after the best epoch, which is what is saved.
        window: The bags in one update.
        chance_loss: The training loss of a network that knows nothing.
        can_validate: Whether the validation patients can tell one epoch from another. If not, the last is kept.
    """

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
        self.task = task
        self.cohort = cohort
        self.bags = bags
        self.settings = settings
        self.training = split.train
        self.validation = split.validation
        self.seed = [settings.seed, *split.name.encode()]
        self.history: list[Epoch] = []
        self.updates = 0
        self.witness_auc: float | None = None  # Set if training started from witnesses.
        self._witness_rows: dict[int, list[int]] = {}
        self._lesion_rows: dict[int, list[int]] = {}
        self._sampler: Sampler | None = None
        if settings.epoch_tiles:
            in_windows = network.uses_positions or not network.built_in
            self._sampler = Sampler.sharing(settings.epoch_tiles, len(split.train), settings.tile_dropout, in_windows)

        objective = self._fit_objective()
        first = next(bags.stream(self.training[:1]))
        torch.manual_seed(int(np.random.default_rng(self.seed).integers(2**62)))
        self.model = Model(network, objective, first.features.shape[1]).to(device)
        if settings.standardise:
            self.model.scaler.fit(self._representatives(self.training, in_windows=False))
        placed = first.cells is not None
        for layer in self.model.modules():
            if self._sampler and placed and isinstance(layer, LocalConv):
                layer.start_as_contrast()
        self._gains = branch_gains(self.model, settings, placed)
        for parameter in (*self._gains, *self.model.network.head_parameters()):
            parameter.data *= self._gains.get(parameter, settings.branch_gain)
        self.averaged = copy.deepcopy(self.model) if settings.averaging else self.model
        self.best = copy.deepcopy(self.model)
        self.optimiser = make_optimiser(self.model, settings, self._gains)
        # Small cohorts step on every bag; large ones can afford steadier gradients.
        automatic = min(max(len(self.training) // UPDATES_PER_EPOCH, 1), LARGEST_WINDOW)
        self.window = objective.window(settings) or automatic
        self.chance_loss = self._chance_loss()
        self.can_validate = self._can_validate()
        # Samples are cut on the CPU, and are small enough to cross to a GPU at each step.
        self._at_hand = bags if self._sampler else _on_device(bags, self.model.device, settings.memory_share)
        self._parameters = list(self.model.parameters())
        self._averages = list(self.averaged.parameters())

    @property
    def best_epoch(self) -> int:
        return best_epoch(self.history, self.settings)

    @property
    def finished(self) -> bool:
        # The warm-up has given a small cohort the many passes that it would otherwise be waiting for.
        bags = len(self.training) * (len(WARM_UP) if self._warmed else 1)
        return should_stop(self.history, self.settings, self._near_chance, bags, self.chance_loss)

    @property
    def needs_floor(self) -> bool:
        """Tell whether to shrink the result toward the linear floor. A bag's mean says nothing of a small lesion."""
        if self.settings.floor_share is None:
            return not self._warmed
        return self.settings.floor_share > 0

    def run_epoch(self) -> None:
        """Train on every bag once, validate, and keep the weights if they are the best so far."""
        if self.settings.witnesses and not self.history:
            self._warm_up()
        self._scale_rate(WARMED_RATE if self._warmed else 1)
        rng = np.random.default_rng([*self.seed, 256 + len(self.history)])
        order = self._order(rng)
        train_loss = self._learn(order, self._training_bags(order, rng), rng, thinned=self._sampler is not None)
        epoch = Epoch(train_loss, *self._validate())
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
            "witness_rows": list(self._witness_rows.items()),
            "lesion_rows": list(self._lesion_rows.items()),
        }

    def resume(self, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        """Go on from a `snapshot`."""
        states: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            part, name = key.split("/", 1)
            states.setdefault(part, {})[name] = tensor
        for part in ("model", "averaged", "best"):
            getattr(self, part).load_state_dict(states.pop(part))
        moments = {int(part): state for part, state in states.items()}
        self.optimiser.load_state_dict({**self.optimiser.state_dict(), "state": moments})
        self.updates = facts["updates"]
        self.history = [Epoch(**epoch) for epoch in facts["history"]]
        self.witness_auc = facts["witness_auc"]
        self._witness_rows = dict(facts["witness_rows"])
        self._lesion_rows = dict(facts["lesion_rows"])

    def _fit_objective(self) -> Objective:
        return self.task.objective.fit_objective(self.cohort.classes, self._samples(self.training), self.settings)

    @property
    def _near_chance(self) -> float:
        return self.task.objective.near_chance

    def _score(self, logits: Tensor, samples: list[Sample]) -> float | None:
        """Return the headline score of these logits."""
        outputs = self.model.objective.predict(logits).double().numpy()
        return self.task.scoring.headline_score(self.cohort.classes, samples, outputs)

    @property
    def _warmed(self) -> bool:
        """Tell whether the warm-up left only fine-tuning to do. If the first epoch denies it, training is as usual."""
        solved = SOLVED_AMONG_DECOYS if self._saturates else SOLVED
        fitted = not self.history or self.history[0].train_loss < solved * self.chance_loss
        return self.witness_auc is not None and fitted

    @property
    def _held_gain(self) -> float:
        return BRANCH_SHARE * self.settings.branch_gain

    @cached_property
    def _saturates(self) -> bool:
        return bool(self.model.network.pooling_parameters())

    @cached_property
    def _jitter(self) -> Jitter:
        return Jitter(self.bags.stream(self.training), np.random.default_rng([*self.seed, 253]))

    @cached_property
    def _lesion_tiles(self) -> np.ndarray:
        pairs = zip(self.bags.stream(self._lesion_rows), self._lesion_rows.values(), strict=True)
        return np.concatenate([bag.features[rows] for bag, rows in pairs]).astype(np.float32)

    def _warm_up(self) -> None:
        """Train on small bags around the witnesses, if there is evidence for any."""
        samples = self._samples(self.training)
        groups = dict(zip(self.training, self.model.objective.groups(samples), strict=True))
        witnesses = find_witnesses(self.bags, groups, [sample.unit for sample in samples], self.seed, self.model.device)
        if witnesses is None:
            return
        self.witness_auc = witnesses.auc
        self._witness_rows = {index: rows.tolist() for index, rows in witnesses.surroundings.items()}
        self._lesion_rows = {index: witnesses.rows[index].tolist() for index in sorted(witnesses.lesioned)}
        rng = np.random.default_rng([*self.seed, 255])
        for weight, gain in self._gains.items():
            weight.data *= self._held_gain / gain
        self._scale_rate(WARM_UP_RATE)
        for done, others in enumerate(WARM_UP):
            if done == BARE_PASSES and self.model.network.hard_negatives:
                self._add_favoured_tiles()
            rows = witnesses.rows if done < BARE_PASSES else self._witness_rows
            # Where the search missed the lesion, the network would learn to take a normal tile for one.
            order = [index for index in self._order(rng) if index not in witnesses.missed]
            whole = zip(order, self._at_hand.stream(order), strict=True)
            small = (small_bag(bag, rows[index], others, rng) for index, bag in whole)
            self._learn(order, small, rng, thinned=True)

    def _add_favoured_tiles(self) -> None:
        """Make witnesses of the tiles that the network attends to most, before its attention saturates.

        A rare normal tile that it takes for a lesion decides a whole bag, and a sample would seldom hold it.
        """
        for index, bag in zip(self.training, self._at_hand.stream(self.training), strict=True):
            self._witness_rows[index] = sorted({*self._witness_rows[index], *favoured_rows(self.model, bag)})

    def _training_bags(self, order: list[int], rng: np.random.Generator) -> Iterator[Bag]:
        for index, bag in zip(order, self._at_hand.stream(order), strict=True):
            yield self._sampler.for_training(bag, rng, self._witness_rows.get(index, [])) if self._sampler else bag

    def _representatives(self, indices: Sequence[int], in_windows: bool) -> Iterator[Bag]:
        """Yield what stands for these bags: themselves, or samples that are the same every time."""
        rng = np.random.default_rng([*self.seed, 254])
        for bag in self.bags.stream(indices):
            yield replace(self._sampler, in_windows=in_windows).for_validation(bag, rng) if self._sampler else bag

    def _scale_rate(self, share: float) -> None:
        """Set the learning rates. Around witnesses the pooling and every branch are held back, the mixer included.

        Left free, they make some normal slides score as high as those with a lesion.
        """
        for group in self.optimiser.param_groups:
            gain = self._held_gain if group["gain"] and self._warmed else group["gain"]
            if group["pools"] and self._warmed:
                gain = POOLING_RATE
            group["lr"] = share * (self.settings.learning_rate * (gain or 1))

    def _learn(self, order: list[int], bags: Iterator[Bag], rng: np.random.Generator, thinned: bool) -> float:
        """Make one pass over the bags, and return its mean loss. Bags that are `thinned` lose no more tiles."""
        settings = self.settings.model_copy(update={"tile_dropout": 0}) if thinned else self.settings
        if self._warmed and self._saturates:
            bags = (self._jitter(bag, rng) for bag in bags)
            if self._lesion_rows:
                bags = (with_decoys(bag, self._lesion_tiles, rng) for bag in bags)
        losses = []
        self.model.train()
        for samples in self._windows(order):
            window = list(islice(bags, len(samples)))
            seeds = rng.integers(2**62, size=len(samples)).tolist()
            if self.model.objective.learns_from(samples):
                losses.append(accumulate_gradients(self.model, window, samples, seeds, settings))
                self._update(samples)
        return float(torch.stack(losses).mean()) if losses else 0.0

    def _states(self) -> dict[str, dict[str, Tensor]]:
        moments = {str(index): state for index, state in self.optimiser.state_dict()["state"].items()}
        return {part: getattr(self, part).state_dict() for part in ("model", "averaged", "best")} | moments

    def _samples(self, indices: Iterable[int]) -> list[Sample]:
        return [self.cohort.samples[index] for index in indices]

    def _windows(self, order: list[int]) -> list[list[Sample]]:
        windows = np.array_split(order, math.ceil(len(order) / self.window))
        return [self._samples(window) for window in windows]

    def _loss_of_zeros(self, samples: list[Sample]) -> float:
        objective = self.model.objective
        return float(objective.loss(torch.zeros(len(samples), objective.outputs), samples))

    def _chance_loss(self) -> float:
        """Return the training loss of zero logits. It is taken by window, since Cox's grows with the window."""
        windows = self._windows(self._order(np.random.default_rng(self.seed)))
        losses = [self._loss_of_zeros(samples) for samples in windows]
        if self.model.objective.couples_samples:  # A window with no event has no loss.
            losses = [loss for loss in losses if loss]
        return float(np.mean(losses)) if losses else 0.0

    def _can_validate(self) -> bool:
        """Cox's loss is zero for any model, unless some patient has an event while another is still at risk."""
        if not self.validation:
            return False
        return not self.model.objective.couples_samples or self._loss_of_zeros(self._samples(self.validation)) > 0

    def _order(self, rng: np.random.Generator) -> list[int]:
        """Return one epoch's bags: each once, or drawn so that the strata are equally common."""
        if self.settings.balance != "sampling":
            return rng.permutation(self.training).tolist()
        strata = [self.model.objective.stratum(sample) for sample in self._samples(self.training)]
        sizes = Counter(strata)
        chances = [1 / sizes[stratum] / len(sizes) for stratum in strata]
        return rng.choice(self.training, len(strata), p=chances).tolist()

    @torch.no_grad()
    def _update(self, window: list[Sample]) -> None:
        self.updates += 1
        if self.settings.clip_norm:
            # One limit for all steps would cut a rare class's weighted gradients down to a common class's.
            limit = self.settings.clip_norm * fmean(map(self.model.objective.weight, window))
            torch.nn.utils.clip_grad_norm_(self._parameters, limit, foreach=True)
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
        """Return the averaged model's loss and headline score on the validation patients."""
        if not self.can_validate:
            return None, None
        samples = self._samples(self.validation)
        objective = self.model.objective
        if self._sampler and self.witness_auc is None:  # A sample would miss a small lesion.
            bags = self._representatives(self.validation, self._sampler.in_windows)
        else:
            bags = self._at_hand.stream(self.validation)
        logits = validation_logits(self.averaged, bags, self.settings)
        loss = float(objective.loss(logits, samples))
        return loss, self._score(logits, samples) if math.isfinite(loss) else None


def _on_device(bags: Bags, device: torch.device, memory_share: float) -> Bags:
    """Return bags that stay on a GPU, in their stored precision, while they fit in a share of its free memory."""
    free = free_gpu_memory(device)
    if free is None:
        return bags

    def moved(bag: Bag) -> Bag:
        features: Any = features_on(device, bag)
        cells: Any = None if bag.cells is None else torch.as_tensor(bag.cells, device=device)
        return Bag(features, cells)

    return bags.converted(moved, memory_share * free)


def free_gpu_memory(device: torch.device) -> int | None:
    """Return the bytes that new tensors can have, or None for a device with no memory of its own."""
    if device.type != "cuda":
        return None
    # What an earlier fold has freed stays in torch's cache, which the driver counts as used.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
