"""Training on samples of large bags, and shrinking the result toward the linear floor."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from wsi_pipeline.stages.aggregate.bags import Bag, Bags
from wsi_pipeline.stages.aggregate.grid import square_cells
from wsi_pipeline.stages.aggregate.layers.neighbours import neighbour_table
from wsi_pipeline.stages.aggregate.model import Model, Scaler
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.aggregate.training.floor import Axes, fit_floor, likely_share, shrink_toward_floor
from wsi_pipeline.stages.aggregate.training.linear_fit import fit_linear
from wsi_pipeline.stages.aggregate.training.loop import FoldTrainer
from wsi_pipeline.stages.aggregate.training.sampling import Sampler
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.tasks.catalogue import TASKS
from wsi_pipeline.stages.tasks.regression.loss import SquaredError


def numbered(tiles):
    return Bag(np.arange(tiles, dtype="f4")[:, None], square_cells(tiles))


def distances(cells):
    return np.abs(cells[:, None] - cells).max(2)


def cohort_of(task, count, tiles):
    """Bags whose first channel is higher in the odd ones, on a scale far from the standard one."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(count, 4)) + np.arange(count)[:, None] % 2 * np.eye(4)[0] * 2
    bags = [Bag(rng.normal(5 + centre, 3, (tiles, 4)).astype("f4"), square_cells(tiles)) for centre in centres]
    samples = tuple(
        Sample(f"s{i}", (), f"p{i}", "ab"[i % 2], 100.0 + 10 * (i % 2), 20 - 10 * (i % 2) + i / 1e3, i % 5 > 0)
        for i in range(count)
    )
    return Cohort(task, "slide", samples, ("a", "b") if task in ("classification", "ordinal") else ()), bags


def trainer(cohort, bags, split, aggregator, **settings):
    network = NetworkSettings(aggregator=aggregator)
    return FoldTrainer(TASKS[cohort.task], cohort, split, bags, network, TrainSettings(**settings), "cpu")


@pytest.mark.parametrize("seed", range(5))
def test_a_sample_keeps_its_witnesses_and_its_tiles_neighbours(seed):
    bag = numbered(5000)
    sample = Sampler(128, 0.5, in_windows=True).for_training(bag, np.random.default_rng(seed), [7, 4000])
    rows = sample.features[:, 0].astype(int)
    assert len(set(rows)) == 128 and {7, 4000} <= set(rows)
    assert np.array_equal(distances(sample.cells), distances(bag.cells[rows]))
    assert (distances(sample.cells) == 1).sum(1).mean() > 4
    assert sample.cells.min() == 0


def test_the_grid_takes_all_eight_orientations():
    rng = np.random.default_rng(0)
    sampler = Sampler(128, 0, in_windows=True)
    assert len({sampler.for_training(numbered(9), rng, []).cells.tobytes() for _ in range(100)}) == 8


@pytest.mark.parametrize(("tiles", "kept"), [(1, 1), (5, 4), (100, 50), (10_000, 128)])
def test_a_bag_without_cells_or_with_few_tiles_is_sampled_too(tiles, kept):
    bag = replace(numbered(tiles), cells=None)
    assert len(Sampler(128, 0.5, in_windows=True).for_training(bag, np.random.default_rng(0), []).features) == kept


def test_on_samples_deltamils_local_branch_starts_from_a_tiles_contrast_with_its_neighbours():
    cohort, bags = cohort_of("classification", 4, 9)
    split = Split("0", (0, 1), (2, 3), ())
    neighbours = neighbour_table(torch.as_tensor(square_cells(9)))
    flat = torch.ones(9, 128)
    peaked = flat + torch.eye(9)[4, :, None]

    def centre(tiles, epoch_tiles):
        fold = trainer(cohort, Bags(bags.__getitem__), split, "deltamil", epoch_tiles=epoch_tiles)
        conv = fold.model.network.aggregator.blocks[0].mixer.conv
        return conv(tiles, neighbours)[4] - conv.bias

    assert centre(flat, epoch_tiles=1).abs().max() < 1e-6 and centre(peaked, epoch_tiles=1).min() > 1
    assert centre(flat, epoch_tiles=0).abs().max() > 0.1  # Whole bags, as in the paper, start from random filters.


