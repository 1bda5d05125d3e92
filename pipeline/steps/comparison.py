"""Several models on the same folds, in one table."""

from pathlib import Path

from wsi_pipeline.inputs.runs import Members, folds_by_model
from wsi_pipeline.records.runs import Account, RunRecord
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.stages.evaluate.comparison import comparison_rows
from wsi_pipeline.stages.tables import write_csv
from wsi_pipeline.steps.run_step import RunStep


class ComparisonStep(RunStep):
    def fill(self, partial: Path, members: Members, account: Account) -> RunRecord:
        first = next(iter(members.values()))[0]
        table = comparison_rows(first.task, folds_by_model(members), first.predictions.inflation)
        write_atomic(partial / "comparison.csv", write_csv(table))
        return self.record(
            "compare",
            account,
            **first.record.described(),
            patients_known=first.record.patients_known,
            members={model: {run.name: run.record.key for run in runs} for model, runs in members.items()},
            table=table,
            corrected=first.record.corrected,
        )
