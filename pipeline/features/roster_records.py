"""The folder's notes on which slides and bags it was given, and under which keys."""

from typing import Literal, Self

from wsi_pipeline.runner.folder import family
from wsi_pipeline.runner.records import Fields, Record, digest

Stage = Literal["segment", "tile", "extract"]


class Plan(Fields):
    """The keys under which a job's results are stored.

    Settings decide the keys. A later edition, `<key>.2`, holds slides whose regions or resolution differ from those
    in the first, or slides that were given to `predict`.
    """

    until: Stage
    tissue_key: str
    tiles_key: str
    feature_sets: tuple[str, ...]
    fallback_mpp: float | None
    for_prediction: bool = False
    ink_rule: Literal[1, 2] = 1  # A plan that names none is older than rule 2.

    @property
    def key(self) -> str:
        return digest(self.tiles_key, sorted(self.feature_sets))

    @property
    def number(self) -> int:
        return int(self.tissue_key.partition(".")[2] or 1)

    def edition(self, number: int) -> Self:
        suffix = f".{number}" if number > 1 else ""
        keys = {name: family(getattr(self, name)) + suffix for name in ("tissue_key", "tiles_key")}
        return self.model_copy(update=keys | {"feature_sets": tuple(family(s) + suffix for s in self.feature_sets)})


class Enrolment(Fields):
    """`slides` has each one's fingerprint and source, empty until a job has read it. `latest` is the last call's."""

    plan: Plan
    slides: dict[str, tuple[str, str]] = {}
    latest: list[str] = []


class ImportNote(Fields):
    """What became of the files of a set's latest import."""

    finished: bool = False
    stored: list[str] = []
    empty: list[str] = []
    failed: dict[str, str] = {}


class Roster(Record):
    """`fingerprints` says which slide each id last stood for, outside `predict`, and `paths` where each was seen."""

    stored_as = "roster"

    enrolments: list[Enrolment] = []  # the latest last
    fingerprints: dict[str, str] = {}
    paths: dict[str, str] = {}
    imports: dict[str, ImportNote] = {}
