"""A run's report.html, and its figures as files for a manuscript."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from wsi_pipeline.features.plans import VERSIONS
from wsi_pipeline.models.derived import DerivedStep, derived_place
from wsi_pipeline.models.run_records import Account, Derived
from wsi_pipeline.models.runs import ComparisonRun, Run
from wsi_pipeline.reports.records import ReportRecord
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.records import checksum, digest
from wsi_pipeline.runner.step import ensure, withdraw
from wsi_pipeline.stages.evaluate.predictions import Row


class ReportStep(DerivedStep[ReportRecord]):
    kind = ReportRecord

    def fill(
        self, partial: Path, account: Account, comparison: list[Row], explained: Mapping[str, bytes]
    ) -> ReportRecord:
        from wsi_pipeline.reports.pages.report import report_files

        for name, content in report_files(self.run, account, comparison, explained).items():
            write_atomic(partial / name, content)
        return ReportRecord(key=self.key, account=account, comparison=comparison)


def ensure_report(run: Run, account: Account | None = None, comparison: Sequence[Row] = (), anew: bool = False) -> Path:
    """What is not given stays as the last report had it."""
    last = derived_place(run, "report").read_record(ReportRecord)
    account = account or (last.account if last else Account(flow=run.record.flow, warnings=run.record.warnings))
    rows = list(comparison) or (last.comparison if last else [])
    if isinstance(run, ComparisonRun):
        rows = run.record.table
    explained = {name: chart for name in ("retention", "annotations") if (chart := _chart(run, name))}
    charts = {name: checksum(chart) for name, chart in explained.items()}
    basis = digest(VERSIONS["report"], run.name, account.model_dump(), rows, charts)
    step = ReportStep(run.folder, run, "report", basis)
    if anew:
        withdraw(step, its_own_too=True)
    return ensure(step, account, rows, explained).place.file("report.html")


def _chart(run: Run, name: str) -> bytes | None:
    if stored := derived_place(run, name).open(Derived):
        return stored.read(f"{name}.png") if stored.is_sound(thorough=True) else None
    return None
