"""The columns that `--target` means. It takes a name or a pattern, and either may end in a task, as `:ordinal`."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from wsi_pipeline.stages.cohort.covariates import AS_CATEGORY
from wsi_pipeline.stages.cohort.label_tables import USUAL_ID_COLUMNS, names_ids
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table, read_table
from wsi_pipeline.stages.common.tables.cells import header_key

WILDCARDS = set("*?[")


def with_named_targets(labels: LabelSettings, tasks: Collection[str], fold_column: str | None) -> LabelSettings:
    """Return the settings with a column's own name for each target. A pattern makes a screen, even of one target.

    A column that has the very name given, such as `HLA-A*02`, is taken as it is.

    Args:
        tasks: The names of the tasks that a target can have.
        fold_column: Like the columns of ids, sites and covariates, it is matched by no pattern.
    """
    given = [labels.target] if labels.target else list(labels.screen)
    if not labels.file or not any(WILDCARDS & set(name) or _without_task(name, tasks)[1] for name in given):
        return labels
    ids = [*labels.slide_column, *labels.patient_column, *USUAL_ID_COLUMNS]
    wanted = [*ids, *given, *(_without_task(name, tasks)[0] for name in given)]
    tables = [read_table(path, list(dict.fromkeys(wanted))) for path in labels.file]
    others = [*ids, labels.site_column, fold_column, *(name.removesuffix(AS_CATEGORY) for name in labels.covariates)]

    task_of: dict[str, str | None] = {}
    is_a_screen = bool(labels.screen)
    for text in given:
        name, task = (text, None) if _has(tables, text) else _without_task(text, tasks)
        columns = [name]
        if WILDCARDS & set(name) and not _has(tables, name):
            columns = _matching(name, tables, {header_key(other) for other in others if other})
            is_a_screen = True
        for column in columns:
            # A column that is named, and matched by a pattern too, is one target however it was spelt.
            known = next((known for known in task_of if header_key(known) == header_key(column)), column)
            task_of[known] = task or task_of.get(known)
    if not is_a_screen:
        ((target, task),) = task_of.items()
        return labels.model_copy(update={"target": target, "task": task or labels.task})
    declared = labels.tasks | {column: task for column, task in task_of.items() if task}
    return labels.model_copy(update={"target": None, "screen": tuple(task_of), "tasks": declared})


def _without_task(text: str, tasks: Collection[str]) -> tuple[str, str | None]:
    name, _, task = text.rpartition(":")
    return (name, task) if name and task in tasks else (text, None)


def _has(tables: Sequence[Table], name: str) -> bool:
    return any(table.has(name) for table in tables)


def _matching(pattern: str, tables: Sequence[Table], other_uses: Collection[str]) -> list[str]:
    columns = list(dict.fromkeys(name for table in tables for name in table.names if name))
    free = [name for name in columns if header_key(name) not in other_uses and not names_ids(name)]
    matching = [name for name in free if fnmatchcase(name.casefold(), pattern.casefold())]
    if not matching:
        raise UsageError(f"--target {pattern!r} matches no column that can be a target. Those are {listing(free, 50)}.")
    return matching
