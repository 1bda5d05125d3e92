"""A feature set's one record, `features/<name>/set.json`: which slides the set holds, and in which version.

Stores never change, but this record does. Every change reads and writes it under one lock, so the shards of a job
array, and any other jobs, can share a set.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from wsi_pipeline.features.identity import KnownSlide
from wsi_pipeline.features.keys import Keys
from wsi_pipeline.features.linked_sets import home_of
from wsi_pipeline.features.masking.masks import RegionKeys
from wsi_pipeline.features.places import stored_slides
from wsi_pipeline.features.records import MaskKind, TileRule
from wsi_pipeline.runner.files import read_record, write_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Fields, Record

SET_FILE = "set.json"
LATEST_JOB_FILE = "jobs/latest.json"

Status = Literal["done", "partial", "pending", "no_tissue", "failed"]


class StoreMasks(Fields):
    """The masks that a slide's regions give, packed, for the store of this `stamp`."""

    stamp: str
    packed: dict[MaskKind, str]


class Member(Fields):
    """A slide in a feature set. Its store counts only if it is of this version.

    Attributes:
        fingerprint: The hash of the slide's bytes. It is empty until a job has read the file.
        source: A hash of those and of the resolution that a manifest gave.
        replaced: Whether a job with other settings has since found other bytes under this id.
        regions: The regions that the latest job to be given this slide asked for.
        masks: What those regions keep of its store, once that is known.
        unsound: Why its store must not be used, if it was made from wrong pixels.
        status: What became of an imported file. A slide has none, since its results show how far it is.
        message: Why its import failed.
    """

    fingerprint: str = ""
    source: str = ""
    replaced: bool = False
    regions: RegionKeys = {}
    masks: StoreMasks | None = None
    unsound: str = ""
    status: Status | None = None
    message: str = ""


class SetRecord(Record):
    """The slides of one feature set.

    Attributes:
        slides: Every slide that any call gave it, by id.
        latest: The slides of the latest call that was given several, and those that were given singly since.
        keys: The folders of the latest job. An imported set has none.
        for_prediction: Whether it holds the slides given to `predict` and `embed`, apart from any training set.
        superseded: Whether another set has taken its place, so that it is used only when it is named in full.
        rules: The rules for choosing tiles that its jobs asked for. A selection's masks are among its members'.
    """

    slides: dict[str, Member] = {}
    latest: list[str] = []
    keys: Keys | None = None
    for_prediction: bool = False
    superseded: bool = False
    rules: list[TileRule] = []


class LatestJob(Record):
    """What `status` and the viewer show. It lists `slides` only if the job stopped short of a feature set."""

    keys: Keys
    slides: dict[str, Member] = {}


def set_record_path(folder: OutputFolder, name: str) -> Path:
    if not folder.is_linked(name):
        return folder.notes / "features" / name / SET_FILE
    beside_stores = folder.feature_set(name) / SET_FILE
    home = None if beside_stores.exists() else home_of(folder, name)
    return set_record_path(*home) if home else beside_stores  # Its own folder may be of an earlier format.


def read_set_record(folder: OutputFolder, name: str) -> SetRecord | None:
    return read_record(set_record_path(folder, name), SetRecord)


def all_set_records(folder: OutputFolder) -> dict[str, SetRecord]:
    paths = sorted(folder.notes.glob(f"features/*/{SET_FILE}"))
    records = {path.parent.name: read_record(path, SetRecord) for path in paths}
    return {name: record for name, record in records.items() if record}


def read_latest_job(folder: OutputFolder) -> LatestJob | None:
    return read_record(folder.notes / LATEST_JOB_FILE, LatestJob)


@contextmanager
def changing_set(folder: OutputFolder, name: str) -> Iterator[SetRecord]:
    """Yield a set's record, or a new one, and save whatever is changed in it."""
    with folder.lock("notes", SET_FILE):
        record = read_set_record(folder, name) or SetRecord()
        before = record.model_dump_json()
        yield record
        if record.model_dump_json() != before:
            write_record(set_record_path(folder, name), record)


