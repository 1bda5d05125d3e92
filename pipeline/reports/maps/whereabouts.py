"""Where slides' files are now: where a job last saw them, or among those that `--slides` names."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from wsi_pipeline.features.identity import fingerprint
from wsi_pipeline.features.records import Store
from wsi_pipeline.features.sources import find_slides
from wsi_pipeline.reports.maps.scenes import Scene, Where, slide_at
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.stages.common.errors import PipelineError
from wsi_pipeline.stages.slides.find.finding import SlideFile


class Whereabouts:
    def __init__(self, given: PathLike | None) -> None:
        self._given = {slide.id: slide for slide in find_slides([given])} if given else {}

    def find(self, slide: str, expected: str | None, last_seen: Mapping[str, str]) -> Where:
        """Return where to look for a slide. Imported features have no `expected` fingerprint, and go by the name."""
        named = self._given.get(slide)
        if not expected:
            return named
        if not self._given:
            return last_seen.get(expected)
        likely = (place for place in (named, last_seen.get(expected)) if slide_at(place, expected))
        return next(likely, None) or self._by_content.get(expected, last_seen.get(expected))

    def scene(self, folder: OutputFolder, slide: str, store: Store, last_seen: Mapping[str, str]) -> Scene:
        scene = Scene(folder, slide, store)
        return replace(scene, last_seen=self.find(slide, scene.fingerprint, last_seen))

    @cached_property
    def _by_content(self) -> dict[str, SlideFile]:
        """Finds slides that were renamed too."""
        found = {}
        for slide in self._given.values():
            with suppress(OSError, PipelineError):
                found[fingerprint(slide)[1]] = slide
        return found
