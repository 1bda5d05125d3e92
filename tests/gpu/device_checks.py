"""Extraction, every aggregator and every task on the second device. Prints each check's traceback, or null, as JSON."""

import copy
import json
import sys
import traceback
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from second_device import ThreadPool, second_device

from wsi_pipeline.stages.aggregate.bags import Bag, Bags
from wsi_pipeline.stages.aggregate.ensemble import Ensemble
from wsi_pipeline.stages.aggregate.grid import square_cells
from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS, NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.aggregate.training import detectors, loop, trial
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.explain.evidence import tile_evidence
from wsi_pipeline.stages.extract.encoder import Encoder, resize_tiles
from wsi_pipeline.stages.extract.encoders.backbones import random_backbone
from wsi_pipeline.stages.extract.encoders.catalogue import ENCODERS
from wsi_pipeline.stages.extract.encoders.drawn_tiles import drawn_tiles
from wsi_pipeline.stages.extract.matched_resize import ReducedTiles
from wsi_pipeline.stages.slides.reading.reduced_decode import ReducedDecode
from wsi_pipeline.stages.tasks.catalogue import TASKS
from wsi_pipeline.stages.tasks.classification.loss import CrossEntropy


def drawn_bags(sizes):
    """Bags in both stored types, with and without cells. Every other one holds a lesion."""
    rng = np.random.default_rng(0)
    bags = []
    for index, size in enumerate(sizes):
        features = rng.standard_normal((size, 6)).astype("float64" if index % 3 == 2 else "float16")
        features[0, :2] += 12 * (index % 2)
        bags.append(Bag(features, None if index % 4 == 3 else rng.permutation(square_cells(size))))
    return bags


def trainer(device, task, aggregator, bags, **settings):
    """The last two bags validate."""
    count = len(bags)
    samples = tuple(Sample(f"s{i}", (), f"p{i}", "ab"[i % 2], float(i), 1.0 + i, True) for i in range(count))
    cohort = Cohort(task, "slide", samples, ("a", "b") if task in ("classification", "ordinal") else ())
    split = Split("0", tuple(range(count - 2)), (count - 2, count - 1), ())
    network = NetworkSettings(aggregator=aggregator)
    return loop.FoldTrainer(
        TASKS[task], cohort, split, Bags(bags.__getitem__), network, TrainSettings(**settings), device
    )


def assert_as_on_the_cpu(model, bag):
    on_cpu = copy.deepcopy(model).cpu()
    for found, expected in zip(model.attend(bag), on_cpu.attend(bag), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    np.testing.assert_allclose(model.predict([bag]), on_cpu.predict([bag]), atol=1e-4)
    assert np.isfinite(model.embed(bag)).all()


def check_refusals(device):
    tensor = torch.ones(2, device=device)
    for mistake in (lambda: tensor + torch.ones(2), tensor.numpy, tensor.double):
        with pytest.raises((RuntimeError, TypeError)):
            mistake()


def check_extraction(device, name):
    spec = ENCODERS[name]
    if spec.pooling != "stage3":
        small = {"depth": 2, "embed_dim": 32, "num_heads": 2, "mlp_ratio": 4}
        spec = replace(spec, arguments=spec.arguments | small, width=None)
    encoder = Encoder(partial(random_backbone, spec), device)
    tiles = drawn_tiles(1, 256)
    assert encoder.accelerated and encoder.resizes(256) and not encoder.fell_back
    resized = resize_tiles(tiles, encoder.preprocessing)
    np.testing.assert_allclose(encoder(tiles, resized=False), encoder(resized), rtol=0.05, atol=0.05)
    reduced = ReducedTiles(ReducedDecode("9/7", 4, (240, 240), 1.0, span=1024, side=256), [(1024, 2048)])
    matched = reduced.resize(tiles, encoder.preprocessing)
    np.testing.assert_allclose(encoder.start(tiles, False, reduced)(), encoder(matched), rtol=0.05, atol=0.05)


def check_aggregator(device, name):
    # The long bag takes the chunked and the sparse paths.
    bags = drawn_bags([5, 530 if name == "querent" else 270, 3, 4])
    fold = trainer(device, "classification", name, bags, tile_dropout=0, accumulate=2, averaging=0)
    fold.run_epoch()
    assert_as_on_the_cpu(fold.best, bags[0])


def check_task(device, task, **settings):
    bags = drawn_bags([5, 9, 300, 2, 3, 4])
    first, second = (trainer(device, task, "deltamil", bags, accumulate=4, **settings) for _ in range(2))
    first.run_epoch()
    second.resume(*first.snapshot())
    second.run_epoch()
    assert_as_on_the_cpu(second.best, bags[0])
    ensemble = Ensemble(NetworkSettings(aggregator="auto"), [first.best, second.best], [(0, 1), (0, 1)]).to(device)
    assert_as_on_the_cpu(ensemble.eval(), bags[0])
    assert tile_evidence(TASKS[task], [second.best, ensemble], bags[0], np.ones(5)) is not None


def check_witnesses(device):
    with patch.object(detectors, "REFINEMENTS", 1), patch.object(loop, "WARM_UP", (2,)):
        fold = trainer(device, "classification", "querent", drawn_bags([30] * 42), witnesses=True, accumulate=40)
        fold.run_epoch()
    assert fold.witness_auc is not None


def check_doctor(device):
    with patch.object(trial, "TILES", 70):
        tried = trial.try_aggregator("deltamil", CrossEntropy(["a", "b"], [1.0, 1.0]), device)
    assert tried.gradient_cosine > 0.999


CHECKS = {
    "the device refuses mistakes": check_refusals,
    **{f"extraction with {name}": partial(check_extraction, name=name) for name in ("resnet50", "uni", "virchow2")},
    **{f"aggregator {name}": partial(check_aggregator, name=name) for name in AGGREGATORS},
    **{f"task {name}": partial(check_task, task=name) for name in TASKS},
    "task survival under Cox": partial(check_task, task="survival", survival_loss="cox"),
    "witnesses": check_witnesses,
    "doctor": check_doctor,
}

if __name__ == "__main__":
    failures = {}
    with (
        second_device() as device,
        # As on CUDA, background threads move the bags to the device, where they stay.
        patch.object(loop, "free_gpu_memory", return_value=1 << 30),
        patch("wsi_pipeline.stages.aggregate.bags.ThreadPoolExecutor", ThreadPool),
        # The device's tensors cannot be viewed in inference mode.
        patch.object(Encoder, "start", torch.no_grad()(Encoder.start.__wrapped__)),
    ):
        for name in sys.argv[1:] or CHECKS:
            try:
                CHECKS[name](device)
                failures[name] = None
            except BaseException:
                failures[name] = traceback.format_exc()
    print(json.dumps(failures))
