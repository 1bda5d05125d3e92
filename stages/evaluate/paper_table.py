"""A table of models by cohorts, with mean ± SD over the folds, as papers print it."""

import re
from collections.abc import Sequence

from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.predictions import Row

LATEX_WORDS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def paper_cells(rows: Sequence[Row], metric: str) -> list[list[str]]:
    """Return the header and a line for each model, from comparisons' rows that also name their `cohort`."""
    cells = {(row["model"], row["cohort"]): _mean_and_sd(row) for row in rows if row["metric"] == metric}
    models = dict.fromkeys(model for model, _ in cells)
    cohorts = dict.fromkeys(cohort for _, cohort in cells)
    lines = [[model, *(cells.get((model, cohort), "failed") for cohort in cohorts)] for model in models]
    return [["model", *cohorts], *lines]


def paper_files(cells: Sequence[Sequence[str]]) -> dict[str, str]:
    """Return the table as CSV, Markdown and LaTeX, by file name."""
    header, *lines = cells
    cohorts = len(header) - 1
    markdown = [f"| {' | '.join(map(_markdown, line))} |" for line in cells]
    markdown.insert(1, "|---|" + "--:|" * cohorts)
    latex = [" & ".join(map(_latex, line)) + r" \\" for line in cells]
    latex = [rf"\begin{{tabular}}{{l{'c' * cohorts}}}", r"\hline", latex[0], r"\hline", *latex[1:], r"\hline"]
    return {
        "table.csv": write_csv([dict(zip(header, line, strict=True)) for line in lines]),
        "table.md": "\n".join([*markdown, ""]),
        "table.tex": "\n".join([*latex, r"\end{tabular}", ""]),
    }


def _mean_and_sd(row: Row) -> str:
    if row["mean"] is None:
        return "undefined"
    return f"{row['mean']:.4f}" if row["std"] is None else f"{row['mean']:.4f} ± {row['std']:.4f}"


def _markdown(text: str) -> str:
    return re.sub(r"[\\|*_`<\[]", r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    return re.sub(r"[\\~^<>|±&%$#_{}]", lambda sign: LATEX_WORDS.get(sign[0], "\\" + sign[0]), text)
