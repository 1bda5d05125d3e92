"""Train the ink network on the development half of the pen slides, or fine-tune its weights.

python benchmarks/train_ink.py DATA_FOLDER first.safetensors
python benchmarks/train_ink.py DATA_FOLDER ink.safetensors --start first.safetensors --pictures 10000 --steps 2500

The shipped weights had both steps, the first without translucent, dry or wiped strokes among its pictures.
Other weights give other outlines, so raise `FINDER_VERSION` with them.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import safetensors.numpy
import torch
from paint_ink import GLASS, SIDE, Painter, Source
from pen_slides import halves, load_pen_slide
from torch import nn
from torch.nn import functional

from wsi_pipeline.stages.segment.ink_network import describe, u_net

# Each layer's inputs, outputs and side.
LAYERS = {
    "first": (7, 16, 3),
    "down0": (16, 32, 3),
    **dict.fromkeys(("across0", "down1", "across1", "down2", "across2", "bottom", "up2"), (32, 32, 3)),
    "up1": (32, 32, 1),
    "narrow": (32, 16, 1),
    "mix": (16, 16, 1),
}
BATCH = 12
TRAINING_RATE = 0.02
FINE_TUNING_RATE = 0.002
# Losing tissue is worse than keeping ink.
COST_OF_LOST_TISSUE = 1.5


class InkNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleDict({"last": nn.Conv2d(16, 1, 1)})
        for name, (inputs, outputs, side) in LAYERS.items():
            convolution = nn.Conv2d(inputs, outputs, side, 2 if name.startswith("down") else 1, side // 2, bias=False)
            self.layers[name] = nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    def forward(self, described: torch.Tensor) -> torch.Tensor:
        return u_net(described, lambda name, values: self.layers[name](values), nn.Upsample(scale_factor=2))

    def fold(self) -> dict[str, nn.Conv2d]:
        """Fold each batch norm into its convolution, and return the convolutions."""
        self.eval()
        for name in LAYERS:
            layer = self.layers[name]
            if isinstance(layer[1], nn.BatchNorm2d):
                self.layers[name] = nn.Sequential(nn.utils.fuse_conv_bn_eval(layer[0], layer[1]), layer[2])
        return {name: layer if name == "last" else layer[0] for name, layer in self.layers.items()}

    def load(self, arrays: dict[str, np.ndarray]) -> None:
        """Take on weights that `arrays` gave."""
        for name, convolution in self.fold().items():
            convolution.weight.data = torch.tensor(arrays[f"{name}.kernel"]).float().permute(3, 2, 0, 1).contiguous()
            convolution.bias.data = torch.tensor(arrays[f"{name}.bias"]).float()

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the weights as `ink_network` reads them."""
        arrays = {}
        for name, convolution in self.fold().items():
            arrays[f"{name}.kernel"] = convolution.weight.permute(2, 3, 1, 0)
            arrays[f"{name}.bias"] = convolution.bias
        return {name: values.detach().half().contiguous().numpy() for name, values in arrays.items()}


def examples(painter: Painter, count: int) -> torch.Tensor:
    """Return [count, 8, H, W]: the network's input, then the truth."""
    pool = np.empty((count, SIDE // 2, SIDE // 2, 8), np.float16)
    for example in pool:
        pixels, truth = painter.paint()
        example[:] = np.dstack([describe(pixels, (GLASS,) * 3), truth[::2, ::2]])
    return torch.from_numpy(pool).permute(0, 3, 1, 2)


@torch.no_grad()
def orthogonal_step(kernel: torch.Tensor, momentum: torch.Tensor, rate: float) -> None:
    """Move a kernel equally far in every direction of its gradient, as Muon does. It learns faster than Adam."""
    momentum.lerp_(kernel.grad, 0.1)
    left, _, right = torch.linalg.svd(kernel.grad.lerp(momentum, 0.9).flatten(1), full_matrices=False)
    kernel.mul_(1 - 0.03 * rate).sub_((left @ right).view(kernel.shape), alpha=rate)


def train(network: InkNetwork, pool: torch.Tensor, steps: int, peak_rate: float) -> None:
    network.train().requires_grad_().to(memory_format=torch.channels_last)
    momenta = {network.layers[name][0].weight: torch.zeros_like(network.layers[name][0].weight) for name in LAYERS}
    adam = torch.optim.Adam([weights for weights in network.parameters() if weights not in momenta], fused=True)
    losses = []
    for step in range(steps):
        rate = peak_rate * min((step + 1) / 50, 1 - step / steps)
        batch = pool[torch.randint(len(pool), (BATCH,))].rot90(step % 4, (2, 3)).float()
        if step // 4 % 2:
            batch = batch.flip(3)
        odds = network(batch[:, :-1].contiguous(memory_format=torch.channels_last))
        truth = batch[:, -1:]
        weight = (truth == 1) + COST_OF_LOST_TISSUE * (truth == 0)
        loss = functional.binary_cross_entropy_with_logits(odds, truth.clamp(min=0), weight)
        network.zero_grad()
        loss.backward()
        adam.param_groups[0]["lr"] = rate / 2
        adam.step()
        for kernel, momentum in momenta.items():
            orthogonal_step(kernel, momentum, rate)
        losses.append(loss.item())
        if len(losses) % 250 == 0:
            print(f"step {len(losses)}: loss {np.mean(losses[-250:]):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds pen/")
    parser.add_argument("weights", type=Path, help="the file to write")
    parser.add_argument("--start", type=Path, help="weights to fine-tune")
    parser.add_argument("--pictures", type=int, default=18_000)
    parser.add_argument("--steps", type=int, default=6500)
    given = parser.parse_args()
    torch.manual_seed(0)
    cv2.setNumThreads(1)
    sources = [Source.of(load_pen_slide(given.data, name)) for name in halves(given.data)["development"]]
    network = InkNetwork()
    if given.start:
        network.load(safetensors.numpy.load_file(given.start))
    pool = examples(Painter(sources, np.random.default_rng(0)), given.pictures)
    train(network, pool, given.steps, FINE_TUNING_RATE if given.start else TRAINING_RATE)
    credit = {
        "trained_on": "32 thumbnails and masks of github.com/MSKCC-Computational-Pathology/PenAnnotationExtractor",
        "licence_of_the_data": (given.data / "pen/LICENSE").read_text(),
    }
    safetensors.numpy.save_file(network.arrays(), given.weights, credit)


if __name__ == "__main__":
    main()
