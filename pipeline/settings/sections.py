"""Every setting, by section. Most sections belong to a stage, and are declared there."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from wsi_pipeline.stages.aggregate.networks.settings import Aggregator, NetworkSettings
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.settings import LabelSettings, SplitSettings
from wsi_pipeline.stages.common.settings import CommaSeparated, Flag, Names, Repeated, StageSettings
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.extract.settings import ExtractSettings
from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.slides.settings import SlideSettings
from wsi_pipeline.stages.tile.settings import TileSettings


class JobSettings(StageSettings):
    """Where work runs. None of it changes a result."""

    device: Annotated[str, Flag("General", "DEVICE")] = Field(
        "auto", pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$", description="Where models run: auto, cpu, mps, cuda or cuda:N."
    )
    workers: Annotated[int | None, Flag("Jobs", "N")] = Field(
        None, ge=1, description="Local workers. By default, one for each GPU. With no GPU, folds may share the cores."
    )
    scheduler: Annotated[str | None, Flag("Jobs", "ADDRESS")] = Field(
        None, description="The address of a dask cluster to run on."
    )
    shard: Annotated[str | None, Flag("Jobs", "I/N")] = Field(
        None, description="I/N takes every Nth slide, starting from the Ith, counted from 0."
    )
    tensorboard: Annotated[bool, Flag("Training")] = Field(
        False, description="Also write each epoch's losses for TensorBoard, in the output folder's tensorboard/."
    )
    stall_seconds: float = Field(
        900, gt=0, description="A reader that makes no progress for this many seconds is replaced."
    )
    read_ahead: bool | None = Field(None, description="False keeps a worker to one slide at a time.")

    @field_validator("shard")
    @classmethod
    def _index_of_count(cls, shard: str | None) -> str | None:
        parts = re.fullmatch(r"(\d+)/(\d+)", shard or "0/1")
        if not parts or int(parts[1]) >= int(parts[2]):
            raise ValueError("give I/N with I from 0 to N-1, such as 0/4")
        return shard


class CompareSettings(StageSettings):
    """The models that `compare` trains."""

    aggregators: Annotated[tuple[Aggregator, ...], CommaSeparated, Flag("Comparison", "A,B,C")] = Field(
        (), description="The aggregators to compare, or all. The first is the reference."
    )
    runs: Annotated[Names, Flag("Comparison", "A,B")] = Field(
        (), description="Finished runs to pair, in place of training any. The first is the reference."
    )
    seeds: Annotated[tuple[int, ...], CommaSeparated, Flag("Training", "0,1,2")] = Field(
        (), description="Repeat everything with each seed, and average the scores."
    )
    sweep: Annotated[Repeated, Flag("Comparison", "KEY=A,B")] = Field(
        (), description="Values of a train or network setting to try. Every combination is trained."
    )
    by: Annotated[str | None, Flag("Comparison", "COLUMN")] = Field(
        None, description="Train each cohort that this column names apart, and give one table of models by cohorts."
    )
    variants: dict[str, dict[str, Any]] = Field({}, description="More models by name, each with its own settings.")
    floor: bool = Field(True, description="Also train `linear`, as the score that a network has to beat.")


class BagSettings(StageSettings):
    """Which of a store's tiles are left out of its bag, besides those that regions leave out."""

    drop_blurred: Annotated[bool, Flag("Bags")] = Field(False, description="Leave out the tiles that are out of focus.")
    drop_patterns: Annotated[tuple[int, ...], CommaSeparated, Flag("Bags", "N,M")] = Field(
        (), description="Leave out the tiles of these patterns, as `explore` numbered them."
    )
    patterns_from: Annotated[str | None, Flag("Bags", "NAME|PATH")] = Field(
        None, description="The run of `explore` whose patterns are meant, if that is not the one called explore."
    )

    @field_validator("drop_patterns", mode="before")
    @classmethod
    def _none_as_empty(cls, patterns: Any) -> Any:
        return () if patterns == "none" else patterns

    @field_validator("patterns_from", mode="before")
    @classmethod
    def _path_as_text(cls, run: Any) -> Any:
        return str(run) if isinstance(run, Path) else run

    @model_validator(mode="after")
    def _run_has_its_patterns(self) -> Self:
        if self.patterns_from and "drop_patterns" not in self.model_fields_set:
            raise ValueError("--patterns-from says whose patterns to leave out, so name them with --drop-patterns")
        return self


