"""What the steps of one slide share."""

from dataclasses import dataclass
from typing import TypeVar

from wsi_pipeline.records.roster import Plan
from wsi_pipeline.records.slides import Progress, Store, Tiles, Tissue
from wsi_pipeline.runner.step import Step

R = TypeVar("R", Tissue, Tiles, Store)


@dataclass(frozen=True)
class SlideStep(Step[R]):
    """The plan's keys choose the folder. Within it, a result of other bytes, regions or resolution does not count."""

    plan: Plan
    slide: str
    source: str

    @property
    def subject(self) -> tuple[str, ...]:
        return "slide", self.slide

    def accepts(self, record: R | Progress) -> bool:
        return record.source == self.source and record.fallback_mpp in (None, self.plan.fallback_mpp)
