"""A slide's feature stores. Only tiles that no earlier store holds are encoded, for all encoders from one read."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.features.feature_set import load_features
from wsi_pipeline.features.identity import KnownSlide, SlideChanged
from wsi_pipeline.features.places import all_store_places, earlier_folder, store_place
from wsi_pipeline.features.plans import VERSIONS, feature_identity
from wsi_pipeline.features.records import ExtractedStore, Progress, Store, Tiles
from wsi_pipeline.features.steps.slide_step import SlideStep
from wsi_pipeline.runner.console import duration
from wsi_pipeline.runner.files import read_record, remove, unfinished, write_record
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.step import PROGRESS
from wsi_pipeline.runner.stored import Damaged, Place, Stored
from wsi_pipeline.runner.workers.worker import Worker, watchdog
from wsi_pipeline.settings.sections import Upstream
from wsi_pipeline.stages.extract.encoders.weights import Weights
from wsi_pipeline.stages.extract.growing import GrowingStore, TooDamaged
from wsi_pipeline.stages.extract.stain import fit_slide

if TYPE_CHECKING:
    from wsi_pipeline.stages.extract.feed import Feed


@dataclass(frozen=True)
class FeaturesStep(SlideStep[Store]):
    """`encoder` is the number of its set in the plan."""

    encoder: int
    kind = Store

    @property
    def feature_set(self) -> Path:
        return self.folder.feature_set(self.plan.feature_sets[self.encoder])

    @property
    def place(self) -> Place:
        return store_place(self.feature_set, self.slide)

    @property
    def resumable(self) -> Path:
        return unfinished(self.place.root)

    def copies(self) -> list[Place]:
        sets = [self.feature_set, *self.folder.editions("features", self.feature_set.name)]
        return [place for path in sets for place in all_store_places(path, self.slide)][1:]

    def aside(self, other: Store | None) -> Path | None:
        return earlier_folder(self.feature_set, self.slide) / other.stamp if other and not self.accepts(other) else None

    def progress(self) -> Progress | None:
        found = read_record(self.resumable / PROGRESS, Progress)
        return found if found and self.accepts(found) else None

    def earlier_stores(self, names: Sequence[str]) -> list[Stored[Store]]:
        """Return this extractor's stores under any of these ids, whatever settings they were made with."""
        sets = sorted(self.feature_set.parent.glob(f"{self.feature_set.name.rpartition('-')[0]}-*"))
        places = [place for path in sets for name in names for place in all_store_places(path, name)]
        return [stored for place in places if (stored := place.open(Store))]


@dataclass
class _Target:
    step: FeaturesStep
    store: GrowingStore
    precisions: set[str] = field(default_factory=set)
    encoding: Json = field(default_factory=dict)


