"""Every task, and which one the label settings ask for."""

from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.explain.task import ExplanationTask
from wsi_pipeline.stages.tasks.classification.task import Classification
from wsi_pipeline.stages.tasks.ordinal.task import Ordinal
from wsi_pipeline.stages.tasks.regression.task import Regression
from wsi_pipeline.stages.tasks.survival.task import Survival

Task = ExplanationTask
"""The last stage's interface includes those of all before it."""

OF_A_TARGET: tuple[Task, ...] = (Classification(), Regression(), Ordinal())  # The first is the default.
TASKS: dict[str, Task] = {task.name: task for task in (*OF_A_TARGET, Survival())}


def task_for(labels: LabelSettings) -> Task:
    """Return the task that the flags ask for, refusing a mixture."""
    if not (labels.time or labels.event or labels.censored):
        if labels.screen and not labels.target:
            raise UsageError("Several --target columns make a screen, which only `train` and `run` do. Give one.")
        if not labels.target:
            raise UsageError("Say what to predict: --target COLUMN, or --time COLUMN with --event or --censored.")
        names = [task.name for task in OF_A_TARGET]
        if labels.task not in (None, *names):
            raise UsageError(f"--task takes {' or '.join(names)}, not {labels.task!r}. For survival, give --time.")
        return TASKS[labels.task or names[0]]
    if labels.target or labels.task or labels.screen:
        raise UsageError("--target and --task do not go with --time, --event or --censored. Give one kind of outcome.")
    if not labels.time:
        raise UsageError("Survival needs the column of follow-up times. Add --time COLUMN.")
    if bool(labels.event) == bool(labels.censored):
        raise UsageError(
            "--time needs exactly one of --event COLUMN (1 means the event happened) "
            "and --censored COLUMN (1 means it did not)."
        )
    return TASKS[Survival.name]
