"""How far a slide is, read from the stored results themselves."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from wsi_pipeline.files import Record, read_record, unfinished
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.slidework.plan import Plan, Stage
from wsi_pipeline.stores import sound_attributes, store_attributes

Status = Literal["done", "partial", "pending", "no_tissue", "failed"]
FINISHED = ("done", "no_tissue")


@dataclass(frozen=True)
class SlideState:
    """`message` says why a slide failed, or what is left to do. `warnings` are about a finished result."""

    id: str
    status: Status
    tiles: int | None = None
    message: str = ""
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StoredSlide:
    """One slide's results under one plan. A result of other bytes, or of another fallback, does not count."""

    folder: OutputFolder
    plan: Plan
    id: str
    source: str

    def tissue_file(self, suffix: str) -> Path:
        return self.folder.tissue(self.plan.tissue_key, self.id, suffix)

    def tiles_file(self, suffix: str) -> Path:
        return self.folder.tiles(self.plan.tiles_key, self.id, suffix)

    def tissue(self) -> Record | None:
        return self._whole(self.tissue_file(".json"))

    def tiles(self) -> Record | None:
        return self._whole(self.tiles_file(".json"))

    def features(self, feature_set: str) -> Record | None:
        return self._current(sound_attributes(self.folder.store(feature_set, self.id)))

    def progress(self, feature_set: str) -> Record | None:
        return self._current(read_record(unfinished(self.folder.store(feature_set, self.id)) / "progress.json"))

    def state(self, until: Stage) -> SlideState:
        """Return the state of the results alone. A recorded failure is added by `state_with_failure`."""
        stores = {name: self.features(name) for name in self.plan.feature_sets if until == "extract"}
        if stores and all(stores.values()):
            attributes = next(iter(stores.values())) or {}
            return SlideState(self.id, "done", attributes["tiles"], warnings=attributes["warnings"])
        record = self.tissue() if until == "segment" else self.tiles()
        if record is None:
            if until != "segment" and self.tissue():
                return SlideState(self.id, "partial", message="tissue found; not tiled under these settings")
            replaced = read_record(self.tissue_file(".json"))
            why = "the slide, its regions or its resolution changed" if replaced else "not begun under these settings"
            return SlideState(self.id, "pending", message=why)
        if record["empty"]:
            return SlideState(self.id, "no_tissue", 0, record["empty"], record["warnings"])
        if until != "extract":
            return SlideState(self.id, "done", record.get("tiles"), warnings=record["warnings"])
        missing = [name for name, attributes in stores.items() if not attributes]
        return SlideState(self.id, "partial", record["tiles"], "; ".join(map(self._left, missing)) or "no features yet")

    def state_with_failure(self, until: Stage) -> SlideState:
        state = self.state(until)
        failure = read_record(self.folder.failure(self.plan.key, self.id))
        # An unreadable file has no source, and fails whatever is stored under its id.
        if failure and (not failure["source"] or (failure["source"] == self.source and state.status not in FINISHED)):
            return SlideState(self.id, "failed", state.tiles, failure["message"])
        return state

    def _left(self, feature_set: str) -> str:
        store = self.folder.store(feature_set, self.id)
        if progress := self.progress(feature_set):
            return f"{progress['done']} of {progress['total']} tiles encoded for {feature_set}"
        if store.exists():
            outdated = (attributes := store_attributes(store)) and not self._current(attributes)
            return f"its store in {feature_set} is {'outdated' if outdated else 'damaged'}"
        return f"no features in {feature_set} yet"

    def _current(self, record: Record | None) -> Record | None:
        same = (
            record and record.get("source") == self.source and record["fallback_mpp"] in (None, self.plan.fallback_mpp)
        )
        return record if same else None

    def _whole(self, path: Path) -> Record | None:
        """Return a record if the files that it lists are there, at their sizes."""
        if record := self._current(read_record(path)):
            with suppress(FileNotFoundError):
                if all(path.with_suffix(suffix).stat().st_size == size for suffix, size in record["files"].items()):
                    return record
        return None
