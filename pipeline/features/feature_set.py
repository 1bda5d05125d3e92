"""A feature set as training and prediction see it: one bag for each slide. No slide, encoder or network is needed.

`open_set` reads the set's record, checks the stores that it lists, and gives each its mask.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_low

import numpy as np

from wsi_pipeline.features.bags import BagSource, Mask, bag_stamp, load_coords, unpack_mask
from wsi_pipeline.features.focus import quality_warnings
from wsi_pipeline.features.linked_sets import home_of
from wsi_pipeline.features.masking.masks import (
    NO_INCLUDE_FILE,
    NO_TILE_LEFT,
    Regions,
    combined,
    lacks_include_file,
    min_tissue_of,
    with_files,
)
from wsi_pipeline.features.masking.tile_rules import flag_kinds, flag_of, how_to_undo, rule_masks, rules_of_call
from wsi_pipeline.features.places import slide_place, store_place, stored_slides
from wsi_pipeline.features.records import ExtractedStore, Features, MaskKind, Store, TileRule, Tissue
from wsi_pipeline.features.set_choice import Candidate, choose_set
from wsi_pipeline.features.set_record import Member, SetRecord, changing_set, set_record_path
from wsi_pipeline.features.steps.slide_state import REPLACED, SlideState, member_state
from wsi_pipeline.features.steps.tiles import tile_grid, tiles_among
from wsi_pipeline.runner.console import say, warn
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.forgotten import forgotten_among
from wsi_pipeline.runner.stored import Damaged, Stored
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import SlideError, UsageError, listing
from wsi_pipeline.stages.evaluate.confidence.tiling import Tiling, differ
from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.tile.settings import TileSettings

UNLISTED = "its store was copied here, and is not in the set's record; run the slide, which encodes nothing again"
NOT_MASKED = "the job stopped before its regions were applied; run it again"
NO_STORE_IN_COPY = "it has no store there, so it had no tissue, failed, or was not copied"
MOST_REASONS = 4  # for leaving slides out, that each get a warning


@dataclass(frozen=True)
class FeatureSet:
    """The bags of a feature set, by slide.

    Attributes:
        folder: The output folder.
        name: The set's folder under features/.
        stores: The record of each bag's store.
        masks: The rows that a bag keeps, for the slides that have a mask.
        mask_kinds: The kinds of mask that were asked for.
        rules: The rules behind those masks, where a mask can be made for new slides too.
        left_out: The states of the slides that were meant for the set, and have no bag.
        from_earlier_calls: The slides that the latest `run` or `import` into the set was not given.
    """

    folder: OutputFolder
    name: str
    stores: dict[str, Store]
    masks: dict[str, Mask] = field(default_factory=dict)
    mask_kinds: frozenset[MaskKind] = frozenset()
    rules: tuple[TileRule, ...] = ()
    left_out: list[SlideState] = field(default_factory=list)
    from_earlier_calls: frozenset[str] = frozenset()

    def tiles(self, slide: str) -> int:
        """Return the number of tiles in a slide's bag."""
        return int(self.masks[slide].sum()) if slide in self.masks else self.stores[slide].tiles

    def stamps(self, slides: Iterable[str]) -> dict[str, str]:
        """Return the stamp of each slide's bag, which names its store and its mask."""
        return {slide: bag_stamp(self.stores[slide], self.masks.get(slide)) for slide in slides}

    def source(self, slides: Iterable[str] | None = None) -> BagSource:
        """Return what reads the bags of these slides, or of all."""
        return BagSource(self.folder, self.name, self.stamps(self.stores if slides is None else slides))

    def describe(self, slides: Sequence[str]) -> Features:
        """Return what a run records of the features of these slides. Refuse them if their tiles differ in width."""
        stores = [self.stores[slide] for slide in slides]
        self._refuse_other_widths(slides)
        # Stores differ only in settings outside the key. One that needed a fallback resolution says what it was.
        example = max(stores, key=lambda store: bool(store.fallback_mpp))
        extracted = example if isinstance(example, ExtractedStore) else None
        return Features(
            name=self.name,
            identity=example.identity,
            settings=example.settings,
            width=example.width,
            tiling=Tiling.of(map(_tile_side, stores)),
            tissue_finder=extracted.tissue_finder if extracted else None,
            masks=sorted(self.mask_kinds.union(extracted.cut_by if extracted else ())),
            rules=list(self.rules),
        )

    def with_rules(self, rules: Iterable[TileRule]) -> "FeatureSet":
        """Return the set with these rules applied to its bags too. A slide that they leave no tile is left out."""
        new = [rule for rule in rules if rule not in self.rules]
        if not new:
            return self
        masks = dict(self.masks)
        for rule in new:
            for slide, mask in rule_masks(rule, self.source()).items():
                masks[slide] = mask & masks.get(slide, True)
        reason = f"no tile is left by the rule that {' and '.join(rule.describe() for rule in new)}"
        emptied = [SlideState(slide, "no_tissue", tiles=0, message=reason) for slide in masks if not masks[slide].any()]
        kept = [slide for slide in self.stores if masks[slide].any()]
        if not kept:
            raise UsageError(f"In every slide, {reason}. {how_to_undo(new[0].kind)} turns that off.")
        if emptied:
            warn(f"{len(emptied)} left out of {self.name}: {reason}: {listing([state.id for state in emptied])}")
        return replace(
            self,
            stores={slide: self.stores[slide] for slide in kept},
            masks={slide: masks[slide] for slide in kept},
            mask_kinds=self.mask_kinds | {rule.kind for rule in new},
            rules=(*self.rules, *new),
            left_out=sorted([*self.left_out, *emptied], key=lambda state: state.id),
        )

    def warnings(self, slides: Sequence[str]) -> list[str]:
        """Return what only the user can judge about using these slides together."""
        warnings = []
        # A cohort may come in batches, each deleted to make room for the next, so a missing file withdraws nothing.
        earlier = [slide for slide in slides if slide in self.from_earlier_calls]
        if earlier:
            warnings.append(
                f"{len(earlier)} slides that the latest `run` or `import` left out are used too: {listing(earlier)}. "
                "--exclude-slides leaves out any that do not belong."
            )
        doubted = defaultdict(list)
        path = self.folder.feature_set(self.name)
        for slide in slides:
            for reason in quality_warnings(path, slide, self.stores[slide]):
                doubted[reason].append(slide)
        warnings += [f"{listing(names, 5)}: {reason}" for reason, names in doubted.items()]
        sides = {slide: _tile_side(self.stores[slide]) for slide in slides}
        usual, odd = _odd_widths({slide: side for slide, (side, mpp) in sides.items() if side and not mpp})
        if odd:
            warnings.append(
                f"Most tiles are {usual:.0f} pixels wide, but not those of {listing(list(odd))}. Their width in "
                "microns is unknown, so that is right only if the scans' resolutions differ as much."
            )
        return warnings

    def _refuse_other_widths(self, slides: Sequence[str]) -> None:
        sides = {slide: _tile_side(self.stores[slide]) for slide in slides}
        usual, odd = _odd_widths({slide: side * mpp for slide, (side, mpp) in sides.items() if side and mpp})
        if odd:
            named = listing([f"{slide} ({microns:.0f} µm)" for slide, microns in odd.items()])
            raise UsageError(
                f"Most tiles in {self.name} are {usual:.0f} µm wide, but not those of {named}, so their features mean "
                "something else. Leave them out with --exclude-slides, or extract them again at the same width. "
                "If they were imported with a wrong --slide-mpp, import them again with their own."
            )


