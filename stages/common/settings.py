"""The base of every stage's settings."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict


def _comma_separated(value: Any) -> Any:
    if isinstance(value, str | int | float):
        value = [part.strip() for part in str(value).split(",")]
    items = value if isinstance(value, Iterable) else [value]
    return tuple(dict.fromkeys(item for item in items if item != ""))


CommaSeparated = BeforeValidator(_comma_separated)
Names = Annotated[tuple[str, ...], CommaSeparated]
Repeated = Annotated[tuple[str, ...], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])]


class StageSettings(BaseModel):
    """Frozen settings that refuse unknown keys.

    A field is content, and so part of the cache key, unless `outside_key` names it.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    outside_key: ClassVar[frozenset[str]] = frozenset()

    def content(self) -> dict[str, Any]:
        """Return the settings that change the result."""
        return self.model_dump(mode="json", exclude=set(self.outside_key))
