"""The records of what is made from a finished run for people to look at. They lie in the run's .derived folder."""

from typing import Any

from wsi_pipeline.models.run_records import Account, Derived
from wsi_pipeline.stages.evaluate.predictions import Row


class TileScoresRecord(Derived):
    """A bag's attention and evidence. Its array has a row for each tile: the attention, then the evidence."""

    model: str  # the key of the saved model
    output: Any  # the model's, for the whole bag
    names: list[str]  # what each column of evidence is for


class ColourScaleRecord(Derived):
    """The evidence that gets the deepest colour, on every slide of a run."""

    model: str
    strong: float


class MapsRecord(Derived):
    """A bag's files in attention/ and top-tiles/."""

    at_hand: list[str]  # the slides whose own files were there to draw on
    region_scores: list[Row]
    notes: list[tuple[str, str]]  # a note and its slide


class ReportRecord(Derived):
    """What report.html says beyond its run: the latest account, and the latest comparison that the run was in."""

    account: Account
    comparison: list[Row]
