"""Witnesses: the few tiles of each training bag that may explain its label.

Attention over thousands of tiles gets almost no gradient until it happens on a small lesion, and memorises the bags
first. Shown small bags that hold the witnesses, it finds the lesion at once. A detector counts only if it also tells
apart training patients that its search never saw.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.bags import Bag, Bags
from wsi_pipeline.stages.aggregate.training.detectors import bag_score, find_detector, refine

FEWEST, MOST = 16, 64  # patients of one side in a search
HELD_OUT = 4  # one in this many of them checks the detector
LEAST_AUC, LARGEST_P = 0.75, 0.02
SEARCHED_TILES, FITTED_TILES, AXES = 600_000, 8192, 256
WITNESSES = 4  # of a bag, for each detector


@dataclass(frozen=True)
class Witnesses:
    """Each training bag's rows, and the best detector's AUC on the patients that checked it."""

    rows: Mapping[int, np.ndarray]
    auc: float


_found: WeakKeyDictionary[Bags, dict[object, Witnesses | None]] = WeakKeyDictionary()


def find_witnesses(
    bags: Bags, groups: Mapping[int, int | None], patients: Sequence[str], seed: Sequence[int], device: torch.device
) -> Witnesses | None:
    """Search the bags that `groups` sorts by outcome. All aggregators that train on these `bags` share the result."""
    known, key = _found.setdefault(bags, {}), (tuple(groups.items()), tuple(patients), tuple(seed), device)
    if key not in known:
        known[key] = _search(bags, groups, patients, np.random.default_rng(seed), device)
    return known[key]


def small_bag(bag: Bag, witnesses: np.ndarray, others: int, rng: np.random.Generator) -> Bag:
    tiles = len(bag.features)
    return bag.take(np.union1d(witnesses, rng.choice(tiles, min(others, tiles), replace=False)))


class _Whitener:
    """Maps tiles to unit vectors in which the common differences between tissues no longer drown the rare ones."""

    def __init__(self, sample: Tensor) -> None:
        mean, variance = sample.mean(0), sample.var(0)
        gain = (variance + 1e-2 * variance.mean() + 1e-12).rsqrt()
        scaled = (sample - mean) * gain
        variances, axes = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
        self.matrix = gain[:, None] * axes[:, -AXES:] * (variances[-AXES:] + 1).rsqrt()
        self.offset = mean @ self.matrix

    def __call__(self, bag: Bag) -> Tensor:
        features = torch.as_tensor(bag.features, device=self.matrix.device).float()
        return F.normalize(features @ self.matrix - self.offset, dim=1)


def _search(
    bags: Bags,
    groups: Mapping[int, int | None],
    patients: Sequence[str],
    rng: np.random.Generator,
    device: torch.device,
) -> Witnesses | None:
    def thinned(indices: Sequence[int], tiles: int) -> Iterator[Bag]:
        return (small_bag(bag, np.empty(0, int), tiles, rng) for bag in bags.stream(indices))

    if not (contrasts := _contrasts(groups, patients, rng)):
        return None
    sampled = list(chain(*contrasts[0]))
    sample = [torch.as_tensor(bag.features, device=device) for bag in thinned(sampled, FITTED_TILES // len(sampled))]
    whiten, generator = _Whitener(torch.cat(sample).float()), torch.Generator().manual_seed(int(rng.integers(2**62)))
    found = []
    for sides in contrasts:
        one, other = (list(map(whiten, thinned(side, SEARCHED_TILES // sum(map(len, sides))))) for side in sides)
        for holding, lacking in ((one, other), (other, one)):
            found += _checked_detector(holding, lacking, LARGEST_P / len(contrasts), generator)
    if not found:
        return None
    detectors, rows = torch.stack([detector for detector, _ in found]), {}
    for index, bag in zip(groups, bags.stream(groups), strict=True):
        rows[index] = (detectors @ whiten(bag).T).topk(min(WITNESSES, len(bag.features))).indices.unique().cpu().numpy()
    return Witnesses(rows, max(auc for _, auc in found))


def _contrasts(
    groups: Mapping[int, int | None], patients: Sequence[str], rng: np.random.Generator
) -> list[tuple[list[int], list[int]]]:
    """Set each group against the rest. A patient gives one bag, so none is both searched and held out."""
    pairs = list(zip(patients, groups, strict=True))
    shuffled = (pairs[position] for position in rng.permutation(len(pairs)))
    chosen = {patient: index for patient, index in shuffled if groups[index] is not None}.values()
    kinds, contrasts = sorted({groups[index] or 0 for index in chosen}), []
    for kind in kinds[:1] if len(kinds) == 2 else kinds:
        own, rest = ([index for index in chosen if (groups[index] == kind) == side][:MOST] for side in (True, False))
        if min(len(own), len(rest)) >= FEWEST:
            contrasts.append((own, rest))
    return contrasts


def _checked_detector(
    holding: list[Tensor], lacking: list[Tensor], largest_p: float, generator: torch.Generator
) -> list[tuple[Tensor, float]]:
    """Return the detector and its held-out AUC, or nothing. A signal that the bags' means show better needs no help."""
    from scipy.stats import mannwhitneyu

    held = [side[: len(side) // HELD_OUT] for side in (holding, lacking)]
    detector = find_detector(holding[len(held[0]) :], lacking[len(held[1]) :], generator)
    peaks = mannwhitneyu(*([bag_score(bag, detector) for bag in side] for side in held), alternative="greater")
    means = mannwhitneyu(*([float(bag.mean(0) @ detector) for bag in side] for side in held))
    auc = float(peaks.statistic / len(held[0]) / len(held[1]))
    if auc < LEAST_AUC or peaks.pvalue > largest_p or peaks.statistic < means.statistic:
        return []
    return [(refine(detector[None], holding, lacking), auc)]
