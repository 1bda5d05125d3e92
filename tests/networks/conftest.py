import pytest
import torch

from wsi_pipeline.stages.aggregate.networks.registry import build_network
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def build():
    def build(aggregator, in_dim=8, outputs=3, **settings):
        return build_network(NetworkSettings(aggregator=aggregator, **settings), in_dim, outputs)

    return build


@pytest.fixture
def scatter():
    """Draw distinct cells of a square that is about half tissue, in no order."""

    def scatter(tiles):
        side = int((2 * tiles) ** 0.5) + 1
        index = torch.randperm(side * side)[:tiles]
        return torch.stack([index % side, index // side], dim=1)

    return scatter


@pytest.fixture
def assert_same():
    """Check two results, and their gradients with respect to `inputs`, relative to max(1, largest value)."""

    def assert_same(got, expected, inputs, tolerance=1e-10):
        upstream = torch.randn_like(expected)
        results = [
            [out, *torch.autograd.grad(out, list(inputs), upstream, retain_graph=True, materialize_grads=True)]
            for out in (got, expected)
        ]
        for ours, theirs in zip(*results, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * max(1, theirs.abs().max().item()))

    return assert_same
