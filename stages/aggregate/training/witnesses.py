"""Witnesses: the few tiles of each training bag that may explain its label.

Attention over thousands of tiles gets almost no gradient until it happens on a small lesion, and memorises the bags
first. Shown small bags that hold the witnesses, it finds the lesion at once. A detector counts only if it also tells
apart training patients that its search never saw.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from statistics import fmean
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.bags import Bag, Bags
from wsi_pipeline.stages.aggregate.model import Model, features_on
from wsi_pipeline.stages.aggregate.training.detectors import bag_score, find_detector, refine

FEWEST = 16  # patients of one side in a search
MOST = 64
HELD_OUT = 4  # one in this many of them checks the detector
LEAST_AUC = 0.75  # that a detector must reach on them
LARGEST_P = 0.02
NEAR_MISS_P = 0.15
ATTEMPTS = 2
SEARCHED_TILES = 600_000
FITTED_TILES = 8192  # that the whitening is fitted on
AXES = 256  # that it keeps
WITNESSES = 4  # of a bag, for each detector
MISSED_QUANTILE = 0.75  # of the scores of bags without the lesion


@dataclass(frozen=True)
class Witnesses:
    """What a search found.

    Attributes:
        rows: Each training bag's witnesses.
        surroundings: The same with their neighbours.
        auc: The best detector's, on the patients that checked it.
        lesioned: The bags whose witnesses stand out, and so are most likely the lesion.
        missed: The bags that should hold a lesion, and whose witnesses look like those of bags that do not.
    """

    rows: Mapping[int, np.ndarray]
    surroundings: Mapping[int, np.ndarray]
    auc: float
    lesioned: frozenset[int]
    missed: frozenset[int]


class _Detector(NamedTuple):
    """A direction among whitened tiles, and its AUC on the patients that checked it."""

    direction: Tensor
    auc: float


_found: WeakKeyDictionary[Bags, dict[object, Witnesses | None]] = WeakKeyDictionary()


def find_witnesses(
    bags: Bags, groups: Mapping[int, int | None], patients: Sequence[str], seed: Sequence[int], device: torch.device
) -> Witnesses | None:
    """Search the bags that `groups` sorts by outcome. All aggregators that train on these `bags` share the result."""
    known = _found.setdefault(bags, {})
    key = (tuple(groups.items()), tuple(patients), tuple(seed), device)
    if key not in known:
        known[key] = _search(bags, groups, patients, np.random.default_rng(seed), device)
    return known[key]


@torch.no_grad()
def favoured_rows(model: Model, bag: Bag) -> list[int]:
    """Return the tiles of a whole bag that get the most attention."""
    attention = model.eval()(bag).attention
    return attention.topk(min(WITNESSES, len(attention))).indices.tolist()


def small_bag(bag: Bag, witnesses: np.ndarray | list[int], others: int, rng: np.random.Generator) -> Bag:
    """Return the bag's witnesses among so many random tiles."""
    tiles = len(bag.features)
    return bag.take(np.union1d(witnesses, rng.choice(tiles, min(others, tiles), replace=False)))


