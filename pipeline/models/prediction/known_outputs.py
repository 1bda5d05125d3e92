"""The networks' outputs for each bag, kept in a run of predictions so that the next one computes only new bags."""

import io
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.models.prediction.inference import Inference, InferenceTask
from wsi_pipeline.models.run_records import RunRecord
from wsi_pipeline.models.run_step import on_a_worker
from wsi_pipeline.models.runs import run_places
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.runner.workers.choice import Engines
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.digests import digest


class BagOutputs(NamedTuple):
    """What running a model on one bag gives."""

    outputs: np.ndarray  # [folds, ...]
    mean: np.ndarray
    slide_means: np.ndarray  # [slides, width]


def infer(
    task: InferenceTask, version: int, engines: Engines, folder: OutputFolder, partial: Path
) -> tuple[Inference, int]:
    """Return the task's result, and how many bags had to be computed. All of them are saved in `partial`.

    Args:
        version: That of predictions. Outputs of another version are not used.
    """
    name = _file_name(task.model, version)
    keys = [_bag_key(task.source, sample) for sample in task.samples]
    known = _from_earlier_runs(folder, name, keys)
    missing = {key: sample for key, sample in zip(keys, task.samples, strict=True) if key not in known}
    if missing:
        rest = InferenceTask(task.model, task.source, tuple(missing.values()))
        computed: Inference = on_a_worker(rest, engines, "Predictions")
        for row, (key, sample) in enumerate(missing.items()):
            slide_means = np.stack([computed.slide_means[slide] for slide in sample.slides])
            known[key] = BagOutputs(computed.outputs[:, row], computed.bag_means[row], slide_means)
    write_atomic(partial / name, _packed(known))

    bags = [known[key] for key in keys]
    inference = Inference(
        outputs=np.array([bag.outputs for bag in bags]).swapaxes(0, 1),
        bag_means=np.stack([bag.mean for bag in bags]),
        slide_means={
            slide: mean
            for sample, bag in zip(task.samples, bags, strict=True)
            for slide, mean in zip(sample.slides, bag.slide_means, strict=True)
        },
    )
    return inference, sum(key in missing for key in keys)


def _file_name(model: SavedModel, version: int) -> str:
    return f".outputs-{digest(version, model.key)}.npz"


def _bag_key(source: BagSource, sample: Sample) -> str:
    return digest(source.feature_set, [(slide, source.stamps[slide]) for slide in sample.slides])


def _packed(bags: Mapping[str, BagOutputs]) -> bytes:
    content = io.BytesIO()
    np.savez(
        content,
        keys=np.array(list(bags)),
        outputs=np.stack([bag.outputs for bag in bags.values()]),
        means=np.stack([bag.mean for bag in bags.values()]),
        slide_means=np.concatenate([bag.slide_means for bag in bags.values()]),
        slides=np.array([len(bag.slide_means) for bag in bags.values()]),
    )
    return content.getvalue()


def _from_earlier_runs(folder: OutputFolder, name: str, keys: Collection[str]) -> dict[str, BagOutputs]:
    wanted = set(keys)
    known: dict[str, BagOutputs] = {}
    for place in run_places(folder):
        stored = place.open(RunRecord) if len(known) < len(wanted) and place.file(name).exists() else None
        if not stored or name not in stored.record.files:
            continue
        with suppress(Damaged):  # Its bags are then computed again.
            arrays = stored.array(name)
            slide_means = np.split(arrays["slide_means"], arrays["slides"].cumsum()[:-1])
            bags = map(BagOutputs, arrays["outputs"], arrays["means"], slide_means)
            known |= {key: bag for key, bag in zip(arrays["keys"].tolist(), bags, strict=True) if key in wanted}
    return known
