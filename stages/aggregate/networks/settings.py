"""The table of built-in aggregators, and the settings that choose and shape one. This does not import torch."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PlainSerializer, PlainValidator, model_validator

from wsi_pipeline.stages.common.settings import Flag, StageSettings
from wsi_pipeline.stages.common.user_code import PassedCode, UserCode, folder_safe, locate_code, registered


@dataclass(frozen=True)
class Architecture:
    """A built-in aggregator. Its class is in the module that has the aggregator's name.

    Attributes:
        options: The fields of `NetworkSettings` that the class takes as keywords.
        uses_positions: Whether it reads the tiles' layout, so that bags with no coordinates deserve a warning.
    """

    class_name: str
    options: tuple[str, ...] = ()
    uses_positions: bool = False


ARCHITECTURES = {
    "deltamil": Architecture("DeltaMIL", ("dropout", "local", "gated", "delta", "layers"), uses_positions=True),
    "querent": Architecture("Querent", ("dropout", "selection", "metadata", "top_k"), uses_positions=True),
    "max": Architecture("MaxPooling", ("dropout",)),
    "mean": Architecture("MeanPooling", ("dropout",)),
    "abmil": Architecture("ABMIL", ("dropout",)),
    "clam": Architecture("CLAM", ("dropout",)),
    "dsmil": Architecture("DSMIL"),
    "transmil": Architecture("TransMIL", ("dropout",)),
    "s4mil": Architecture("S4MIL", ("dropout",)),
    "mambamil": Architecture("MambaMIL", ("dropout",)),
    "mamba2mil": Architecture("Mamba2MIL", ("dropout",)),
    "longmil": Architecture("LongMIL", uses_positions=True),
    "wikg": Architecture("WiKG"),
    "linear": Architecture("Linear"),
}
AGGREGATORS = tuple(ARCHITECTURES)
AUTO = "auto"
MEMBERS = ("deltamil", "querent", "abmil", "max", "linear")
"""What `auto` averages: two networks that read the layout, two kinds of pooling, and the floor."""
BUILT_IN = (*AGGREGATORS, AUTO)


def _name_or_code(value: Any) -> str | UserCode:
    if not isinstance(value, str | UserCode | type):
        raise ValueError("give an aggregator's name, or its class and not an instance")
    return PassedCode(value) if isinstance(value, type) else value


Aggregator = Annotated[Any, PlainValidator(_name_or_code), PlainSerializer(str, when_used="json")]
"""A name, or a user's code once that is located or where it was passed as a class."""


class NetworkSettings(StageSettings):
    """The aggregator, and the options of every built-in one.

    Further fields are options of a user's aggregator. In a stored record, the further field `code` is its hash.
    """

    model_config = ConfigDict(extra="allow")

    aggregator: Annotated[Aggregator, Flag("Training", "NAME")] = Field(
        "deltamil", description="deltamil, auto, querent, linear, abmil, clam and more, or your own MODULE:CLASS."
    )
    zscore: bool = Field(False, description="Give each tile's features a mean of 0 and a variance of 1.")
    dropout: float = Field(
        0.4,
        ge=0,
        lt=1,
        description="The dropout rate after the input layer, and in DeltaMIL's and Querent's branches and CLAM's gate.",
    )
    local: bool = Field(True, description="False removes DeltaMIL's 2D convolution and its fusion gate.")
    gated: bool = Field(True, description="False fixes DeltaMIL's retention at 1, so that nothing in its memory fades.")
    delta: bool = Field(True, description="False makes DeltaMIL write to its memory without erasing what the key held.")
    layers: int = Field(1, ge=1, description="The number of DeltaMIL blocks.")
    selection: Literal["query", "fixed", "random"] = Field(
        "query",
        description="How Querent picks a tile's regions: by its query, the same fixed ones for all, or at random.",
    )
    metadata: Literal["minmax", "max"] = Field(
        "minmax", description="Whether Querent scores regions by their minima and maxima, or by their maxima alone."
    )
    top_k: int = Field(5, ge=1, description="The number of regions that each tile attends to in Querent.")

    @model_validator(mode="after")
    def _known(self) -> Self:
        name = self.aggregator
        recorded = "code" in (self.model_extra or {})
        if not (self.built_in or self.code or recorded or ":" in name or name in registered("aggregator")):
            known = ", ".join([*BUILT_IN, *registered("aggregator")])
            raise ValueError(f"unknown aggregator {name!r}; choose one of {known}, or give MODULE:CLASS")
        return self

    @property
    def built_in(self) -> bool:
        return self.aggregator in BUILT_IN

    @property
    def is_linear(self) -> bool:
        """Such a model is solved for, and has no epochs."""
        return self.aggregator == "linear"

    @property
    def reads_only_the_mean(self) -> bool:
        """Whether a bag's mean feature is all that its fit and its predictions need."""
        return self.is_linear and not self.zscore

    @property
    def code(self) -> UserCode | None:
        """The user's class, once it is located."""
        return self.aggregator if isinstance(self.aggregator, UserCode) else None

    @property
    def label(self) -> str:
        """The default name of its runs."""
        return folder_safe(str(self.aggregator).replace(".py:", ":"))

    @property
    def uses_positions(self) -> bool:
        if self.aggregator == AUTO:
            return any(member.uses_positions for member in self.members())
        return self.built_in and ARCHITECTURES[self.aggregator].uses_positions

    def members(self) -> list[Self]:
        """Return the networks that `auto` trains. Any other aggregator has none."""
        return [self.model_copy(update={"aggregator": name}) for name in MEMBERS if self.aggregator == AUTO]

    def located(self) -> Self:
        """Find the code of an aggregator that the user has named. A name from a record is never located."""
        if self.built_in or self.code:
            return self
        return self.model_copy(update={"aggregator": locate_code(self.aggregator, "aggregator")})

    def options(self) -> dict[str, Any]:
        """Return the options that have an effect on the chosen aggregator. For a user's, those that were set."""
        if not self.built_in:
            given = self.model_dump(mode="json", exclude_unset=True, exclude={"aggregator", "zscore", "code"})
            return dict(sorted(given.items()))
        if self.aggregator == AUTO:
            return {name: value for member in self.members() for name, value in member.options().items()}
        options = {name: getattr(self, name) for name in ARCHITECTURES[self.aggregator].options}
        if self.selection != "query":  # No region is scored.
            options.pop("metadata", None)
        return options

    def content(self) -> dict[str, Any]:
        content = self.model_dump(mode="json", include={"aggregator", "zscore", *self.options()})
        if self.code:
            content["code"] = self.code.recorded()
        return content
