"""The step that stores a slide's features.

A tile is encoded once. Its row is borrowed from any earlier store of the same pixels and encoder, whichever outlines
chose it. The tiles that remain are read once for all encoders, and an unfinished store resumes at its last chunk.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.features.bags import load_coords, load_features
from wsi_pipeline.features.identity import KnownSlide, SlideChanged
from wsi_pipeline.features.keys import VERSIONS, feature_identity
from wsi_pipeline.features.places import (
    all_store_places,
    earlier_folder,
    extractor_of,
    folders_of_same_key,
    store_place,
)
from wsi_pipeline.features.records import ExtractedStore, Extraction, Progress, Store, Tiles
from wsi_pipeline.features.set_record import record_unsound
from wsi_pipeline.features.steps.focus import FocusByCorner, FocusStep
from wsi_pipeline.features.steps.slide_step import SlideStep
from wsi_pipeline.features.steps.tiles import tiles_among
from wsi_pipeline.runner.console import duration
from wsi_pipeline.runner.files import read_record, remove, unfinished, write_record
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.step import PROGRESS, ensure
from wsi_pipeline.runner.stored import Damaged, Place, Stored
from wsi_pipeline.runner.workers.worker import Worker, watchdog
from wsi_pipeline.settings.sections import Upstream
from wsi_pipeline.stages.extract.encoders.weights import Weights
from wsi_pipeline.stages.extract.growing import GrowingStore, TooDamaged
from wsi_pipeline.stages.extract.stain import fit_slide
from wsi_pipeline.stages.segment.settings import REGION_SETTINGS
from wsi_pipeline.upgrade.format_2_features import why_unsound

if TYPE_CHECKING:
    from wsi_pipeline.stages.extract.feed import Feed


@dataclass(frozen=True)
class FeaturesStep(SlideStep[Store]):
    """A slide's store in one feature set.

    Attributes:
        encoder: The number of that set among the job's.
        include: The hash of the slide's --include file, if the store need hold only the tiles inside it.
    """

    encoder: int
    include: str | None
    kind = Store

    @property
    def feature_set(self) -> Path:
        return self.folder.feature_set(self.keys.feature_sets[self.encoder])

    @property
    def place(self) -> Place:
        return store_place(self.feature_set, self.slide)

    @property
    def resumable(self) -> Path:
        return unfinished(self.place.root)

    def accepts(self, record: Store) -> bool:
        return super().accepts(record) and isinstance(record, ExtractedStore) and record.covers(self.include)

    def copies(self) -> list[Place]:
        sets = [self.feature_set, *folders_of_same_key(self.feature_set)]
        return [place for path in sets for place in all_store_places(path, self.slide) if place != self.place]

    def aside(self, other: Store | None) -> Path | None:
        if other is None or self.accepts(other):
            return None
        return earlier_folder(self.feature_set, self.slide) / other.stamp

    def progress(self) -> Progress | None:
        found = read_record(self.resumable / PROGRESS, Progress)
        return found if found and self.is_of_this_version(found.source, found.fallback_mpp) else None

    def earlier_stores(self, names: Sequence[str]) -> list[Stored[Store]]:
        """Return this extractor's stores under any of these ids, whatever settings they were made with."""
        sets = sorted(self.feature_set.parent.glob(f"{extractor_of(self.feature_set.name)}-*"))
        places = [place for path in sets for name in names for place in all_store_places(path, name)]
        return list(filter(None, (place.open(Store) for place in places)))


@dataclass
class _Target:
    """A store that is being filled, and what its record will say of how."""

    step: FeaturesStep
    store: GrowingStore
    precisions: set[str] = field(default_factory=set)
    encoding: Json = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@dataclass
