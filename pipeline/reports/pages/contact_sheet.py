"""One page of every slide's outline, tile count and warnings, the doubtful ones first."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from urllib.parse import quote

from wsi_pipeline.features.roster_records import Plan
from wsi_pipeline.features.steps.slide_state import SlideState, SlideSteps, planned_slides
from wsi_pipeline.reports.pages.rendering import render
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.step import find

LITTLE_TISSUE = 0.1  # of the cohort's median area


@dataclass
class Card:
    id: str
    status: str
    area: float | None
    preview: str | None
    facts: list[str]
    doubts: list[str]


def write_contact_sheet(folder: OutputFolder, plan: Plan, states: Mapping[str, SlideState]) -> Path:
    """The page links to the stored previews, so that it stays small for thousands of slides.

    `states` are those that the job has just found under its `plan`, and are not looked up again.
    """
    path = folder.root / "contact-sheet.html"
    with folder.lock("notes", path.name):
        cards = [_card(slide, states.get(slide.id) if slide.plan == plan else None) for slide in planned_slides(folder)]
        usual = median([card.area for card in cards if card.area] or [0])
        for card in cards:
            if card.area and card.area < LITTLE_TISSUE * usual:
                card.doubts.append(f"far less tissue than the cohort's median of {usual:.3g} mm²")
        cards.sort(key=lambda card: (card.status != "failed", card.status != "no_tissue", -len(card.doubts)))
        write_atomic(path, render("contact_sheet.html", title="Contact sheet", cards=cards))
    return path


def _card(slide: SlideSteps, known: SlideState | None) -> Card:
    state, tissue = known or slide.state_with_failure(slide.plan.until), find(slide.tissue)
    doubts = [state.message] if state.status in ("failed", "no_tissue") else []
    facts = [state.status.replace("_", " ")] + [f"{state.tiles} tiles"] * (state.tiles is not None)
    if not tissue:
        return Card(slide.id, state.status, None, None, facts, doubts + state.warnings)
    found, preview = tissue.record, quote(tissue.place.file(".jpg").relative_to(slide.folder.root).as_posix())
    facts += [f"{found.tissue_mm2:.3g} mm²", f"{found.slide_mpp:.3g} µm/px"]
    return Card(slide.id, state.status, found.tissue_mm2, preview, facts, doubts + (state.warnings or found.warnings))
