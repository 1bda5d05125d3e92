"""Samples of a slide's bytes: enough to tell it from another slide, without reading gigabytes."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from wsi_pipeline.stages.common.errors import PipelineError, SlideError
from wsi_pipeline.stages.slides.find.finding import SlideFile
from wsi_pipeline.stages.slides.find.names import has_extension, is_folder
from wsi_pipeline.stages.slides.find.zarr_files import METADATA_FILES, ZarrFolder
from wsi_pipeline.stages.slides.remote import requests
from wsi_pipeline.stages.slides.remote.byte_files import Span, open_bytes
from wsi_pipeline.stages.slides.remote.location import Location, Remote, children

SAMPLES = 32
SAMPLE_BYTES = 16 << 10
SAMPLED_CHUNKS = 16  # of a Zarr image's finest level, and of its coarsest
COUNTED_CHUNKS = 1024  # of its coarsest level


class Sample(NamedTuple):
    """A file's size, and a hash of evenly spread stretches of it."""

    size: int
    sha256: str


def sample_files(slide: SlideFile) -> list[Sample]:
    """Return a sample of each of a slide's files. They are the same wherever the slide lies."""
    if is_folder(slide.path):
        return _sample_zarr(ZarrFolder(slide.path))
    return sorted(_sample(path, SAMPLES) for path in slide.parts or (slide.path, *companions(slide.path)))


def companions(path: Location) -> list[Location]:
    """Return the files that hold the pixels of a format whose named file is only an index."""
    if has_extension(path, ".mrxs"):
        return [file for file, _ in children(path.parent / path.stem) if has_extension(file, (".dat", ".ini"))]
    if has_extension(path, (".vms", ".vmu")):
        values = [line.partition("=")[2].strip() for line in path.read_bytes().decode("latin-1").splitlines()]
        return [path.parent / value for value in values if value and (path.parent / value).is_file()]
    return []


def _sample(path: Location, count: int) -> Sample:
    with open_bytes(path) as file:
        if file.size > count * SAMPLE_BYTES:
            spans = [Span(step * (file.size - SAMPLE_BYTES) // (count - 1), SAMPLE_BYTES) for step in range(count)]
        else:
            spans = [Span(0, file.size)]
        file.prefetch(spans)
        return Sample(file.size, hashlib.sha256(b"".join(file.read(*span) for span in spans)).hexdigest())


def _sample_zarr(folder: ZarrFolder) -> list[Sample]:
    """Sample the metadata and some chunks, and note which chunks of each coarsest level are absent.

    An absent chunk reads as glass. The reader checks that against a coarser level, which the coarsest one lacks. So
    a copy that was unfinished there must count as another slide once it is finished.
    """
    from wsi_pipeline.stages.slides.find.zarr_arrays import chunk_files

    sampled: list[Location] = []
    counted: list[Location] = []
    try:
        for pyramid in folder.pyramids():
            sampled += [pyramid.folder / name for name in METADATA_FILES]
            for level in dict.fromkeys([pyramid.levels[0], pyramid.levels[-1]]):
                sampled += [level / name for name in METADATA_FILES]
                sampled += chunk_files(folder, level, SAMPLED_CHUNKS)
            counted += chunk_files(folder, pyramid.levels[-1], COUNTED_CHUNKS)
    except (PipelineError, PermissionError):
        raise
    except Exception as error:  # Damaged metadata can trip zarr in any way.
        raise SlideError(
            f"its OME-Zarr metadata is damaged or incomplete ({error!r}). Let its copy finish, or copy it again."
        ) from error

    def sample(path: Location) -> Sample:
        return folder.if_there(lambda: _sample(path, 2)) or Sample(0, "")

    def is_absent(path: Location) -> bool:
        return not folder.if_there(lambda: requests.object_info(path.url) if isinstance(path, Remote) else path.stat())

    counted = [path for path in counted if path not in sampled]
    with ThreadPoolExecutor(8) as pool:
        samples = list(pool.map(sample, sampled))
        absent = bytes(pool.map(is_absent, counted))
    if any(absent):
        samples.append(Sample(0, hashlib.sha256(absent).hexdigest()))
    return samples
