import tomllib
from dataclasses import replace
from importlib import resources

import numpy as np
import pytest
import torch

from wsi_pipeline.stages.aggregate.bags import Bag, Bags
from wsi_pipeline.stages.aggregate.grid import square_cells
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.aggregate.stopping import Epoch
from wsi_pipeline.stages.aggregate.training import detectors, lesion_margin, witnesses
from wsi_pipeline.stages.aggregate.training import loop as training
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.tasks.catalogue import TASKS

TILES, WIDTH, LESION, TRAINING = 300, 24, 3, 72
CPU = torch.device("cpu")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(detectors, "CANDIDATES", 1536)
    monkeypatch.setattr(training, "WARM_UP", (8, 16, 64))


def lesioned(kinds, rows=LESION, shift=6):
    """A bag of kind 0 is normal. In any other, the first rows are a lesion of that kind. No tile repeats."""
    rng, bags = np.random.default_rng(0), []
    for kind in kinds:
        features = rng.standard_normal((TILES, WIDTH))
        features[:, :4] += 2 * rng.standard_normal(4)  # Slides differ.
        features[:rows, 4 + kind] += shift * bool(kind)
        bags.append(Bag(features.astype("f2"), square_cells(TILES)))
    return bags


def search(bags, groups, patients=None):
    groups = dict(enumerate(map(int, groups)))
    return witnesses.find_witnesses(Bags(bags.__getitem__), groups, patients or list(map(str, groups)), [0], CPU)


def trainer(task, bags, aggregator="abmil", device="cpu", validation=(), **settings):
    samples = tuple(
        Sample(f"s{i}", (), f"p{i}", "ab"[i % 2], i % 2 + i / 1e3, 20 - 10 * (i % 2) + i / 1e3, i % 8 > 0)
        for i in range(TRAINING + 30)
    )
    cohort, split = Cohort(task, "slide", samples, ("a", "b")), Split("0", tuple(range(TRAINING)), validation, ())
    settings = TrainSettings(**{"epochs": 1, "accumulate": 2} | settings).for_bags(TILES)
    return training.FoldTrainer(
        TASKS[task], cohort, split, bags, NetworkSettings(aggregator=aggregator), settings, device
    )


@pytest.fixture(scope="module")
def alternating():
    return lesioned(np.arange(TRAINING + 30) % 2)


@pytest.mark.parametrize("group_of_kind", [(0, 1), (1, 0), (0, 1, 2), (0, 1, 1)])
def test_the_witnesses_are_the_lesions_whichever_groups_hold_them(group_of_kind):
    kinds = np.arange(96) % len(group_of_kind)
    kinds = np.minimum(kinds, 1) if group_of_kind == (0, 1, 1) else kinds
    groups = np.arange(96) % 3 if group_of_kind == (0, 1, 1) else np.take(group_of_kind, kinds)
    found = search(lesioned(kinds), groups)
    assert np.mean([row in found.rows[index] for index in np.flatnonzero(kinds) for row in range(LESION)]) > 0.9
    assert max(map(len, found.rows.values())) <= 16


def test_bags_whose_lesion_was_not_found_are_known():
    groups = np.arange(96) % 2
    lacking = set(range(1, 17, 2))
    found = search(lesioned([0 if index in lacking else group for index, group in enumerate(groups)]), groups)
    assert found.missed <= lacking and len(found.missed) >= 4
    assert found.lesioned == set(np.flatnonzero(groups)) - found.missed


def test_shuffled_labels_seldom_give_evidence(alternating):
    shuffles = (np.random.default_rng(seed).permutation(64) % 2 for seed in range(6))
    assert sum(search(alternating, groups) is not None for groups in shuffles) <= 1


def test_a_lesion_that_the_first_check_narrowly_misses_gets_a_second(monkeypatch):
    unit = [
        torch.nn.functional.normalize(torch.from_numpy(bag.features).float()) for bag in lesioned([1] * 32 + [0] * 35)
    ]
    holding = [*unit[64:], *unit[3:32]]  # Three of the first eight to be held out have no lesion.
    lacking = unit[32:64]
    assert witnesses._checked_detector(holding, lacking, 0.005, torch.Generator().manual_seed(0)).auc > 0.85
    monkeypatch.setattr(witnesses, "ATTEMPTS", 1)
    assert witnesses._checked_detector(holding, lacking, 0.005, torch.Generator().manual_seed(0)) is None


def test_a_weak_shift_of_every_tile_is_no_lesion():
    assert search(lesioned(np.arange(96) % 2, rows=TILES, shift=0.15), np.arange(96) % 2) is None


