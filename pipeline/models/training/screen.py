"""A screen of many targets, as one table."""

from pathlib import Path

from wsi_pipeline.features.records import Features
from wsi_pipeline.models.run_records import Account, RunRecord, ScreenRecord
from wsi_pipeline.models.run_step import RunStep
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.predictions import Row


class ScreenStep(RunStep):
    def fill(self, partial: Path, rows: list[Row], task: str, features: Features, account: Account) -> RunRecord:
        write_atomic(partial / "screen.csv", write_csv(rows))
        return self.record(ScreenRecord, account, task=task, features=features, table=rows)
