"""What a set's stores say of its slides as a cohort: each one's mean feature, and which are duplicates.

Both take a read of every store, so they are kept under `jobs/summaries/`. They go by the stores' stamps, and may be
deleted at any time.
"""

import io
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from wsi_pipeline.features.bags import load_features
from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.places import store_place
from wsi_pipeline.runner.console import ProgressDisplay
from wsi_pipeline.runner.files import read_record, write_atomic, write_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Record
from wsi_pipeline.runner.stored import Stored
from wsi_pipeline.stages.cohort.patients import merge_groups
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.extract.duplicates import Section, pairs_to_compare, summarise
from wsi_pipeline.stages.extract.store import SlideFeatures

VERSION = 1  # Raise it with any change to what counts as a duplicate.
VALUES_IN_MEMORY = 50_000_000  # of the slides that are being compared
REMEMBERED_COHORTS = 20


class Comparisons(Record):
    """What is known of the duplicates among a set's stores. A pair is two stamps, with a space between them.

    Attributes:
        is_same: The verdict on each pair that has been compared.
        cohorts: The pairs of duplicates in each of the latest cohorts, by a key of its stamps.
    """

    is_same: dict[str, bool] = {}
    cohorts: dict[str, list[str]] = {}


def summaries_folder(folder: OutputFolder) -> Path:
    return folder.jobs / "summaries"


def summary_files(folder: OutputFolder, feature_set: str) -> tuple[Path, Path]:
    """Return the files that keep a set's summaries and its comparisons."""
    return (
        summaries_folder(folder) / f"{feature_set}.npz",
        summaries_folder(folder) / f"{feature_set}.{VERSION}.json",
    )


def slide_summaries(features: FeatureSet, slides: Collection[str]) -> np.ndarray:
    """Return the mean and the standard deviation of each slide's whole store, [slides, 2, width]."""
    path, _ = summary_files(features.folder, features.name)
    known: dict[str, np.ndarray] = {}
    with suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(path) as saved:
        known = dict(zip(saved["stamps"].tolist(), saved["summaries"], strict=True))
    stamps = {slide: features.stores[slide].stamp for slide in slides}
    new = [slide for slide, stamp in stamps.items() if stamp not in known]
    if new:
        with ProgressDisplay("Summaries", len(new), quiet=True) as display:
            for slide in new:
                known[stamps[slide]] = summarise(_whole_store(features, slide).features)
                display.finish(slide, "read")
        content = io.BytesIO()
        np.savez(content, stamps=list(known), summaries=np.stack(list(known.values())))
        with suppress(OSError):  # The folder may be read-only.
            write_atomic(path, content.getvalue())
    return np.stack([known[stamp] for stamp in stamps.values()])


def find_duplicates(features: FeatureSet, slides: Collection[str]) -> dict[str, str]:
    """Return, for each of these slides that shows the same section as another, the first slide of its group."""
    by_file: dict[str, list[str]] = {}
    for slide in sorted(slides):
        by_file.setdefault(features.stores[slide].fingerprint, []).append(slide)
    slide_of = {features.stores[first].stamp: first for first, *_ in by_file.values()}

    _, path = summary_files(features.folder, features.name)
    known = read_record(path, Comparisons) or Comparisons()
    key = digest(sorted(slide_of))
    if key not in known.cohorts:
        found = _same_sections(features, slide_of, known.is_same)
        known.cohorts = dict([*known.cohorts.items(), (key, found)][-REMEMBERED_COHORTS:])
        with suppress(OSError):
            write_record(path, known)
    pairs = [[slide_of[stamp] for stamp in pair.split()] for pair in known.cohorts[key]]
    return merge_groups([*pairs, *(copies for copies in by_file.values() if len(copies) > 1)])


def _same_sections(features: FeatureSet, slide_of: dict[str, str], is_same: dict[str, bool]) -> list[str]:
    """Return the pairs of duplicates among these stamps, and add each new verdict to `is_same`."""
    stamps = sorted(slide_of)
    if len(stamps) < 2:
        return []
    stores = [features.stores[slide_of[stamp]] for stamp in stamps]
    summaries = slide_summaries(features, [slide_of[stamp] for stamp in stamps])
    tiles = [store.tiles for store in stores]
    pairs = [f"{stamps[one]} {stamps[other]}" for one, other in pairs_to_compare(summaries, tiles)]

    @lru_cache(max(2, int(VALUES_IN_MEMORY / (np.quantile(tiles, 0.9) * stores[0].width))))
    def section(stamp: str) -> Section:
        return Section(_whole_store(features, slide_of[stamp]))

    for pair in pairs:
        if pair not in is_same:
            one, other = map(section, pair.split())
            is_same[pair] = one.is_same_as(other)
    return [pair for pair in pairs if is_same[pair]]


def _whole_store(features: FeatureSet, slide: str) -> SlideFeatures:
    place = store_place(features.folder.feature_set(features.name), slide)
    return load_features(Stored(place, features.stores[slide]))