class _Whitener:
    """Maps tiles to unit vectors in which the common differences between tissues no longer drown the rare ones."""

    def __init__(self, sample: Tensor) -> None:
        mean = sample.mean(0)
        variance = sample.var(0)
        gain = (variance + 1e-2 * variance.mean() + 1e-12).rsqrt()
        scaled = (sample - mean) * gain
        covariance = (scaled.T @ scaled / len(scaled)).cpu()  # Not every device has eigh.
        variances, axes = (part.to(sample.device) for part in torch.linalg.eigh(covariance))
        self.matrix = gain[:, None] * axes[:, -AXES:] * (variances[-AXES:] + 1).rsqrt()
        self.offset = mean @ self.matrix

    def __call__(self, bag: Bag) -> Tensor:
        features = features_on(self.matrix.device, bag).float()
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

    contrasts = _contrasts(groups, patients, rng)
    if not contrasts:
        return None
    sampled = list(chain(*contrasts[0]))
    sample = [features_on(device, bag) for bag in thinned(sampled, FITTED_TILES // len(sampled))]
    whiten = _Whitener(torch.cat(sample).float())

    def whitened(indices: Sequence[int], tiles: int) -> list[Tensor]:
        # One block for all: apart, they would fragment the heap and take twice the memory.
        block = whiten.matrix.new_empty(len(indices), tiles, whiten.matrix.shape[1])
        pairs = zip(block, thinned(indices, tiles), strict=True)
        return [rows[: len(bag.features)].copy_(whiten(bag)) for rows, bag in pairs]

    generator = torch.Generator().manual_seed(int(rng.integers(2**62)))
    found = []
    holders = []  # for each detector, whether each of `groups` is on the side that holds its tiles
    for own, rest in contrasts:
        tiles = SEARCHED_TILES // (len(own) + len(rest))
        one = whitened(own, tiles)
        other = whitened(rest, tiles)
        is_own = np.array([group == groups[own[0]] for group in groups.values()])
        for holding, lacking, holds in ((one, other, is_own), (other, one, ~is_own)):
            detector = _checked_detector(holding, lacking, LARGEST_P / len(contrasts), generator)
            if detector:
                found.append(detector)
                holders.append(holds)
    if not found:
        return None
    directions = torch.stack([detector.direction for detector in found])
    rows = {}
    surroundings = {}
    peaks = []
    for index, bag in zip(groups, bags.stream(groups), strict=True):
        best = (directions @ whiten(bag).T).topk(min(WITNESSES, len(bag.features)))
        rows[index] = best.indices.unique().cpu().numpy()
        surroundings[index] = _with_neighbours(bag, rows[index])
        peaks.append(best.values[:, 0].cpu().numpy())
    lesioned, missed = _sort_holders(groups, np.stack(peaks, 1), np.stack(holders))
    return Witnesses(rows, surroundings, max(detector.auc for detector in found), lesioned, missed)


def _with_neighbours(bag: Bag, rows: np.ndarray) -> np.ndarray:
    """Add the tiles that touch these. A detector often finds only one or two tiles of a lesion."""
    if bag.cells is None:
        return rows
    return np.flatnonzero((np.abs(bag.cells[:, None] - bag.cells[rows]).max(2) <= 1).any(1))


def _sort_holders(
    groups: Mapping[int, int | None], peaks: np.ndarray, holders: np.ndarray
) -> tuple[frozenset[int], frozenset[int]]:
    """Return the bags in which a detector of their side stands out, and those in which none does.

    Both arrays are [detectors, bags].
    """
    grouped = np.array([group is not None for group in groups.values()])
    usual = [
        np.quantile(scores[grouped & ~holds], MISSED_QUANTILE) for scores, holds in zip(peaks, holders, strict=True)
    ]
    stands_out = (holders & (peaks > np.array(usual)[:, None])).any(0)
    holding = grouped & holders.any(0)
    return frozenset(compress(groups, holding & stands_out)), frozenset(compress(groups, holding & ~stands_out))


def _contrasts(
    groups: Mapping[int, int | None], patients: Sequence[str], rng: np.random.Generator
) -> list[tuple[list[int], list[int]]]:
    """Set each group's bags against the rest. A patient gives one bag, so none is both searched and held out."""
    pairs = list(zip(patients, groups, strict=True))
    shuffled = (pairs[position] for position in rng.permutation(len(pairs)))
    chosen = {patient: index for patient, index in shuffled if groups[index] is not None}.values()
    kinds = sorted({groups[index] or 0 for index in chosen})
    if len(kinds) == 2:  # The second contrast would be the first one's mirror.
        kinds = kinds[:1]
    contrasts = []
    for kind in kinds:
        own = [index for index in chosen if groups[index] == kind][:MOST]
        rest = [index for index in chosen if groups[index] != kind][:MOST]
        if min(len(own), len(rest)) >= FEWEST:
            contrasts.append((own, rest))
    return contrasts


def _checked_detector(
    holding: list[Tensor], lacking: list[Tensor], largest_p: float, generator: torch.Generator
) -> _Detector | None:
    """Return a detector if it tells held-out bags apart. A signal that the bags' means show better needs no help.

    A few held-out bags can miss a true detector by luck, so a near miss is tried again with others held out.
    """
    from scipy.stats import combine_pvalues, mannwhitneyu

    p_values = []
    peak_aucs = []
    mean_aucs = []
    for attempt in range(ATTEMPTS):
        held_holding, searched_holding = _hold_out(holding, attempt)
        held_lacking, searched_lacking = _hold_out(lacking, attempt)
        direction = find_detector(searched_holding, searched_lacking, generator)
        peaks = mannwhitneyu(
            [bag_score(bag, direction) for bag in held_holding],
            [bag_score(bag, direction) for bag in held_lacking],
            alternative="greater",
        )
        means = mannwhitneyu(
            [float(bag.mean(0) @ direction) for bag in held_holding],
            [float(bag.mean(0) @ direction) for bag in held_lacking],
        )
        pairs = len(held_holding) * len(held_lacking)
        p_values.append(peaks.pvalue)
        peak_aucs.append(peaks.statistic / pairs)
        mean_aucs.append(means.statistic / pairs)
        p = combine_pvalues(p_values, method="stouffer").pvalue
        auc = fmean(peak_aucs)
        if p > NEAR_MISS_P or auc < fmean(mean_aucs):
            return None
        if p <= largest_p / len(p_values):
            return _Detector(refine(direction[None], holding, lacking), auc) if auc >= LEAST_AUC else None
    return None


def _hold_out(bags: list[Tensor], attempt: int) -> tuple[list[Tensor], list[Tensor]]:
    """Return the bags that check this attempt, and the rest."""
    count = len(bags) // HELD_OUT
    start = attempt * count
    return bags[start : start + count], bags[:start] + bags[start + count :]
