"""The step that writes a run's report.html, and its figures as files for a manuscript."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from wsi_pipeline.models.derived import DerivedStep, derived_place
from wsi_pipeline.models.patterns.exploring import associations_of
from wsi_pipeline.models.run_records import Account, ClassifiedRecord, Derived
from wsi_pipeline.models.runs import Run
from wsi_pipeline.models.training.learning_curve import learning_curves
from wsi_pipeline.reports.records import ReportRecord
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.step import ensure, withdraw
from wsi_pipeline.stages.common.digests import checksum, digest
from wsi_pipeline.stages.evaluate.predictions import Row

REPORT_VERSION = 4  # Raise it when a change to the code alters the page.
EXPERIMENTS = ("retention", "annotations")


class ReportStep(DerivedStep[ReportRecord]):
    kind = ReportRecord

    def fill(
        self, partial: Path, account: Account, comparison: list[Row], experiments: Mapping[str, bytes]
    ) -> ReportRecord:
        from wsi_pipeline.reports.pages.report import report_files

        for name, content in report_files(self.run, account, comparison, experiments).items():
            write_atomic(partial / name, content)
        return ReportRecord(key=self.key, account=account, comparison=comparison)


def ensure_report(
    run: Run[Any], account: Account | None = None, comparison: Sequence[Row] = (), anew: bool = False
) -> Path:
    """Write a run's report unless it is up to date, and return its path.

    Args:
        run: The finished run.
        account: What became of the slides that the command was given. By default, what the last report said.
        comparison: The table of a comparison that the run is in. By default, the last report's.
        anew: Whether to write the report even if it is up to date.
    """
    last = derived_place(run, "report").read_record(ReportRecord)
    if not account:
        account = last.account if last else Account(flow=run.record.flow, warnings=run.record.warnings)
    if run.record.kind == "compare":
        comparison = run.record.table
    elif last and not comparison:
        comparison = last.comparison
    rows = list(comparison)
    experiments = _experiment_charts(run)
    checksums = {name: checksum(chart) for name, chart in experiments.items()}
    basis = digest(REPORT_VERSION, run.name, account.model_dump(), rows, checksums, learning_curves(run), *_beside(run))
    step = ReportStep(run.folder, run, "report", basis)
    if anew:
        withdraw(step, its_own_too=True)
    return ensure(step, account, rows, experiments).place.file("report.html")


def _beside(run: Run[Any]) -> list[object]:
    """Return what the report of `explore` or `select` shows besides its run."""
    if not isinstance(run.record, ClassifiedRecord):
        return []
    from wsi_pipeline.reports.patterns.gallery import stored_gallery  # It loads the readers of slides.

    gallery = stored_gallery(run)
    return [gallery and gallery.record.key, associations_of(run).key]


def _experiment_charts(run: Run[Any]) -> dict[str, bytes]:
    """Return the PNG of each experiment that `explain` has run."""
    charts = {}
    for name in EXPERIMENTS:
        stored = derived_place(run, name).open(Derived)
        if stored and stored.is_sound(thorough=True):
            charts[name] = stored.read(f"{name}.png")
    return charts
