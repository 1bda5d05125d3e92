"""Rules that choose among any slide's tiles: --drop-blurred, --drop-patterns, and the selections of `select`.

A region file says which tiles of one slide count. A rule needs no file, so a model keeps the rules that it was
trained with, and applies them to new slides.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np

from wsi_pipeline.features.bags import BagSource, Mask, load_features, pack_mask, store_stamp, unpack_mask
from wsi_pipeline.features.focus import sharp_tiles
from wsi_pipeline.features.masking.masks import min_tissue_of
from wsi_pipeline.features.records import ClassifierRecord, Identity, MaskKind, TileRule
from wsi_pipeline.runner.files import read_record, write_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Record
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.settings.flags import as_typed
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import SlideError, UsageError
from wsi_pipeline.stages.extract.store import SlideFeatures

PATTERNS_FILE = "patterns.json"
"""The classifier in a run of `explore`."""
SELECTION_FILE = ".selection.json"
"""The classifier among the regions that `select` wrote. It marks their folder as a selection, wherever that is."""
EXPLORE = "explore"
SELECTED = 1  # of a selection's two classes

SETTING_OF_KIND: dict[MaskKind, str] = {
    "include": "segment.include",
    "exclude": "segment.exclude",
    "review": "segment.review",
    "blurred": "bags.drop_blurred",
    "patterns": "bags.drop_patterns",
}


class KnownMasks(Record):
    """The masks that one rule gave in one feature set: for each slide, its store's stamp and the packed mask."""

    slides: dict[str, tuple[str, str]] = {}


def flag_kinds(settings: Settings) -> dict[MaskKind, bool]:
    """Return the kinds of mask that a call or its config files set, each with whether it is turned on."""
    kinds = {}
    for kind, setting in SETTING_OF_KIND.items():
        section, _, name = setting.partition(".")
        values = getattr(settings, section)
        if name in values.model_fields_set:
            kinds[kind] = bool(getattr(values, name))
    return kinds


def flag_of(kind: MaskKind) -> str:
    return as_typed(SETTING_OF_KIND[kind])


def how_to_undo(kind: MaskKind) -> str:
    """Return what a user types to do without a kind of mask."""
    if kind in ("review", "blurred"):
        return f"--set {SETTING_OF_KIND[kind].partition('.')[2]}=false"
    return f"{flag_of(kind)} none"


def rules_of_call(settings: Settings, folder: OutputFolder, identity: Identity) -> list[TileRule]:
    """Return the rules that a call asks for, on features of this identity."""
    rules = []
    if settings.bags.drop_blurred:
        rules.append(TileRule(kind="blurred"))
    if settings.bags.drop_patterns:
        rules.append(_pattern_rule(settings, folder, identity))
    region_folders: dict[MaskKind, Path | None] = {
        "include": settings.segment.include,
        "exclude": settings.segment.exclude,
    }
    for kind, regions in region_folders.items():
        if regions and (regions / SELECTION_FILE).exists():
            learnt = read_classifier(regions / SELECTION_FILE)
            classifier = learnt.classifier if learnt.identity == identity else None
            rules.append(TileRule(kind=kind, classifier=classifier, name=learnt.name))
    return rules


def read_classifier(path: Path) -> ClassifierRecord:
    record = read_record(path, ClassifierRecord)
    if not record:
        raise Damaged(f"{path} is damaged. Repeat the command that made it, to rebuild it.")
    return record


def lasting_name(learnt: ClassifierRecord) -> str:
    """Return the name by which --patterns-from finds this very run, even after another has taken its own."""
    return f"{learnt.name}-{learnt.key[:8]}"


