"""What the steps of one slide share."""

from dataclasses import dataclass
from typing import ClassVar, TypeVar

from wsi_pipeline.features.places import slide_place
from wsi_pipeline.features.records import Progress, Store, Tiles, Tissue
from wsi_pipeline.features.roster_records import Plan
from wsi_pipeline.runner.step import Step
from wsi_pipeline.runner.stored import Place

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


class OutlineStep(SlideStep[R]):
    """Tissue and tiles, whose files lie side by side in a folder of their `stage`."""

    stage: ClassVar[str]

    @property
    def place(self) -> Place:
        return slide_place(self.folder.root / self.stage / self._key, self.slide)

    def copies(self) -> list[Place]:
        return [slide_place(path, self.slide) for path in self.folder.editions(self.stage, self._key)]

    @property
    def _key(self) -> str:
        return getattr(self.plan, f"{self.stage}_key")
