"""Training's shortcuts, packed bags and bfloat16, against one bag at a time in full precision."""

import pytest
import torch

from wsi_pipeline.stages.aggregate.layers.delta_rule import gated_delta_rule

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


def stirred(network):
    for parameter in network.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)  # A weight that starts at zero would hide its path.
    return network.eval()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("aggregator", "options"),
    [
        ("deltamil", {"layers": 2}),
        ("deltamil", {"local": False, "gated": False, "delta": False, "zscore": True}),
        ("querent", {"top_k": 2}),
        ("abmil", {}),
        ("max", {}),
        ("mean", {}),
    ],
)
def test_packed_bags_give_what_each_gives_alone(aggregator, options, device, build, scatter, assert_same):
    network, sizes = stirred(build(aggregator, **options)).double().to(device), [1, 40, 2, 17, 1, 9]
    features = torch.randn(sum(sizes), 8, dtype=torch.float64, device=device)
    cells = [None if index == 3 else scatter(size).to(device) for index, size in enumerate(sizes)]
    alone = torch.stack([network(*bag).logits for bag in zip(features.split(sizes), cells, strict=True)])
    assert network.packs
    tolerance = 1e-9 if device == "cpu" else 2e-2  # There a lone bag may take the bfloat16 kernel.
    assert_same(network.forward_many(features, sizes, cells).logits, alone, list(network.parameters()), tolerance)


def test_a_packs_extra_loss_is_the_mean_over_all_its_bags(build):
    network, sizes = build("querent", top_k=1, dropout=0), [40, 3, 50]
    features = torch.randn(sum(sizes), 8)
    alone = torch.stack([network(bag).aux_loss for bag in features.split(sizes)])
    assert (alone > 0).tolist() == [True, False, True]
    torch.testing.assert_close(network.forward_many(features, sizes, [None] * 3).aux_loss, alone.mean())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("aggregator", ["deltamil", "querent", "abmil", "max"])
@pytest.mark.parametrize("sizes", [[200], [128, 40, 128]])
def test_bfloat16_keeps_the_direction_of_every_gradient(aggregator, sizes, device, build, scatter):
    network, found = stirred(build(aggregator)).to(device), []
    features = torch.randn(sum(sizes), 8, device=device)
    cells = [scatter(size).to(device) for size in sizes]
    weights = [each for name, each in network.named_parameters() if each.ndim > 1 and "scorer" not in name]
    for enabled in (False, True):
        with torch.autocast(device, torch.bfloat16, enabled=enabled):
            output = network(features, *cells) if len(sizes) == 1 else network.forward_many(features, sizes, cells)
        logits = output.logits
        found.append([logits, *torch.autograd.grad(logits[..., 0].sum(), weights)])
    assert network.takes_bfloat16 and logits.dtype == torch.float32 and not torch.equal(found[0][0], logits)
    for exact, rounded in zip(*found, strict=True):
        assert torch.cosine_similarity(exact.flatten(), rounded.flatten(), 0) > 0.98


@torch.no_grad()
def test_deltamil_can_be_mapped_over_single_tiles(build):
    network, tiles, cell = build("deltamil").eval(), torch.randn(5, 1, 8), torch.zeros(1, 2, dtype=torch.long)
    mapped = torch.vmap(lambda tile: network(tile, cell).logits)(tiles)
    torch.testing.assert_close(mapped, torch.stack([network(tile, cell).logits for tile in tiles]))


def test_the_rule_takes_float32_keys_with_bfloat16_values_as_autocast_on_cuda_gives_them():
    q, k = torch.nn.functional.normalize(torch.randn(2, 150, 2, 8), dim=-1)
    v, (g, beta) = torch.randn(150, 2, 4), torch.rand(2, 150, 2)
    rounded, exact = (gated_delta_rule(q, k, values, -0.01 * g, beta, scale=1) for values in (v.bfloat16(), v))
    assert rounded.dtype == torch.bfloat16 and (rounded - exact).norm() < 0.02 * exact.norm()
