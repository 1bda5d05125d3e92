"""Several models on the same patients and folds, in one table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.common.task.scoring import Scored, Scorer
from wsi_pipeline.stages.evaluate.predictions import Predictions, Row
from wsi_pipeline.stages.evaluate.scores.intervals import adjusted, interval_cells, paired_difference, summarise

Contenders = Mapping[str, Sequence[Predictions]]
"""Each model's predictions, once for each seed. The first model is the reference."""


def paired(task: Task, models: Contenders) -> Contenders:
    """Return the models scored on just the bags that all of them score, with their folds in one order.

    Refuse models that differ in what they predict, or in which of those bags they test together.
    """
    (reference, (first, *_)), *others = models.items()
    truths = {model: _truths(task, seeds[0]) for model, seeds in models.items()}
    shared = set(truths[reference]).intersection(*truths.values())
    for model, (own, *_) in others:
        both = f"{reference} and {model}"
        if list(own.classes) != list(first.classes):
            raise UsageError(f"{both} have other classes: {listing(first.classes)}, and {listing(own.classes)}.")
        if own.level != first.level:
            raise UsageError(f"{both} score other things: a {first.level}, and a {own.level}. Give both one --level.")
        if differing := sorted(bag for bag in shared if truths[model][bag] != truths[reference][bag]):
            raise UsageError(f"{both} give another outcome or patient to {listing(differing)}. Give both one table.")
    if not shared:
        raise UsageError(f"No labelled {first.level} is scored by all of {listing(list(models))}. Choose other runs.")

    restricted = {
        model: sorted((_only(own, shared) for own in seeds), key=_tested_together) for model, seeds in models.items()
    }
    for model, seeds in restricted.items():
        if list(map(_tested_together, seeds)) != list(map(_tested_together, restricted[reference])):
            raise UsageError(
                f"{reference} and {model} test their patients in different folds, so their scores cannot be paired. "
                f"Train one again on the other's folds, as with --splits {reference}."
            )
    return restricted


def _truths(task: Task, predictions: Predictions) -> dict[str, tuple[str, Row]]:
    samples = (part.samples[row] for part in predictions.parts for row in part.scored_rows)
    return {sample.id: (sample.patient, task.presenting.truth_columns(sample)) for sample in samples}


def _only(predictions: Predictions, bags: set[str]) -> Predictions:
    parts = [
        replace(part, scored_rows=[row for row in part.scored_rows if part.samples[row].id in bags])
        for part in predictions.parts
    ]
    parts.sort(key=lambda part: [part.samples[row].id for row in part.scored_rows])
    return replace(predictions, parts=parts)


def _tested_together(predictions: Predictions) -> list[list[str]]:
    return [sorted(part.samples[row].id for row in part.scored_rows) for part in predictions.scored_parts]


def folds_of(task: Task, models: Contenders) -> dict[str, list[Scored]]:
    """Return each model's scored folds, those of all its seeds together."""
    return {model: [fold for own in seeds for fold in own.scored(task.scoring)] for model, seeds in models.items()}


def comparison_rows(task: Task, models: Contenders) -> list[Row]:
    """Return a row for each of some `paired` models and each metric.

    The reference is fixed before any score is seen, which keeps the intervals valid. Scores at an operating point or
    a horizon follow, where every model has that one, and their column `at` says which it is.
    """
    inflation = max(seeds[0].inflation for seeds in models.values())
    rows = _rows(task.scoring, folds_of(task, models), inflation)
    extras = {model: [task.scoring.extra_rows(own) for own in seeds] for model, seeds in models.items()}
    for at, extra in next(iter(extras.values()))[0].items():
        if all(at in own for seeds in extras.values() for own in seeds):
            folds = {model: [fold for own in seeds for fold in own[at].folds] for model, seeds in extras.items()}
            for row in _rows(extra.scorer, folds, inflation):
                rows.append(row | {"metric": row["metric"] + extra.suffix, "at": at})
    return rows


def _rows(scorer: Scorer, folds: Mapping[str, Sequence[Scored]], inflation: float) -> list[Row]:
    reference = next(iter(folds))
    rows: list[Row] = []
    for model, scored in folds.items():
        differences = {}
        if model != reference:
            differences = paired_difference(scorer, scored, folds[reference], inflation=inflation)
        for metric, summary in summarise(scorer, scored, inflation=inflation).items():
            difference = differences.get(metric, {})
            rows.append(
                {
                    "model": model,
                    "metric": metric,
                    "mean": summary["mean"],
                    "std": summary["std"],
                    **interval_cells(summary["ci95"]),
                    "reference": reference,
                    "difference": difference.get("mean"),
                    **interval_cells(difference.get("ci95"), prefix="difference_"),
                    "p": difference.get("p"),
                }
            )
    for metric in {row["metric"] for row in rows}:
        of_metric = [row for row in rows if row["metric"] == metric]
        for row, p in zip(of_metric, adjusted([row["p"] for row in of_metric], "holm"), strict=True):
            row["p_adjusted"] = p
    return rows


def comparison_tables(rows: Sequence[Row], headline: str) -> list[list[list[str]]]:
    """Return as text the table of the headline score, and one for each operating point or horizon. Heads come first."""
    cells = [_headline_cells(row) for row in rows if row["metric"] == headline]
    tables = [[["model", f"{headline} (95% CI)", f"minus {cells[0][0]} (95% CI)", "p, adjusted"], *cells]]
    for at in dict.fromkeys(row["at"] for row in rows if row.get("at")):
        by_model: dict[str, dict[str, str]] = {}
        for row in rows:
            if row.get("at") == at:
                by_model.setdefault(row["model"], {})[row["metric"]] = _score_text(row)
        head = [f"at {at}", *next(iter(by_model.values()))]
        tables.append([head, *([model, *scores.values()] for model, scores in by_model.items())])
    return tables


def by_cohort(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Divide the rows of several comparisons by their column `cohort`."""
    cohorts = dict.fromkeys(row["cohort"] for row in rows)
    return {cohort: [row for row in rows if row["cohort"] == cohort] for cohort in cohorts}


def _score_text(row: Row) -> str:
    return with_interval(row["mean"], row["ci_low"], row["ci_high"], ".3f") or "undefined"


def _headline_cells(row: Row) -> list[str]:
    """Return a row as text: the model, its score, its difference from the reference, and the adjusted p."""
    return [
        row["model"],
        _score_text(row),
        with_interval(row["difference"], row["difference_ci_low"], row["difference_ci_high"], "+.3f"),
        _p_text(row["p_adjusted"]),
    ]


def with_interval(value: float | None, low: float | None, high: float | None, form: str) -> str:
    """Write a number and its interval in a format such as ".3f"."""
    if value is None:
        return ""
    if low is None:
        return f"{value:{form}}"
    return f"{value:{form}} ({low:{form}} to {high:{form}})"


def _p_text(p: float | None) -> str:
    if p is None:
        return ""
    return f"{p:.3f}" if p >= 0.001 else "< 0.001"