class Extracting:
    """Fills the stores of one slide. Call it with the steps that are not done, each with its temporary folder.

    Attributes:
        names: The slide's id, and any that its file had before.
        tiles: The record of its tiles, for their size and the facts of the scan.
        lay_tiles: Returns the corners of all tiles on the tissue, and a mask of those that must be encoded.
        since: When work on the slide began, by `time.monotonic`.
        spent: Where the time went, afterwards.
    """

    known: KnownSlide
    names: Sequence[str]
    tiles: Tiles
    lay_tiles: Callable[[], tuple[np.ndarray, np.ndarray]]
    settings: Upstream
    weights: Sequence[Weights]
    worker: Worker
    load_feed: "Callable[[], Feed]"
    stall_seconds: float
    since: float
    spent: Counter[str] = field(default_factory=Counter)
    _focus: FocusByCorner = field(default_factory=dict, init=False)

    def __call__(self, todo: list[tuple[FeaturesStep, Path]]) -> list[ExtractedStore]:
        self._choose_tiles([step for step, _ in todo])
        try:
            targets = [self._begin(step, partial) for step, partial in todo]
            first = min(target.store.done for target in targets)
            if first:
                self.worker.send({"message": f"{self.known.id}: resuming at tile {first} of {len(self._coords)}"})
            if any(target.store.lacking.any() or not target.encoding for target in targets):
                self._encode(targets)
                self.known.confirm()
        except (TooDamaged, SlideChanged):
            for _, partial in todo:  # The next run reads every tile again: the file may have been repaired.
                remove(partial)
            raise
        records = [self._record(target) for target in targets]
        for target, record in zip(targets, records, strict=True):  # First, so that no kill leaves a store without it.
            coords = np.delete(self._coords, sorted(target.store.damaged), axis=0)
            ensure(self.focus_step(target.step, record), coords, self._focus, self.worker)
        return records

    def focus_step(self, step: FeaturesStep, store: ExtractedStore) -> FocusStep:
        return FocusStep(
            step.folder,
            feature_set=step.feature_set.name,
            slide=step.slide,
            store=store,
            path=self.known.file.path,
            stall_seconds=self.stall_seconds,
            former_names=self.names[1:],
        )

    def _choose_tiles(self, steps: list[FeaturesStep]) -> None:
        """Take the tiles that must be encoded, and those that the store already holds, so that it only grows."""
        grid, wanted = self.lay_tiles()
        includes = {steps[0].include or ""}
        for step in steps:
            stored = step.place.open(Store)
            if not stored or not isinstance(stored.record, ExtractedStore) or not stored.record.only_inside:
                continue
            if step.is_of_this_version(stored.record.source, stored.record.fallback_mpp):
                with suppress(Damaged):
                    held = [*np.asarray(load_coords(stored)).tolist(), *stored.record.damaged_coords]
                    wanted = wanted | tiles_among(grid, np.array(held))
                    includes.update(stored.record.only_inside)
        self._coords = grid[wanted]
        self._only_inside = [] if wanted.all() else sorted(includes)
        self._grid = hashlib.sha256(self._coords.tobytes()).hexdigest()

    def _begin(self, step: FeaturesStep, partial: Path) -> _Target:
        """Resume or start a store, and give it the rows that earlier stores hold."""
        target = _Target(step, GrowingStore(partial, self._coords, self.settings.extract.max_damage))
        progress = step.progress()
        if progress and progress.grid == self._grid and target.store.resume(progress.done, progress.damaged):
            target.precisions = set(progress.precisions)
        else:
            remove(partial / PROGRESS)
            remove(partial)

        weights = self.weights[step.encoder]
        identity = feature_identity(self.settings, weights)
        faults = set()
        for stored in step.earlier_stores(self.names):
            earlier = stored.record
            if not target.store.lacking.any():
                break
            if not isinstance(earlier, ExtractedStore):
                continue
            # A store that records none of its encoder's imports is trusted if none has been edited since it was made.
            written_at = stored.place.file(stored.place.record).stat().st_mtime
            trusted = [identity, identity.without_imports()] if weights.imports_edited_at < written_at else [identity]
            if not any(self._has_same_rows(earlier, known_as) for known_as in trusted):
                continue
            fault = why_unsound(step.folder.root, stored.place.root, self.known.file)
            if fault:
                faults.add(fault)
                if stored.place.root.suffix == ".zarr":  # Not one that was replaced long ago.
                    path = stored.place.root
                    record_unsound(step.folder, path.parent.name, path.stem, earlier.fingerprint, fault)
                continue
            with suppress(Damaged):
                if target.store.borrow(load_features(stored), earlier.damaged_coords):
                    target.precisions.update(earlier.precision)
                    target.encoding = {"preprocessing": earlier.preprocessing, "reading": earlier.reading}
        if faults and target.store.lacking.any():
            self.worker.send({"warning": f"{self.known.id}: its features are made again: {'; '.join(sorted(faults))}."})
        return target

    def _has_same_rows(self, earlier: ExtractedStore, identity: Extraction) -> bool:
        """Tell whether a tile at the same corner has the same features in an earlier store."""
        same_pixels = earlier.fingerprint == self.known.fingerprint and earlier.footprint == self.tiles.footprint
        # The footprint covers the tiles' resolution, which may be given in another way.
        same_encoder = earlier.identity.model_copy(update={"mpp": identity.mpp}) == identity
        same_stain_fit = not identity.stain or earlier.slide_mpp == self.tiles.slide_mpp
        return same_pixels and same_encoder and same_stain_fit and earlier.version == VERSIONS["extract"]

    def _encode(self, targets: list[_Target]) -> None:
        from wsi_pipeline.stages.extract.focus import measuring_side

        feed = self.load_feed()
        extract = self.settings.extract
        by_encoder = {target.step.encoder: target for target in targets}
        source = feed.readers.source(
            self.known.file.path,
            self.tiles.footprint,
            self.settings.tile.size,
            extract.read,
            extract.colour,
            feed.largest_input,
        )
        for index, target in by_encoder.items():
            reading = {"method": source.method, "level": source.level, "reduction": source.reduction}
            target.encoding = {"preprocessing": asdict(feed.encoders[index].preprocessing), "reading": reading}
            target.warnings = source.warnings
            target.precisions.add(feed.encoders[index].precision)
        stain = None
        if extract.stain:
            slide = (source.path, self.tiles.slide_mpp, self.tiles.footprint, extract.colour)
            stain = feed.readers.call(fit_slide, *slide, alive=watchdog.alive)

        needed = np.flatnonzero(np.any([target.store.lacking for target in targets], axis=0))
        wanted = {index: target.store.lacking[needed] for index, target in by_encoder.items()}
        focus_side = measuring_side(self.settings.tile.size * self.settings.tile.mpp, source)
        batches = feed.batches(source, self._coords[needed], wanted, self.since, stain, focus_side)
        # The pool of readers replaces one that hangs, and then tries once more. This limit leaves it time for both.
        with watchdog.watching(3 * self.stall_seconds), closing(batches):
            for batch in batches:
                for name in ("seconds", "reading_seconds", "encoding_seconds"):
                    self.spent[name] += getattr(batch, name)
                self.spent["encoded"] = batch.stop
                self.spent["accelerated"] = feed.accelerated
                speed = batch.stop / self.spent["seconds"]
                tiles = needed[batch.start : batch.stop].tolist()
                for position, focus in batch.focus.items():
                    x, y = self._coords[needed[position]].tolist()
                    self._focus[x, y] = focus
                for index, features in batch.features.items():
                    target = by_encoder[index]
                    target.store.add(tiles, features, needed[batch.damaged].tolist())
                    if target.store.flush():
                        self._save_progress(target, speed)
                left = duration((len(needed) - batch.stop) / speed)
                note = f"{batch.stop}/{len(needed)} tiles, {speed:.1f} tiles/s, {left} left"
                self.worker.progress(self.known.id, batch.stop, len(needed), note)

    def _save_progress(self, target: _Target, speed: float) -> None:
        progress = Progress(
            source=self.tiles.source,
            fallback_mpp=self.tiles.fallback_mpp,
            grid=self._grid,
            total=len(self._coords),
            done=target.store.done,
            damaged=sorted(target.store.damaged),
            precisions=sorted(target.precisions),
            tiles_per_second=speed,
        )
        write_record(target.store.path / PROGRESS, progress)

    def _record(self, target: _Target) -> ExtractedStore:
        weights = self.weights[target.step.encoder]
        damaged = sorted(target.store.damaged)
        warnings = list(target.warnings)
        if damaged:
            warnings.append(f"{len(damaged)} of {len(self._coords)} tiles touch corrupt data and are dropped")
        encoder = {"extractor": [weights.spec.name], "weights": [str(weights.path)] if weights.given else []}
        settings = {
            "slides": self.settings.slides.model_dump(mode="json"),
            "segment": self.settings.segment.model_dump(mode="json", exclude=set(REGION_SETTINGS)),
            "tile": self.settings.tile.content(),
            "extract": encoder | self.settings.extract.content(),
        }
        return ExtractedStore(
            **self.tiles.inherited(warnings),
            **asdict(target.store.finish()),
            **target.encoding,
            footprint=self.tiles.footprint,
            identity=feature_identity(self.settings, weights),
            version=VERSIONS["extract"],
            tissue_finder=VERSIONS["segment"],
            feature_set=target.step.feature_set.name,
            tissue_key=target.step.keys.tissue,
            settings=settings,
            precision=sorted(target.precisions),
            damaged_coords=self._coords[damaged].tolist(),
            only_inside=self._only_inside,
        )
