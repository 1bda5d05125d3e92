"""Time and memory of one training step (forward, backward, Adam) against the number of tiles.

    python benchmarks/training_step.py --sizes 1000 10000 100000

DeltaMIL and Querent are each set against one block of full attention of their own width.
As in training on large bags, networks that take bfloat16 use it where it is native.
Every case runs in a fresh process. Memory is the peak above that process at rest, so it
includes the bag, the network and the optimiser: resident memory on CPU, torch's allocations on CUDA.
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wsi_pipeline.runner.workers.worker import _keep_freed_memory
from wsi_pipeline.stages.aggregate.contract import Network
from wsi_pipeline.stages.aggregate.layers.neighbours import square_side
from wsi_pipeline.stages.aggregate.layers.pooling import AttentionPool, stem
from wsi_pipeline.stages.aggregate.networks import deltamil, querent
from wsi_pipeline.stages.aggregate.networks.registry import build_network
from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS, NetworkSettings
from wsi_pipeline.stages.extract.tuning import has_bfloat16

FEATURES, CLASSES, HEAD_DIM = 1024, 2, 64
YARDSTICKS = {"deltamil": f"full-{deltamil.WIDTH}", "querent": f"full-{querent.WIDTH}"}
WARM_UP_TILES, MOST_REPEATS, ENOUGH_SECONDS = 100, 5, 10.0


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float


class FullAttention(nn.Module):
    """Querent's layout with every tile attending to every other, by torch's fused kernel."""

    takes_bfloat16 = True

    def __init__(self, in_dim: int, width: int) -> None:
        super().__init__()
        settings, self.width = NetworkSettings(), width
        self.stem = stem(in_dim, width, nn.GELU(), settings.dropout)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 512), nn.GELU(), nn.Linear(512, width))
        self.dropout = nn.Dropout(settings.dropout)
        self.norm = nn.LayerNorm(width)
        self.pool = AttentionPool(width)

    def forward(self, features: Tensor, cells: Tensor | None) -> tuple[Tensor, Tensor]:
        tiles = self.stem(features)
        q, k, v = self.qkv(tiles).view(1, len(tiles), 3, -1, HEAD_DIM).permute(2, 0, 3, 1, 4).contiguous()
        tiles = tiles + self.dropout(self.out(F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)))
        tiles = tiles + self.dropout(self.mlp(tiles))
        return self.pool(self.norm(tiles))


def build(model: str) -> Network:
    if model.startswith("full-"):
        return Network(FullAttention, {"width": int(model.removeprefix("full-"))}, FEATURES, CLASSES)
    return build_network(NetworkSettings(aggregator=model), FEATURES, CLASSES)


def make_bag(tiles: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return random features on a square grid that is 80% tissue, in row order as in a feature store."""
    side = square_side(tiles * 5 // 4)
    index = torch.randperm(side * side)[:tiles].sort().values
    return torch.randn(tiles, FEATURES, device=device), torch.stack([index % side, index // side], dim=1).to(device)


def step(network: Network, optimiser: torch.optim.Optimizer, features: Tensor, cells: Tensor) -> tuple[float, float]:
    """Take one step, and return its wall and CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    optimiser.zero_grad()
    with torch.autocast(
        features.device.type, torch.bfloat16, enabled=network.takes_bfloat16 and has_bfloat16(features.device)
    ):
        result = network(features, cells, 0)
    (result.aux_loss - result.logits.log_softmax(0)[0]).backward()
    optimiser.step()
    if features.is_cuda:
        torch.cuda.synchronize(features.device)
    return time.perf_counter() - wall, time.process_time() - cpu


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(model: str, tiles: int, device_name: str) -> Cost:
    """Return the median of up to five steps, after one on a small bag."""
    device = torch.device(device_name)
    _keep_freed_memory()  # as a worker does
    torch.manual_seed(0)
    torch.optim.Adam([nn.Parameter(torch.zeros(1))]).step()  # its lazy imports belong to the resting process
    resting = psutil.Process().memory_info().rss

    network = build(model).to(device).train()
    optimiser = torch.optim.Adam(network.parameters(), lr=1e-4, fused=True)
    step(network, optimiser, *make_bag(WARM_UP_TILES, device))
    bag = make_bag(tiles, device)
    if device.type == "cuda":
        step(network, optimiser, *bag)  # Triton compiles and tunes here
    times: list[tuple[float, float]] = []
    while len(times) < MOST_REPEATS and sum(wall for wall, _ in times) < ENOUGH_SECONDS:
        times.append(step(network, optimiser, *bag))
    used = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_resident_bytes() - resting
    return Cost(statistics.median(t[0] for t in times), statistics.median(t[1] for t in times), used / 1e9)


def row(model: str, tiles: int, costs: dict[str, Cost]) -> str:
    cost, full = costs[model], costs.get(YARDSTICKS.get(model, ""))
    ratio = f"{full.seconds / cost.seconds:.1f}×" if full else ""
    return (
        f"| {model} | {tiles:,} | {cost.seconds:.3f} | {cost.cpu_seconds:.3f} | {cost.seconds / tiles * 1e6:.0f} "
        f"| {cost.gigabytes:.2f} | {ratio} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 10_000, 100_000], help="tiles in a bag")
    parser.add_argument(
        "--models",
        nargs="+",
        choices=[*AGGREGATORS, *YARDSTICKS.values()],
        default=[name for pair in YARDSTICKS.items() for name in pair],
    )
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    print(f"torch {torch.__version__}, device {args.device}, CPU threads: {torch.get_num_threads()}\n")
    print("| Model | Tiles | Step, s | CPU, s | µs a tile | Peak memory, GB | Speed against full attention |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for tiles in args.sizes:
        costs = {}
        for model in args.models:
            with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
                costs[model] = process.submit(measure, model, tiles, args.device).result()
        print("\n".join(row(model, tiles, costs) for model in args.models), flush=True)


if __name__ == "__main__":
    main()
