"""What every computing job shares: its record, its workers, and its closing summary."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from wsi_pipeline.console import say
from wsi_pipeline.engines.engine import Engines, open_engines
from wsi_pipeline.files import Record, disk_errors
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.job_record import recorded_job
from wsi_pipeline.reporting.contact_sheet import write_contact_sheet
from wsi_pipeline.result import Result
from wsi_pipeline.settings import Settings
from wsi_pipeline.slidework.identity import identify_all
from wsi_pipeline.slidework.roster import enrol
from wsi_pipeline.slidework.runner import SlideRunner
from wsi_pipeline.slidework.sources import SlideFile, shard_of
from wsi_pipeline.stages.errors import PipelineError, UsageError
from wsi_pipeline.training.comparison import comparison_text
from wsi_pipeline.training.results import headline
from wsi_pipeline.training.runs import Run


@dataclass(frozen=True)
class Job:
    settings: Settings
    folder: OutputFolder
    engines: Engines
    record: Record
    result: Result

    def process(self, runner: SlideRunner, slides: list[SlideFile]) -> set[str]:
        """Bring this job's share of the slides up to the plan's stage, and return the ids that are done."""
        # Every shard enrols every slide, so that `status` shows the share of a job that never started.
        known = identify_all(slides, self.settings.segment, shard_of(slides, self.settings.jobs.shard))
        enrol(self.folder, slides, known, runner.plan)
        runner.run(known, self.engines)
        self.record["slides"] = runner.summarise()
        say(f"Check the outlines in {shown(write_contact_sheet(self.folder))}")
        self.result.slides = list(runner.states.values())
        if runner.plan.until == "extract":
            self.result.features = [self.folder.feature_set(name) for name in runner.plan.feature_sets]
        return {state.id for state in self.result.slides if state.status == "done"}

    @contextmanager
    def after_slides(self) -> Iterator[None]:
        """The call was checked before the slides were read. If it no longer holds, their failures are the cause."""
        try:
            yield
        except UsageError as error:
            if self.result.failed:
                raise PipelineError(
                    f"With {len(self.result.failed)} slide(s) failed, it cannot go on. {error}"
                ) from error
            raise

    def finish(self, run: Run) -> None:
        self.result.runs.append(run.path)
        self.result.metrics = self.result.metrics or run.metrics()["metrics"]
        if run.record["kind"] == "compare":
            print(comparison_text(run))
        elif scores := headline(run):
            say(f"{run.name}, on patients that the model never saw:\n{scores}")
        files = ("comparison.csv", "predictions.csv", "model", "report.html")
        say("Results:" + "".join(f"\n  {shown(run.path / name)}" for name in files if (run.path / name).exists()))


@contextmanager
def open_job(settings: Settings, kind: str) -> Iterator[Job]:
    folder = OutputFolder(settings.out.absolute())
    with open_engines(settings) as engines, disk_errors(folder.root), recorded_job(folder, kind, settings) as record:
        yield Job(settings, folder, engines, record, Result(folder.root))


def shown(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
