"""Samples of a slide's bytes: enough to tell it from another slide, without reading gigabytes."""

import hashlib
import os
from pathlib import Path

from wsi_pipeline.stages.slides.finding import SlideFile

SAMPLES, SAMPLE_BYTES = 32, 16 << 10


def sample_files(slide: SlideFile) -> list[tuple[int, str]]:
    """Return the size, and a hash of samples, of each of a slide's files."""
    return sorted(_sample(path) for path in slide.parts or (slide.path, *_companions(slide.path)))


def _companions(path: Path) -> list[Path]:
    """Return the files that hold the pixels of a format whose named file is only an index."""
    if path.suffix.lower() == ".mrxs":
        return [part for part in path.with_suffix("").iterdir() if part.suffix.lower() in (".dat", ".ini")]
    if path.suffix.lower() in (".vms", ".vmu"):
        named = (line.partition("=")[2].strip() for line in path.read_text("latin-1").splitlines())
        return [path.parent / name for name in named if name and (path.parent / name).is_file()]
    return []


def _sample(path: Path) -> tuple[int, str]:
    with path.open("rb", buffering=0) as file:
        size, sampled = os.fstat(file.fileno()).st_size, hashlib.sha256()
        if size <= SAMPLES * SAMPLE_BYTES:
            sampled.update(file.readall())
        else:
            for step in range(SAMPLES):
                sampled.update(os.pread(file.fileno(), SAMPLE_BYTES, step * (size - SAMPLE_BYTES) // (SAMPLES - 1)))
    return size, sampled.hexdigest()
