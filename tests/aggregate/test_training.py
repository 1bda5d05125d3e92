from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import write_bags

import wsi_pipeline
from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.stages.aggregate.bags import Bag, Bags, join_slides
from wsi_pipeline.stages.aggregate.grid import grid_cells
from wsi_pipeline.stages.aggregate.model import Model
from wsi_pipeline.stages.aggregate.networks.registry import build_network
from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS, NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.aggregate.training import gradients as steps
from wsi_pipeline.stages.aggregate.training.loop import FoldTrainer, free_gpu_memory
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.extract.store import SlideFeatures
from wsi_pipeline.stages.tasks.catalogue import TASKS
from wsi_pipeline.stages.tasks.survival.loss import Cox, DiscreteSurvival, fit_objective
from wsi_pipeline.upgrade.unsound_folds import was_trained_wrongly
from wsi_pipeline.upgrade.weight_names import upgrade_weight_names

SPLIT = Split("0", tuple(range(48)), tuple(range(48, 60)), tuple(range(60, 90)))
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def planted(task):
    """Ninety bags whose first channel carries the outcome."""
    rng = np.random.default_rng(0)
    level = np.arange(90) % 3
    bags = [
        Bag((rng.standard_normal((rng.integers(1, 20), 6)) + np.eye(6)[0] * 3 * each).astype("f2")) for each in level
    ]
    samples = tuple(
        Sample(
            f"s{i}",
            (f"s{i}",),
            f"p{i}",
            "abc"[each],
            1000.0 + 50 * each,
            float(30 - 10 * each + rng.random()),
            i % 4 > 0,
        )
        for i, each in enumerate(level)
    )
    return Cohort(task, "slide", samples, tuple("abc") * (task == "classification")), bags


def trainer(cohort, bags, aggregator="abmil", budget=np.inf, device="cpu", **settings):
    network = NetworkSettings(aggregator=aggregator)
    return FoldTrainer(
        TASKS[cohort.task],
        cohort,
        SPLIT,
        Bags(bags.__getitem__, budget),
        network,
        TrainSettings(**{"epochs": 3} | settings),
        device,
    )


def finish(fold):
    while not fold.finished:
        fold.run_epoch()
    return fold.best


def same_weights(a, b):
    return all(torch.equal(x, y) for x, y in zip(a.state_dict().values(), b.state_dict().values(), strict=True))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(
    ("task", "settings", "least"),
    [
        ("classification", {}, 0.95),
        ("classification", {"balance": "sampling", "stop_on": "metric", "averaging": 0, "optimiser": "adam"}, 0.95),
        ("regression", {}, 0.7),
        ("survival", {}, 0.75),
        ("survival", {"survival_loss": "cox", "cox_window": 8}, 0.75),
    ],
)
def test_every_task_learns_a_planted_signal_and_reloads_on_the_cpu(task, settings, least, device):
    cohort, bags = planted(task)
    model = finish(trainer(cohort, bags, device=device, epochs=6, **settings))
    reloaded = Model.restore(
        TASKS[task], model.describe(), {name: value.cpu() for name, value in model.state_dict().items()}
    )
    output = reloaded.predict(bags[60:])
    np.testing.assert_allclose(output, model.predict(bags[60:]), atol=0 if device == "cpu" else 1e-2)
    assert TASKS[task].scoring.headline_score(cohort.classes, cohort.samples[60:], output) > least


@pytest.mark.parametrize("task", ["classification", "regression", "survival"])
def test_nothing_about_the_reported_fold_reaches_the_model(task):
    cohort, bags = planted(task)
    altered = [replace(sample, label="a", value=-5.0, time=1e4, event=True) for sample in cohort.samples[60:]]
    other = replace(cohort, samples=(*cohort.samples[:60], *altered))
    a, b = finish(trainer(cohort, bags)), finish(trainer(other, bags[:60] + [None] * 30))
    assert a.describe() == b.describe()
    assert same_weights(a, b)


@pytest.mark.parametrize("aggregator", ["deltamil", "querent", "clam"])
def test_resuming_and_streaming_give_the_unbroken_result(aggregator):
    cohort, bags = planted("classification")
    first, second = trainer(cohort, bags, aggregator, epochs=2), trainer(cohort, bags, aggregator, budget=0, epochs=2)
    first.run_epoch()
    second.resume(*first.snapshot())
    assert same_weights(finish(first), finish(second))
    assert first.history == second.history


@pytest.mark.parametrize("aggregator", ["deltamil", "clam", "dsmil", "max"])
def test_weights_under_the_names_of_format_1_are_renamed_and_todays_are_kept(aggregator):
    model = trainer(*planted("classification"), aggregator).model
    model.network.blend_with(torch.ones(3, 6), torch.ones(3), 0.5)
    for description, prefix in ((model.describe(), ""), ({"members": [model.describe()]}, "0/")):
        today = {prefix + name: number for number, name in enumerate(model.state_dict())}
        old = {name.replace(".aggregator.", "."): number for name, number in today.items()}
        assert upgrade_weight_names(description, old) == upgrade_weight_names(description, today) == today


