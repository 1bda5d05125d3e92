"""From format 2 to format 3: tissue, tiles, stores and the folder's notes on its slides.

Format 2 kept one *roster*, jobs/slides.json, with an *enrolment* of slides for each *plan* of keys. Regions were cut
from the outlines, so a slide with other regions went to a later *edition* of its keys, `<key>.2`. There were two tissue
finders, the ink rules 1 and 2. Format 3 has a record for each feature set, and masks in place of editions.

The old sets stay as they are, under their own names. Today's keys differ, so a new run makes a set beside them, and
borrows their rows.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import PipelineError
from wsi_pipeline.stages.slides.find.finding import SlideFile, slide_files
from wsi_pipeline.stages.slides.find.sampling import sample_files
from wsi_pipeline.upgrade.format_1 import read_as_format_2
from wsi_pipeline.upgrade.format_2_imports import forget_guessed_scale
from wsi_pipeline.upgrade.old_records import Json, Migration, read_old_record

EVERY_IMAGE = "-all"
"""Format 2 ended the fingerprint of a file of several scans with this. Format 1 read only the first of them."""
REGION_KINDS = ("include", "exclude")
REMOVED_SETTINGS = ("ink_rule", "include", "exclude", "include_classes", "exclude_classes")


def notes(root: Path) -> dict[str, Json]:
    """Return the records that the folder lacks, by their paths inside it."""
    roster = read_as_format_2("roster", root / "jobs" / "slides.json")
    if roster is None:  # Its sets are then taken as they lie.
        return {}
    paths = {plain_fingerprint(fingerprint): path for fingerprint, path in roster["paths"].items()}
    records = {"jobs/paths.json": {"paths": paths}}
    members = _Members(root, roster, paths)

    enrolments = roster["enrolments"]
    for number, enrolment in enumerate(enrolments):
        for name in enrolment["plan"]["feature_sets"]:
            if (root / "features" / name).is_dir():
                record = _extracted_set(root, name, enrolment, members, records.get(f"features/{name}/set.json"))
                record["superseded"] = _is_superseded(root, name, enrolment, enrolments[number + 1 :])
                records[f"features/{name}/set.json"] = record
    for name, note in roster["imports"].items():
        records[f"features/{name}/set.json"] = _imported_set(root, name, note)
    if enrolments:
        latest = enrolments[-1]
        records["jobs/latest.json"] = {"keys": _keys(latest["plan"]), "slides": members.of(latest)}
    return records


def why_unsound(root: Path, store: Path, slide: SlideFile) -> str | None:
    """Say why a store's features must not be used, if an earlier release made them from wrong pixels.

    Args:
        root: The output folder.
        store: The store's folder. One of today's format is always sound.
        slide: The file that it was made from.
    """
    return _why_misread(root, store / "zarr.json", "store", slide)


def plain_fingerprint(fingerprint: str) -> str:
    return fingerprint.removesuffix(EVERY_IMAGE)


def upgrade_features(features: Json) -> Json:
    """Return what a run or a model says of its features, with the tissue finder and the regions out of its settings."""
    segment = features["settings"].get("segment")
    if segment is None:
        return features
    kept = {name: value for name, value in segment.items() if name not in REMOVED_SETTINGS}
    return features | {
        "settings": features["settings"] | {"segment": kept},
        "tissue_finder": segment.get("ink_rule", 1),
        "masks": [kind for kind in sorted(REGION_KINDS) if segment.get(kind)],
    }


class _Members:
    """Turns an enrolment's slides into a set's members. Each file that is still in place is looked at once."""

    def __init__(self, root: Path, roster: Json, paths: dict[str, str]) -> None:
        self._root = root
        self._paths = paths
        self._fingerprints = roster["fingerprints"]
        self._faults: dict[tuple[str, str], str] = {}

    def of(self, enrolment: Json) -> dict[str, Json]:
        plan = enrolment["plan"]
        members = {}
        for slide, (fingerprint, source) in enrolment["slides"].items():
            latest = self._fingerprints.get(slide, fingerprint)
            replaced = bool(fingerprint) and plain_fingerprint(latest) != plain_fingerprint(fingerprint)
            members[slide] = {
                "fingerprint": plain_fingerprint(fingerprint),
                "source": source,
                "replaced": replaced and not plan["for_prediction"],
                "unsound": self._fault(plan, slide, fingerprint, latest),
            }
        return members

    def _fault(self, plan: Json, slide: str, fingerprint: str, latest: str) -> str:
        if latest == fingerprint + EVERY_IMAGE:
            return "its earlier results covered only the first image of its file"
        key = (plan["tissue_key"], slide)
        if key not in self._faults:
            self._faults[key] = ""
            # A file that is out of reach is looked at by the first run that would borrow its rows.
            with suppress(OSError, PipelineError):
                file = self._file_in_place(plain_fingerprint(fingerprint))
                tissue = self._root / "tissue" / plan["tissue_key"] / f"{slide}.json"
                self._faults[key] = (file and _why_misread(self._root, tissue, "tissue", file)) or ""
        return self._faults[key]

    def _file_in_place(self, fingerprint: str) -> SlideFile | None:
        path = self._paths.get(fingerprint)
        if not path or not Path(path).exists():
            return None
        file = slide_files([path], warn=lambda message: None, is_result=lambda location: False)[0]
        return file if digest(sample_files(file)) == fingerprint else None


def _why_misread(root: Path, path: Path, kind: str, slide: SlideFile) -> str | None:
    record = read_old_record(kind, path)
    if record is None:
        return None
    from wsi_pipeline.upgrade.misread import why_misread  # It loads the slide libraries.

    return why_misread(
        slide,
        first_image_only=not record["fingerprint"].endswith(EVERY_IMAGE),
        fallback_mpp=record.get("fallback_mpp"),
        made=path.stat().st_mtime,
        out=root,
    )


def _extracted_set(root: Path, name: str, enrolment: Json, members: _Members, so_far: Json | None) -> Json:
    """A set is in several enrolments if it was made both alone and together with another encoder's."""
    plan = enrolment["plan"]
    slides = so_far["slides"] if so_far else {slide: {} for slide in _stored_slides(root, name)}
    for slide, member in members.of(enrolment).items():
        if member["source"] or slide not in slides:
            slides[slide] = member
    return {
        "slides": slides,
        "latest": enrolment["latest"],
        "keys": _keys(plan),
        "for_prediction": plan["for_prediction"],
    }


