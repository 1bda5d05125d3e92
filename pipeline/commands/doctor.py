"""`doctor`: check the installation by using it."""

import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from wsi_pipeline.features.plans import find_weights
from wsi_pipeline.runner.console import say
from wsi_pipeline.runner.files import locked
from wsi_pipeline.runner.job_records import versions
from wsi_pipeline.runner.workers.hardware import choose_device, describe_hardware, usable_cores
from wsi_pipeline.settings.config import Config, PathLike, load_settings
from wsi_pipeline.settings.keyword_types import DoctorFlags
from wsi_pipeline.settings.keywords import shows_flags
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import PipelineError, UsageError
from wsi_pipeline.stages.extract.encoders.catalogue import ENCODERS
from wsi_pipeline.stages.extract.encoders.weights import WeightsNotHere

LEAST_COSINE, LEAST_INT8_COSINE, LEAST_GRADIENT_COSINE = 0.999, 0.99, 0.99

Figures = dict[str, Any]
Trial = Callable[[Settings], str | tuple[str, Figures]]


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    figures: Figures = field(default_factory=dict)


@shows_flags
def doctor(
    *,
    full: bool = False,
    json_file: PathLike | None = None,
    config: Config = None,
    settings: dict[str, Any] | None = None,
    **flags: Unpack[DoctorFlags],
) -> list[Check]:
    """Try the slide readers, the store, the device, the weights and the output folder.

    With `full`, also check and time two encoders, two aggregators and the readers, on drawn data.
    """
    chosen, checks = load_settings(config, settings, flags), dict[str, Check]()
    if json_file and (Path(json_file).is_dir() or not Path(json_file).parent.is_dir()):
        raise UsageError(f"--json-file {json_file}: give a file in a folder that exists.")
    trials: dict[str, Trial] = {
        "versions": lambda _: (", ".join(f"{name} {version}" for name, version in versions().items()), versions()),
        "hardware": _hardware,
        "slide readers": _readers,
        "device": _device,
        "weights": _weights,
        "output folder": _output_folder,
    }
    slow: dict[str, Trial] = {
        **{name: partial(_encoder, name) for name in ("resnet50", "uni")},
        **{name: partial(_aggregator, name) for name in ("deltamil", "querent")},
        "reading": _reading,
        "cores needed": lambda _: _cores_needed(checks),
    }
    for name, trial in (trials | slow if full else trials).items():
        if name in slow:
            say(f"Checking: {name}")
        try:
            found = trial(chosen)
            checks[name] = Check(name, True, found) if isinstance(found, str) else Check(name, True, *found)
        except Exception as error:  # Reporting a broken installation is the point.
            checks[name] = Check(name, False, str(error) if isinstance(error, PipelineError) else repr(error))
    if json_file:
        report = {"ok": all(check.ok for check in checks.values()), "checks": list(map(asdict, checks.values()))}
        Path(json_file).write_text(json.dumps({"format": 1, **report}, indent=1))
    return list(checks.values())


def _hardware(_: Settings) -> tuple[str, Figures]:
    found = describe_hardware()
    return "; ".join(["{processor}, {cores} cores, {memory_gb} GB".format(**found), *found["gpus"]]), found


def _encoder(name: str, settings: Settings) -> tuple[str, Figures]:
    from wsi_pipeline.stages.extract.trials import try_encoder

    spec, device, precision = ENCODERS[name], choose_device(settings.jobs.device), settings.extract.precision
    precision = "auto" if precision == "int8" and spec.pooling != "stage3" else precision
    trial = try_encoder(spec, device, precision, usable_cores(), settings.extract.compile)
    detail = f"{trial.tiles_per_second:.1f} tiles/s in {trial.precision}; cosine {trial.cosine:.5f} to plain float32"
    if not trial.cosine >= (LEAST_INT8_COSINE if precision == "int8" else LEAST_COSINE):
        raise PipelineError(f"{detail}, which is too low. Try --precision float32, and report this.")
    figures = asdict(trial) | {"device": device}
    if device != "cpu" and spec.pooling != "stage3" and not settings.extract.compile:
        try:
            figures["compiled"] = try_encoder(spec, device, precision, usable_cores(), True).tiles_per_second
            detail += f"; {figures['compiled']:.1f} tiles/s with --set extract.compile=true"
        except PipelineError as error:
            detail += f"; with --set extract.compile=true {error}"
    return detail, figures