def test_clipping_leaves_a_rare_class_its_weight():
    rng, rare = np.random.default_rng(0), np.arange(260) % 5 == 0
    bags = [Bag(rng.normal(rng.normal(size=6) + np.eye(6)[0] * shift, 0.5, (4, 6)).astype("f2")) for shift in rare]
    samples = tuple(Sample(f"s{i}", (f"s{i}",), f"p{i}", "ab"[int(rare[i])]) for i in range(len(rare)))
    cohort = Cohort("classification", "slide", samples, ("a", "b"))
    assert was_trained_wrongly(TrainSettings(), cohort, [SPLIT])
    assert not was_trained_wrongly(TrainSettings(accumulate=16), cohort, [SPLIT])
    assert not was_trained_wrongly(TrainSettings(), planted("classification")[0], [SPLIT])
    model = finish(trainer(cohort, bags))
    found, rare = model.predict(bags[60:])[:, 1], rare[60:]
    assert (found[rare].mean() + found[~rare].mean()) / 2 == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("last_has_event", [False, True])
def test_a_cox_validation_loss_that_is_always_zero_chooses_no_epoch(last_has_event):
    cohort, bags = planted("survival")
    censored = [replace(sample, time=1.0, event=False) for sample in cohort.samples[48:59]]
    last = replace(cohort.samples[59], time=2.0, event=last_has_event)
    cohort = replace(cohort, samples=(*cohort.samples[:48], *censored, last))
    fold = trainer(cohort, bags, "mean", survival_loss="cox", epochs=12)
    finish(fold)
    assert was_trained_wrongly(fold.settings, cohort, [SPLIT])
    assert not was_trained_wrongly(fold.settings, planted("survival")[0], [SPLIT])
    assert not fold.can_validate and fold.best_epoch == 12
    assert {epoch.validation_loss for epoch in fold.history} == {None}


def test_a_gpus_free_memory_includes_what_torch_has_cached(monkeypatch):
    for name, answer in {"mem_get_info": (10, 100), "memory_reserved": 80, "memory_allocated": 5}.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    assert free_gpu_memory(torch.device("cuda")) == 85


def test_another_seed_gives_another_model():
    cohort, bags = planted("classification")
    assert not same_weights(*(finish(trainer(cohort, bags, epochs=1, seed=seed)) for seed in (0, 1)))


def test_training_stops_when_validation_stops_improving_and_keeps_the_best_epoch():
    cohort, bags = planted("classification")
    misled = [replace(sample, label="bca"[index % 3]) for index, sample in enumerate(cohort.samples[48:60])]
    cohort = replace(cohort, samples=(*cohort.samples[:48], *misled))
    fold = trainer(cohort, bags, epochs=30, patience=2, min_epochs=1, earliest_kept=1)
    best = finish(fold)
    assert (fold.best_epoch, len(fold.history)) == (1, 3)
    assert same_weights(best, finish(trainer(cohort, bags, epochs=1)))


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("classification", {}),
        ("regression", {}),
        ("survival", {}),
        ("survival", {"survival_loss": "cox", "cox_window": 8}),
    ],
)
def test_the_chance_loss_is_that_of_a_network_that_learns_nothing(task, settings):
    fold = trainer(*planted(task), "mean", learning_rate=1e-9, **settings)
    finish(fold)
    assert np.mean([epoch.train_loss for epoch in fold.history]) == pytest.approx(fold.chance_loss, rel=0.1)


@pytest.mark.parametrize("aggregator", AGGREGATORS)
def test_each_pattern_of_branch_ends_names_a_layer(aggregator):
    network = build_network(NetworkSettings(aggregator=aggregator), 4, 2)
    for pattern in getattr(network.aggregator, "branch_ends", ()):
        network.aggregator.branch_ends = (pattern,)
        assert network.branch_end_parameters()
    assert [len(parameter) for parameter in network.head_parameters()] == [2, 2]


@pytest.mark.parametrize("aggregator", ["abmil", "clam"])
def test_the_cox_replay_equals_joint_backpropagation(aggregator, monkeypatch):
    monkeypatch.setattr(steps, "PACKED_TILES", 12)
    cohort, bags = planted("survival")
    samples, settings, model = (
        cohort.samples[:8],
        TrainSettings(),
        Model(NetworkSettings(aggregator=aggregator), Cox(), 6),
    )
    steps.accumulate_gradients(model, bags[:8], samples, range(8), settings)
    replayed = [each.grad.clone() for each in model.parameters() if each.grad is not None]
    model.zero_grad()
    groups = list(steps._groups(model, bags[:8], 0.5))
    starts = np.cumsum([0, *map(len, groups)]).tolist()
    passes = [steps._augmented(model, group, samples[i], i, settings) for group, i in zip(groups, starts, strict=False)]
    assert len(passes) == 8 if aggregator == "clam" else 1 < len(passes) < 8
    loss = Cox().loss(torch.cat([logits for logits, _ in passes]), samples)
    (loss + sum(extra * len(logits) for logits, extra in passes) / 8).backward()
    torch.testing.assert_close(replayed, [each.grad for each in model.parameters() if each.grad is not None])