class Upstream(StageSettings):
    """The settings that take a slide to its bag."""

    slides: SlideSettings = SlideSettings()
    segment: SegmentSettings = SegmentSettings()
    tile: TileSettings = TileSettings()
    extract: ExtractSettings = ExtractSettings()


class Modelling(StageSettings):
    """The settings that take bags to a model and its scores."""

    labels: LabelSettings = LabelSettings()
    split: SplitSettings = SplitSettings()
    network: NetworkSettings = NetworkSettings()
    train: TrainSettings = TrainSettings()
    evidence: EvidenceSettings = EvidenceSettings()
    tune: dict[str, Any] = Field({}, description="Values or ranges of settings, to choose among inside each fold.")
    final: Annotated[bool, Flag("Training")] = Field(
        False, description="Also fit one model on all patients, in the run's final/ folder."
    )
    learning_curve: Annotated[bool, Flag("Training")] = Field(
        False, description="Also train on growing shares of each fold's patients, and draw the score against them."
    )

    _set_by_call: frozenset[str] = PrivateAttr(frozenset())

    @property
    def set_by_call(self) -> frozenset[str]:
        """The dotted names that this very call set. A config file serves many commands, so its own may lie idle."""
        return self._set_by_call

    def recorded(self) -> dict[str, dict[str, Any]]:
        """Return the sections that a run and its model keep."""
        sections = self.model_dump(mode="json", include=set(Modelling.model_fields) - {"final", "learning_curve"})
        return {name: values for name, values in sections.items() if values} | {"network": self.network.content()}


class Naming(StageSettings):
    """Where results go, and which stored ones are meant."""

    out: Annotated[Path, Flag("General", "FOLDER")] = Field(Path("wsi-out"), description="The output folder.")
    name: Annotated[str | None, Flag("Run", "NAME")] = Field(None, description="The run's folder under runs/.")
    features: Annotated[str | None, Flag("Stored features", "NAME|PATH")] = Field(
        None, description="A stored feature set, or the path of one elsewhere, where several fit. `compare` takes A,B."
    )

    @field_validator("features", mode="before")
    @classmethod
    def _as_text(cls, features: Any) -> Any:
        if isinstance(features, list | tuple):
            return ",".join(map(str, map(cls._as_text, features)))
        return str(features.expanduser().absolute()) if isinstance(features, Path) else features

    @property
    def feature_sets(self) -> list[str]:
        """The sets that `features` lists. A comma in a folder's own name divides nothing."""
        if not self.features or Path(self.features).expanduser().is_dir():
            return [self.features] if self.features else []
        return list(dict.fromkeys(filter(None, map(str.strip, self.features.split(",")))))

    @field_validator("out")
    @classmethod
    def _home_expanded(cls, out: Path) -> Path:
        return out.expanduser()


class Settings(Modelling, Upstream, Naming):
    """All settings. Only a command sees them all: it hands each step its own sections."""

    bags: BagSettings = BagSettings()
    compare: CompareSettings = CompareSettings()
    jobs: JobSettings = JobSettings()
    slurm: dict[str, Any] | None = Field(
        None,
        description="Submit workers to Slurm. `jobs` is how many, and other keys go to dask-jobqueue's SLURMCluster.",
    )


SECTIONS = {
    name: type(field.default)
    for name, field in Settings.model_fields.items()
    if isinstance(field.default, StageSettings)
}
FIELDS = {name: field for name, field in Settings.model_fields.items() if name not in SECTIONS} | {
    f"{section}.{name}": field for section, kind in SECTIONS.items() for name, field in kind.model_fields.items()
}
"""Every setting, by its full dotted name."""
