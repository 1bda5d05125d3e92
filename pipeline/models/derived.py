"""What the results that are derived from a run share."""

from dataclasses import dataclass
from typing import TypeVar

from wsi_pipeline.models.run_records import Derived
from wsi_pipeline.models.runs import Run
from wsi_pipeline.runner.step import Step
from wsi_pipeline.runner.stored import Place
from wsi_pipeline.stages.common.digests import digest

RECORDS = ".derived"
R = TypeVar("R", bound=Derived)


def derived_place(run: Run, name: str) -> Place:
    return Place(run.path, f"{RECORDS}/{name}.json")


@dataclass(frozen=True)
class DerivedStep(Step[R]):
    """Makes a result from a finished run. Its files lie in the run's folder, wherever that is by then.

    `basis` is a key of whatever it depends on besides the run.
    """

    run: Run
    name: str
    basis: str
    in_runs = True

    @property
    def key(self) -> str:
        return digest(self.run.key, self.basis)

    @property
    def place(self) -> Place:
        return derived_place(self.run, self.name)

    @property
    def subject(self) -> tuple[str, ...]:
        return "derived", self.run.key, self.name

    def accepts(self, record: R) -> bool:
        return record.key == self.key