def open_set(
    folder: OutputFolder,
    settings: Settings,
    fitting: Features | None = None,
    for_training: bool = False,
    unmasked: Collection[MaskKind] = (),
) -> FeatureSet:
    """Open the stored set that a call means, with the call's masks.

    A slide keeps the masks of the latest job that was given it. Each of this call's flags for regions or bags
    replaces the mask of its own kind, for this call alone.

    Args:
        folder: The output folder.
        settings: The call's settings, with --features and the region flags.
        fitting: The features of the model that is to be applied, if any.
        for_training: Whether a model is to be trained on it. `predict` then adds no more slides to it.
        unmasked: The kinds of mask that the latest job's do not hold for, since the caller makes its own.
    """
    chosen = choose_set(folder, settings.features, settings, fitting.identity if fitting else None)
    record = _usable_record(chosen)
    if for_training and record.for_prediction and not folder.is_linked(chosen.name):
        with changing_set(folder, chosen.name) as changed:
            changed.for_prediction = False

    current, without_store = _current_stores(folder, chosen.name, record)
    masking = _Masking(folder, chosen.name, record, settings.segment, overridden={*flag_kinds(settings), *unmasked})
    masking.refuse_partial_include(current)
    bags = {slide: stored.record for slide, stored in current.items() if masking.apply(slide, stored)}

    left_out = masking.left_out + without_store
    _tell_left_out(chosen.name, left_out)
    if not bags:
        raise _nothing_usable(chosen.name)
    of_call = rules_of_call(settings, folder, next(iter(bags.values())).identity)
    recorded = [rule for rule in record.rules if rule.kind not in masking.overridden]
    rules = [*recorded, *of_call]
    features = FeatureSet(
        folder,
        chosen.name,
        stores=bags,
        masks=masking.masks,
        mask_kinds=frozenset(masking.kinds),
        rules=tuple(rule for rule in rules if rule.is_selection and rule.kind in masking.kinds),
        left_out=sorted(left_out, key=lambda state: state.id),
        from_earlier_calls=frozenset(bags.keys() - set(record.latest)),
    ).with_rules(rule for rule in rules if not rule.is_selection)
    tell_masks(features, kept_from_run=features.mask_kinds - masking.overridden)
    return features