def _is_superseded(root: Path, name: str, enrolment: Json, later: Iterable[Json]) -> bool:
    """Tell whether format 2 passed this set over, for a later edition or for its like under the other ink rule."""
    for other in later:
        plan = other["plan"]
        if plan["for_prediction"] and not enrolment["plan"]["for_prediction"]:
            continue
        other_rule = plan.get("ink_rule", 1) != enrolment["plan"].get("ink_rule", 1)
        for rival in plan["feature_sets"]:
            same_extractor = rival.rpartition("-")[0] == name.rpartition("-")[0]
            is_alike = _without_edition(rival) == _without_edition(name) or (same_extractor and other_rule)
            if rival != name and is_alike and _stored_slides(root, rival):
                return True
    return False


def _imported_set(root: Path, name: str, note: Json) -> Json:
    stored = _stored_slides(root, name)
    if not note["finished"]:  # Which of its bags the stopped import had got to is unknown.
        return {"slides": {slide: {"status": "pending"} for slide in stored}}
    slides: dict[str, Json] = {slide: {"status": "done"} for slide in (*stored, *note["stored"])}
    slides |= {slide: {"status": "no_tissue"} for slide in note["empty"]}
    slides |= {slide: {"status": "failed", "message": why} for slide, why in note["failed"].items()}
    return {"slides": slides, "latest": note["stored"]}


def _keys(plan: Json) -> Json:
    return {
        "until": plan["until"],
        "tissue": plan["tissue_key"],
        "tiles": plan["tiles_key"],
        "feature_sets": plan["feature_sets"],
        "failures": digest(plan["tiles_key"], sorted(plan["feature_sets"])),
        "fallback_mpp": plan["fallback_mpp"],
    }


def _without_edition(name: str) -> str:
    extractor, _, key = name.rpartition("-")
    return f"{extractor}-{key.partition('.')[0]}"


def _stored_slides(root: Path, name: str) -> list[str]:
    return sorted(path.stem for path in (root / "features" / name).glob("*.zarr"))


def _tissue_or_tiles(data: Json, path: Path) -> Json:
    return data | {"fingerprint": plain_fingerprint(data["fingerprint"])}


def _store(data: Json, path: Path) -> Json:
    if "foreign" in data:
        return forget_guessed_scale(data, path)
    upgraded = upgrade_features(data)
    return upgraded | {"fingerprint": plain_fingerprint(data["fingerprint"]), "cut_by": upgraded["masks"]}


RECORDS: dict[str, Migration] = {"tissue": _tissue_or_tiles, "tiles": _tissue_or_tiles, "store": _store}
