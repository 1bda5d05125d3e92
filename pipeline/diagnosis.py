"""`doctor`: check the installation by using it."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wsi_pipeline.config import Config, load_settings
from wsi_pipeline.engines.hardware import choose_device, describe_hardware
from wsi_pipeline.files import locked
from wsi_pipeline.job_record import versions
from wsi_pipeline.settings import Settings
from wsi_pipeline.slidework.plan import find_weights
from wsi_pipeline.stages.errors import PipelineError
from wsi_pipeline.stages.extract.weights import WeightsNotHere


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str


def doctor(*, config: Config = None, settings: dict[str, Any] | None = None, **flags: Any) -> list[Check]:
    """Try the slide readers, the store, the device, the weights and the output folder."""
    chosen = load_settings(config, settings, flags)
    trials: dict[str, Callable[[Settings], str]] = {
        "versions": lambda _: ", ".join(f"{name} {version}" for name, version in versions().items()),
        "hardware": lambda _: "{processor}, {cores} cores, {memory_gb} GB".format(**describe_hardware()),
        "slide readers": _readers,
        "device": _device,
        "weights": _weights,
        "output folder": _output_folder,
    }
    checks = []
    for name, trial in trials.items():
        try:
            checks.append(Check(name, True, trial(chosen)))
        except Exception as error:  # Reporting a broken installation is the point.
            checks.append(Check(name, False, str(error) if isinstance(error, PipelineError) else repr(error)))
    return checks


def _readers(_: Settings) -> str:
    import numpy as np

    from wsi_pipeline.demo_cohort import write_slide
    from wsi_pipeline.stages.slides.direct import open_plane
    from wsi_pipeline.stages.slides.openslide_reader import OpenSlideReader
    from wsi_pipeline.stages.slides.tiff_reader import TiffReader

    colour = (200, 120, 170)
    with tempfile.TemporaryDirectory() as folder:
        write_slide(path := Path(folder, "probe.svs"), np.full((512, 512, 3), colour, np.uint8))
        for reader in (OpenSlideReader, TiffReader):
            with reader(path) as slide, open_plane(slide, 0, 2) as plane:
                pixels = [slide.read(0, 0, 0, 64, 64), plane.read(0, 0, 64, 64)]
                if plane.method != "direct" or not np.allclose(pixels, colour, atol=4):
                    raise PipelineError(
                        f"{slide.reader} gives wrong pixels. Install wsi-pipeline in a new environment."
                    )
    return "OpenSlide, tiffslide and the direct read give the right pixels"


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
    return f"{device}; encoders run in {native_precision(torch.device(device))}, DeltaMIL through {network.backend}"


def _weights(settings: Settings) -> str:
    from wsi_pipeline.stages.extract.backbones import load_backbone

    try:
        return "; ".join(f"{load_backbone(each).spec.name} loads" for each in find_weights(settings.extract, False))
    except WeightsNotHere as error:
        return f"{error} On a node with a network, the first run does that."


def _output_folder(settings: Settings) -> str:
    import shutil

    import numpy as np

    from wsi_pipeline.stages.extract.store import StoreWriter, read_store

    existing = next(path for path in (settings.out.absolute(), *settings.out.absolute().parents) if path.exists())
    with tempfile.TemporaryDirectory(dir=existing) as folder, locked(Path(folder, "lock")):
        writer = StoreWriter.create(store := Path(folder, "probe.zarr"), 1, 2)
        writer.write(0, np.ones((1, 2)))
        writer.finish(1, None, {})
        read_store(store)
    return f"{settings.out} takes locks and stores; {shutil.disk_usage(existing).free / 1e9:.0f} GB free"
