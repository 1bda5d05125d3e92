"""What the steps of one slide share: its tissue, its tiles and its stores are all found in the same way."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from wsi_pipeline.features.keys import Keys
from wsi_pipeline.features.places import folders_of_same_key, slide_place
from wsi_pipeline.features.records import Store, Tiles, Tissue
from wsi_pipeline.runner.step import Step
from wsi_pipeline.runner.stored import Place

R = TypeVar("R", Tissue, Tiles, Store)


@dataclass(frozen=True)
class SlideStep(Step[R]):
    """One of a slide's results. The keys choose its folder, in which a result of another `source` does not count."""

    keys: Keys
    slide: str
    source: str

    @property
    def subject(self) -> tuple[str, ...]:
        return "slide", self.slide

    def accepts(self, record: R) -> bool:
        return self.is_of_this_version(record.source, record.fallback_mpp)

    def is_of_this_version(self, source: str, fallback_mpp: float | None) -> bool:
        """Tell whether a result was made from this slide's bytes, at the resolution that it has now."""
        return source == self.source and fallback_mpp in (None, self.keys.fallback_mpp)


class OutlineStep(SlideStep[R]):
    """Tissue or tiles, whose files lie in one folder with those of the other slides."""

    @property
    @abstractmethod
    def directory(self) -> Path: ...

    @property
    def place(self) -> Place:
        return slide_place(self.directory, self.slide)

    def copies(self) -> list[Place]:
        return [slide_place(path, self.slide) for path in folders_of_same_key(self.directory)]
