"""Which aggregator to build, and how. Importing this does not import torch."""

from typing import Any, Literal

from pydantic import Field, field_validator

from wsi_pipeline.stages.settings import StageSettings

# The settings that each aggregator reads, besides `zscore`. The network lives in the module of the same name.
SETTINGS_USED: dict[str, tuple[str, ...]] = {
    "deltamil": ("dropout", "local", "gated", "delta", "layers"),
    "querent": ("dropout", "selection", "metadata", "top_k"),
    "max": ("dropout",),
    "mean": ("dropout",),
    "abmil": ("dropout",),
    "clam": ("dropout",),
    "dsmil": (),
    "transmil": ("dropout",),
    "s4mil": ("dropout",),
    "mambamil": ("dropout",),
    "mamba2mil": ("dropout",),
    "longmil": (),
    "wikg": (),
}
AGGREGATORS = tuple(SETTINGS_USED)


class NetworkSettings(StageSettings):
    """The aggregator and its switches. Switches of other aggregators have no effect."""

    aggregator: str = "deltamil"
    dropout: float = Field(default=0.4, ge=0, lt=1)
    zscore: bool = False

    # DeltaMIL
    local: bool = True
    gated: bool = True
    delta: bool = True
    layers: int = Field(default=1, ge=1)

    # Querent
    selection: Literal["query", "fixed", "random"] = "query"
    metadata: Literal["minmax", "max"] = "minmax"
    top_k: int = Field(default=5, ge=1)

    @field_validator("aggregator")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in AGGREGATORS:
            raise ValueError(f"unknown aggregator {name!r}; choose one of {', '.join(AGGREGATORS)}")
        return name

    def content(self) -> dict[str, Any]:
        """Return only the settings that the chosen aggregator reads."""
        used = {"aggregator", "zscore", *SETTINGS_USED[self.aggregator]}
        if self.selection != "query":
            used.discard("metadata")
        return self.model_dump(mode="json", include=used)