def timed(*outcomes):
    return [Sample(str(i), (), str(i), time=time, event=event) for i, (time, event) in enumerate(outcomes)]


def test_cox_loss_uses_breslow_risk_sets_and_survives_a_window_without_events():
    risks, e = torch.tensor([[1.0], [2.0], [0.0], [3.0]]), np.e
    expected = (2 * np.log(e + e**2 + 1) - 1 - 2) / 2
    assert Cox().loss(risks, timed((5, True), (5, True), (9, False), (1, False))).item() == pytest.approx(expected)
    assert Cox().loss(risks[:2], timed((5, False), (6, False))).item() == 0


def test_the_discrete_likelihood_and_its_left_closed_bins():
    task, hazards = DiscreteSurvival([10, 20], [0, 0, 0]), torch.tensor([[0.1, 0.2, 0.4]])
    assert task.loss(hazards.logit(), timed((10, True))).item() == pytest.approx(-np.log(0.9 * 0.2))
    assert task.loss(hazards.logit(), timed((99, False))).item() == pytest.approx(-np.log(0.9 * 0.8 * 0.6))
    assert task.predict(hazards.logit()).item() == pytest.approx(-(0.9 + 0.72 + 0.432))


def test_bins_are_the_quartiles_of_uncensored_times_with_duplicates_merged():
    assert fit_objective(timed(*[(t, True) for t in (1, 2, 3, 4, 5)], (900, False)), TrainSettings()).edges == [
        2,
        3,
        4,
    ]
    assert fit_objective(timed((7, True), (7, True)), TrainSettings()).edges == [7]
    with pytest.raises(UsageError, match="no event"):
        fit_objective(timed((7, False)), TrainSettings())


@pytest.mark.parametrize(("budget", "loads"), [(np.inf, 10), (0, 20), (5 * 8, 15)])
def test_bags_are_read_once_while_they_fit(budget, loads):
    read = []
    bags = Bags(lambda index: read.append(index) or Bag(np.full((1, 1), float(index))), budget)
    for _ in range(2):
        assert [bag.features.item() for bag in bags.stream(range(10))] == list(range(10))
    assert len(read) == loads


@pytest.mark.parametrize("seed", range(10))
def test_off_grid_tiles_get_distinct_cells_whatever_their_order(seed):
    rng = np.random.default_rng(seed)
    pieces = [np.argwhere(rng.random((6, 6)) < 0.8) * 256 + rng.integers(0, 900, 2) for _ in range(3)]
    coords = np.unique(np.concatenate(pieces), axis=0)
    cells, order = grid_cells(coords, 256), rng.permutation(len(coords))
    assert len(np.unique(cells, axis=0)) == len(coords)
    assert np.array_equal(grid_cells(coords[order], 256), cells[order])


def test_overlapping_tiles_are_neighbours():
    assert grid_cells(np.array([[0, 0], [256, 0], [512, 0], [0, 256]]), 512).tolist() == [
        [0, 0],
        [1, 0],
        [2, 0],
        [0, 1],
    ]


def test_a_patients_slides_are_never_neighbours():
    placed = SlideFeatures(np.ones((9, 2)), np.argwhere(np.ones((3, 3))) * 512 + 5120, 512)
    cells = join_slides([placed, SlideFeatures(np.ones((5, 2))), placed]).cells
    owner = np.repeat([0, 1, 2], [9, 5, 9])
    assert np.abs(cells[:, None] - cells).max(2)[owner[:, None] != owner].min() > 16


@pytest.mark.usefixtures("here", "inline", "uncharted")
def test_linear_reads_each_bag_once_for_all_folds_and_targets(monkeypatch):
    names = list(write_bags("bags", 14))
    lines = [f"{name},p{i},{'ab'[i % 2]},{'' if i < 2 else 'ab'[i // 2 % 2]}" for i, name in enumerate(names)]
    Path("labels.csv").write_text("\n".join(["slide_id,case_id,one,two", *lines]))
    wsi_pipeline.import_features("bags", "f")
    read, load = [], BagSource.load
    monkeypatch.setattr(BagSource, "load", lambda source, slide: read.append(slide) or load(source, slide))
    wsi_pipeline.train(labels="labels.csv", target=["one", "two"], aggregator="linear", folds=2)
    assert sorted(read) == names
