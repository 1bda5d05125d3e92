"""The reports of `explore` and `select`."""

import shlex
from typing import Any, NamedTuple

import numpy as np

from wsi_pipeline.features.masking.tile_rules import PATTERNS_FILE, lasting_name, read_classifier
from wsi_pipeline.models.patterns.exploring import MEAN_FEATURES, TILE_COUNTS, associations_of, share_rows, shares_of
from wsi_pipeline.models.run_records import ClassifiedRecord, ExploreRecord
from wsi_pipeline.models.runs import Run
from wsi_pipeline.reports.pages.rendering import data_uri, render
from wsi_pipeline.reports.patterns.gallery import picture_of, stored_gallery
from wsi_pipeline.stages.evaluate.drawing import Chart
from wsi_pipeline.stages.explain.cohort_map import coloured_maps
from wsi_pipeline.stages.patterns.associations import SIGNIFICANT
from wsi_pipeline.stages.patterns.clustering import pattern_colours
from wsi_pipeline.stages.patterns.galleries import ShownTile

MOST_ROWS = 2000
MOST_MAPS = 6
MOST_NAMED = 10  # outliers in a map
RICHEST_SLIDES = 3
PRESENT = 0.01  # of a slide's tiles


class Picture(NamedTuple):
    """A tile in a page. `source` is a data URI, or empty if its slide is not at hand."""

    tile: ShownTile
    source: str


def slide_maps(run: Run[ExploreRecord]) -> list[Chart]:
    """Return a map of the slides by site, and for each of the columns that go most clearly with a pattern."""
    found = associations_of(run)
    clearest_first = dict.fromkeys(row["column"] for row in found.table)
    names = sorted(clearest_first, key=lambda name: name != "site")[:MOST_MAPS]
    outliers = {list(run.record.stamps).index(slide): slide for slide in list(run.record.outliers)[:MOST_NAMED]}
    return coloured_maps(run.stored.array(MEAN_FEATURES), {name: found.columns[name] for name in names}, outliers)


def classified_page(run: Run[Any], page: dict[str, Any]) -> str:
    """Return report.html. `page` has what every report is given."""
    galleries = _pictures(run)
    pictures = [picture for gallery in galleries.values() for picture in gallery]
    shared = {
        "galleries": galleries,
        "lacks_pictures": not all(picture.source for picture in pictures),
        "most_rows": MOST_ROWS,
    }
    if isinstance(run.record, ExploreRecord):
        return render("explore.html", **page, **shared, **_about_the_patterns(run))
    return render("select.html", **page, **shared, regions=shlex.quote(f"runs/{run.name}/regions"))


def _pictures(run: Run[ClassifiedRecord]) -> dict[str, list[Picture]]:
    stored = stored_gallery(run)

    def picture(tile: ShownTile) -> Picture:
        jpeg = picture_of(stored, tile)
        return Picture(tile, data_uri(jpeg, "image/jpeg") if jpeg else "")

    return {title: list(map(picture, tiles)) for title, tiles in run.record.galleries.items()}


def _about_the_patterns(run: Run[ExploreRecord]) -> dict[str, Any]:
    slides = list(run.record.stamps)
    counts = run.stored.array(TILE_COUNTS)
    shares = shares_of(counts)
    tested = associations_of(run).table
    clear = [row for row in tested if row["q"] < SIGNIFICANT]
    patterns = []
    for index, (title, colour) in enumerate(zip(run.record.galleries, pattern_colours(counts.shape[1]), strict=True)):
        own = shares[:, index]
        richest = np.argsort(-own, kind="stable")[:RICHEST_SLIDES]
        patterns.append(
            {
                "title": title,
                "colour": colour,
                "share": counts[:, index].sum() / counts.sum(),
                "slides": int((own >= PRESENT).sum()),
                "richest": [(slides[row], own[row]) for row in richest if own[row]],
                "goes_with": [row for row in clear if row["pattern"] == index + 1],
            }
        )
    return {
        "patterns": patterns,
        "tiles": int(counts.sum()),
        "tested": list(dict.fromkeys(row["column"] for row in tested)),
        "clear": clear,
        "shares": share_rows(slides[:MOST_ROWS], counts[:MOST_ROWS]),
        "lasting_name": shlex.quote(lasting_name(read_classifier(run.path / PATTERNS_FILE))),
    }
