"""Which aggregator to build, and how. Importing this does not import torch."""

from importlib import resources
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import ConfigDict, Field, PlainSerializer, PlainValidator, create_model, model_validator

from wsi_pipeline.stages.aggregate.networks.declarations import read_declaration
from wsi_pipeline.stages.common.settings import Flag, StageSettings
from wsi_pipeline.stages.common.user_code import PassedCode, UserCode, folder_safe, locate_code, registered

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
    "linear",
)
# `auto` averages these: two that read the layout, two kinds of pooling, and the floor.
AUTO, MEMBERS = "auto", ("deltamil", "querent", "abmil", "max", "linear")
BUILT_IN = (*AGGREGATORS, AUTO)
DECLARATIONS = {
    name: read_declaration((resources.files(__package__) / f"{name}.py").read_text("utf-8")) for name in AGGREGATORS
}
OPTION_HELP = {
    "dropout": "The dropout rate after the input layer, and in DeltaMIL's and Querent's branches and CLAM's gate.",
    "layers": "The number of DeltaMIL blocks.",
    "local": "False removes DeltaMIL's 2D convolution and its fusion gate.",
    "gated": "False fixes DeltaMIL's retention at 1, so that nothing in its memory fades.",
    "delta": "False makes DeltaMIL write to its memory without erasing what the key held.",
    "top_k": "The number of regions that each tile attends to in Querent.",
    "selection": "How Querent picks a tile's regions: by its query, the same fixed ones for all, or at random.",
    "metadata": "Whether Querent scores regions by their minima and maxima, or by their maxima alone.",
}


def _all_options() -> dict[str, Any]:
    options: dict[str, Any] = {}
    for aggregator, declaration in DECLARATIONS.items():
        for name, option in declaration.options.items():
            if options.setdefault(name, option) != option:
                raise TypeError(f"{aggregator} gives the shared option {name} another type or default.")
    return {
        name: (kind, Field(default, description=OPTION_HELP.get(name))) for name, (kind, default) in options.items()
    }


def _name_or_code(value: Any) -> str | UserCode:
    if not isinstance(value, str | UserCode | type):
        raise ValueError("give an aggregator's name, or its class and not an instance")
    return PassedCode(value) if isinstance(value, type) else value


Aggregator = Annotated[Any, PlainValidator(_name_or_code), PlainSerializer(str, when_used="json")]
"""A name, or a user's code once that is located or where it was passed as a class."""


class _Choice(StageSettings):
    model_config = ConfigDict(extra="allow")

    aggregator: Annotated[Aggregator, Flag("Training", "NAME")] = Field(
        "deltamil", description="deltamil, auto, querent, linear, abmil, clam and more, or your own MODULE:CLASS."
    )
    zscore: bool = Field(False, description="Give each tile's features a mean of 0 and a variance of 1.")


if TYPE_CHECKING:
    _WithOptions = _Choice
else:
    _WithOptions = create_model("_WithOptions", __base__=_Choice, **_all_options())


class NetworkSettings(_WithOptions):
    """The aggregator, `zscore`, and every aggregator's options. Those of other aggregators have no effect.

    Further fields are options of a user's aggregator, and `code` is its hash in a stored record.
    """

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
    def code(self) -> UserCode | None:
        return self.aggregator if isinstance(self.aggregator, UserCode) else None

    @property
    def label(self) -> str:
        """The default name of its runs."""
        return folder_safe(str(self.aggregator).replace(".py:", ":"))

    @property
    def uses_positions(self) -> bool:
        if members := self.members():
            return any(member.uses_positions for member in members)
        return self.built_in and DECLARATIONS[self.aggregator].uses_positions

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
        if members := self.members():
            return {name: value for member in members for name, value in member.options().items()}
        declared = DECLARATIONS[self.aggregator]
        return {
            name: getattr(self, name)
            for name in declared.options
            if all(getattr(self, other) == value for other, value in declared.only_with.get(name, {}).items())
        }

    def content(self) -> dict[str, Any]:
        content = self.model_dump(mode="json", include={"aggregator", "zscore", *self.options()})
        return content | ({"code": self.code.recorded()} if self.code else {})
