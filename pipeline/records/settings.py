"""Every setting, by section, and the flag that stands for each common one."""

import re
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from wsi_pipeline.stages.aggregate.networks.settings import Aggregator, NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.settings import LabelSettings, SplitSettings
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.extract.settings import ExtractSettings
from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.settings import StageSettings
from wsi_pipeline.stages.slides.settings import SlideSettings
from wsi_pipeline.stages.tile.settings import TileSettings


class JobSettings(StageSettings):
    """Where work runs. None of it changes a result."""

    device: str = Field("auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")
    workers: int | None = Field(None, ge=1)
    scheduler: str | None = None
    shard: str | None = None
    stall_seconds: float = Field(900, gt=0)
    read_ahead: bool | None = None

    @field_validator("shard")
    @classmethod
    def _index_of_count(cls, shard: str | None) -> str | None:
        parts = re.fullmatch(r"(\d+)/(\d+)", shard or "0/1")
        if not parts or int(parts[1]) >= int(parts[2]):
            raise ValueError("give I/N with I from 0 to N-1, such as 0/4")
        return shard


class CompareSettings(StageSettings):
    aggregators: tuple[Aggregator, ...] = ()
    seeds: tuple[int, ...] = ()
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)

    @field_validator("aggregators", "seeds", mode="before")
    @classmethod
    def _comma_separated(cls, value: Any) -> Any:
        items = [part.strip() for part in str(value).split(",")] if isinstance(value, str | int) else value
        items = [items] if isinstance(items, type) else items
        return tuple(dict.fromkeys(item for item in items if item != ""))


class Upstream(StageSettings):
    """From a slide to its bag."""

    slides: SlideSettings = SlideSettings()
    segment: SegmentSettings = SegmentSettings()
    tile: TileSettings = TileSettings()
    extract: ExtractSettings = ExtractSettings()


class Modelling(StageSettings):
    """From bags to a model and its evidence."""

    labels: LabelSettings = LabelSettings()
    split: SplitSettings = SplitSettings()
    network: NetworkSettings = NetworkSettings()
    train: TrainSettings = TrainSettings()
    evidence: EvidenceSettings = EvidenceSettings()


class Naming(StageSettings):
    out: Path = Path("wsi-out")
    name: str | None = None
    features: str | None = None

    @field_validator("out")
    @classmethod
    def _home_expanded(cls, out: Path) -> Path:
        return out.expanduser()


class Settings(Modelling, Upstream, Naming):
    """Only a command sees all of them."""

    compare: CompareSettings = CompareSettings()
    jobs: JobSettings = JobSettings()
    slurm: dict[str, Any] | None = None


# Any other setting is known by its own field name, as long as no two sections share it.
ALIASES = {"tile_size": "tile.size", "labels": "labels.file", "splits": "split.file"}
