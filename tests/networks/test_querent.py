import pytest
import torch

from wsi_pipeline.stages.aggregate.layers import region_attention
from wsi_pipeline.stages.aggregate.layers.neighbours import hilbert_order
from wsi_pipeline.stages.aggregate.networks import querent
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings


def layer(**settings):
    chosen = NetworkSettings(**settings)
    return querent.SparseAttention(chosen.selection, chosen.metadata, chosen.top_k).double().eval()


def draw(tiles):
    return torch.randn(tiles, 256, dtype=torch.float64, requires_grad=True)


def dense(attention, tiles, chosen=None):
    """Return the layer's output and its attention weights, from all pairs of tiles."""
    q, k, v = attention.qkv(tiles).view(len(tiles), 3, 4, 64).permute(1, 2, 0, 3)
    logits = q @ k.mT / 8
    if chosen is not None:
        logits = logits.masked_fill((chosen[..., None] != torch.arange(len(tiles)) // 16).all(1), -torch.inf)
    weights = logits.softmax(2)
    return attention.out((weights @ v).transpose(0, 1).flatten(1)), weights


@pytest.mark.parametrize("selection", ["query", "fixed", "random"])
@pytest.mark.parametrize("count", [1, 15, 16, 17, 65])
def test_all_regions_equal_full_attention(selection, count, assert_same):
    attention, tiles = layer(selection=selection), draw(count)
    assert_same(attention(tiles)[0], dense(attention, tiles)[0], [tiles, *attention.parameters()])


@pytest.mark.parametrize("count", [1, 15, 16, 17, 65])
def test_the_packed_path_over_all_regions_equals_full_attention(count, assert_same, monkeypatch):
    monkeypatch.setattr(region_attention, "LARGEST_DENSE", 0)
    q, k, v = qkv = torch.randn(3, 2, count, 4, dtype=torch.float64, requires_grad=True)
    chosen = torch.rand(count, -(-count // 16)).argsort(1)
    assert_same(region_attention.region_attention(q, k, v, chosen), (q @ k.mT / 2).softmax(2) @ v, [qkv])


@pytest.mark.parametrize("selection", ["query", "fixed", "random"])
@pytest.mark.parametrize(("count", "largest_dense", "block"), [(131, 512, 16), (131, 0, 16), (96, 0, 5)])
def test_few_regions_equal_masked_attention(selection, count, largest_dense, block, assert_same, monkeypatch):
    attention, tiles = layer(selection=selection), draw(count)
    chosen = attention.choose(tiles)
    assert chosen.shape == (count, 5) and chosen.sort(1).values.diff(dim=1).min() > 0
    monkeypatch.setattr(region_attention, "LARGEST_DENSE", largest_dense)
    monkeypatch.setattr(region_attention, "BLOCK", block)
    monkeypatch.setattr(querent, "QUERY_CHUNK", 7)
    assert_same(attention(tiles)[0], dense(attention, tiles, chosen)[0], [tiles, *attention.parameters()])


@pytest.mark.parametrize("metadata", ["minmax", "max"])
def test_the_best_scoring_regions_are_chosen(metadata):
    attention, tiles = layer(metadata=metadata), draw(131)
    scorer, regions = attention.scorer, tiles.split(16)
    scores = (scorer.query(tiles) @ scorer.maximum(torch.stack([r.amax(0) for r in regions])).T).abs()
    if metadata == "minmax":
        scores = scores.maximum(
            (scorer.query(tiles) @ scorer.minimum(torch.stack([r.amin(0) for r in regions])).T).abs()
        )
    torch.testing.assert_close(scorer(tiles, scorer.summarise(tiles)), scores / 8)
    assert torch.equal(attention.choose(tiles), scores.topk(5).indices)


def test_fixed_regions_are_spread_evenly_and_random_ones_uniformly():
    tiles = draw(1600)
    assert layer(selection="fixed").choose(tiles).unique(dim=0).tolist() == [[10, 30, 50, 70, 90]]
    random = layer(selection="random").train()
    counts = random.choose(tiles).flatten().bincount(minlength=100)
    assert counts.min() > 45 and counts.max() < 115  # 80 ± 9
    assert not torch.equal(random.choose(tiles), random.choose(tiles))


def test_regions_are_compact():
    cells = torch.cartesian_prod(torch.arange(16), torch.arange(16))[torch.randperm(256)] - 5
    path = cells[hilbert_order(cells)]
    assert (path.diff(dim=0).abs().sum(1) == 1).all()
    assert (path.view(16, 16, 2).amax(1) - path.view(16, 16, 2).amin(1) == 3).all()


def test_the_scorer_learns_only_from_its_own_loss(build):
    network = build("querent")
    result = network(torch.randn(100, 8))
    names, parameters = zip(*network.named_parameters(), strict=True)
    for loss, reaches_scorer in ((result.logits.sum(), False), (result.aux_loss, True)):
        grads = torch.autograd.grad(loss, parameters, allow_unused=True)
        assert [grad is not None for grad in grads] == [("scorer" in name) == reaches_scorer for name in names]


def test_distillation_raises_the_attention_mass_captured():
    attention = layer().float().train()
    with torch.no_grad():
        attention.qkv.weight *= 3  # attention that is far from uniform
    centres = torch.randn(20, 256)

    def bag():
        return centres[torch.randperm(20)].repeat_interleave(16, 0) + 0.3 * torch.randn(320, 256)

    @torch.no_grad()
    def captured(tiles):
        mass = dense(attention, tiles)[1].mean(0).view(320, 20, 16).sum(2)
        return mass.gather(1, attention.choose(tiles)).sum(1).mean()

    held_out, optimiser = bag(), torch.optim.Adam(attention.scorer.parameters(), lr=3e-3)
    before = captured(held_out)
    for _ in range(25):
        optimiser.zero_grad()
        attention(bag())[1].backward()
        optimiser.step()
    assert captured(held_out) > before + 0.2
