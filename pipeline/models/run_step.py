"""What the steps that make a folder under runs/ share."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.models.run_records import Account, Flow, Provenance, RunRecord, ScoredRecord, Scores
from wsi_pipeline.models.runs import kept_name, kept_places, run_at
from wsi_pipeline.runner.console import ProgressDisplay
from wsi_pipeline.runner.files import write_atomic, write_record
from wsi_pipeline.runner.forgotten import command_to_record
from wsi_pipeline.runner.job_records import versions
from wsi_pipeline.runner.step import Step
from wsi_pipeline.runner.stored import Place
from wsi_pipeline.runner.workers.choice import Engines
from wsi_pipeline.runner.workers.worker import Crash, Task
from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.common.errors import PipelineError
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.results import all_scores, result_tables
from wsi_pipeline.stages.tasks.catalogue import TASKS

R = TypeVar("R", bound=RunRecord)


@dataclass(frozen=True)
class RunStep(Step[RunRecord]):
    """A run that holds the name is never destroyed: it is renamed, and gets its name back when it is asked for."""

    name: str
    key: str
    kind = RunRecord
    reuse = "move"
    in_runs = True

    @property
    def place(self) -> Place:
        return run_at(self.folder.run(self.name))

    @property
    def subject(self) -> tuple[str, ...]:
        return "run", self.name

    def accepts(self, record: RunRecord) -> bool:
        return record.key == self.key

    def copies(self) -> list[Place]:
        return kept_places(self.folder, self.name, self.key)

    def aside(self, other: RunRecord | None) -> Path:
        return self.folder.runs / kept_name(self.name, other.key if other else "earlier")

    def record(self, kind: type[R], account: Account, **fields: Any) -> R:
        """Return this run's record, of the class `kind`."""
        installed = versions()
        provenance = Provenance(
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            version=installed.get("wsi-pipeline"),
            command=shlex.join(command_to_record(self.folder)),
            slurm_job=os.environ.get("SLURM_JOB_ID"),
        )
        return kind(**{"versions": installed} | dict(account) | fields, key=self.key, provenance=provenance)


def account_of(features: FeatureSet, cohort: Cohort, warnings: Iterable[str]) -> Account:
    """Say what became of every slide."""
    usable = set(features.stores)
    used = set(cohort.slides)
    lost = features.left_out
    flow = Flow(
        given=len(usable) + len(lost),
        failed={state.id: state.message for state in lost if state.status == "failed"},
        no_tissue=[state.id for state in lost if state.status == "no_tissue"],
        unfinished=[state.id for state in lost if state.status not in ("failed", "no_tissue")],
        unlabelled=list(cohort.without_label),
        excluded=sorted(usable - used - {*cohort.without_label, *cohort.held_out_slides}) if used else [],
        left_out={reason: list(slides) for reason, slides in cohort.left_out.items()},
        held_out={name: own.slides for name, own in cohort.held_out.items()},
        used=len(used),
        labelled_without_features=list(cohort.without_features),
    )
    return Account(flow=flow, warnings=list(warnings))


def on_a_worker(task: Task, engines: Engines, title: str) -> Any:
    """Run one task on a worker under a progress bar, and return its result."""
    with ProgressDisplay(title, 1) as display:
        ((_, result),) = engines.started().map([task], display.event)
    if isinstance(result, Crash):
        raise PipelineError(f"The worker that was computing {title.lower()} {result.cause}. Run the command again.")
    return result


def write_tables(partial: Path, record: ScoredRecord, permutation_p: float | None = None, **sections: Any) -> Scores:
    """Write a run's tables and metrics.json, with any further `sections` that are not None, and return its scores."""
    task = TASKS[record.task]
    predictions = record.predictions()
    for name, rows in result_tables(task, predictions).items():
        write_atomic(partial / f"{name}.csv", write_csv(rows))
    scores = Scores(
        **all_scores(task, predictions, permutation_p), **{name: own for name, own in sections.items() if own}
    )
    write_record(partial / "metrics.json", scores)
    return scores
