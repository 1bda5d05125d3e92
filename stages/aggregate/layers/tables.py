"""A cache for index tables and masks that depend only on a bag's size."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

import torch

Table = TypeVar("Table")

LARGEST_CACHED = 256


def cached_when_small(build: Callable[..., Table]) -> Callable[..., Table]:
    """Cache `build(size, *rest)` for small sizes, where building costs as much as using. Never write to the result."""

    @lru_cache(maxsize=2 * LARGEST_CACHED)
    def cached(size: int, *rest: Any) -> Table:
        # A table first made during inference must still be usable in training.
        with torch.inference_mode(False):
            return build(size, *rest)

    @wraps(build)
    def lookup(size: int, *rest: Any) -> Table:
        return cached(size, *rest) if size <= LARGEST_CACHED else build(size, *rest)

    return lookup
