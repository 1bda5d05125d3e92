"""What a job gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wsi_pipeline.slidework.state import SlideState


@dataclass
class Result:
    """`features` and `runs` are folders. `metrics` is that of the first run's metrics.json."""

    out: Path
    slides: list[SlideState] = field(default_factory=list)
    features: list[Path] = field(default_factory=list)
    runs: list[Path] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)

    @property
    def failed(self) -> dict[str, str]:
        """Why each failed slide failed. A job raises nothing for these: the other slides are done."""
        return {slide.id: slide.message for slide in self.slides if slide.status == "failed"}
