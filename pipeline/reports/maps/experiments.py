"""The two experiments on whether attention matters, each as a table and a chart."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from wsi_pipeline.models.derived import DerivedStep
from wsi_pipeline.models.run_records import Derived
from wsi_pipeline.reports.maps.attending import Attender
from wsi_pipeline.runner.console import ProgressDisplay
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.drawing import picture
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.explain.charts import annotation_chart, retention_chart
from wsi_pipeline.stages.explain.retention import retention_rows


class RetentionStep(DerivedStep[Derived]):
    kind = Derived

    def fill(self, partial: Path, attenders: Mapping[str, Attender]) -> Derived:
        rows, bags = [], sum(len(part.scored_rows) for each in attenders.values() for part in each.run.record.parts)
        with ProgressDisplay("Retention", bags, quiet=True) as display:
            for model, each in attenders.items():
                inputs = (each.run.task.scoring, each.run.predictions, each.models, each.slides)
                found = retention_rows(*inputs, lambda sample: display.finish(sample.id, "predicted again"))
                rows += [{"model": model} | row for row in found]
        write_atomic(partial / "retention.csv", write_csv(rows))
        write_atomic(partial / "retention.png", picture(retention_chart(rows, self.run.task.scoring.headline)))
        return Derived(key=self.key)


class AnnotationsStep(DerivedStep[Derived]):
    kind = Derived

    def fill(self, partial: Path, rows: Sequence[Row]) -> Derived:
        write_atomic(partial / "annotations.csv", write_csv(rows))
        write_atomic(partial / "annotations.png", picture(annotation_chart(rows)))
        return Derived(key=self.key)