def _aggregator(name: str, settings: Settings) -> tuple[str, Figures]:
    from wsi_pipeline.stages.aggregate.training.trial import TILES, try_aggregator
    from wsi_pipeline.stages.cohort.samples import Sample
    from wsi_pipeline.stages.tasks.catalogue import OF_A_TARGET

    objective = OF_A_TARGET[0].objective.fit_objective(
        "ab", [Sample(each, (), each, each) for each in "ab"], settings.train
    )
    trial = try_aggregator(name, objective, choose_device(settings.jobs.device))
    detail = (
        f"a step on {TILES} tiles takes {trial.step_seconds:.2f} s through {trial.backend}; cosine to the plain "
        f"network {trial.output_cosine:.5f} forward, {trial.gradient_cosine:.5f} backward"
    )
    if not (trial.output_cosine >= LEAST_COSINE and trial.gradient_cosine >= LEAST_GRADIENT_COSINE):
        raise PipelineError(f"{detail}, which is too low. Train with --device cpu, and report this.")
    return detail, asdict(trial)


def _reading(_: Settings) -> tuple[str, Figures]:
    from wsi_pipeline.stages.extract.trials import CODECS, reading_rate

    cores = usable_cores()
    with tempfile.TemporaryDirectory() as folder:
        rates = {codec: {n: reading_rate(codec, Path(folder), n) for n in {1, cores}} for codec in CODECS}
    described = [f"{codec} {rate[1]:.0f} on one core, {rate[cores]:.0f} on {cores}" for codec, rate in rates.items()]
    figures = {codec: {"one_core": rate[1], "all_cores": rate[cores]} for codec, rate in rates.items()}
    return f"tiles/s from a ×40 slide: {'; '.join(described)}", figures | {"cores": cores}


def _cores_needed(checks: dict[str, Check]) -> tuple[str, Figures]:
    """Divide each encoder's rate by that of a core while all are reading, and add one to drive the device."""
    reading = dict(checks["reading"].figures)
    encoders = {name: checks[name].figures for name in ("resnet50", "uni") if checks[name].ok}
    if not reading or not encoders:
        raise PipelineError("unknown, since the checks above failed.")
    if next(iter(encoders.values()))["device"] == "cpu":
        return "there is no GPU to feed: the cores both read and encode, so each one adds speed", {}
    cores = reading.pop("cores")
    by_core = {codec: rates["all_cores"] / cores for codec, rates in reading.items()}
    needed = {
        name: {codec: math.ceil(each["tiles_per_second"] / rate) + 1 for codec, rate in by_core.items()}
        for name, each in encoders.items()
    }
    counts = [f"{name}: " + ", ".join(f"{n} for {codec}" for codec, n in each.items()) for name, each in needed.items()]
    return f"to keep one GPU busy on ×40 slides, {'; '.join(counts)}. This job has {cores}", needed


def _readers(_: Settings) -> str:
    from wsi_pipeline.stages.slides.trial import try_readers

    try_readers()
    return "OpenSlide, tifffile and the direct read give the right pixels"


def _device(settings: Settings) -> str:
    import torch

    from wsi_pipeline.stages.aggregate.networks.registry import build_network
    from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
    from wsi_pipeline.stages.extract.encoder import native_precision

    device = choose_device(settings.jobs.device)
    if settings.jobs.device == "auto" and device == "cpu" and describe_hardware()["gpus"]:
        raise PipelineError(
            "nvidia-smi lists a GPU that torch cannot use. Check CUDA_VISIBLE_DEVICES, and torch's build."
        )
    network = build_network(NetworkSettings(), 8, 2).to(device)
    network(torch.ones(70, 8, device=device)).logits.sum().backward()
    precision = native_precision(torch.device(device), ENCODERS["resnet50"])
    return f"{device}; encoders run in {precision}, DeltaMIL through {network.backend}"


def _weights(settings: Settings) -> str:
    from wsi_pipeline.stages.extract.encoders.backbones import load_backbone

    try:
        return "; ".join(f"{load_backbone(each).spec.name} loads" for each in find_weights(settings.extract, False))
    except WeightsNotHere as error:
        return f"{error} On a node with a network, the first run does that."


def _output_folder(settings: Settings) -> str:
    import shutil

    import numpy as np

    from wsi_pipeline.stages.extract.store import StoreWriter

    existing = next(path for path in (settings.out.absolute(), *settings.out.absolute().parents) if path.exists())
    with tempfile.TemporaryDirectory(dir=existing) as folder, locked(Path(folder, "lock")):
        writer = StoreWriter.create(Path(folder, "probe.zarr"), 1, 2)
        writer.write(0, np.ones((1, 2)))
        if not writer.holds(1):
            raise PipelineError(f"{existing} did not give back what was written to it. Choose another --out.")
    return f"{settings.out} takes locks and stores; {shutil.disk_usage(existing).free / 1e9:.0f} GB free"