def test_an_epoch_shows_the_network_no_more_tiles_of_larger_slides():
    def tiles_shown(tiles):
        cohort, bags = cohort_of("classification", 10, tiles)
        fold = trainer(cohort, Bags(bags.__getitem__), Split("0", tuple(range(8)), (8, 9), ()), "mean", epoch_tiles=1)
        shown = []
        for model in (fold.model, fold.averaged):
            model.network.aggregator.register_forward_pre_hook(lambda _, inputs: shown.append(len(inputs[0])))
        fold.run_epoch()
        return sum(shown)

    assert tiles_shown(600) == tiles_shown(6000) == 8 * 128 + 2 * 512


@pytest.mark.parametrize("aggregator", ["deltamil", "querent"])
def test_training_on_samples_resumes_to_the_same_weights(aggregator):
    cohort, bags = cohort_of("classification", 6, 600)
    split = Split("0", (0, 1, 2, 3), (4, 5), ())
    first = trainer(cohort, Bags(bags.__getitem__), split, aggregator, epoch_tiles=1)
    second = trainer(cohort, Bags(bags.__getitem__, 0), split, aggregator, epoch_tiles=1)
    first.run_epoch()
    second.resume(*first.snapshot())
    first.run_epoch()
    second.run_epoch()
    assert first.history == second.history
    assert all(map(torch.equal, first.best.parameters(), second.best.parameters()))


@pytest.mark.parametrize("task", ["classification", "ordinal", "regression", "survival"])
def test_the_whole_share_gives_the_floor_and_survives_reloading(task):
    cohort, bags = cohort_of(task, 60, 20)
    known = Bags(bags[:40].__getitem__)
    split = Split("0", tuple(range(32)), tuple(range(32, 40)), tuple(range(40, 60)))
    fold = trainer(cohort, known, split, "mean", floor_share=1)
    inputs = (TASKS[task], cohort, split, known)
    shrunk = shrink_toward_floor(fold.best, *inputs, fold.settings)
    reloaded = Model.restore(TASKS[task], fold.best.describe(), fold.best.state_dict())
    linear, held_out = fit_linear(*inputs, NetworkSettings(aggregator="linear"), fold.settings)
    pairs = [(reloaded.predict(bags[40:]), linear.predict(bags[40:])), (shrunk.validation, held_out["validation"])]
    for found, expected in pairs:
        if task == "survival":  # The two give risks on different scales.
            assert np.array_equal(found.argsort(), expected.argsort())
        else:
            np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("zscore", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_a_saved_linear_model_gives_the_outputs_of_its_fit(task, zscore):
    cohort, bags = cohort_of(task, 30, 5)
    split = Split("0", tuple(range(20)), (), tuple(range(20, 30)))
    network = NetworkSettings(aggregator="linear", zscore=zscore)
    fit, _ = fit_linear(TASKS[task], cohort, split, Bags(bags.__getitem__), network, TrainSettings())
    weights = {name: torch.from_numpy(values) for name, values in fit.weights().items()}
    restored = Model.restore(TASKS[task], fit.describe(), weights)
    assert fit.predict(bags).std(0).min() > 0.01
    np.testing.assert_allclose(restored.predict(bags), fit.predict(bags), atol=1e-5)


@pytest.mark.parametrize("width", [4, 100])
def test_axes_that_targets_share_give_the_floor_that_a_target_would_have_alone(width):
    cohort, _ = cohort_of("classification", 40, 1)
    means = torch.randn(40, width, generator=torch.Generator().manual_seed(0)) + torch.arange(40)[:, None] % 2 * 0.5
    split = Split("0", tuple(range(32)), tuple(range(32, 40)), ())
    inputs = (Scaler(width), TASKS[cohort.task], cohort, split, means, TrainSettings())
    for shared, alone in zip(fit_floor(*inputs, Axes.of(means)), fit_floor(*inputs), strict=True):
        assert (shared - alone).norm() < 0.05 * alone.norm() + 1e-3  # Both fits stop a little short of the optimum.


def test_the_share_follows_the_validation_patients_as_far_as_they_go():
    def share(patients, good_is_floor):
        values = torch.linspace(-1.5, 1.5, patients)[:, None]
        samples = [Sample(str(i), (), str(i), value=float(value)) for i, value in enumerate(values)]
        good = values + 0.3 * (-1) ** torch.arange(patients)[:, None]
        pair = (0 * values, good) if good_is_floor else (good, 0 * values)
        return likely_share(SquaredError(0, 1), *pair, samples)

    assert 0.5 < share(2, good_is_floor=True) < 0.9 < share(50, good_is_floor=True)
    assert share(50, good_is_floor=False) < 0.15
    assert share(0, good_is_floor=True) == pytest.approx(0.6, abs=0.01)