@dataclass
class Extracting:
    """Fills the stores of one slide. `names` are its id and those it had before. `spent` tells where the time went."""

    known: KnownSlide
    names: Sequence[str]
    tiles: Stored[Tiles]
    settings: Upstream
    weights: Sequence[Weights]
    worker: Worker
    load_feed: "Callable[[], Feed]"
    stall_seconds: float
    since: float
    spent: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._coords = self.tiles.array(".npy")
        self._grid = hashlib.sha256(self._coords.tobytes()).hexdigest()

    def __call__(self, todo: list[tuple[FeaturesStep, Path]]) -> list[ExtractedStore]:
        try:
            targets = [self._begin(step, partial) for step, partial in todo]
            if first := min(target.store.done for target in targets):
                self.worker.send({"message": f"{self.known.id}: resuming at tile {first} of {len(self._coords)}"})
            if any(target.store.lacking.any() or not target.encoding for target in targets):
                self._encode(targets)
                self.known.confirm(self.settings.segment)
        except (TooDamaged, SlideChanged):
            for _, partial in todo:  # The next run reads every tile again: the file may have been repaired.
                remove(partial)
            raise
        return [self._record(target) for target in targets]

    def _begin(self, step: FeaturesStep, partial: Path) -> _Target:
        target = _Target(step, GrowingStore(partial, self._coords, self.settings.extract.max_damage))
        progress = step.progress()
        if progress and progress.grid == self._grid and target.store.resume(progress.done, progress.damaged):
            target.precisions = set(progress.precisions)
        else:
            remove(partial / PROGRESS)
            remove(partial)
        identity = feature_identity(self.settings, self.weights[step.encoder])
        pixels = (self.known.fingerprint, self.tiles.record.footprint, VERSIONS["extract"])
        for stored in step.earlier_stores(self.names):
            earlier = stored.record
            if (
                target.store.lacking.any()
                and isinstance(earlier, ExtractedStore)
                and (earlier.fingerprint, earlier.footprint, earlier.version) == pixels
                and (not identity.stain or earlier.slide_mpp == self.tiles.record.slide_mpp)  # Its fit depends on that.
                and earlier.identity.model_copy(update={"mpp": identity.mpp}) == identity  # The footprint covers mpp.
            ):
                with suppress(Damaged):
                    if target.store.borrow(load_features(stored), earlier.damaged_coords):
                        target.precisions.update(earlier.precision)
                        target.encoding = {"preprocessing": earlier.preprocessing, "reading": earlier.reading}
        return target

    def _encode(self, targets: list[_Target]) -> None:
        feed, settings, by_encoder = self.load_feed(), self.settings, {each.step.encoder: each for each in targets}
        source = feed.readers.source(
            self.known.file.path, self.tiles.record.footprint, settings.tile.size, settings.extract.read
        )
        for index, target in by_encoder.items():
            reading = {"method": source.method, "level": source.level, "reduction": source.reduction}
            target.encoding = {"preprocessing": asdict(feed.encoders[index].preprocessing), "reading": reading}
            target.precisions.add(feed.encoders[index].precision)
        stain = None
        if settings.extract.stain:
            scan = (self.known.file.path, self.tiles.record.slide_mpp, self.tiles.record.footprint)
            stain = feed.readers.call(fit_slide, *scan, alive=watchdog.alive)
        needed = np.flatnonzero(np.any([target.store.lacking for target in targets], axis=0))
        wanted = {index: target.store.lacking[needed] for index, target in by_encoder.items()}
        # A reader that hangs is dealt with first, and twice, by its pool.
        watched = watchdog.watching(3 * self.stall_seconds)
        with watched, closing(feed.batches(source, self._coords[needed], wanted, self.since, stain)) as batches:
            for batch in batches:
                self.spent.update(
                    {name: getattr(batch, name) for name in ("seconds", "reading_seconds", "encoding_seconds")}
                )
                self.spent["encoded"], self.spent["accelerated"] = batch.stop, feed.accelerated
                speed = batch.stop / self.spent["seconds"]
                for index, features in batch.features.items():
                    target = by_encoder[index]
                    target.store.add(
                        needed[batch.start : batch.stop].tolist(), features, needed[batch.damaged].tolist()
                    )
                    if target.store.flush():
                        self._vouch(target, speed)
                left = duration((len(needed) - batch.stop) / speed)
                note = f"{batch.stop}/{len(needed)} tiles, {speed:.1f} tiles/s, {left} left"
                self.worker.progress(self.known.id, batch.stop, len(needed), note)

    def _vouch(self, target: _Target, speed: float) -> None:
        store, tiles = target.store, self.tiles.record
        progress = Progress(
            source=tiles.source,
            fallback_mpp=tiles.fallback_mpp,
            grid=self._grid,
            total=tiles.tiles,
            done=store.done,
            damaged=sorted(store.damaged),
            precisions=sorted(target.precisions),
            tiles_per_second=speed,
        )
        write_record(store.path / PROGRESS, progress)

    def _record(self, target: _Target) -> ExtractedStore:
        step, tiles, damaged = target.step, self.tiles.record, sorted(target.store.damaged)
        weights = self.weights[step.encoder]
        extract = {"extractor": [weights.spec.name], "weights": [str(weights.path)] * weights.given}
        dropped = [f"{len(damaged)} of {tiles.tiles} tiles touch corrupt data and are dropped"] * bool(damaged)
        return ExtractedStore(
            **tiles.scan() | {"warnings": tiles.warnings + dropped} | asdict(target.store.finish()) | target.encoding,
            footprint=tiles.footprint,
            identity=feature_identity(self.settings, weights),
            version=VERSIONS["extract"],
            feature_set=step.feature_set.name,
            tissue_key=step.plan.tissue_key,
            settings=self.settings.model_dump(mode="json", include={"slides", "segment", "tile"})
            | {"extract": extract | self.settings.extract.content()},
            precision=sorted(target.precisions),
            damaged_coords=self._coords[damaged].tolist(),
        )
