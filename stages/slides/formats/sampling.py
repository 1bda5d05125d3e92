"""Samples of a slide's bytes: enough to tell it from another slide, without reading gigabytes."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from wsi_pipeline.stages.common.errors import PipelineError, SlideError
from wsi_pipeline.stages.slides.find.dicom_series import several_scans
from wsi_pipeline.stages.slides.find.finding import SlideFile
from wsi_pipeline.stages.slides.find.names import ends, is_folder
from wsi_pipeline.stages.slides.remote.byte_files import open_bytes
from wsi_pipeline.stages.slides.remote.location import Location, children
from wsi_pipeline.stages.slides.remote.requests import Missing
from wsi_pipeline.stages.slides.remote.retrying import Unreachable

SAMPLES, SAMPLE_BYTES = 32, 16 << 10


def sample_files(slide: SlideFile) -> list[tuple[int, str]]:
    """Return the size, and a hash of samples, of each of a slide's files. They are the same wherever it lies."""
    if is_folder(slide.path):
        return _sample_zarr(slide.path)
    return sorted(_sample(path) for path in slide.parts or (slide.path, *companions(slide.path)))


def is_more_than_its_first_image(slide: SlideFile) -> bool:
    """Tell whether taking the file's first image for the slide would miss a scan. Only headers are read."""
    if slide.parts:
        return bool(several_scans(slide.parts))
    if not ends(slide.path, (".tif", ".tiff", ".btf", ".qptiff", ".tf2", ".tf8")):
        return False
    from wsi_pipeline.stages.slides.formats.tiff_reader import scans_beyond_the_first

    try:
        return scans_beyond_the_first(slide.path)
    except (Unreachable, OSError):
        raise
    except Exception:  # The slide fails later, with the reader's account of why.
        return False


def companions(path: Location) -> list[Location]:
    """Return the files that hold the pixels of a format whose named file is only an index."""
    if ends(path, (".mrxs",)):
        return [part for part, _ in children(path.parent / path.stem) if ends(part, (".dat", ".ini"))]
    if ends(path, (".vms", ".vmu")):
        named = (line.partition("=")[2].strip() for line in path.read_bytes().decode("latin-1").splitlines())
        return [path.parent / name for name in named if name and (path.parent / name).is_file()]
    return []


def _sample(path: Location, samples: int = SAMPLES) -> tuple[int, str]:
    with open_bytes(path) as file:
        spans = [(step * (file.size - SAMPLE_BYTES) // (samples - 1), SAMPLE_BYTES) for step in range(samples)]
        file.expect(spans := spans if file.size > samples * SAMPLE_BYTES else [(0, file.size)])
        return file.size, hashlib.sha256(b"".join(file.read(*span) for span in spans)).hexdigest()


def _sample_zarr(root: Location) -> list[tuple[int, str]]:
    from wsi_pipeline.stages.slides.formats.zarr_reader import telling_files

    def sample_if_there(path: Location) -> tuple[int, str]:
        with suppress(FileNotFoundError, Missing):
            return _sample(path, samples=2)
        return 0, ""

    try:
        files = telling_files(root)
    except (PipelineError, PermissionError):
        raise
    except Exception as error:  # Damaged metadata can trip zarr in any way.
        raise SlideError(f"its OME-Zarr metadata is damaged or incomplete ({error!r}). Copy it again.") from error
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(sample_if_there, files))
