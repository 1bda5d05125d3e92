"""Encoding one slide into its stores, a chunk at a time, from wherever an earlier job stopped."""

import hashlib
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from wsi_pipeline.console import duration
from wsi_pipeline.engines.worker import Worker, watchdog
from wsi_pipeline.files import FORMAT, Record, remove, unfinished, write_record
from wsi_pipeline.settings import Settings
from wsi_pipeline.slidework.plan import feature_identity
from wsi_pipeline.slidework.preparation import INHERITED
from wsi_pipeline.slidework.state import StoredSlide
from wsi_pipeline.stages.errors import SlideError
from wsi_pipeline.stages.extract.encoder import Encoder
from wsi_pipeline.stages.extract.feed import Feed
from wsi_pipeline.stages.extract.store import CHUNK_ROWS, DamagedStore, StoreWriter
from wsi_pipeline.stages.extract.weights import Weights
from wsi_pipeline.stores import commit_store

TOUCHED_BY_ONE = 4  # One corrupt stored tile can lie under four tiles, and never fails a slide alone.


@dataclass(frozen=True)
class Target:
    feature_set: str
    weights: Weights
    encoder: Encoder


class GrowingStore:
    """A store under its temporary name. `progress.json` vouches for the rows that are safely written."""

    def __init__(self, stored: StoredSlide, target: Target, tiles: Record, coords: np.ndarray) -> None:
        self.target, self.final = target, stored.folder.store(target.feature_set, stored.id)
        self.path = unfinished(self.final)
        self._facts = {name: tiles[name] for name in ("source", "fallback_mpp")}
        self._facts |= {"total": len(coords), "grid": hashlib.sha256(coords.tobytes()).hexdigest()}
        self.damaged: list[int]
        self.precisions: list[str]
        self._pending: list[np.ndarray] = []
        progress = stored.progress(target.feature_set) or {}
        if not (progress.get("grid") == self._facts["grid"] and self._resume(progress)):
            (self.path / "progress.json").unlink(missing_ok=True)
            remove(self.path)
            self._writer = StoreWriter.create(self.path, len(coords), target.encoder.width)
            self.done, self.damaged, self.precisions = 0, [], []
        self.precisions = sorted({*self.precisions, target.encoder.precision})

    def _resume(self, progress: Record) -> bool:
        self.done, self.damaged, self.precisions = progress["done"], progress["damaged"], progress["precisions"]
        try:
            self._writer = StoreWriter(self.path)
            for start in range(0, self.rows, 32 * CHUNK_ROWS):
                self._writer.read(start, min(start + 32 * CHUNK_ROWS, self.rows))
        except (DamagedStore, ValueError, FileNotFoundError):
            return False
        return True

    @property
    def rows(self) -> int:
        return self.done - sum(index < self.done for index in self.damaged)

    def add(self, features: np.ndarray, stop: int, damaged: list[int], speed: float) -> None:
        self._pending.append(features)
        self.damaged += damaged
        if stop % CHUNK_ROWS == 0 or stop == self._facts["total"]:
            self._writer.write(self.rows, np.concatenate(self._pending))
            self.done, self._pending = stop, []
            state = {"done": stop, "damaged": self.damaged, "precisions": self.precisions, "tiles_per_second": speed}
            write_record(self.path / "progress.json", self._facts | state)

    def commit(self, coords: np.ndarray, attributes: Record) -> None:
        self._writer.finish(self.rows, np.delete(coords, self.damaged, axis=0), attributes)
        commit_store(self.path, self.final)


def extract_slide(
    path: Path,
    stored: StoredSlide,
    tiles: Record,
    sets: dict[int, tuple[str, Weights]],
    feed: Feed,
    settings: Settings,
    worker: Worker,
    since: float,
) -> Record:
    """Fill and commit a store for each set from one read of the slide. Return how the time was spent."""
    coords = np.load(stored.tiles_file(".npy"))
    stores = {i: GrowingStore(stored, Target(*each, feed.encoders[i]), tiles, coords) for i, each in sets.items()}
    first = min(store.done for store in stores.values())
    if first:
        worker.send({"message": f"{stored.id}: resuming at tile {first} of {len(coords)}"})
    source = feed.readers.source(path, tiles["footprint"], settings.tile.size, settings.extract.read)
    wanted = {index: np.arange(first, len(coords)) >= store.done for index, store in stores.items()}
    spent = dict.fromkeys(("seconds", "reading_seconds", "encoding_seconds"), 0.0)
    # A reader that hangs is dealt with first, and twice, by its pool.
    watched = watchdog.watching(3 * settings.jobs.stall_seconds)
    with watched, closing(feed.batches(source, coords[first:], wanted, since)) as batches:
        for batch in batches:
            spent = {name: total + getattr(batch, name) for name, total in spent.items()}
            stop, speed = first + batch.stop, batch.stop / spent["seconds"]
            for index, features in batch.features.items():
                sound = np.delete(features, [row - batch.start for row in batch.damaged], axis=0)
                stores[index].add(sound, stop, [first + row for row in batch.damaged], speed)
                _check_damage(stores[index], len(coords), settings.extract.max_damage)
            note = f"{stop}/{len(coords)} tiles, {speed:.1f} tiles/s, {duration((len(coords) - stop) / speed)} left"
            worker.progress(stored.id, stop, len(coords), note)

    reading = {"method": source.method, "level": source.level, "reduction": source.reduction}
    for store in stores.values():
        _check_damage(store, len(coords), settings.extract.max_damage)
        store.commit(
            coords,
            _attributes(store, tiles, coords, settings) | {"reading": reading, "tissue_key": stored.plan.tissue_key},
        )
    return spent | {"encoded": len(coords) - first, "accelerated": feed.accelerated} if spent["seconds"] else {}


def _check_damage(store: GrowingStore, total: int, limit: float) -> None:
    if len(store.damaged) > max(limit * total, TOUCHED_BY_ONE * (limit > 0)) or len(store.damaged) == total:
        remove(store.path)  # The next run reads every tile again: the file may have been repaired in place.
        raise SlideError(
            f"at least {len(store.damaged)} of its {total} tiles touch corrupt data, over the limit of {limit:.0%}. "
            "Copy or scan it again, or raise --set extract.max_damage."
        )


def _attributes(store: GrowingStore, tiles: Record, coords: np.ndarray, settings: Settings) -> Record:
    weights, dropped = store.target.weights, len(store.damaged)
    upstream = {name: getattr(settings, name).model_dump(mode="json") for name in ("slides", "segment", "tile")}
    extract = {
        "extractor": [weights.spec.name],
        "weights": [str(weights.path)] * weights.given,
        **settings.extract.content(),
    }
    identity = feature_identity(settings, weights)
    return {
        "format": FORMAT,
        **{name: tiles[name] for name in (*INHERITED, "footprint")},
        **identity,
        "identity": identity,
        "feature_set": store.target.feature_set,
        "settings": upstream | {"extract": extract},
        "preprocessing": asdict(store.target.encoder.preprocessing),
        "precision": store.precisions,
        "damaged_coords": coords[store.damaged].tolist(),
        "warnings": tiles["warnings"]
        + [f"{dropped} of {len(coords)} tiles touch corrupt data and are dropped"] * bool(dropped),
    }