def test_many_slides_of_a_few_patients_are_no_evidence(alternating):
    assert search(alternating, np.arange(64) % 2, [str(index % 30) for index in range(64)]) is None


def test_bags_of_one_tile_or_of_identical_tiles_do_no_harm(alternating):
    assert search([Bag(np.ones((1 + index % 3, 4), "f2")) for index in range(64)], np.arange(64) % 2) is None
    bags = [bag.take(np.arange(1)) if index < 6 else bag for index, bag in enumerate(alternating)]
    assert search(bags, np.arange(TRAINING) % 2).rows[0].tolist() == [0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize(("task", "least"), [("classification", 0.95), ("survival", 0.65), ("regression", 0.5)])
def test_training_finds_the_lesion_from_the_training_bags_alone(task, least, device, alternating):
    fold = trainer(
        task, Bags(alternating[:TRAINING].__getitem__), device=device, epochs=1 if task == "classification" else 2
    )
    while not fold.finished:
        fold.run_epoch()
    assert fold.witness_auc > 0.9
    output = fold.best.predict(alternating[TRAINING:])
    assert TASKS[task].scoring.headline_score(("a", "b"), fold.cohort.samples[TRAINING:], output) > least


def test_around_witnesses_deltamil_pools_slowly_on_jittered_tiles_and_resumes_alike(alternating):
    bags = Bags(alternating.__getitem__)
    first = trainer("classification", bags, "deltamil", epochs=2, epoch_tiles=1000)
    first.witness_auc = 1.0
    first._scale_rate(1)
    rate = {weight: group["lr"] for group in first.optimiser.param_groups for weight in group["params"]}
    network = first.model.network
    assert rate[network.head.weight] == rate[network.aggregator.pool.score[0].weight]
    assert rate[network.head.weight] < rate[network.aggregator.stem[0].weight] / 2

    second = trainer("classification", bags, "deltamil", epochs=2, epoch_tiles=1000)
    shaken = [fold._jitter(alternating[0], np.random.default_rng(1)).features for fold in (first, second)]
    np.testing.assert_array_equal(*shaken)
    spread = np.concatenate([bag.features for bag in alternating]).astype("f4").std(0)
    np.testing.assert_allclose((shaken[0] - alternating[0].features).std(0), lesion_margin.JITTER * spread, rtol=0.2)


def test_a_decoy_is_nearer_to_its_own_tile_than_to_the_lesion():
    normal = Bag(np.zeros((5000, 2), "f2"))
    lesion = np.array([[8, 0], [0, 8]], "f4")
    moved = lesion_margin.with_decoys(normal, lesion, np.random.default_rng(0)).features
    assert moved.dtype == np.float32 and not moved.all(1).any()
    assert (moved > 0).mean(0) == pytest.approx([0.05, 0.05], abs=0.01)
    assert 3.9 < moved.max() <= 4


def test_decoys_are_made_from_the_lesion_for_a_saturating_pooling_and_resume_alike(alternating, monkeypatch):
    bags = Bags(alternating.__getitem__)
    lesions = []

    def recording(bag, lesion, rng):
        lesions.append(lesion)
        return lesion_margin.with_decoys(bag, lesion, rng)

    monkeypatch.setattr(training, "with_decoys", recording)
    trainer("classification", bags, "abmil")._warm_up()
    assert not lesions

    first, second = (trainer("classification", bags, "querent", epoch_tiles=1000) for _ in range(2))
    first._warm_up()
    second.resume(*first.snapshot())
    assert np.mean(lesions[0][:, 5] > 3) > 0.7  # Three of each bag's four witnesses are the lesion.
    np.testing.assert_array_equal(lesions[0], second._lesion_tiles)


def test_deltamil_also_trains_on_the_normal_tiles_that_it_favours(alternating, monkeypatch):
    monkeypatch.setattr(training, "WARM_UP", (8, 8, 8))
    favoured = []

    def recording(model, bag):
        rows = witnesses.favoured_rows(model, bag)
        assert set(rows) == set(np.argsort(model.attend(bag)[1])[-witnesses.WITNESSES :])
        favoured.append(rows)
        return rows

    monkeypatch.setattr(training, "favoured_rows", recording)
    bags = Bags(alternating.__getitem__)
    plain, mining = (trainer("classification", bags, name, epoch_tiles=1000) for name in ("querent", "deltamil"))
    for fold in (plain, mining):
        fold._warm_up()
    assert len(favoured) == TRAINING and mining._witness_rows != plain._witness_rows
    for index, rows in enumerate(favoured):
        assert set(mining._witness_rows[index]) == {*plain._witness_rows[index], *rows}


def test_without_witnesses_one_epoch_misses_it(alternating):
    fold = trainer("classification", Bags(alternating.__getitem__), witnesses=False)
    fold.run_epoch()
    output = fold.best.predict(alternating[TRAINING:])
    assert TASKS["classification"].scoring.headline_score(("a", "b"), fold.cohort.samples[TRAINING:], output) < 0.9


def test_aggregators_share_a_search_and_a_resumed_fold_needs_none(alternating, monkeypatch):
    bags = Bags(alternating.__getitem__)
    first = trainer("classification", bags, "max", validation=(72, 73), epochs=2)
    first.run_epoch()
    monkeypatch.setattr(witnesses, "_search", None)
    (other := trainer("classification", bags, "mean")).run_epoch()
    second = trainer("classification", Bags(alternating.__getitem__, 0), "max", validation=(72, 73), epochs=2)
    second.resume(*first.snapshot())
    for fold in (first, second):
        fold.run_epoch()
    assert first.history == second.history and first.witness_auc == second.witness_auc == other.witness_auc
    assert all(map(torch.equal, first.best.parameters(), second.best.parameters()))


def test_the_mixer_is_freed_only_where_tiles_have_places(alternating):
    def rates(bags, **settings):
        fold = trainer("classification", Bags(bags.__getitem__), "deltamil", standardise=False, **settings)
        of = {weight: group["lr"] for group in fold.optimiser.param_groups for weight in group["params"]}
        block = fold.model.network.aggregator.blocks[0]
        return [of[layer.weight] for layer in (block.mixer.memory.out, block.mixer.local_out, block.mlp_out)]

    assert rates(alternating) == pytest.approx([5e-4, 5e-4, 1e-5])
    assert rates([replace(bag, cells=None) for bag in alternating]) == pytest.approx([1e-5] * 3)
    assert rates(alternating, mixer_gain=0) == pytest.approx([1e-5] * 3)
    assert rates(alternating, branch_gain=1) == pytest.approx([1e-3] * 3)


def test_around_witnesses_the_mixer_is_held_back_and_the_floor_left_out(alternating, monkeypatch):
    monkeypatch.setattr(training, "WARM_UP", ())
    fold = trainer("classification", Bags(alternating.__getitem__), "deltamil")
    block = fold.model.network.aggregator.blocks[0]
    before = block.mixer.local_out.weight.detach().clone()
    assert fold.needs_floor
    fold._warm_up()
    rate_of = {weight: group["lr"] for group in fold.optimiser.param_groups for weight in group["params"]}
    assert rate_of[block.mixer.local_out.weight] == rate_of[block.mlp_out.weight]
    torch.testing.assert_close(block.mixer.local_out.weight.detach(), before / 500)
    assert not fold.needs_floor


@pytest.mark.parametrize(
    ("aggregator", "share_of_chance", "fine_tunes"),
    [("deltamil", 0.85, True), ("deltamil", 0.95, False), ("abmil", 0.45, True), ("abmil", 0.85, False)],
)
def test_among_decoys_a_higher_first_loss_still_counts_as_solved(alternating, aggregator, share_of_chance, fine_tunes):
    fold = trainer("classification", Bags(alternating.__getitem__), aggregator)
    fold.witness_auc = 1.0
    fold.history = [Epoch(share_of_chance * fold.chance_loss, None, None)]
    assert fold.needs_floor != fine_tunes


def test_converted_bags_are_made_once_while_they_fit():
    loaded, made = [], []
    bags = Bags(lambda index: loaded.append(index) or Bag(np.full((1, 1), float(index))))
    moved = bags.converted(lambda bag: made.append(bag) or Bag(torch.as_tensor(bag.features)), 3 * 8)
    for _ in range(2):
        assert [bag.features.item() for bag in moved.stream(range(5))] == list(range(5))
    assert (len(loaded), len(made)) == (5, 7)


def test_a_large_bag_is_scaled_in_parts_to_the_same_values(alternating):
    model = trainer("classification", Bags(alternating.__getitem__)).model
    whole = model.scaler(torch.from_numpy(alternating[0].features).float())
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.equal(model.inputs(alternating[0], dtype)[0], whole.to(dtype))


@pytest.mark.parametrize("recipe", ["querent", "deltamil-survival", "deltamil-classification"])
def test_the_papers_recipes_take_no_aid_on_large_bags(recipe):
    settings = TrainSettings(
        **tomllib.loads((resources.files("wsi_pipeline.workflows") / f"{recipe}.toml").read_text())["train"]
        | {"clip_norm": None}
    )
    assert settings.for_bags(20_000) == settings.for_bags(1)
    assert settings.floor_share == 0
