"""Finding a kind of tile that the bags of one side hold and those of the other lack, however rare it is.

Tiles are unit vectors, and a detector is a direction among them. A bag's score is that of its best tile.

1. Thousands of single tiles are tried as detectors. One from the lesion half separates the sides.
2. The best are refined: each moves to the mean of the tiles that it picks on its side, away from those that it picks on
   the other. A bag always picks by what the other bags gave, or any start would confirm itself.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

CANDIDATES = 4096  # tiles that are tried for a side
CHUNK = 512  # of them at one time
ROUNDS = ((8, 1024), (16, 256), (None, 24))  # bags of each side that candidates meet, and how many go on
REFINEMENTS = 6
RIVAL_WEIGHT = 0.5  # how far a detector moves away from the other side's tiles


def find_detector(holding: Sequence[Tensor], lacking: Sequence[Tensor], generator: torch.Generator) -> Tensor:
    """Return the direction [D] that best tells the bags `holding` from those `lacking`, each [N,D]."""
    from_a_bag = math.ceil(CANDIDATES / len(holding))
    draws = [torch.randperm(len(bag), generator=generator)[:from_a_bag] for bag in holding]
    candidates = torch.cat([bag[rows] for bag, rows in zip(holding, draws, strict=True)])
    source = torch.repeat_interleave(torch.tensor(list(map(len, draws)))).to(candidates.device)
    # Scores [bags, candidates] of the bags met so far, on the side that holds the tiles and on the other.
    ours = candidates.new_empty(0, len(candidates))
    theirs = candidates.new_empty(0, len(candidates))
    for met, kept in ROUNDS:
        ours = torch.cat([ours, *(_best_match(bag, candidates) for bag in holding[len(ours) : met])])
        theirs = torch.cat([theirs, *(_best_match(bag, candidates) for bag in lacking[len(theirs) : met])])
        own = torch.arange(len(ours), device=ours.device)[:, None] == source  # A tile matches its own slide anyway.
        others = (ours * ~own).sum(0) / (~own).sum(0)
        best = _separation(torch.where(own, others, ours), theirs).argsort(descending=True, stable=True)[:kept]
        candidates = candidates[best]
        source = source[best]
        ours = ours[:, best]
        theirs = theirs[:, best]
    return refine(candidates, holding, lacking)


def refine(starts: Tensor, holding: Sequence[Tensor], lacking: Sequence[Tensor]) -> Tensor:
    """Refine each of `starts` [S,D], and return the best."""
    bags = [*holding, *lacking]
    count = len(holding)
    directions = starts.expand(len(bags), -1, -1)
    for _ in range(REFINEMENTS):
        picked = [_pick(bag, own) for bag, own in zip(bags, directions, strict=True)]
        scores = torch.stack([score for score, _ in picked])
        picks = torch.stack([tile for _, tile in picked])
        # Picks that stand out from the other side's are more likely to be the real thing.
        trust = ((scores[:count] - scores[count:].mean(0)) / (scores[count:].std(0) + 1e-6) - 1).sigmoid() + 1e-6
        weights = torch.cat([trust / trust.sum(0), torch.full_like(scores[count:], -RIVAL_WEIGHT / len(lacking))])
        shares = weights[..., None] * picks
        directions = torch.nn.functional.normalize(shares.sum(0) - shares, dim=-1)
    return shares.sum(0)[_separation(scores[:count], scores[count:]).argmax()]


def bag_score(bag: Tensor, detector: Tensor) -> float:
    """Return the score of the bag's best tile."""
    return float(_pick(bag, detector[None])[0])


def _pick(bag: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each direction, the score [S] of the bag's best tile, and that tile [S,D]."""
    scores, rows = (directions @ bag.T).max(1)
    return scores, bag[rows]


def _best_match(bag: Tensor, candidates: Tensor) -> Tensor:
    return torch.cat([(chunk @ bag.T).amax(1) for chunk in candidates.split(CHUNK)])[None]


def _separation(ours: Tensor, theirs: Tensor) -> Tensor:
    """Compare two sides' scores [bags,S], in units of their spread."""
    return (ours.mean(0) - theirs.mean(0)) / (ours.var(0) + theirs.var(0) + 1e-4).sqrt()
