"""What every aggregator owes its caller."""

import inspect
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from pydantic import ValidationError

from wsi_pipeline.stages.aggregate.contract import Network
from wsi_pipeline.stages.aggregate.networks.registry import built_in_class
from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS, ARCHITECTURES, NetworkSettings

every_aggregator = pytest.mark.parametrize("name", AGGREGATORS)


def loss_of(result, label):
    return result.aux_loss - result.logits.log_softmax(0)[label]


def assert_trains(network, features, cells):
    network.zero_grad()
    result = network.train()(features, cells, 1)
    loss_of(result, 1).backward()
    assert result.logits.shape == (3,) and result.embedding.dim() == 1 and result.aux_loss.dim() == 0
    assert all(x.isfinite().all() for x in result)
    assert all(p.grad.sum().isfinite() for p in network.parameters() if p.grad is not None)
    assert result.attention.shape == (len(features),) and result.attention.min() >= 0
    assert result.attention.sum().item() == pytest.approx(1, abs=1e-5)


@every_aggregator
def test_it_is_a_plain_module_that_takes_the_options_of_its_row(name):
    kind = built_in_class(name)
    pool = kind(8, **NetworkSettings(aggregator=name).options())
    embedding, attention, *_ = pool(torch.randn(5, 8), None)
    assert (embedding.shape, attention.shape) == ((pool.width,), (5,))
    assert tuple(inspect.getfullargspec(kind.__init__).kwonlyargs) == ARCHITECTURES[name].options


def test_a_module_that_knows_nothing_of_us_gets_a_head_and_sorted_tiles():
    class First(torch.nn.Module):
        def __init__(self, in_dim, gain):
            super().__init__()
            self.width, self.gain = in_dim, gain

        def forward(self, features, cells):
            return self.gain * features[0], torch.eye(len(features))[0]

    features, cells = torch.randn(3, 8), torch.tensor([[0, 1], [5, 0], [1, 1]])
    result = Network(First, {"gain": 2}, 8, 3)(features, cells)
    assert torch.equal(result.embedding, 2 * features[1]) and result.attention.tolist() == [0, 1, 0]
    assert result.logits.shape == (3,) and result.aux_loss == 0


@pytest.mark.parametrize("option", [{"top_k": 0}, {"dropout": 1}, {"selection": "best"}, {"local": 3}])
def test_declared_options_are_checked(option):
    with pytest.raises(ValidationError, match=next(iter(option))):
        NetworkSettings(**option)


def test_an_option_that_another_switches_off_is_left_out_of_the_key():
    assert "metadata" in NetworkSettings(aggregator="querent").content()
    assert "metadata" not in NetworkSettings(aggregator="querent", selection="fixed").content()


@every_aggregator
def test_awkward_bags_train(name, build, scatter):
    network = build(name)
    for tiles in (1, 2, 15, 16, 17, 63, 64, 65):
        assert_trains(network, torch.randn(tiles, 8), scatter(tiles) if tiles % 2 else None)
    assert_trains(network, torch.randn(1, 8), None)
    assert_trains(network, torch.ones(7, 8), scatter(7))


@every_aggregator
def test_a_reloaded_network_gives_one_answer_in_any_storage_order(name, build, scatter):
    network, features, cells = build(name).eval(), torch.randn(23, 8), scatter(23)
    reloaded, shuffle = build(name).eval(), torch.randperm(23)
    reloaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(network.state_dict())))
    with torch.no_grad():
        first, second = network(features, cells), reloaded(features[shuffle], cells[shuffle] + 1000)
    assert torch.equal(first.logits, second.logits)
    assert torch.equal(first.attention[shuffle], second.attention)


@every_aggregator
def test_training_replays_from_the_global_seed_and_reaches_every_parameter(name, build):
    network, features = build(name, top_k=1), torch.randn(19, 8)
    with torch.inference_mode():  # tables cached here must serve in training too
        network.eval()(features)
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(network.train()(features, None, 0))
    assert all(torch.equal(a, b) for a, b in zip(*results, strict=True))
    loss_of(results[0], 0).backward()
    assert [key for key, p in network.named_parameters() if p.grad is None] == []


@pytest.mark.parametrize("name", [name for name in AGGREGATORS if name != "linear"])  # That one takes no steps.
def test_a_planted_signal_is_learned(name, build):
    def bag(label):
        features = 0.3 * torch.randn(9, 8)
        features[torch.randperm(9)[:2], label] += 4
        return features

    network = build(name, outputs=2, dropout=0)
    optimiser = torch.optim.Adam(network.parameters(), lr=1e-2 if name == "dsmil" else 3e-4, fused=True)
    for _ in range(25 if name == "deltamil" else 8):  # the narrowest network moves least in a step
        optimiser.zero_grad()
        sum(loss_of(network(bag(label), None, label), label) for label in (0, 1)).backward()
        optimiser.step()
    with torch.no_grad():
        margins = [[network.eval()(bag(label)).logits.diff().item() for _ in range(6)] for label in (0, 1)]
    assert max(margins[0]) < 0 < min(margins[1])


@every_aggregator
def test_memory_kept_for_the_backward_pass_is_at_most_linear(name, build, scatter):
    network = build(name)
    weights = {p.untyped_storage().data_ptr() for p in network.parameters()}

    def kept_bytes(tiles):
        storages = {}

        def keep(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
            network(torch.randn(tiles, 8), scatter(tiles), 0)
        return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)

    assert kept_bytes(1024) < 2 * kept_bytes(529)  # both past every small-bag shortcut


def test_zscore_removes_each_tiles_offset_and_scale(build):
    network, features = build("abmil", zscore=True).eval(), torch.randn(5, 8)
    moved = features * (1 + torch.rand(5, 1)) + torch.randn(5, 1)
    torch.testing.assert_close(network(moved).logits, network(features).logits, atol=1e-4, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@every_aggregator
@pytest.mark.parametrize("tiles", [1, 65, 1100])
def test_cuda_agrees_with_cpu(name, tiles, build, scatter):
    network, features, cells = build(name).eval(), torch.randn(tiles, 8), scatter(tiles)
    expected = network(features, cells).logits
    got = network.cuda()(features.cuda(), cells.cuda()).logits
    torch.testing.assert_close(got.cpu(), expected, atol=2e-2, rtol=0)
    assert_trains(network, features.cuda(), cells.cuda())


def test_an_unknown_aggregator_is_refused_with_the_choices():
    with pytest.raises(ValidationError, match=r"'delta'.*deltamil, querent, max"):
        NetworkSettings(aggregator="delta")


@pytest.mark.parametrize("name", ["deltamil", "querent", "abmil", "dsmil", "wikg"])
def test_a_setting_is_content_exactly_if_it_changes_the_result(name, build):
    def logits(**settings):
        torch.manual_seed(0)
        return build(name, **settings)(torch.randn(90, 8)).logits

    changes = {"dropout": 0.5, "zscore": True, "local": False, "gated": False, "delta": False, "layers": 2}
    changes |= {"selection": "fixed", "metadata": "max", "top_k": 3}
    assert {"aggregator", *changes} == set(NetworkSettings.model_fields)
    default = logits()
    effective = {key for key, value in changes.items() if not torch.equal(logits(**{key: value}), default)}
    assert {"aggregator", *effective} == set(NetworkSettings(aggregator=name).content())


def test_settings_load_without_torch():
    code = "import sys, wsi_pipeline.stages.aggregate.networks.settings; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
