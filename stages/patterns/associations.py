"""Which patterns go with which columns of the label tables.

A column of groups is tested with Kruskal and Wallis's test, and a column of numbers with Spearman's. A patient counts
once for each value that their slides have, with the mean of those slides' shares.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from wsi_pipeline.stages.cohort.covariates import evident_values
from wsi_pipeline.stages.cohort.reader import CohortReader
from wsi_pipeline.stages.cohort.samples import Sample, Value
from wsi_pipeline.stages.cohort.tcga import site_of
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.scores.intervals import adjusted

FEWEST_IN_A_GROUP = 3
SIGNIFICANT = 0.05

Columns = dict[str, list[Value]]
"""Each slide's value, by column. A column holds either numbers or the names of groups."""


def read_columns(reader: CohortReader, samples: Sequence[Sample]) -> Columns:
    """Return the sites and the targets, or with no target every column that can be tested."""
    labels = reader.labels
    slides = [sample.id for sample in samples]

    def read(name: str, flag: str, as_groups: bool = False) -> list[Value]:
        column = reader.tables.column(name, flag)
        found = column.by_slide(evident_values(column, as_groups), slides).values
        return [found.get(slide) for slide in slides]

    named = {target: read(target, "--target") for target in labels.screen or filter(None, [labels.target])}
    columns: Columns = {"site": list(map(site_of, samples))}
    if not named:
        for name in (name for matched in reader.tables.tables for name in matched.table.names if name):
            with suppress(UsageError):  # Nobody asked for this column, so a flaw in it stops nothing.
                columns[name] = read(name, "--labels")
    if labels.site_column:
        del columns["site"]
        named[labels.site_column] = read(labels.site_column, "--site-column", as_groups=True)
    for name, values in named.items():
        if not _usable(values, samples):
            raise UsageError(
                f"The column '{name}' cannot be tested: it needs numbers, or two groups of at least "
                f"{FEWEST_IN_A_GROUP} patients. Leave it out."
            )
    ids = {*reader.patients.columns, *labels.slide_column, "slide_id"}
    return {name: values for name, values in columns.items() if name not in ids and _usable(values, samples)} | named


def associations(shares: np.ndarray, samples: Sequence[Sample], columns: Mapping[str, Sequence[Value]]) -> list[Row]:
    """Return a row for each pattern and column, the clearest first. `shares` is [slides, patterns]."""
    rows: list[Row] = []
    for name, values in columns.items():
        units = _usable(values, samples)
        own_shares = np.stack([shares[slides].mean(0) for slides in units.values()])
        own_values = np.array([value for _, value in units])
        test = _correlation if own_values.dtype.kind == "f" else _difference
        for number, share in enumerate(own_shares.T, 1):
            if np.ptp(share):
                rows.append({"pattern": number, "column": name, "patients": len(share)} | test(share, own_values))
    q_values = adjusted([row["p"] for row in rows], "fdr_bh")
    return sorted((row | {"q": q} for row, q in zip(rows, q_values, strict=True)), key=lambda row: row["p"])


def _usable(values: Sequence[Value], samples: Sequence[Sample]) -> dict[tuple[str, Value], list[int]]:
    """Return the slides' rows by patient and value, without tiny groups. It is empty if nothing can be compared."""
    units = defaultdict(list)
    for row, (sample, value) in enumerate(zip(samples, values, strict=True)):
        if value is not None:
            units[sample.patient, value].append(row)
    sizes = Counter(value for _, value in units)
    kept = {value for value, size in sizes.items() if isinstance(value, float) or size >= FEWEST_IN_A_GROUP}
    if len(kept) < 2 or len(units) < 2 * FEWEST_IN_A_GROUP:
        return {}
    return {unit: rows for unit, rows in units.items() if unit[1] in kept}


def _correlation(share: np.ndarray, numbers: np.ndarray) -> Row:
    from scipy.stats import spearmanr

    rho, p = spearmanr(share, numbers)
    return {"more_in": "high values" if rho > 0 else "low values", "auc": None, "spearman": float(rho), "p": float(p)}


def _difference(share: np.ndarray, groups: np.ndarray) -> Row:
    """The AUC is that of the share, for telling the group that has most of the pattern from the others."""
    from scipy.stats import kruskal, rankdata

    ranks = rankdata(share)
    members = {str(name): groups == name for name in np.unique(groups)}
    aucs = {name: (ranks[own].mean() - (own.sum() + 1) / 2) / (~own).sum() for name, own in members.items()}
    most = max(aucs, key=aucs.__getitem__)
    p = kruskal(*(share[own] for own in members.values())).pvalue
    return {"more_in": most, "auc": float(aucs[most]), "spearman": None, "p": float(p)}
