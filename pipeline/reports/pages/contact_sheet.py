"""The contact sheet: one page with every slide's outline, tile count and warnings, the doubtful slides first."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from urllib.parse import quote

from wsi_pipeline.features.keys import Keys
from wsi_pipeline.features.masking.masks import with_files
from wsi_pipeline.features.steps.slide_state import SlideState, SlideSteps, listed_slides
from wsi_pipeline.reports.pages.rendering import render
from wsi_pipeline.runner.console import say, shown
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.step import find

LITTLE_TISSUE = 0.1  # of the cohort's median area


@dataclass
class Card:
    """One slide on the page. `area` is in mm², and `preview` is the address of its picture."""

    id: str
    status: str
    facts: list[str]
    doubts: list[str]
    area: float | None = None
    preview: str | None = None
    has_regions: bool = False


def write_contact_sheet(folder: OutputFolder, keys: Keys, states: Mapping[str, SlideState]) -> Path:
    """Write the page, and say where it is. It links to the stored previews, and so stays small for any cohort.

    Args:
        folder: The output folder.
        keys: The keys of the job that has just run.
        states: The states that this job found, which need not be looked up again.
    """
    path = folder.root / "contact-sheet.html"
    with folder.lock("notes", path.name):
        cards = []
        for steps in listed_slides(folder):
            known = states.get(steps.id) if steps.keys == keys else None
            cards.append(_card(steps, known or steps.state_with_failure(steps.keys.until)))
        usual = median([card.area for card in cards if card.area] or [0])
        for card in cards:
            if card.area and card.area < LITTLE_TISSUE * usual:
                card.doubts.append(f"far less tissue than the cohort's median of {usual:.3g} mm²")
        cards.sort(key=lambda card: (card.status != "failed", card.status != "no_tissue", -len(card.doubts)))
        write_atomic(path, render("contact_sheet.html", title="Contact sheet", cards=cards))
    say(f"Check the outlines in {shown(path)}")
    return path


def _card(steps: SlideSteps, state: SlideState) -> Card:
    card = Card(steps.id, state.status, facts=[state.status.replace("_", " ")], doubts=[])
    if state.tiles is not None:
        card.facts.append(f"{state.tiles} tiles")
    if state.status in ("failed", "no_tissue"):
        card.doubts.append(state.message)
    tissue = find(steps.tissue)
    if not tissue:
        card.doubts += state.warnings
        return card

    card.area = tissue.record.tissue_mm2
    card.facts += [f"{card.area:.3g} mm²", f"{tissue.record.slide_mpp:.3g} µm/px"]
    card.doubts += state.warnings or tissue.record.warnings
    tiles = find(steps.tiles) if with_files(steps.regions) else None
    card.has_regions = tiles is not None
    picture = (tiles or tissue).place.file(".jpg")
    card.preview = quote(picture.relative_to(steps.folder.root).as_posix())
    return card