def open_whole_stores(folder: OutputFolder, settings: Settings) -> FeatureSet:
    """Open the stored set that a call means with no masks at all, so that each bag is its slide's whole store."""
    chosen = choose_set(folder, settings.features, settings)
    current, without_store = _current_stores(folder, chosen.name, _usable_record(chosen))
    if not current:
        raise _nothing_usable(chosen.name)
    stores = {slide: stored.record for slide, stored in current.items()}
    return FeatureSet(folder, chosen.name, stores=stores, left_out=without_store)


def open_stores(folder: OutputFolder, name: str, slides: Iterable[str]) -> dict[str, Stored[Store]]:
    """Return these slides' stores. Refuse them if any is damaged, or unlike the others."""
    path = folder.feature_set(name)
    found = {slide: store_place(path, slide).open(Store) for slide in sorted(slides)}
    stores = {slide: stored for slide, stored in found.items() if stored and stored.is_sound()}
    damaged = sorted(found.keys() - stores.keys())
    if damaged:
        raise Damaged(
            f"These stores in {path} are damaged: {listing(damaged)}. "
            "Repeat the `run`, `extract` or `import` that made them, to rebuild them."
        )
    by_kind = defaultdict(list)
    for slide, stored in stores.items():
        by_kind[(*vars(stored.record.identity).values(), stored.record.width)].append(slide)
    if len(by_kind) > 1:
        odd = listing(min(by_kind.values(), key=len))
        raise UsageError(f"{path} mixes features of different encoders or tilings. Move these stores out of it: {odd}")
    return stores


def tell_masks(features: FeatureSet, kept_from_run: Collection[MaskKind] = ()) -> None:
    """Say how many tiles the masks leave out, and which of them this call did not ask for itself."""
    if not features.mask_kinds:
        return
    dropped = [int((~mask).sum()) for mask in features.masks.values() if not mask.all()]
    flags = ", ".join(map(flag_of, sorted(features.mask_kinds)))
    kept = sum(map(features.tiles, features.stores))
    message = f"Masks ({flags}): {kept} tiles are used. {sum(dropped)} stored tiles of {len(dropped)} slides are not."
    for kind in sorted(kept_from_run):
        message += f" {flag_of(kind)} is as it was when the slides were last run; {how_to_undo(kind)} drops it."
    say(message)


