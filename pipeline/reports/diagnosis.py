"""The checks that `doctor` makes. Each uses a part of the installation, and says what it found or raises an error."""

import math
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wsi_pipeline.features.keys import find_weights
from wsi_pipeline.runner.console import say
from wsi_pipeline.runner.files import locked
from wsi_pipeline.runner.job_records import versions
from wsi_pipeline.runner.workers.hardware import choose_device, describe_hardware, usable_cores
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import PipelineError
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.extract.encoders.catalogue import ENCODERS
from wsi_pipeline.stages.extract.encoders.weights import WeightsNotHere
from wsi_pipeline.stages.extract.store import StoreWriter

TIMED_ENCODERS = ("resnet50", "uni")
TRIAL_SLIDES = 6
TIMED_AGGREGATORS = ("deltamil", "querent")
LEAST_COSINE = 0.999
LEAST_INT8_COSINE = 0.99
LEAST_GRADIENT_COSINE = 0.99

Figures = dict[str, Any]


@dataclass(frozen=True)
class Check:
    """One line of `doctor`'s answer. `figures` holds the numbers behind `detail`."""

    name: str
    ok: bool
    detail: str
    figures: Figures = field(default_factory=dict)


class Finding(NamedTuple):
    detail: str
    figures: Figures = {}


def diagnose(settings: Settings, full: bool, run: Callable[..., Any]) -> list[Check]:
    """Make the quick checks and, if `full`, the timed ones. The last of those calls `run`, the public function."""
    checks: dict[str, Check] = {}
    quick: dict[str, Callable[[], Finding]] = {
        "versions": _versions,
        "hardware": _hardware,
        "slide readers": _readers,
        "device": partial(_device, settings),
        "weights": partial(_weights, settings),
        "output folder": partial(_output_folder, settings.out),
    }
    timed: dict[str, Callable[[], Finding]] = {
        **{name: partial(_encoder, name, settings) for name in TIMED_ENCODERS},
        **{name: partial(_aggregator, name, settings) for name in TIMED_AGGREGATORS},
        "reading": _reading,
        "cores needed": partial(cores_needed, checks),
        "whole run": partial(_whole_run, settings, run),
    }
    for name, attempt in quick.items():
        checks[name] = _check(name, attempt)
    if full:
        for name, attempt in timed.items():
            say(f"Checking: {name}")
            checks[name] = _check(name, attempt)
    return list(checks.values())


def cores_needed(checks: Mapping[str, Check]) -> Finding:
    """Divide each encoder's rate by that of a core while all are reading, and add one to drive the device."""
    reading = dict(checks["reading"].figures)
    encoders = {name: checks[name].figures for name in TIMED_ENCODERS if checks[name].ok}
    if not reading or not encoders:
        raise PipelineError("unknown, since the checks above failed.")
    if all(figures["device"] == "cpu" for figures in encoders.values()):
        return Finding("there is no GPU to feed: the cores both read and encode, so each one adds speed")
    cores = reading.pop("cores")
    rate_a_core = {codec: rates["all_cores"] / cores for codec, rates in reading.items()}
    needed = {}
    phrases = []
    for name, figures in encoders.items():
        needed[name] = {codec: math.ceil(figures["tiles_per_second"] / rate) + 1 for codec, rate in rate_a_core.items()}
        phrases.append(f"{name}: " + ", ".join(f"{count} for {codec}" for codec, count in needed[name].items()))
    return Finding(f"to keep one GPU busy on ×40 slides, {'; '.join(phrases)}. This job has {cores}", needed)


def _check(name: str, attempt: Callable[[], Finding]) -> Check:
    try:
        finding = attempt()
    except Exception as error:  # Reporting a broken installation is the point.
        return Check(name, ok=False, detail=str(error) if isinstance(error, PipelineError) else repr(error))
    return Check(name, ok=True, detail=finding.detail, figures=dict(finding.figures))


def _versions() -> Finding:
    installed = versions()
    return Finding(", ".join(f"{name} {version}" for name, version in installed.items()), installed)


def _hardware() -> Finding:
    found = describe_hardware()
    machine = f"{found['processor']}, {found['cores']} cores, {found['memory_gb']} GB"
    return Finding("; ".join([machine, *found["gpus"]]), found)


def _readers() -> Finding:
    from wsi_pipeline.stages.slides.trial import try_readers

    try_readers()
    return Finding("OpenSlide, tifffile and the direct read give the right pixels")


def _device(settings: Settings) -> Finding:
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
    return Finding(f"{device}; encoders run in {precision}, DeltaMIL through {network.backend}")


def _weights(settings: Settings) -> Finding:
    from wsi_pipeline.stages.extract.encoders.backbones import load_backbone

    try:
        found = find_weights(settings.extract, download=False)
        return Finding("; ".join(f"{load_backbone(weights).spec.name} loads" for weights in found))
    except WeightsNotHere as error:
        return Finding(f"{error} On a node with a network, the first run does that.")


