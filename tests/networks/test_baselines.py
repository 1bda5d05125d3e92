"""Each baseline's fast path against its plain definition."""

import pytest
import torch
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.layers import nystrom, selective_scan
from wsi_pipeline.stages.aggregate.layers.causal_conv import CausalConv
from wsi_pipeline.stages.aggregate.layers.pooling import Dropout, top_indices
from wsi_pipeline.stages.aggregate.networks import longmil, mamba2mil, mambamil, s4mil, transmil, wikg


def draw(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("tiles", [1, 2, 4, 9])
def test_shifted_sums_equal_causal_convolution(tiles, assert_same):
    conv, x = CausalConv(5, bias=True).double(), draw(tiles, 5)
    expected = F.conv1d(F.pad(x.T, (3, 0)), conv.weight.flip(0).T[:, None], conv.bias, groups=5).T
    assert_same(conv(x), expected, [x, *conv.parameters()])


def test_dropout_drops_its_share_and_keeps_the_mean():
    out = Dropout(0.25)(torch.ones(100_000))
    assert (out == 0).float().mean() == pytest.approx(0.25, abs=0.01) and out.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("count", [1, 5, 49, 50, 60])
def test_ties_go_to_the_first_index(count):
    scores = torch.randint(12, (30, 50)).float()
    expected = [sorted(sorted(range(50), key=lambda i: -row[i])[:count]) for row in scores.tolist()]
    assert top_indices(scores, count).sort(1).values.tolist() == expected


@pytest.mark.parametrize("doubling", [False, True])
@pytest.mark.parametrize("tiles", [1, 2, 17, 300])
def test_the_selective_scan_equals_its_loop(tiles, doubling, assert_same):
    inputs = x, raw_step, raw_a, b, c = draw(tiles, 5), draw(tiles, 5), draw(3, 5), draw(tiles, 3), draw(tiles, 3)
    step, a, state, expected = F.softplus(raw_step - 2), -(3 * raw_a).exp(), 0, []
    for t in range(tiles):
        state = (step[t] * a).exp() * state + b[t, :, None] * step[t] * x[t]
        expected.append(c[t] @ state)
    got = selective_scan.selective_scan(x, step, a, b, c, doubling=doubling)
    assert_same(got, torch.stack(expected), inputs)


def test_mambamil_scans_in_strides_of_five_and_restores_the_order():
    block, tiles = mambamil.Block(), torch.randn(12, 512)
    x, z = block.expand(block.norm(tiles)).chunk(2, dim=1)
    order = torch.tensor([0, 5, 10, 1, 6, 11, 2, 7, 12, 3, 8, 13, 4, 9, 14])
    strided = block.strided(F.pad(x, (0, 0, 0, 3))[order])[order.argsort()][:12]
    torch.testing.assert_close(block(tiles), tiles + block.out((block.ordered(x) + strided) * F.silu(z)))


def test_mamba2mil_gives_each_tile_the_attention_of_all_its_copies(build):
    network, features = build("mamba2mil").eval(), torch.randn(7, 8)
    network.aggregator.stacks = torch.nn.ModuleList(torch.nn.Identity() for _ in range(3))
    weights = network.aggregator.pool(network.aggregator.norm(network.aggregator.stem(features)))[1] * torch.tensor(
        [2, 2, 1, 1, 1, 1, 1]
    )
    torch.testing.assert_close(network(features).attention, weights / weights.sum())


@pytest.mark.parametrize("tiles", [1, 2, 16, 21])
def test_s4s_fft_equals_its_recurrence(tiles, assert_same):
    layer, x = s4mil.S4D().double(), draw(tiles, 512)
    a = torch.complex(-layer.log_damping.exp(), layer.frequency).view(512, 16)
    decay, state, expected = (layer.log_step.exp()[:, None] * a).exp(), 0, []
    for row in x:
        state = decay * state + (decay - 1) / a * row[:, None]
        expected.append(2 * (torch.view_as_complex(layer.readout) * state).sum(1).real + layer.skip * row)
    assert_same(layer(x), torch.stack(expected), [x, *layer.parameters()])


@pytest.mark.parametrize("length", [2, 17, 32, 33, 70])
def test_nystrom_attention_follows_its_formula(length, assert_same, monkeypatch):
    monkeypatch.setattr(nystrom, "LANDMARKS", 32)
    layer, tokens = nystrom.NystromAttention(32, dropout=0).double(), draw(length, 32)
    padded = F.pad(tokens, (0, 0, -length % 32 if length > 32 else 0, 0))
    q, k, v = (f(padded).view(-1, 8, 4).transpose(0, 1) for f in (layer.q, layer.k, layer.v))

    def kernel(queries, keys):
        return (queries @ keys.mT / 2).softmax(2)

    weights = kernel(q, k)
    if length > 32:
        q_marks, k_marks = q.view(8, 32, -1, 4).mean(2), k.view(8, 32, -1, 4).mean(2)
        weights = kernel(q, k_marks) @ nystrom.pseudo_inverse(kernel(q_marks, k_marks)) @ kernel(q_marks, k)
    smoothed = F.conv2d(v, layer.value_filter.view(8, 1, 33, 1), padding=(16, 0), groups=8)
    expected = layer.out((weights @ v + smoothed).transpose(0, 1).flatten(1))[-length:]
    assert_same(layer(tokens), expected, [tokens, *layer.parameters()])
    first, attention = layer.first_token(tokens)
    assert_same(first, expected[0], [tokens, *layer.parameters()])
    torch.testing.assert_close(attention, weights[:, -length, -length:])


def test_six_steps_invert_a_well_conditioned_matrix():
    a = (torch.randn(2, 9, 9) + 5 * torch.eye(9)).softmax(2)
    torch.testing.assert_close(nystrom.pseudo_inverse(a), a.inverse(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("side", [1, 2, 6, 17])
def test_transmils_one_convolution_equals_three(side, assert_same):
    layer, tiles = transmil.PositionLayer(), torch.randn(side * side, 512, requires_grad=True)
    image = tiles.T.reshape(1, 512, side, side)
    expected = (image + sum(conv(image) for conv in layer.convs)).view(512, -1).T
    assert_same(layer(tiles), expected, [tiles, *layer.parameters()], 1e-5)


def test_longmils_bias_steps_with_distance_up_to_the_radius():
    keys = torch.tensor([[0, 0], [1, 1], [3, 4], [6, 8], [10, 1]])
    expected = -torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256])[:, None] * torch.tensor([0, 1, 5, 10, 100])
    assert torch.equal(longmil.distance_bias(keys[:1], keys, longmil.FAR)[:, 0], expected)


def test_longmils_chunks_change_nothing(build, assert_same, monkeypatch):
    network, features = build("longmil").double().eval(), draw(40, 8)
    cells = torch.cartesian_prod(torch.arange(2), torch.arange(0, 40, 2))
    whole = network(features, cells)
    monkeypatch.setattr(longmil, "QUERY_CHUNK", 7)
    chunked = network(features, cells)
    assert_same(chunked.embedding, whole.embedding, [features])
    torch.testing.assert_close(chunked.attention, whole.attention)


@pytest.mark.parametrize("tiles", [3, 20])
def test_wikg_follows_its_equations(tiles, assert_same, monkeypatch):
    monkeypatch.setattr(wikg, "QUERY_CHUNK", 7)
    heads, tails, expected = draw(tiles, 512), draw(tiles, 512), []
    for h in heads:
        scores, nearest = (tails @ h / 512**0.5).topk(min(6, tiles))
        p, t = scores.softmax(0)[:, None], tails[nearest]
        expected.append((t * (h + p * t + (1 - p) * h).tanh()).sum(1).softmax(0) @ t)
    assert_same(wikg.gather_neighbours(heads, tails), torch.stack(expected), [heads, tails])


@pytest.mark.parametrize(("tiles", "sampled"), [(5, 2), (30, 8)])
def test_clams_instance_loss(tiles, sampled, build):
    network, features = build("clam").eval(), torch.randn(tiles, 8)
    result = network(features, None, 1)
    logits = network.aggregator.instance_heads(network.aggregator.stem(features)).view(tiles, 3, 2)
    most, least = result.attention.topk(sampled).indices, (-result.attention).topk(sampled).indices
    negative = torch.zeros(sampled, dtype=torch.int64)
    loss = F.cross_entropy(logits[torch.cat([most, least]), 1], torch.cat([negative + 1, negative]))
    loss += F.cross_entropy(logits[most, 0], negative) + F.cross_entropy(logits[most, 2], negative)
    torch.testing.assert_close(result.aux_loss, 3 / 7 * loss / 3)
    assert network(features).aux_loss == 0


def test_dsmils_tile_classifier_learns_without_class_labels(build):
    network = build("dsmil", outputs=1)
    network(torch.randn(9, 8)).logits.sum().backward()
    assert network.aggregator.instance_head.weight.grad.all()


def test_a_mamba2_layer_equals_its_recurrence_when_checkpointed(assert_same, monkeypatch):
    monkeypatch.setattr(mamba2mil, "LONGEST_KEPT", 2)
    layer, tiles = mamba2mil.Mamba2Layer().double(), draw(6, 512)
    z, xbc, step = layer.expand(tiles).split([1024, 1152, 16], dim=1)
    state, scanned = 0, []
    for row, delta in zip(F.silu(layer.conv(xbc)), F.softplus(step + layer.step_bias)[..., None, None], strict=True):
        x, b, c = row[:1024].view(16, 64), row[1024:1088], row[1088:]
        state = (-delta * layer.log_rate.exp()[:, None, None]).exp() * state + delta * x[..., None] * b
        scanned.append((state @ c + layer.skip[:, None] * x).flatten())
    expected = tiles + layer.out(F.rms_norm(torch.stack(scanned) * F.silu(z), (1024,), layer.norm.weight, 1e-5))
    assert_same(layer(tiles), expected, [tiles, layer.log_rate, layer.step_bias])
