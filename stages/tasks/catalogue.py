"""Every task, and which one the label settings ask for."""

from wsi_pipeline.stages.cohort.joining import JoinedTables
from wsi_pipeline.stages.cohort.samples import Notes
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.tasks.classification.objective import ClassificationObjective
from wsi_pipeline.stages.tasks.classification.outcome import ClassificationOutcome, is_a_measurement
from wsi_pipeline.stages.tasks.classification.presenting import ClassificationPresenting
from wsi_pipeline.stages.tasks.classification.scoring import ClassificationScoring
from wsi_pipeline.stages.tasks.ordinal.objective import OrdinalObjective
from wsi_pipeline.stages.tasks.ordinal.outcome import OrdinalOutcome
from wsi_pipeline.stages.tasks.ordinal.presenting import OrdinalPresenting
from wsi_pipeline.stages.tasks.ordinal.scoring import OrdinalScoring
from wsi_pipeline.stages.tasks.regression.objective import RegressionObjective
from wsi_pipeline.stages.tasks.regression.outcome import RegressionOutcome
from wsi_pipeline.stages.tasks.regression.presenting import RegressionPresenting
from wsi_pipeline.stages.tasks.regression.scoring import RegressionScoring
from wsi_pipeline.stages.tasks.survival.objective import SurvivalObjective
from wsi_pipeline.stages.tasks.survival.outcome import SurvivalOutcome
from wsi_pipeline.stages.tasks.survival.presenting import SurvivalPresenting
from wsi_pipeline.stages.tasks.survival.scoring import SurvivalScoring

CLASSIFICATION = Task(
    name="classification",
    outcome=ClassificationOutcome(),
    objective=ClassificationObjective(),
    scoring=ClassificationScoring(),
    presenting=ClassificationPresenting(ClassificationScoring()),
)
ORDINAL = Task(
    name="ordinal",
    outcome=OrdinalOutcome(),
    objective=OrdinalObjective(),
    scoring=OrdinalScoring(),
    presenting=OrdinalPresenting(OrdinalScoring()),
)
REGRESSION = Task(
    name="regression",
    outcome=RegressionOutcome(),
    objective=RegressionObjective(),
    scoring=RegressionScoring(),
    presenting=RegressionPresenting(RegressionScoring()),
)
SURVIVAL = Task(
    name="survival",
    outcome=SurvivalOutcome(),
    objective=SurvivalObjective(),
    scoring=SurvivalScoring(),
    presenting=SurvivalPresenting(SurvivalScoring()),
)

OF_A_TARGET = (CLASSIFICATION, REGRESSION, ORDINAL)  # The first is the default.
TASKS = {task.name: task for task in (*OF_A_TARGET, SURVIVAL)}


def in_a_screen(screen: LabelSettings, own: LabelSettings, tables: JoinedTables) -> LabelSettings:
    """Settle the task in the settings of one target of a `screen`, whose tasks may differ.

    A measurement for which no task was given is regressed, and `--order` is only for the targets that are grades.
    """
    if own.task is None:
        (values,) = CLASSIFICATION.outcome.read_outcome(tables, own, Notes()).values()
        if is_a_measurement(set(values.values.values())):
            own = own.model_copy(update={"task": REGRESSION.name})
    if own.task != ORDINAL.name and ORDINAL.name in (screen.task, *screen.tasks.values()):
        own = own.model_copy(update={"order": ()})
    return own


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
    return SURVIVAL
