"""Several models on the same folds, in one table."""

from pathlib import Path

from wsi_pipeline.models.run_records import Account, ComparisonRecord, RunRecord
from wsi_pipeline.models.run_step import RunStep
from wsi_pipeline.models.runs import Members, folds_by_model
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.comparison import comparison_rows


class ComparisonStep(RunStep):
    def fill(self, partial: Path, members: Members, account: Account) -> RunRecord:
        first = next(iter(members.values()))[0]
        table = comparison_rows(first.task.scoring, folds_by_model(members), first.predictions.inflation)
        write_atomic(partial / "comparison.csv", write_csv(table))
        return self.record(
            ComparisonRecord,
            account,
            **first.record.described(),
            patients_known=first.record.patients_known,
            members={model: {run.name: run.record.key for run in runs} for model, runs in members.items()},
            table=table,
            corrected=first.record.corrected,
        )
