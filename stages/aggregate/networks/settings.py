"""Which aggregator to build, and how. Importing this does not import torch."""

from importlib import resources
from typing import TYPE_CHECKING, Any

from pydantic import create_model, field_validator

from wsi_pipeline.stages.aggregate.networks.declarations import read_declaration
from wsi_pipeline.stages.settings import StageSettings

# Each lives in the module of its name.
AGGREGATORS = (
    "deltamil",
    "querent",
    "max",
    "mean",
    "abmil",
    "clam",
    "dsmil",
    "transmil",
    "s4mil",
    "mambamil",
    "mamba2mil",
    "longmil",
    "wikg",
)
DECLARATIONS = {
    name: read_declaration((resources.files(__package__) / f"{name}.py").read_text("utf-8")) for name in AGGREGATORS
}


def _all_options() -> dict[str, Any]:
    options: dict[str, Any] = {}
    for aggregator, declaration in DECLARATIONS.items():
        for name, option in declaration.options.items():
            if options.setdefault(name, option) != option:
                raise TypeError(f"{aggregator} gives the shared option {name} another type or default.")
    return options


class _Choice(StageSettings):
    aggregator: str = "deltamil"
    zscore: bool = False


if TYPE_CHECKING:
    _WithOptions = _Choice
else:
    _WithOptions = create_model("_WithOptions", __base__=_Choice, **_all_options())


class NetworkSettings(_WithOptions):
    """The aggregator, `zscore`, and every aggregator's options. Those of other aggregators have no effect."""

    @field_validator("aggregator")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in AGGREGATORS:
            raise ValueError(f"unknown aggregator {name!r}; choose one of {', '.join(AGGREGATORS)}")
        return name

    @property
    def label(self) -> str:
        """The default name of its runs."""
        return self.aggregator

    @property
    def uses_positions(self) -> bool:
        return DECLARATIONS[self.aggregator].uses_positions

    def options(self) -> dict[str, Any]:
        """Return the options that have an effect on the chosen aggregator."""
        declared = DECLARATIONS[self.aggregator]
        return {
            name: getattr(self, name)
            for name in declared.options
            if all(getattr(self, other) == value for other, value in declared.only_with.get(name, {}).items())
        }

    def content(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include={"aggregator", "zscore", *self.options()})
