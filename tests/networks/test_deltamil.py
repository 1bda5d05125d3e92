from itertools import product

import pytest
import torch
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.layers import local_conv
from wsi_pipeline.stages.aggregate.layers.delta_rule import gated_delta_rule
from wsi_pipeline.stages.aggregate.layers.neighbours import neighbour_table, raster_order
from wsi_pipeline.stages.aggregate.networks import deltamil


def test_parameter_count(build):
    network = build("deltamil", in_dim=1024)
    assert sum(p.numel() for key, p in network.named_parameters() if not key.startswith("head")) == 681_736


@pytest.mark.parametrize(("local", "gated", "delta"), list(product([True, False], repeat=3)))
def test_every_weight_learns_under_every_switch(local, gated, delta, build):
    network = build("deltamil", local=local, gated=gated, delta=delta, dropout=0)
    network(torch.randn(20, 8)).logits.sum().backward()
    # The pooling score's bias cancels in the softmax.
    assert {key for key, p in network.named_parameters() if not p.grad.all()} <= {"aggregator.pool.score.2.bias"}


def test_heads_start_with_spans_from_16_to_16384_tiles():
    g = F.logsigmoid(deltamil.Memory(gated=True, delta=True).retention(torch.randn(128)))
    torch.testing.assert_close(-1 / g, torch.tensor([16.0, 64, 256, 1024, 4096, 16384]), rtol=1e-4, atol=0)


@pytest.mark.parametrize("block", [1024, 8])
def test_the_gather_equals_convolution_on_a_padded_canvas(block, scatter, assert_same, monkeypatch):
    monkeypatch.setattr(local_conv, "BLOCK", block)
    conv, cells = local_conv.LocalConv(128).double(), scatter(40)
    torch.nn.init.normal_(conv.pad_token)
    cells, tiles = cells[raster_order(cells)], torch.randn(40, 128, dtype=torch.float64, requires_grad=True)
    x, y = cells.T
    canvas = conv.pad_token.expand(12, 12, 128).index_put((y + 1, x + 1), tiles).permute(2, 0, 1)
    dense = F.conv2d(canvas, conv.weight.T.reshape(128, 1, 3, 3), conv.bias, groups=128)
    assert_same(conv(tiles, neighbour_table(cells)), dense[:, y, x].T, [tiles, *conv.parameters()])


def test_distant_tiles_need_no_canvas_and_are_not_neighbours():
    table = neighbour_table(torch.tensor([[0, 0], [10**6, 0], [0, 1], [10**6, 10**6]]))
    assert [sorted(set(around) - {4}) for around in table.T.tolist()] == [[0, 2], [1], [0, 2], [3]]


def test_a_bag_without_coordinates_fills_a_square_row_by_row(build):
    network, features = build("deltamil").eval(), torch.randn(11, 8)
    cells = torch.tensor([[i % 4, i // 4] for i in range(11)])
    assert torch.equal(network(features).logits, network(features, cells).logits)


def test_the_mixer_follows_its_equations(scatter, assert_same):
    memory = deltamil.Memory(gated=True, delta=True)
    mixer, cells = deltamil.FusedMixer(memory).double(), scatter(20)
    for parameter in mixer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    z, table = torch.randn(20, 128, dtype=torch.float64), neighbour_table(cells[raster_order(cells)])

    local = mixer.conv(z, table)
    h = z + mixer.local_share.tanh() * local
    q, k, v = (x.view(20, 6, -1) for x in F.silu(memory.conv(memory.qkv(h))).split([384, 384, 768], dim=1))
    q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    o = gated_delta_rule(q, k, v, memory.retention(h).sigmoid().log(), memory.update(h).sigmoid(), scale=0.125)
    y = memory.out(F.rms_norm(o, (128,), memory.norm.weight, 1e-5).flatten(1))
    gate = mixer.gate(h).sigmoid()
    assert_same(mixer(z, table), gate * y + (1 - gate) * mixer.local_out(local), list(mixer.parameters()))


@pytest.mark.parametrize("delta", [True, False])
def test_segments_change_nothing(delta, build, scatter, assert_same, monkeypatch):
    network = build("deltamil", delta=delta).double().eval()
    features, cells = torch.randn(135, 8, dtype=torch.float64), scatter(135)
    whole = network(features, cells).embedding
    monkeypatch.setattr(deltamil, "SEGMENT", 67)  # padded chunks, and a last segment of one tile
    monkeypatch.setattr(deltamil, "KEPT_SEGMENTS", 1)
    assert_same(network(features, cells).embedding, whole, list(network.parameters()))
