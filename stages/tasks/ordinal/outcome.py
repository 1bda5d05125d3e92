"""Reading and checking the outcomes of an ordinal target."""

from collections.abc import Sequence

from wsi_pipeline.stages.cohort.grades import evident_order
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.cohort.spelling import value_key
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.tasks.classification.outcome import ClassificationOutcome


class OrdinalOutcome(ClassificationOutcome):
    def in_order(self, classes: Sequence[str], labels: LabelSettings) -> Sequence[str]:
        ranks = {value_key(name): rank for rank, name in enumerate(labels.order)}
        unplaced = [name for name in classes if value_key(name) not in ranks]
        if ranks and unplaced:
            raise UsageError(
                f"--order lacks {listing(unplaced)}. Add each in its place, or leave it out with --ignore."
            )
        order = sorted(classes, key=lambda name: ranks[value_key(name)]) if ranks else evident_order(classes)
        if not order:
            raise UsageError(
                f"The order of {listing(list(classes))} is not evident. Give it, lowest first, with --order."
            )
        return order
