import logging
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.layers import delta_cuda
from wsi_pipeline.stages.aggregate.layers.delta_rule import continue_rule, gated_delta_rule
from wsi_pipeline.stages.aggregate.networks import deltamil

CPU = torch.device("cpu")


def recurrence(q, k, v, g, beta, scale, delta=True):
    state, out = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]), []
    for q_t, k_t, v_t, g_t, beta_t in zip(q, k, v, g, beta, strict=True):
        state = g_t.exp()[:, None, None] * state
        recalled = (state * k_t[..., None]).sum(1) if delta else 0
        state = state + k_t[..., None] * (beta_t[:, None] * (v_t - recalled))[:, None]
        out.append(scale * (state * q_t[..., None]).sum(1))
    return torch.stack(out)


def draw(tiles, case="ordinary", dtype=torch.float64):
    q, k = F.normalize(torch.randn(2, tiles, 1 if case == "shared keys" else 2, 4, dtype=dtype), dim=-1)
    v, g, beta = torch.randn(tiles, 2, 5, dtype=dtype), *torch.rand(2, tiles, 2, dtype=dtype)
    g = {"no decay": 0 * g, "strong decay": 0 * g - 30}.get(case, -0.1 * g)
    k = k[:1].expand_as(k) if case == "identical keys" else k
    return [x.clone().requires_grad_() for x in (q, k, v, g, beta)]


@pytest.mark.parametrize("delta", [True, False])
@pytest.mark.parametrize("case", ["ordinary", "no decay", "strong decay", "identical keys", "shared keys"])
def test_chunks_equal_the_recurrence(case, delta, assert_same):
    for tiles, dtype, tolerance in [*((n, torch.float64, 1e-10) for n in (1, 2, 63, 64, 65, 200)), (130, None, 5e-5)]:
        inputs = draw(tiles, case, dtype)
        got = gated_delta_rule(*inputs, scale=0.5, delta=delta)
        assert_same(got, recurrence(*inputs, 0.5, delta), inputs, tolerance)


def test_a_carried_state_continues_the_sequence(assert_same):
    inputs = draw(100)
    first, state = continue_rule(*(x[:67] for x in inputs), None, scale=0.5)
    second, _ = continue_rule(*(x[67:] for x in inputs), state, scale=0.5)
    assert_same(torch.cat([first, second]), recurrence(*inputs, 0.5), inputs)


def test_one_key_recalls_the_last_value_or_without_delta_their_sum():
    key, v, ones = torch.full((70, 1, 4), 0.5), torch.randn(70, 1, 3), torch.ones(70, 1)
    torch.testing.assert_close(gated_delta_rule(key, key, v, 0 * ones, ones, scale=0.5), 0.5 * v)
    torch.testing.assert_close(gated_delta_rule(key, key, v, 0 * ones, ones, scale=0.5, delta=False), 0.5 * v.cumsum(0))


@pytest.mark.parametrize("tiles", [40, 150])
def test_later_tiles_never_change_earlier_outputs(tiles):
    inputs = draw(tiles)
    changed = [torch.cat([x[:-9], other]) for x, other in zip(inputs, draw(9), strict=True)]
    before, after = gated_delta_rule(*inputs, scale=1), gated_delta_rule(*changed, scale=1)
    assert torch.equal(before[:-9], after[:-9]) and not torch.equal(before[-9], after[-9])


