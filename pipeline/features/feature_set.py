"""A stored set of features, as training and prediction see it: no slide, encoder or network is needed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from wsi_pipeline.features.places import all_store_places, store_place, stored_slides
from wsi_pipeline.features.records import Extraction, Features, Store
from wsi_pipeline.features.roster import read_roster
from wsi_pipeline.features.roster_records import Roster, family
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.stored import Damaged, Stored
from wsi_pipeline.stages.aggregate.bags import Bag, Bags, join_slides
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.evaluate.confidence.tiling import Tiling, differ
from wsi_pipeline.stages.extract.store import SlideFeatures


@dataclass(frozen=True)
class FeatureSet:
    """`passed_over` are the slides that the latest call to make the set was not given."""

    name: str
    stores: dict[str, Store]
    passed_over: frozenset[str] = frozenset()

    def describe(self, slides: Sequence[str]) -> Features:
        # Stores differ only in settings outside the key. One that needed a fallback resolution says what it was.
        first = max((self.stores[slide] for slide in slides), key=lambda store: bool(store.fallback_mpp))
        tiling = Tiling.of(map(_footprint, (self.stores[slide] for slide in slides)))
        return Features(
            name=self.name, identity=first.identity, settings=first.settings, width=first.width, tiling=tiling
        )

    def stamps(self, slides: Sequence[str]) -> dict[str, str]:
        return {slide: self.stores[slide].stamp for slide in slides}

    def warnings(self, slides: Sequence[str]) -> list[str]:
        """Return what a user should know before these slides are used together."""
        usual, found = self.describe(slides).tiling.microns, []
        if extra := [slide for slide in slides if slide in self.passed_over]:
            found.append(
                f"{len(extra)} slides that the latest `run` or `import` left out are used too: {listing(extra)}"
            )
        widths = {slide: Tiling.of([_footprint(self.stores[slide])]).microns for slide in slides}
        if odd := [slide for slide, width in widths.items() if usual and width and differ(usual, width)]:
            found.append(f"Most tiles are {usual:.0f} µm wide, but not those of {listing(odd)}")
        return found


@dataclass(frozen=True)
class BagSource:
    """The very bags that a run is made from. No other is ever read in their place."""

    folder: OutputFolder
    feature_set: str
    stamps: Mapping[str, str]

    def store(self, slide: str) -> Stored[Store]:
        places = all_store_places(self.folder.feature_set(self.feature_set), slide)
        for place in places:
            if (stored := place.open(Store)) and stored.record.stamp == self.stamps[slide]:
                return stored
        raise Damaged(
            f"{places[0].root} is gone, or is no longer the one that this run used. Run the model on it again."
        )

    def slides(self, sample: Sample) -> dict[str, SlideFeatures]:
        return {slide: load_features(self.store(slide)) for slide in sample.slides}

    def bags(self, samples: Sequence[Sample], budget: float) -> Bags:
        def load(index: int) -> Bag:
            return join_slides(list(self.slides(samples[index]).values()))

        return Bags(load, budget)


def load_features(store: Stored[Store]) -> SlideFeatures:
    return store.record.layout.decode(store.read, store.record.footprint)


def open_set(folder: OutputFolder, name: str, only: Collection[str] | None = None, named: bool = False) -> FeatureSet:
    """Check a set's stores, or `only` those that a job has just seen to.

    Slides that have since been replaced are left out. So are those whose regions or resolution have changed, unless
    the set was `named` in full.
    """
    path = folder.feature_set(name)
    found = {slide: store_place(path, slide).open(Store) for slide in sorted(only or stored_slides(path))}
    stores = {slide: stored.record for slide, stored in found.items() if stored and stored.is_sound()}
    if damaged := sorted(found.keys() - stores):
        raise Damaged(
            f"These stores in {path} are damaged: {listing(damaged)}. "
            "Repeat the `run`, `extract` or `import` that made them, to rebuild them."
        )
    kinds: dict[str, list[str]] = {}
    for slide, store in stores.items():
        kinds.setdefault(f"{store.identity} {store.width}", []).append(slide)
    if len(kinds) > 1:
        odd = listing(min(kinds.values(), key=len))
        raise UsageError(f"{path} mixes features of different encoders or tilings. Move these stores out of it: {odd}")
    if only:
        return FeatureSet(name, stores)
    roster = read_roster(folder)
    if (note := roster.imports.get(name)) and not note.finished:
        raise UsageError(f"The latest import into {name} has not finished, so old and new bags are mixed. Repeat it.")
    stores = _still_current(roster, name, stores, named)
    if not stores:
        raise UsageError(f"No slide has usable features in {name}. `wsi-pipeline status` says why.")
    calls = [each.latest for each in roster.enrolments if name in each.plan.feature_sets]
    latest = note.stored if note else calls[-1] if calls else stores
    return FeatureSet(name, stores, frozenset(stores.keys() - latest))


def _still_current(roster: Roster, name: str, stores: dict[str, Store], named: bool) -> dict[str, Store]:
    own = next((each for each in reversed(roster.enrolments) if name in each.plan.feature_sets), None)
    if not own:
        if any(isinstance(store.identity, Extraction) for store in stores.values()):
            warn(f"jobs/slides.json does not list {name}, so slides that were replaced since cannot be told.")
        return stores
    fingerprints, kin = roster.fingerprints, family(own.plan.tissue_key)
    sources: dict[str, tuple[str, str]] = {}
    for each in roster.enrolments:
        if family(each.plan.tissue_key) == kin and not each.plan.for_prediction:
            sources |= {slide: each.slides[slide] for slide in each.latest if each.slides[slide][1]}
    if own.plan.for_prediction:
        fingerprints, sources = {}, {}
    stale = [
        slide
        for slide, store in stores.items()
        if fingerprints.get(slide, store.fingerprint) != store.fingerprint
        or own.slides.get(slide, ("", ""))[1] not in ("", store.source)
    ]
    redrawn = [slide for slide, (_, now) in sources.items() if slide in stores and now != stores[slide].source]
    if named and (kept := sorted({*redrawn} - {*stale})):
        warn(f"{name} has these slides with earlier regions or resolutions than the latest call's: {listing(kept)}")
    if stale := sorted({*stale, *(() if named else redrawn)}):
        warn(f"Left out, as the slide or its regions were replaced after extraction; run it again: {listing(stale)}")
    return {slide: stores[slide] for slide in sorted(stores.keys() - stale)}


def _footprint(store: Store) -> tuple[int | None, float | None]:
    """Return a tile's side and the microns in each of its units."""
    stated = (store.identity.tile_size, store.identity.mpp)
    return stated if all(stated) else (store.footprint, store.slide_mpp)