def rule_masks(rule: TileRule, source: BagSource) -> dict[str, Mask]:
    """Return the rows of each slide's whole store that a rule keeps. A store is classified only once."""
    if rule.kind == "patterns" and not rule.classifier:
        raise UsageError(
            "The slides were last run with --drop-patterns, but those patterns were learnt from slides that have been "
            "forgotten. Run `explore` again and choose anew, or give --drop-patterns none."
        )
    folder = source.folder
    path = folder.jobs / "masks" / f"{digest(source.feature_set, rule.key)}.json"
    known = read_record(path, KnownMasks) or KnownMasks()
    found = {}
    masks = {}
    for slide, bag in source.stamps.items():
        stamp, packed = known.slides.get(slide, ("", ""))
        if stamp == store_stamp(bag):
            masks[slide] = unpack_mask(packed)
            continue
        masks[slide] = _store_mask(rule, source, slide)
        if rule.classifier:
            found[slide] = (store_stamp(bag), pack_mask(masks[slide]))
    if found:
        with suppress(OSError):  # The folder may be read-only.
            write_record(path, KnownMasks(slides=known.slides | found))
    return masks


def classified_mask(rule: TileRule, tiles: SlideFeatures, min_inside: float) -> Mask:
    """Return the tiles that a rule with a classifier keeps. `min_inside` is as for --include."""
    assert rule.classifier
    classes = rule.classifier.classify(tiles.features)
    if rule.kind == "patterns":
        return ~np.isin(classes + 1, rule.patterns)
    selected = classes == SELECTED
    if tiles.coords is None or not tiles.footprint:
        return selected if rule.kind == "include" else ~selected
    from wsi_pipeline.stages.tile.mask import region_mask, tile_outlines

    # Training went by the regions' files. Where tiles overlap, those hold parts of the neighbours too.
    regions = tile_outlines(tiles.coords[selected], tiles.footprint)
    if rule.kind == "include":
        return region_mask(tiles.coords, tiles.footprint, include=regions, min_inside=min_inside)
    return region_mask(tiles.coords, tiles.footprint, exclude=regions)


def _store_mask(rule: TileRule, source: BagSource, slide: str) -> Mask:
    stored = source.store(slide)
    if rule.kind != "blurred":
        return classified_mask(rule, load_features(stored), min_tissue_of(stored.record))
    try:
        return sharp_tiles(source.folder, source.feature_set, slide, stored)
    except SlideError as error:
        raise UsageError(f"Cannot leave out the blurred tiles of {slide}: {error}") from error


def _pattern_rule(settings: Settings, folder: OutputFolder, identity: Identity) -> TileRule:
    learnt = _explored(settings, folder)
    if learnt.identity != identity:
        raise UsageError(
            f"--drop-patterns: the patterns of {learnt.name} were found in other features. Run `explore` on these, "
            "and choose among its patterns."
        )
    patterns = sorted(settings.bags.drop_patterns)
    count = learnt.classifier.classes
    if patterns[0] < 1 or patterns[-1] > count:
        raise UsageError(f"--drop-patterns: {learnt.name} has the patterns 1 to {count}. Choose among those.")
    return TileRule(kind="patterns", classifier=learnt.classifier, patterns=patterns)


def _explored(settings: Settings, folder: OutputFolder) -> ClassifierRecord:
    """Return the patterns that --patterns-from names: by a run's name, its lasting name, or its path."""
    name = settings.bags.patterns_from or EXPLORE
    runs = {path.parent.name: path for path in folder.runs.glob(f"*/{PATTERNS_FILE}")}
    is_from_config = "bags.drop_patterns" not in settings.set_by_call
    if is_from_config and not settings.bags.patterns_from and any(run.startswith(f"{EXPLORE}-") for run in runs):
        raise UsageError(
            "A config file sets drop_patterns, and `explore` has been run more than once, so the numbers may have "
            "changed. Say whose they are: the page of each run gives the value for --patterns-from."
        )
    for path in (runs.get(name), Path(name).expanduser() / PATTERNS_FILE):
        if path and path.exists():
            return read_classifier(path)
    before_renaming = runs.get(name.rpartition("-")[0])
    if before_renaming and lasting_name(learnt := read_classifier(before_renaming)) == name:
        return learnt
    raise UsageError(
        f"--drop-patterns: {folder.runs} has no run of `explore` called {name!r}. "
        "Run `wsi-pipeline explore` first, name its run with --patterns-from, or give --drop-patterns none."
    )