class _Masking:
    """Gives each store its mask: the recorded one of each kind, unless the call asks for that kind itself.

    Attributes:
        overridden: The kinds of mask for which the recorded ones do not count.
        regions: The call's own.
        masks: The mask of each slide that has one and a bag.
        kinds: The kinds of region that apply to any slide.
        left_out: The states of the slides whose stores give no bag.
    """

    def __init__(
        self, folder: OutputFolder, name: str, record: SetRecord, settings: SegmentSettings, overridden: set[MaskKind]
    ) -> None:
        self._folder = folder
        self._name = name
        self._record = record
        self.overridden = overridden
        self._replaces_include = "include" in settings.model_fields_set
        self.regions = Regions.open(settings, folder, record.slides.keys())
        self.masks: dict[str, Mask] = {}
        self.kinds: set[MaskKind] = set()
        self.left_out: list[SlideState] = []

    def apply(self, slide: str, stored: Stored[Store]) -> bool:
        """Work out a slide's mask, and tell whether that leaves it a bag."""
        member = self._record.slides[slide]
        recorded = {kind: key for kind, key in member.regions.items() if kind not in self.overridden}
        try:
            regions = recorded | self.regions.keys(slide)
            self.kinds.update(regions)
            if lacks_include_file(regions):
                return self._leave_out(SlideState(slide, "no_tissue", tiles=0, message=NO_INCLUDE_FILE))
            masks = list(self.regions.store_masks(slide, stored).values())
            if self._replaces_include:
                self._refuse_missing_tiles(slide, stored, regions.get("include"))
        except SlideError as error:
            raise UsageError(f"Cannot apply the regions to {slide}: {error}") from error

        known = member.masks.packed if member.masks and member.masks.stamp == stored.record.stamp else {}
        is_covered = "include" in self.overridden or _covers(stored.record, regions.get("include"))
        if not is_covered or with_files(recorded).keys() - known.keys():
            state = _state_at_home(self._folder, self._name, self._record, slide)
            return self._leave_out(_lost_or(state, NOT_MASKED))
        mask = combined(masks + [unpack_mask(known[kind]) for kind in with_files(recorded)])
        if mask is not None:
            if not mask.any():
                return self._leave_out(SlideState(slide, "no_tissue", tiles=0, message=NO_TILE_LEFT))
            self.masks[slide] = mask
        return True

    def _leave_out(self, state: SlideState) -> bool:
        self.left_out.append(state)
        return False

    def refuse_partial_include(self, slides: Collection[str]) -> None:
        """Refuse a set in which some bags are whole slides and others only their --include regions."""
        whole = [slide for slide in slides if "include" not in self._record.slides[slide].regions]
        if "include" not in self.overridden and 0 < len(whole) < len(slides):
            raise UsageError(
                f"{len(slides) - len(whole)} slides were last run with --include, and {len(whole)} without it: "
                f"{listing(whole)}. Their bags are not alike. Give --include FOLDER for all, or --include none."
            )

    def _refuse_missing_tiles(self, slide: str, stored: Stored[Store], include: str | None) -> None:
        """`run --include` encodes only the tiles inside its regions. Other regions can be used if they lie in those."""
        store = stored.record
        if not isinstance(store, ExtractedStore) or store.covers(include):
            return
        tissue = slide_place(self._folder.root / "tissue" / store.tissue_key, slide).open(Tissue)
        coords = load_coords(stored)
        if include and tissue and tissue.record.source == store.source and store.footprint and coords is not None:
            min_tissue = min_tissue_of(store)
            grid = tile_grid(tissue, store.footprint, TileSettings(min_tissue=min_tissue, overlap=store.overlap))
            inside = self.regions.masks(slide, grid, store.footprint, store.bounds, min_tissue)["include"]
            known = np.array([*coords.tolist(), *store.damaged_coords])
            if tiles_among(grid[inside], known).all():
                return
        raise SlideError(
            "only the tiles inside its earlier --include regions were encoded, and these regions need others. "
            "Give `run` the slides with the same region flags. It encodes only the tiles that are missing."
        )


