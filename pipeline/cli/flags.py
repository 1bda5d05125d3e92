"""The flags that commands share. A flag that is not given stays None, so that a config file can set it."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from wsi_pipeline.stages.common.errors import UsageError

Flag = tuple[str, Any, str, str]
"""Its name, type, placeholder and help."""

GROUPS: dict[str, list[Flag]] = {
    "General": [
        ("out", Path, "FOLDER", "The output folder. Default: wsi-out."),
        (
            "config",
            list[str],
            "FILE",
            "A TOML file or a recipe's name; may repeat. Default: wsi-pipeline.toml if present.",
        ),
        ("set", list[str], "KEY=VALUE", "Any setting; may repeat. `wsi-pipeline settings` lists them."),
        ("device", str, "DEVICE", "auto, cpu, cuda or cuda:N. Default: auto."),
        ("verbose", bool, "", "Show a traceback with an error."),
    ],
    "Slides": [
        ("tile_size", int, "PIXELS", "A tile's side at --mpp. Default: 512."),
        ("mpp", float, "X", "Microns per pixel of the tiles. Default: 0.5, which is ×20."),
        ("slide_mpp", float, "X", "The slides' microns per pixel, whatever the files say."),
        ("fallback_mpp", float, "X", "Microns per pixel for files that state none."),
        ("include", Path, "FOLDER", "Keep only the tissue inside the regions of <id>.geojson or <id>.xml."),
        ("exclude", Path, "FOLDER", "Drop the regions of <id>.geojson or <id>.xml."),
        ("include_classes", str, "A,B", "Use only the --include regions of these classes."),
        ("exclude_classes", str, "A,B", "Use only the --exclude regions of these classes."),
    ],
    "Features": [
        (
            "extractor",
            list[str],
            "NAME",
            "The encoder; may repeat. `extractors` lists them, or give MODULE:FUNCTION. Default: resnet50.",
        ),
        ("weights", list[str], "FILE", "Local weights. With several extractors, NAME=FILE."),
        (
            "precision",
            str,
            "TYPE",
            "auto (the default), float32, bfloat16, float16, or int8, which moves features.",
        ),
        ("stain", str, "macenko", "Normalise each slide's stain, which gives other features."),
        ("read", str, "exact|fast", "fast reads a coarser pyramid level, and gives other features. Default: exact."),
    ],
    "Stored features": [("features", str, "NAME", "A stored feature set. Optional when there is one.")],
    "Labels": [
        ("labels", Path, "FILE", "The label table: CSV, TSV, a workbook, Parquet and more."),
        ("target", list[str], "COLUMN", "The column to predict. Repeat it to screen several."),
        ("task", str, "TASK", "classification (the default), ordinal or regression."),
        ("order", str, "A,B,C", "For --task ordinal: the grades, lowest first, unless that is evident."),
        ("ignore", list[str], "VALUE", "Read this value of the target as missing; may repeat."),
        ("where", list[str], "COLUMN=VALUE", "Use only these rows of the table; may repeat."),
        ("exclude_slides", Path, "FILE", "Leave out the slides that this table lists, such as a review's."),
        ("time", str, "COLUMN", "Survival time. With a,b the first that has a value."),
        ("event", str, "COLUMN", "Survival: 1 means that the event happened."),
        ("censored", str, "COLUMN", "Survival: 1 means that it did not."),
        ("slide_column", str, "COLUMN", "The column of slide ids. Default: slide_id."),
        ("patient_column", str, "COLUMN", "The column of patient ids. Default: case_id."),
        ("site_column", str, "COLUMN", "Keeps each hospital on one side of every fold, and scores each."),
        ("level", str, "slide|patient", "What makes a bag. Default: patient for survival, else slide."),
    ],
    "Training": [
        (
            "aggregator",
            str,
            "NAME",
            "deltamil (the default), auto, querent, linear, abmil, clam and more, or your MODULE:CLASS.",
        ),
        ("covariates", str, "A,B,C", "Clinical columns to model alone, and with the slides."),
        ("folds", int, "N", "The number of cross-validation folds. Default: 5."),
        ("fold_column", str, "COLUMN", "Take the folds from the label table."),
        ("splits", Path, "PATH", "Take the folds from another tool's split files, or from train.csv and test.csv."),
        ("allow_patient_overlap", bool, "", "Accept supplied folds that put a patient on both sides."),
        ("epochs", int, "N", "The most epochs a fold may take."),
        ("final", bool, "", "Also fit one model on all patients, in the run's final/ folder."),
        ("seed", int, "N", "The seed of the folds and the training. Default: 0."),
    ],
    "Run": [("name", str, "NAME", "The run's folder under runs/.")],
    "Own code": [("aggregator", str, "MODULE:CLASS", "Load the model's aggregator from this code of yours.")],
    "Confidence": [
        ("coverage", float, "X", "How often a prediction set should hold the truth. Default: 0.9."),
        ("positive", str, "CLASS", "Flag this class, at --sensitivity or --specificity."),
        ("sensitivity", float, "X", "The share of that class that should be flagged."),
        ("specificity", float, "X", "The share of the others that should not be."),
        ("horizons", str, "12,60", "Survival: give probabilities and scores at these times."),
        ("subgroups", str, "COLUMN", "Also give scores for each value of this column."),
    ],
    "Jobs": [
        ("workers", int, "N", "Local workers. Default: one for each GPU. With no GPU, folds may share the cores."),
        ("scheduler", str, "ADDRESS", "Run on this dask cluster."),
        ("shard", str, "I/N", "Take every Nth slide, from the Ith (counted from 0)."),
    ],
}


def with_flags(*groups: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these groups of flags, which reach it as the keywords that the Python API takes."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def called(*, set: list[str] | None, verbose: bool, **values: Any) -> None:
            given = {
                name: value
                for name, value in values.items()
                if name not in shared or (value not in (None, []) and value is not False)
            }
            command(settings=dict(map(_key_and_value, set or [])), **given)

        shared = {flag[0]: _parameter(group, *flag) for group in (*groups, "General") for flag in GROUPS[group]}
        own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
        parameters = [*own, *shared.values()]
        called.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        called.__annotations__ = {each.name: each.annotation for each in parameters}
        return called

    return decorate


def _parameter(group: str, name: str, kind: Any, placeholder: str, text: str) -> inspect.Parameter:
    flag = "--" + name.replace("_", "-")
    option = typer.Option(flag, metavar=placeholder or None, help=text, rich_help_panel=group, show_default=False)
    annotation, default = (Annotated[bool, option], False) if kind is bool else (Annotated[kind | None, option], None)
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _key_and_value(assignment: str) -> tuple[str, str]:
    key, equals, value = assignment.partition("=")
    if not equals:
        raise UsageError(f"--set {assignment}: write it as KEY=VALUE, such as train.learning_rate=1e-4.")
    return key, value.strip()
