"""What every stage's settings are built from: their base class, list types, and the mark that makes one a flag."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict


@dataclass(frozen=True)
class Flag:
    """Marks a setting as a flag of the command line and a keyword of the Python functions.

    Write `epochs: Annotated[int, Flag("Training", "N")]`. The setting's description is the flag's help.

    Attributes:
        group: The heading that it stands under in `--help`. A command takes whole groups.
        placeholder: What stands for its value in `--help`. A switch has none.
        name: The flag's name, where that is not the setting's own.
        repeats: Whether it may be given several times. A setting that is a tuple always may.
    """

    group: str
    placeholder: str = ""
    name: str | None = None
    repeats: bool = False


def _split_at_commas(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str | int | float):
        value = [part.strip() for part in str(value).split(",")]
    items = value if isinstance(value, Iterable) else [value]
    return tuple(dict.fromkeys(item for item in items if item != ""))


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


CommaSeparated = BeforeValidator(_split_at_commas)
OneOrMany = BeforeValidator(_as_list)
Names = Annotated[tuple[str, ...], CommaSeparated]
Repeated = Annotated[tuple[str, ...], OneOrMany]


class StageSettings(BaseModel):
    """Frozen settings that refuse unknown keys.

    A field changes the result, and so is part of the cache key, unless `outside_key` names it.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    outside_key: ClassVar[frozenset[str]] = frozenset()

    def content(self) -> dict[str, Any]:
        """Return the settings that change the result."""
        return self.model_dump(mode="json", exclude=set(self.outside_key))
