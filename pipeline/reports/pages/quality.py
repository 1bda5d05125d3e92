"""The report of `qc`: the worst slides as pictures, with their blurred tiles marked, and then the table."""

from contextlib import suppress
from typing import Any, NamedTuple

from wsi_pipeline.features.focus import find_focus, is_blurred
from wsi_pipeline.features.linked_sets import home_of
from wsi_pipeline.models.run_records import QualityRecord, SlideQuality
from wsi_pipeline.models.runs import Run
from wsi_pipeline.reports.maps.slide_pictures import tissue_behind
from wsi_pipeline.reports.pages.rendering import data_uri, render
from wsi_pipeline.reports.quality import count_findings, findings, quality_row
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.stages.tile.preview import mark_tiles

MOST_CARDS = 100
USUAL_CARDS = 4  # slides with no finding, to compare with
MOST_ROWS = 2000
PICTURE_SIDE = 480
BLURRED_SHADE = (255, 140, 0, 150)


class Card(NamedTuple):
    """A slide on the page. `pictures` are data URIs by slide: its own, and that of the slide that it duplicates."""

    slide: SlideQuality
    findings: list[str]
    pictures: dict[str, str]


def quality_page(run: Run[QualityRecord], page: dict[str, Any]) -> str:
    slides = run.record.slides
    doubted = [slide for slide in slides if findings(slide)]
    sound = [slide for slide in slides if not findings(slide)]
    return render(
        "quality.html",
        **page,
        counts=count_findings(slides),
        doubted=len(doubted),
        cards=[_card(run, slide) for slide in doubted[:MOST_CARDS]],
        usual=[_card(run, slide) for slide in sound[-USUAL_CARDS:]],
        rows=list(map(quality_row, slides[:MOST_ROWS])),
    )


def _card(run: Run[QualityRecord], slide: SlideQuality) -> Card:
    pictures = {}
    for name in (slide.slide_id, slide.duplicate_of):
        with suppress(Damaged):  # The page is of use without its pictures.
            if name in run.record.stamps and (picture := _picture(run, name)):
                pictures[name] = data_uri(picture, "image/jpeg")
    return Card(slide, list(findings(slide).values()), pictures)


def _picture(run: Run[QualityRecord], slide: str) -> bytes | None:
    """Return the slide's preview with its blurred tiles shaded, if it has a preview."""
    feature_set = run.record.features.name
    store = run.bags.store(slide).record
    home, _ = home_of(run.folder, feature_set) or (run.folder, feature_set)
    tissue = tissue_behind(home, slide, store)
    if not tissue or not store.footprint:
        return None
    focus = find_focus(run.folder.feature_set(feature_set), slide, store)
    blurred = [(x, y) for x, y, value in (focus.array(".npy") if focus else ()) if is_blurred(value)]
    extent = tissue.record.preview_extent
    return mark_tiles(tissue.read(".jpg"), extent, blurred, store.footprint, BLURRED_SHADE, PICTURE_SIDE)
