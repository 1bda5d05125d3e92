"""Slides and an encoder that cost almost nothing, for measuring and testing what surrounds the encoder."""

from pathlib import Path

import cv2
import numpy as np
import tifffile

TINY_ENCODER = "timm:test_resnet.r160_in1k"


def tissue_pixels(width: int, height: int, seed: int = 0, dark: float = 0.0) -> np.ndarray:
    """Return an ellipse of pink grain on glass. `dark`, from 0 to 1, adds haematoxylin."""
    rng = np.random.default_rng(seed)
    grain = cv2.resize(rng.random((height // 6, width // 6), np.float32), (width, height))
    ys, xs = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    share = (grain * (0.6 + 0.4 * dark) * (np.hypot(xs, ys) < 0.9))[..., None]
    stain = np.array([0.55 + dark, 1.9, 0.6 + 0.3 * dark], np.float32)
    return (243 * np.exp(-share * stain)).astype(np.uint8)


def write_svs(path: Path, pixels: np.ndarray, facts: str = "|AppMag = 20|MPP = 0.5", **options: object) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"tile": (240, 240), "compression": "jpeg"} | options
    tifffile.imwrite(path, pixels, description=f"Aperio Image Library v12\n{facts}", metadata=None, **options)
    return path


def write_small_cohort(folder: Path, slides: int, width: int = 1024, height: int = 768) -> None:
    """Write slides/ and labels.csv. Every other slide is darker."""
    rows = ["slide_id,case_id,label,months,event"]
    for index in range(slides):
        write_svs(folder / "slides" / f"s{index:02}.svs", tissue_pixels(width, height, index, 0.6 * (index % 2)))
        rows.append(f"s{index:02},p{index:02},{('pale', 'dark')[index % 2]},{50 - 30 * (index % 2) + index},1")
    (folder / "labels.csv").write_text("\n".join(rows) + "\n")


def tiny_encoder_flags(folder: Path) -> list[str]:
    """Write seeded weights for a four-layer ResNet, and return the flags that use them."""
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    network = timm.create_model(TINY_ENCODER.removeprefix("timm:"), zero_init_last=False)
    safetensors.torch.save_file(network.state_dict(), path := folder / "tiny.safetensors")
    return ["--extractor", TINY_ENCODER, "--weights", str(path)]


def write_random_uni(path: Path) -> Path:
    """Write seeded random weights in the layout of UNI's file. They cost what the real ones do, and mean nothing."""
    import torch

    from wsi_pipeline.stages.extract.encoders.backbones import random_backbone
    from wsi_pipeline.stages.extract.encoders.catalogue import ENCODERS

    torch.save(random_backbone(ENCODERS["uni"]).network.state_dict(), path)
    return path
