"""From a slide's file to its outlines, and the facts about it that later stages need."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.slides.remote.location import Location
from wsi_pipeline.stages.slides.settings import SlideSettings


@dataclass(frozen=True)
class SlideSurvey:
    """What one look at a slide finds. Positions and sizes are in level-0 pixels.

    Attributes:
        fallback_mpp: The resolution that was assumed, if the file states none.
        slide_mpp: The microns a pixel of level 0.
        size: The width and height of level 0.
        bounds: The x, y, width and height of the scanned area.
        reader: The library that opened the file.
        preview_extent: The x, y, width and height of what the preview shows.
        tissue_mm2: The area inside the outlines.
        artefact_fraction: Of all that is not glass, the share dropped as ink or other marks.
        empty: Why there is no tissue, if there is none.
        warnings: Reasons for a person to look at the slide.
        geojson: The outlines' file.
        preview: A JPEG of the slide with its outlines.
    """

    fallback_mpp: float | None
    slide_mpp: float
    size: tuple[int, int]
    bounds: tuple[int, int, int, int]
    reader: str
    preview_extent: tuple[float, float, float, float]
    tissue_mm2: float
    artefact_fraction: float
    empty: str | None
    warnings: list[str]
    geojson: bytes
    preview: bytes


def survey_slide(
    path: Location,
    slide_settings: SlideSettings,
    settings: SegmentSettings,
    threads: int,
    alive: Callable[[], None],
) -> SlideSurvey:
    """Open a slide, and find its tissue.

    Args:
        path: The slide's file or address.
        slide_settings: What the user says about its resolution.
        settings: How tissue is found.
        threads: How many threads may work at once.
        alive: Called as reading goes on, to show that it has not stalled.
    """
    # Imported here, so that the process which only hands this function to a reader loads no slide library.
    import cv2

    from wsi_pipeline.stages.segment.geojson import tissue_geojson
    from wsi_pipeline.stages.segment.outlines import trace
    from wsi_pipeline.stages.segment.preview import draw_preview
    from wsi_pipeline.stages.segment.tissue import find_tissue
    from wsi_pipeline.stages.slides.formats.opening import open_slide
    from wsi_pipeline.stages.slides.geometry import check_size, resolve_mpp
    from wsi_pipeline.stages.slides.reading.overview import read_overview

    cv2.setNumThreads(threads)
    with open_slide(path) as slide:
        resolution = resolve_mpp(slide.mpp, slide.objective, slide_settings)
        check_size(*slide.bounds[2:], resolution.mpp)
        origin = slide.bounds[:2]
        overview = read_overview(slide, resolution.mpp, settings.overview_mpp, threads, alive)
    found = find_tissue(overview.pixels, overview.downsample * resolution.mpp, settings)
    scale = (overview.downsample, overview.downsample)
    outlines = trace(found.mask, scale, overview.origin)

    warnings = [resolution.warning, *slide.warnings, *found.warnings]
    if overview.damaged:
        warnings.append("some stored tiles are corrupt")
    height, width = overview.pixels.shape[:2]
    return SlideSurvey(
        fallback_mpp=resolution.mpp if resolution.origin == "fallback" else None,
        slide_mpp=resolution.mpp,
        size=(slide.levels[0].width, slide.levels[0].height),
        bounds=slide.bounds,
        reader=slide.reader,
        preview_extent=(*overview.origin, width * overview.downsample, height * overview.downsample),
        tissue_mm2=outlines.area * resolution.mpp**2 / 1e6,
        artefact_fraction=float(found.artefact_fraction),
        empty="no tissue found" if outlines.is_empty else None,
        warnings=[warning for warning in warnings if warning],
        geojson=json.dumps(tissue_geojson(outlines, origin)).encode(),
        preview=draw_preview(overview.pixels, outlines, scale, overview.origin),
    )
