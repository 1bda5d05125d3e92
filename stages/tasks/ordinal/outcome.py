"""Reading and checking the outcomes of an ordinal target."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from wsi_pipeline.stages.cohort.grades import evident_order, step_of
from wsi_pipeline.stages.cohort.identifiers import folded
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table
from wsi_pipeline.stages.common.task.outcome import Columns
from wsi_pipeline.stages.tasks.classification.outcome import ClassificationOutcome

if TYPE_CHECKING:
    pass


class OrdinalOutcome(ClassificationOutcome):
    def read_outcome(self, table: Table, labels: LabelSettings, warnings: list[str]) -> Columns:
        ((column, cells),) = super().read_outcome(table, labels, warnings).values()
        named = set(map(folded, labels.order))
        if unknown := {c for c in cells if c and folded(c) not in named and (step := step_of(c)) and step[0] is None}:
            warnings.append(f"{table.path}, column '{column}': {listing(sorted(unknown))} read as no grade.")
        return {"label": (column, [None if cell in unknown else cell for cell in cells])}

    def in_order(self, classes: Sequence[str], labels: LabelSettings) -> Sequence[str]:
        ranks = {folded(name): rank for rank, name in enumerate(labels.order)}
        if ranks and (unplaced := [name for name in classes if folded(name) not in ranks]):
            raise UsageError(
                f"--order lacks {listing(unplaced)}. Add each in its place, or leave it out with --ignore."
            )
        order = sorted(classes, key=lambda name: ranks[folded(name)]) if ranks else evident_order(classes)
        if not order:
            raise UsageError(
                f"The order of {listing(list(classes))} is not evident. Give it, lowest first, with --order."
            )
        return order
