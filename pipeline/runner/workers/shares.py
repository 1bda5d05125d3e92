"""Sharing out a host's cores, memory and GPUs among the workers on it."""

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from wsi_pipeline.runner.workers.hardware import Limits


@dataclass
class Member:
    """What a worker says of itself. Workers with equal `gpus` see the same GPUs, and `index` tells them apart."""

    id: str
    name: str
    host: str
    threads: int
    cores: Limits
    memory: Limits
    gpus: Hashable
    index: int | None


@dataclass(frozen=True)
class Share:
    """What one worker may use. `index` chooses its GPU."""

    cores: int
    memory: int
    index: int


def share_out(members: Mapping[str, Member], together: int = 1) -> dict[str, Share]:
    """Divide each limit among the workers under it. Workers start `together` at a time, though they join singly."""
    under_cores = Counter((member.host, name) for member in members.values() for name in member.cores)
    under_memory = Counter((member.host, name) for member in members.values() for name in member.memory)

    def least(host: str, limits: Limits, sharers: Counter[tuple[str, Hashable]]) -> int:
        return max(1, min(amount // max(sharers[host, name], together) for name, amount in limits.items()))

    shares = {}
    for address, member in sorted(members.items()):
        if member.index is None:  # A replacement takes the GPU that the dead worker left.
            taken = {
                other.index for other in members.values() if (other.host, other.gpus) == (member.host, member.gpus)
            }
            member.index = next(index for index in itertools.count() if index not in taken)
        cores = min(member.threads, least(member.host, member.cores, under_cores))
        shares[address] = Share(cores, least(member.host, member.memory, under_memory), member.index)
    return shares