def record_job(
    folder: OutputFolder,
    keys: Keys,
    given: Mapping[str, RegionKeys],
    identified: Sequence[KnownSlide],
    for_prediction: bool,
) -> list[str]:
    """Enter a job's slides in its feature sets, and return the ids that stood for other files until now.

    Args:
        folder: The output folder.
        keys: The job's keys.
        given: The regions of all slides of the call. Each shard enters all, so that one that never starts shows.
        identified: The slides of this shard.
        for_prediction: Whether the slides are kept apart from the training sets, whose ids they may repeat.
    """
    # A file that cannot be read today says nothing about whether its features are outdated.
    versions = {slide.id: slide for slide in identified if not slide.problem}
    own_sets = keys.feature_sets if keys.until == "extract" else ()
    replaced: set[str] = set()

    if not for_prediction:
        for path in sorted(folder.root.glob(f"features/*/{SET_FILE}")):
            if path.parent.name not in own_sets:
                with changing_set(folder, path.parent.name) as record:
                    replaced.update(_notice_versions(record, keys, versions))

    for name in own_sets:
        with changing_set(folder, name) as record:
            replaced.update(_enter(record.slides, given, versions))
            # A workflow manager starts a job for each slide, and none of those leaves the others out.
            record.latest = sorted({*record.latest, *given}) if len(given) <= 1 else list(given)
            record.keys = keys
            record.for_prediction = for_prediction

    with folder.lock("notes"):
        latest = LatestJob(keys=keys)
        if not own_sets:
            before = read_latest_job(folder)
            if before and before.keys.tiles == keys.tiles:
                latest.slides = before.slides
            replaced.update(_enter(latest.slides, given, versions))
        write_record(folder.notes / LATEST_JOB_FILE, latest)
    return sorted(replaced)


def record_masks(
    folder: OutputFolder, name: str, masks: Mapping[str, StoreMasks], regions: Mapping[str, RegionKeys]
) -> None:
    """Enter the masks that a job's `regions` gave, unless another job has since asked for other regions."""
    with changing_set(folder, name) as record:
        for slide, own in masks.items():
            if slide in record.slides and record.slides[slide].regions == regions[slide]:
                record.slides[slide].masks = own


def record_rules(
    folder: OutputFolder, name: str, rules: Sequence[TileRule], flagged: Collection[MaskKind], slides: Collection[str]
) -> None:
    """Enter the rules of a job on these slides. `flagged` are the kinds of mask that it turned on or off.

    Bags must be alike, so a rule holds for the whole set. A job that was given only some of its slides therefore
    keeps the rules that it says nothing about.
    """
    with changing_set(folder, name) as record:
        earlier = record.rules if record.slides.keys() - set(slides) else []
        record.rules = [*(rule for rule in earlier if rule.kind not in flagged), *rules]


def record_unsound(folder: OutputFolder, name: str, slide: str, fingerprint: str, why: str) -> None:
    """Keep a set from using its store of this slide, which was found to be made from wrong pixels."""
    with changing_set(folder, name) as record:
        if slide in record.slides and record.slides[slide].fingerprint == fingerprint:
            record.slides[slide].unsound = why


def begin_import(folder: OutputFolder, name: str, slides: Sequence[str]) -> None:
    """Enter an import's files as pending, so that it shows if it stops. The stores of earlier imports stay listed."""
    with changing_set(folder, name) as record:
        record.slides = {slide: Member(status="done") for slide in stored_slides(folder.feature_set(name))}
        record.slides |= {slide: Member(status="pending") for slide in slides}
        record.latest = list(slides)


def record_imported(folder: OutputFolder, name: str, outcomes: Mapping[str, Member]) -> None:
    """Enter what became of the files that an import got to. One that failed is not among its `latest` slides."""
    with changing_set(folder, name) as record:
        record.slides |= outcomes
        record.latest = [slide for slide in record.latest if record.slides[slide].status != "failed"]


def _enter(
    members: dict[str, Member], given: Mapping[str, RegionKeys], versions: Mapping[str, KnownSlide]
) -> list[str]:
    """Add or update the members that a job was given, and return those whose bytes are now others."""
    replaced = []
    for slide, regions in given.items():
        if slide not in members:
            members[slide] = Member()
        member = members[slide]
        if member.regions != regions:
            member.regions = regions
            member.masks = None
        if slide in versions and _take_version(member, versions[slide]):
            replaced.append(slide)
    return replaced


def _notice_versions(record: SetRecord, keys: Keys, versions: Mapping[str, KnownSlide]) -> list[str]:
    """Tell a training set that is not the job's own which slides have changed, and return those with other bytes."""
    if record.keys is None or record.for_prediction:
        return []
    replaced = []
    for slide in versions.keys() & record.slides.keys():
        member = record.slides[slide]
        if record.keys.tissue == keys.tissue:
            is_news = _take_version(member, versions[slide])
        else:  # A resolution that was given with other slide settings says nothing about this set.
            differs = member.fingerprint not in ("", versions[slide].fingerprint)
            is_news = differs and not member.replaced
            member.replaced = differs
        if is_news:
            replaced.append(slide)
    return replaced


def _take_version(member: Member, slide: KnownSlide) -> bool:
    """Make this the member's version. Return True if it had other bytes, and nobody has been told."""
    is_news = member.fingerprint not in ("", slide.fingerprint) and not member.replaced
    if member.source != slide.source or member.replaced:
        member.fingerprint = slide.fingerprint
        member.source = slide.source
        member.replaced = False
    return is_news