def _output_folder(out: Path) -> Finding:
    existing = next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())
    with tempfile.TemporaryDirectory(dir=existing) as folder, locked(Path(folder, "lock")):
        writer = StoreWriter.create(Path(folder, "probe.zarr"), rows=1, width=2)
        writer.write(0, np.ones((1, 2)))
        if not writer.holds(1):
            raise PipelineError(f"{existing} did not give back what was written to it. Choose another --out.")
    return Finding(f"{out} takes locks and stores; {shutil.disk_usage(existing).free / 1e9:.0f} GB free")


def _encoder(name: str, settings: Settings) -> Finding:
    from wsi_pipeline.stages.extract.trials import try_encoder

    spec = ENCODERS[name]
    is_resnet = spec.pooling == "stage3"
    device = choose_device(settings.jobs.device)
    precision = settings.extract.precision
    if precision == "int8" and not is_resnet:
        precision = "auto"
    trial = try_encoder(spec, device, precision, usable_cores(), settings.extract.compile)
    detail = f"{trial.tiles_per_second:.1f} tiles/s in {trial.precision}; cosine {trial.cosine:.5f} to plain float32"
    if not trial.cosine >= (LEAST_INT8_COSINE if precision == "int8" else LEAST_COSINE):  # NaN fails too.
        raise PipelineError(f"{detail}, which is too low. Try --precision float32, and report this.")
    figures = asdict(trial) | {"device": device}
    if device != "cpu" and not is_resnet and not settings.extract.compile:
        try:
            figures["compiled"] = try_encoder(spec, device, precision, usable_cores(), True).tiles_per_second
            detail += f"; {figures['compiled']:.1f} tiles/s with --set extract.compile=true"
        except PipelineError as error:
            detail += f"; with --set extract.compile=true {error}"
    return Finding(detail, figures)


def _aggregator(name: str, settings: Settings) -> Finding:
    from wsi_pipeline.stages.aggregate.training.trial import TILES, try_aggregator
    from wsi_pipeline.stages.tasks.classification.loss import CrossEntropy

    objective = CrossEntropy(["a", "b"], [1.0, 1.0])
    trial = try_aggregator(name, objective, choose_device(settings.jobs.device))
    detail = (
        f"a step on {TILES} tiles takes {trial.step_seconds:.2f} s in {trial.precision} through {trial.backend}; "
        f"cosine to the plain network {trial.output_cosine:.5f} forward, {trial.gradient_cosine:.5f} backward"
    )
    if not (trial.output_cosine >= LEAST_COSINE and trial.gradient_cosine >= LEAST_GRADIENT_COSINE):
        raise PipelineError(f"{detail}, which is too low. Train with --device cpu, and report this.")
    return Finding(detail, asdict(trial))


def _reading() -> Finding:
    from wsi_pipeline.stages.extract.trials import CODECS, reading_rate

    cores = usable_cores()
    figures: Figures = {}
    phrases = []
    with tempfile.TemporaryDirectory() as folder:
        for codec in CODECS:
            rates = {readers: reading_rate(codec, Path(folder), readers) for readers in {1, cores}}
            figures[codec] = {"one_core": rates[1], "all_cores": rates[cores]}
            phrases.append(f"{codec} {rates[1]:.0f} on one core, {rates[cores]:.0f} on {cores}")
    return Finding(f"tiles/s from a ×40 slide: {'; '.join(phrases)}", figures | {"cores": cores})


def _whole_run(settings: Settings, run: Callable[..., Any]) -> Finding:
    """Take drawn slides to predictions, with UNI's architecture and random weights, in a temporary folder."""
    import safetensors.torch

    from wsi_pipeline.stages.extract.encoders.backbones import random_backbone
    from wsi_pipeline.stages.slides.drawn import drawn_case, write_slide

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        weights = folder / "model.safetensors"
        safetensors.torch.save_file(random_backbone(ENCODERS["uni"]).network.state_dict(), weights)
        cases = [drawn_case(number) for number in range(TRIAL_SLIDES)]
        slides = [folder / f"{case.row['slide_id']}.svs" for case in cases]
        for slide, case in zip(slides, cases, strict=True):
            write_slide(slide, case.draw()[::2, ::3])  # four tiles, which a CPU can encode too
        (folder / "labels.csv").write_text(write_csv([case.row for case in cases]))
        began = time.monotonic()
        result = run(
            slides,
            out=folder / "out",
            config=[],
            extractor="uni",
            weights=weights,
            labels=folder / "labels.csv",
            target="label",
            folds=2,
            epochs=2,
            device=settings.jobs.device,
            precision="auto" if settings.extract.precision == "int8" else settings.extract.precision,
        )
        seconds = time.monotonic() - began
        if result.failed:
            raise PipelineError(f"drawn slides failed: {next(iter(result.failed.values()))}")
        predicted = int(np.isfinite(result.predictions["p_lesion"]).sum())
    if predicted != TRIAL_SLIDES:
        raise PipelineError(f"only {predicted} of {TRIAL_SLIDES} drawn slides got a prediction. Try --device cpu.")
    detail = f"{TRIAL_SLIDES} drawn slides went through UNI's architecture and DeltaMIL in {seconds:.0f} s"
    return Finding(detail, {"slides": TRIAL_SLIDES, "seconds": seconds})