def test_autocast_does_not_reach_the_rule():
    inputs = draw(70, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        got = gated_delta_rule(*inputs, scale=1)
    assert torch.equal(got, gated_delta_rule(*inputs, scale=1))


@pytest.fixture
def mock_fla(monkeypatch):
    """Install a kernel with the library's signature and layout, whose g passes through `fault`."""

    def install(fault=lambda g: g, carry=lambda state: state):
        lengths = []

        def kernel(*, q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel):
            assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and g.dtype == torch.float32
            assert len(q) == 1 and not use_qk_l2norm_in_kernel and output_final_state
            if initial_state is not None:
                assert initial_state.shape == (1, *k.shape[2:], v.shape[3]) and initial_state.dtype == torch.float32
                initial_state = carry(initial_state[0])
            lengths.append(q.shape[1])
            out, state = continue_rule(q[0], k[0], v[0], fault(g)[0], beta[0], initial_state, scale=scale)
            return out[None].bfloat16(), state[None]

        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=kernel))
        # Treat the CPU as a GPU would be treated.
        monkeypatch.setattr(delta_cuda, "use_fla", delta_cuda.probe)
        return lengths

    delta_cuda.probe.cache_clear()
    yield install
    delta_cuda.probe.cache_clear()


def raises(_):
    raise RuntimeError("no kernel image")


def in_backward(hook):
    def fault(g):
        g.register_hook(hook)
        return g

    return fault


def test_a_sound_kernel_is_probed_once_and_serves_the_same_weights(build, mock_fla):
    network, features = build("deltamil").eval(), torch.randn(70, 8)
    expected = network(features).embedding
    lengths, random_state = mock_fla(), torch.get_rng_state()
    with torch.inference_mode():
        torch.testing.assert_close(network(features).embedding, expected, atol=5e-3, rtol=0)
    assert network.backend == "fla" and lengths == [130, 70, 70]
    assert torch.equal(torch.get_rng_state(), random_state)
    assert build("deltamil", delta=False).backend == "torch"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (raises, "no kernel image"),
        (in_backward(raises), "no kernel image"),
        (lambda g: 2 * g, "the output"),
        (in_backward(lambda grad: 1.05 * grad), "gradient of g"),
        (in_backward(lambda grad: torch.nan * grad), "gradient of g"),
    ],
)
def test_a_faulty_kernel_gives_way_to_torch_with_one_warning(fault, cause, build, mock_fla, caplog, monkeypatch):
    monkeypatch.setattr(delta_cuda, "log", logging.getLogger("probe"))
    network, features = build("deltamil").eval(), torch.randn(70, 8)
    expected = network(features).logits
    mock_fla(fault)
    assert torch.equal(network(features).logits, expected) and network.backend == "torch"
    assert len(caplog.records) == 1 and cause in caplog.text


@torch.no_grad()
def test_single_tiles_are_mapped_at_once_though_the_kernel_is_in_use(build, mock_fla):
    network, lengths = build("deltamil").eval(), mock_fla()
    assert network.backend == "fla"
    probed = list(lengths)
    assert torch.vmap(lambda tile: network(tile).logits)(torch.randn(5, 1, 8)).shape == (5, 3)
    assert lengths == probed


def test_a_missing_library_names_the_extra(mock_fla, caplog, monkeypatch):
    monkeypatch.setattr(delta_cuda, "log", logging.getLogger("probe"))
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    assert not delta_cuda.probe(CPU, 1, 4, 4)
    assert "pip install 'fla-core" in caplog.text


@pytest.mark.parametrize("carry", [torch.zeros_like, torch.Tensor.detach, lambda state: state.mT])
def test_a_kernel_that_loses_the_state_or_its_gradient_is_not_used(carry, mock_fla):
    mock_fla(carry=carry)
    assert not delta_cuda.probe(CPU, 6, 64, 64)


def test_the_kernel_gets_unpadded_segments_and_carries_the_state(mock_fla, assert_same, monkeypatch):
    memory, tiles = deltamil.Memory(gated=True, delta=True), torch.randn(135, 128, requires_grad=True)
    expected, lengths = memory(tiles), mock_fla()
    monkeypatch.setattr(deltamil, "SEGMENT", 67)
    got = memory(tiles)
    assert lengths[2:] == [67, 67, 1]
    assert_same(got, expected, [tiles, *memory.parameters()], 4e-2)  # the kernel rounds to bfloat16


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_real_kernel_passes_its_probe():
    pytest.importorskip("fla", reason="needs the gpu extra")
    assert delta_cuda.probe(torch.device("cuda", 0), 6, 64, 128)