def _current_stores(
    folder: OutputFolder, name: str, record: SetRecord
) -> tuple[dict[str, Stored[Store]], list[SlideState]]:
    """Return the stores that the record vouches for, and the states of the other slides. Forgotten ones leave it."""
    on_disk = stored_slides(folder.feature_set(name))
    if forgotten := forgotten_among(folder, {*on_disk, *record.slides}):  # as in a copy, or in a set elsewhere
        on_disk = [slide for slide in on_disk if slide not in forgotten]
        record.slides = {slide: member for slide, member in record.slides.items() if slide not in forgotten}
    stores = open_stores(folder, name, [slide for slide in on_disk if slide in record.slides])
    current = {slide: stored for slide, stored in stores.items() if _is_current(record.slides[slide], stored.record)}
    others = []
    for slide in sorted(record.slides.keys() - current.keys()):
        state = _state_at_home(folder, name, record, slide)
        others.append(_lost_or(state, REPLACED) if slide in stores else state)
    others += [SlideState(slide, "pending", message=UNLISTED) for slide in on_disk if slide not in record.slides]
    return current, others


def _nothing_usable(name: str) -> UsageError:
    return UsageError(f"No slide has usable features in {name}. `wsi-pipeline status` says why.")


def _usable_record(chosen: Candidate) -> SetRecord:
    record = chosen.record
    if record is None:
        path = set_record_path(chosen.folder, chosen.name)
        needs_record = isinstance(chosen.example, ExtractedStore) and not chosen.has_older_outlines
        if needs_record or path.exists():
            raise Damaged(
                f"{path} is missing or damaged, so the set's slides and regions are unknown. "
                "Repeat the `run`, `extract` or `import` that made the set. Nothing is encoded again."
            )
        # Stores that were copied here by themselves, and that never had masks.
        if chosen.has_older_outlines:
            warn(f"{chosen.name} has no {path.name}, so slides that were replaced since it was made cannot be told.")
        slides = stored_slides(chosen.folder.feature_set(chosen.name))
        return SetRecord(slides={slide: Member(status="done") for slide in slides}, latest=slides)
    if any(member.status == "pending" for member in record.slides.values()):
        raise UsageError(
            f"The latest import into {chosen.name} has not finished, so bags are missing or outdated. Repeat it."
        )
    return record


def _state_at_home(folder: OutputFolder, name: str, record: SetRecord, slide: str) -> SlideState:
    """Return a member's state as the output folder that made the set knows it."""
    home = home_of(folder, name)
    if home or not record.keys:
        return member_state(*(home or (folder, name)), record, slide)
    return SlideState(slide, "pending", message=NO_STORE_IN_COPY)


def _is_current(member: Member, store: Store) -> bool:
    """Tell whether a store is of the version that the set's record lists."""
    return not member.replaced and not member.unsound and member.source in ("", store.source)


def _lost_or(state: SlideState, why_pending: str) -> SlideState:
    """Return the state of a slide whose store gives no bag: its own if it failed or has no tissue."""
    if state.status in ("failed", "no_tissue"):
        return state
    return SlideState(state.id, "pending", message=why_pending)


def _covers(store: Store, include: str | None) -> bool:
    return not isinstance(store, ExtractedStore) or store.covers(include)


def _tell_left_out(name: str, states: Iterable[SlideState]) -> None:
    by_reason = defaultdict(list)
    for state in states:
        if state.status != "no_tissue" or state.message in (NO_INCLUDE_FILE, NO_TILE_LEFT):
            by_reason[state.message].append(state.id)
    if len(by_reason) > MOST_REASONS:
        slides = sorted(slide for slides in by_reason.values() for slide in slides)
        by_reason = defaultdict(list, {"`wsi-pipeline status` says why": slides})
    for reason, slides in by_reason.items():
        warn(f"{len(slides)} left out of {name}: {reason.removesuffix('.')}: {listing(slides)}")


def _odd_widths(widths: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    """Return the usual width of tiles, and the slides whose tiles are unlike it."""
    usual = median_low(widths.values() or [0])
    return usual, {slide: width for slide, width in widths.items() if differ(usual, width)}


def _tile_side(store: Store) -> tuple[int | None, float | None]:
    """Return a tile's side, and the microns in each of its units."""
    if store.identity.tile_size and store.identity.mpp:
        return store.identity.tile_size, store.identity.mpp
    return store.footprint, store.slide_mpp
