"""Which aggregator to build, and how. Importing this does not import torch."""

from importlib import resources
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import ConfigDict, PlainSerializer, PlainValidator, create_model, model_validator

from wsi_pipeline.stages.aggregate.networks.declarations import read_declaration
from wsi_pipeline.stages.settings import StageSettings
from wsi_pipeline.stages.user_code import PassedCode, UserCode, folder_safe, locate_code, registered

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


def _name_or_code(value: Any) -> str | UserCode:
    if not isinstance(value, str | UserCode | type):
        raise ValueError("give an aggregator's name, or its class and not an instance")
    return PassedCode(value) if isinstance(value, type) else value


Aggregator = Annotated[Any, PlainValidator(_name_or_code), PlainSerializer(str, when_used="json")]
"""A name, or a user's code once that is located or where it was passed as a class."""


class _Choice(StageSettings):
    model_config = ConfigDict(extra="allow")

    aggregator: Aggregator = "deltamil"
    zscore: bool = False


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
            known = ", ".join([*AGGREGATORS, *registered("aggregator")])
            raise ValueError(f"unknown aggregator {name!r}; choose one of {known}, or give MODULE:CLASS")
        return self

    @property
    def built_in(self) -> bool:
        return self.aggregator in AGGREGATORS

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
        return self.built_in and DECLARATIONS[self.aggregator].uses_positions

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
        declared = DECLARATIONS[self.aggregator]
        return {
            name: getattr(self, name)
            for name in declared.options
            if all(getattr(self, other) == value for other, value in declared.only_with.get(name, {}).items())
        }

    def content(self) -> dict[str, Any]:
        content = self.model_dump(mode="json", include={"aggregator", "zscore", *self.options()})
        return content | ({"code": self.code.recorded()} if self.code else {})
