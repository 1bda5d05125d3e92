"""The flags that the public functions take as keywords, for help(), editors and type checkers."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, TypeVar, get_args

from wsi_pipeline.settings.config import PathLike

Function = TypeVar("Function", bound=Callable[..., Any])


class General(TypedDict, total=False):
    out: PathLike | None
    device: str | None


class Jobs(General, total=False):
    workers: int | None
    scheduler: str | None
    shard: str | None


class Resolution(General, total=False):
    slide_mpp: float | None


class Tiling(Jobs, Resolution, total=False):
    tile_size: int | None
    mpp: float | None
    fallback_mpp: float | None
    include: PathLike | None
    exclude: PathLike | None
    include_classes: str | Sequence[str] | None
    exclude_classes: str | Sequence[str] | None


class Extractor(General, total=False):
    extractor: str | Sequence[str] | None


class Encoder(Extractor, total=False):
    weights: PathLike | Sequence[PathLike] | None
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] | None
    stain: Literal["macenko"] | None
    read: Literal["exact", "fast"] | None


class Extracting(Tiling, Encoder, total=False):
    pass


class Stored(General, total=False):
    features: str | None


class Exporting(Stored, Resolution, total=False):
    pass


class Named(General, total=False):
    name: str | None


class Cleaning(Stored, Named, total=False):
    pass


class OfARun(Named, total=False):
    aggregator: str | type | None


class Labelled(OfARun, Stored, Jobs, total=False):
    labels: PathLike | None
    target: str | Sequence[str] | None
    order: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    where: str | Sequence[str] | None
    exclude_slides: PathLike | None
    task: str | None
    time: str | None
    event: str | None
    censored: str | None
    slide_column: str | None
    patient_column: str | None
    site_column: str | None
    level: Literal["slide", "patient"] | None
    coverage: float | None
    positive: str | None
    sensitivity: float | None
    specificity: float | None
    horizons: str | Sequence[float] | None
    subgroups: str | None


class Training(Labelled, Extractor, total=False):
    covariates: str | Sequence[str] | None
    folds: int | None
    fold_column: str | None
    splits: PathLike | None
    allow_patient_overlap: bool | None
    epochs: int | None
    final: bool | None
    seed: int | None


class Comparing(Training, total=False):
    aggregators: str | Sequence[str | type] | None
    seeds: str | Sequence[int] | None


class Applying(Labelled, Extracting, total=False):
    pass


class Running(Training, Extracting, total=False):
    pass


def spelled_out(function: Function) -> Function:
    """Show a function's `**flags: Unpack[...]` in its signature. Any other setting is still taken by its own name."""
    signature = inspect.signature(function)
    *own, rest = signature.parameters.values()
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in get_args(rest.annotation)[0].__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=[*own, *flags, rest.replace(annotation=Any)])  # type: ignore[attr-defined]
    return function
