"""Going through a cohort's bags with only one in memory."""

from collections.abc import Iterator, Sequence

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.runner.console import ProgressDisplay
from wsi_pipeline.stages.extract.store import SlideFeatures


def each_bag(source: BagSource, slides: Sequence[str], title: str) -> Iterator[tuple[str, SlideFeatures]]:
    """Yield each slide with its bag, under a progress bar."""
    with ProgressDisplay(title, len(slides), quiet=True) as display:
        for slide in slides:
            bag = source.load(slide)
            yield slide, bag
            display.finish(slide, f"{len(bag.features)} tiles")
