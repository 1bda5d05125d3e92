"""`--where`, `--ignore` and `--exclude-slides`: which rows of a label table count, and which slides."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from wsi_pipeline.stages.cohort.identifiers import folded, match_slides
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table, plain_text, read_table


def select_rows(table: Table, labels: LabelSettings, warnings: list[str]) -> Table:
    """Keep the rows that meet the conditions, and whose target is not ignored. One column's values are alternatives."""
    wanted, kept = defaultdict(list), set(range(len(table.rows)))
    for condition in labels.where:
        column, equals, value = condition.partition("=")
        if not equals:
            raise UsageError(f"--where {condition}: write it as COLUMN=VALUE, such as sex=female.")
        wanted[tuple(map(_plain, table.column(column.strip())))].append((column.strip(), _plain(value)))
    for cells, values in wanted.items():
        if absent := [each for each in values if each[1] not in cells]:
            (column, value), present = absent[0], listing(sorted(set(table.column(absent[0][0])) - {""}))
            raise UsageError(f"--where: no row of {table.path} has '{value}' in '{column}'. It holds {present}.")
        kept &= {row for row, cell in enumerate(cells) if any(cell == value for _, value in values)}
    if wanted:
        warnings.append(f"--where {', '.join(labels.where)} keeps {len(kept)} of the table's {len(table.rows)} rows.")
    if labels.target and (ignored := set(map(_plain, labels.ignore))):
        kept -= {row for row, cell in enumerate(table.column(labels.target)) if _plain(cell) in ignored}
    if not kept:
        raise UsageError(f"--where and --ignore leave no row of {table.path}. Loosen them.")
    rows = sorted(kept)
    return replace(table, rows=[table.rows[row] for row in rows], lines=[table.lines[row] for row in rows])


def excluded_slides(labels: LabelSettings, slides: Sequence[str], warnings: list[str]) -> list[str]:
    """Return those of the slides that `--exclude-slides` lists."""
    if not (path := labels.exclude_slides):
        return []
    names = set(map(plain_text, read_table(path, ["slide_id"]).column("slide_id"))) - {""}
    matched = match_slides(names, slides, str(path))
    if unknown := sorted(names - matched.keys()):
        warnings.append(f"{path} excludes slides that are not among these: {listing(unknown)}")
    if excluded := sorted(set(matched.values())):
        warnings.append(f"{len(excluded)} left out by --exclude-slides: {listing(excluded)}")
    return excluded


def _plain(cell: str) -> str:
    return folded(cell).removesuffix(".0")
