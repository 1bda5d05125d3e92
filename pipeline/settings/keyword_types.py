"""The keywords of each public function, for editors and type checkers.

`python docs/make_reference.py` writes this file from the settings that are marked with `Flag`. Do not edit it.
"""

from collections.abc import Sequence
from typing import Literal, TypedDict

from wsi_pipeline.settings.config import PathLike


class RunFlags(TypedDict, total=False):
    slide_mpp: float | None
    fallback_mpp: float | None
    tile_size: int | None
    mpp: float | None
    tile_overlap: float | None
    extractor: str | Sequence[str] | None
    weights: PathLike | Sequence[PathLike] | None
    read: Literal["exact", "fast"] | None
    stain: Literal["macenko"] | None
    colour: Literal["icc"] | None
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] | None
    labels: PathLike | Sequence[PathLike] | None
    target: str | Sequence[str] | None
    task: str | None
    time: str | None
    event: str | None
    censored: str | None
    slide_column: str | Sequence[str] | None
    patient_column: str | Sequence[str] | None
    patient_pattern: str | None
    site_column: str | None
    level: Literal["slide", "patient"] | None
    order: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    recode: str | Sequence[str] | None
    where: str | Sequence[str] | None
    exclude_slides: PathLike | None
    final: bool | None
    learning_curve: bool | None
    covariates: str | Sequence[str] | None
    folds: int | None
    split_seed: int | None
    fold_column: str | None
    splits: PathLike | None
    holdout: str | Sequence[str] | None
    allow_patient_overlap: bool | None
    aggregator: str | type | None
    seed: int | None
    epochs: int | None
    joint: bool | None
    seeds: str | Sequence[int] | None
    tensorboard: bool | None
    include: PathLike | None
    exclude: PathLike | None
    include_classes: str | Sequence[str] | None
    exclude_classes: str | Sequence[str] | None
    drop_blurred: bool | None
    drop_patterns: str | Sequence[int] | None
    patterns_from: PathLike | None
    review: bool | None
    name: str | None
    coverage: float | None
    positive: str | Sequence[str] | None
    sensitivity: float | None
    specificity: float | None
    horizons: str | Sequence[float] | None
    subgroups: str | None
    workers: int | None
    scheduler: str | None
    shard: str | None
    out: PathLike | None
    device: str | None


class SegmentFlags(TypedDict, total=False):
    slide_mpp: float | None
    fallback_mpp: float | None
    tile_size: int | None
    mpp: float | None
    tile_overlap: float | None
    include: PathLike | None
    exclude: PathLike | None
    include_classes: str | Sequence[str] | None
    exclude_classes: str | Sequence[str] | None
    workers: int | None
    scheduler: str | None
    shard: str | None
    out: PathLike | None
    device: str | None


class TileFlags(TypedDict, total=False):
    slide_mpp: float | None
    fallback_mpp: float | None
    tile_size: int | None
    mpp: float | None
    tile_overlap: float | None
    include: PathLike | None
    exclude: PathLike | None
    include_classes: str | Sequence[str] | None
    exclude_classes: str | Sequence[str] | None
    workers: int | None
    scheduler: str | None
    shard: str | None
    out: PathLike | None
    device: str | None


class ExtractFlags(TypedDict, total=False):
    slide_mpp: float | None
    fallback_mpp: float | None
    tile_size: int | None
    mpp: float | None
    tile_overlap: float | None
    extractor: str | Sequence[str] | None
    weights: PathLike | Sequence[PathLike] | None
    read: Literal["exact", "fast"] | None
    stain: Literal["macenko"] | None
    colour: Literal["icc"] | None
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] | None
    include: PathLike | None
    exclude: PathLike | None
    include_classes: str | Sequence[str] | None
    exclude_classes: str | Sequence[str] | None
    drop_blurred: bool | None
    drop_patterns: str | Sequence[int] | None
    patterns_from: PathLike | None
    workers: int | None
    scheduler: str | None
    shard: str | None
    out: PathLike | None
    device: str | None


class TrainFlags(TypedDict, total=False):
    features: PathLike | None
    extractor: str | Sequence[str] | None
    labels: PathLike | Sequence[PathLike] | None
    target: str | Sequence[str] | None
    task: str | None
    time: str | None
    event: str | None
    censored: str | None
    slide_column: str | Sequence[str] | None
    patient_column: str | Sequence[str] | None
    patient_pattern: str | None
    site_column: str | None
    level: Literal["slide", "patient"] | None
    order: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    recode: str | Sequence[str] | None
    where: str | Sequence[str] | None
    exclude_slides: PathLike | None
    final: bool | None
    learning_curve: bool | None
    covariates: str | Sequence[str] | None
    folds: int | None
    split_seed: int | None
    fold_column: str | None
    splits: PathLike | None
    holdout: str | Sequence[str] | None
    allow_patient_overlap: bool | None
    aggregator: str | type | None
    seed: int | None
    epochs: int | None
    joint: bool | None
    seeds: str | Sequence[int] | None
    tensorboard: bool | None
    include: PathLike | None
    exclude: PathLike | None
    include_classes: str | Sequence[str] | None
    exclude_classes: str | Sequence[str] | None
    drop_blurred: bool | None
    drop_patterns: str | Sequence[int] | None
    patterns_from: PathLike | None
    review: bool | None
    name: str | None
    coverage: float | None
    positive: str | Sequence[str] | None
    sensitivity: float | None
    specificity: float | None
    horizons: str | Sequence[float] | None
    subgroups: str | None
    workers: int | None
    scheduler: str | None
    shard: str | None
    out: PathLike | None
    device: str | None


class CompareFlags(TypedDict, total=False):
    aggregators: str | Sequence[str | type] | None
    runs: str | Sequence[str] | None
    sweep: str | Sequence[str] | None
    by: str | None
    features: PathLike | None
    extractor: str | Sequence[str] | None
    labels: PathLike | Sequence[PathLike] | None
    target: str | Sequence[str] | None
    task: str | None
    time: str | None
    event: str | None
    censored: str | None
    slide_column: str | Sequence[str] | None
    patient_column: str | Sequence[str] | None
    patient_pattern: str | None
    site_column: str | None
    level: Literal["slide", "patient"] | None
    order: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    recode: str | Sequence[str] | None
    where: str | Sequence[str] | None
    exclude_slides: PathLike | None
    final: bool | None
    learning_curve: bool | None
    covariates: str | Sequence[str] | None
    folds: int | None
    split_seed: int | None
    fold_column: str | None
    splits: PathLike | None
    holdout: str | Sequence[str] | None
    allow_patient_overlap: bool | None
    aggregator: str | type | None
    seed: int | None
    epochs: int | None
    joint: bool | None
    seeds: str | Sequence[int] | None
    tensorboard: bool | None
    include: PathLike | None
    exclude: PathLike | None
    include_classes: str | Sequence[str] | None
    exclude_classes: str | Sequence[str] | None
    drop_blurred: bool | None
    drop_patterns: str | Sequence[int] | None
    patterns_from: PathLike | None
    review: bool | None
    name: str | None
    coverage: float | None
    positive: str | Sequence[str] | None
    sensitivity: float | None
    specificity: float | None
    horizons: str | Sequence[float] | None
    subgroups: str | None
    workers: int | None
    scheduler: str | None
    shard: str | None
    out: PathLike | None
    device: str | None


class PredictFlags(TypedDict, total=False):
    slide_mpp: float | None
    fallback_mpp: float | None
    tile_size: int | None
    mpp: float | None
    tile_overlap: float | None
    extractor: str | Sequence[str] | None
    weights: PathLike | Sequence[PathLike] | None
    read: Literal["exact", "fast"] | None
    stain: Literal["macenko"] | None
    colour: Literal["icc"] | None
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] | None
    features: PathLike | None
    labels: PathLike | Sequence[PathLike] | None
    target: str | Sequence[str] | None
    task: str | None
    time: str | None
    event: str | None
    censored: str | None
    slide_column: str | Sequence[str] | None
    patient_column: str | Sequence[str] | None
    patient_pattern: str | None
    site_column: str | None
    level: Literal["slide", "patient"] | None
    order: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    recode: str | Sequence[str] | None
    where: str | Sequence[str] | None
    exclude_slides: PathLike | None
    include: PathLike | None
    exclude: PathLike | None
    include_classes: str | Sequence[str] | None
    exclude_classes: str | Sequence[str] | None
    drop_blurred: bool | None
    drop_patterns: str | Sequence[int] | None
    patterns_from: PathLike | None
    name: str | None
    aggregator: str | type | None
    workers: int | None
    scheduler: str | None
    shard: str | None
    review: bool | None
    coverage: float | None
    positive: str | Sequence[str] | None
    sensitivity: float | None
    specificity: float | None
    horizons: str | Sequence[float] | None
    subgroups: str | None
    out: PathLike | None
    device: str | None


class CalibrateFlags(TypedDict, total=False):
    slide_mpp: float | None
    fallback_mpp: float | None
    tile_size: int | None
    mpp: float | None
    tile_overlap: float | None
    extractor: str | Sequence[str] | None
    weights: PathLike | Sequence[PathLike] | None
    read: Literal["exact", "fast"] | None
    stain: Literal["macenko"] | None
    colour: Literal["icc"] | None
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] | None
    features: PathLike | None
    labels: PathLike | Sequence[PathLike] | None
    target: str | Sequence[str] | None
    task: str | None
    time: str | None
    event: str | None
    censored: str | None
    slide_column: str | Sequence[str] | None
    patient_column: str | Sequence[str] | None
    patient_pattern: str | None
    site_column: str | None
    level: Literal["slide", "patient"] | None
    order: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    recode: str | Sequence[str] | None
    where: str | Sequence[str] | None
    exclude_slides: PathLike | None
    include: PathLike | None
    exclude: PathLike | None
    include_classes: str | Sequence[str] | None
    exclude_classes: str | Sequence[str] | None
    drop_blurred: bool | None
    drop_patterns: str | Sequence[int] | None
    patterns_from: PathLike | None
    name: str | None
    aggregator: str | type | None
    workers: int | None
    scheduler: str | None
    shard: str | None
    review: bool | None
    coverage: float | None
    positive: str | Sequence[str] | None
    sensitivity: float | None
    specificity: float | None
    horizons: str | Sequence[float] | None
    out: PathLike | None
    device: str | None


class EmbedFlags(TypedDict, total=False):
    slide_mpp: float | None
    fallback_mpp: float | None
    tile_size: int | None
    mpp: float | None
    tile_overlap: float | None
    extractor: str | Sequence[str] | None
    weights: PathLike | Sequence[PathLike] | None
    read: Literal["exact", "fast"] | None
    stain: Literal["macenko"] | None
    colour: Literal["icc"] | None
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] | None
    features: PathLike | None
    labels: PathLike | Sequence[PathLike] | None
    target: str | Sequence[str] | None
    task: str | None
    time: str | None
    event: str | None
    censored: str | None
    slide_column: str | Sequence[str] | None
    patient_column: str | Sequence[str] | None
    patient_pattern: str | None
    site_column: str | None
    level: Literal["slide", "patient"] | None
    order: str | Sequence[str] | None
    ignore: str | Sequence[str] | None
    recode: str | Sequence[str] | None
    where: str | Sequence[str] | None
    exclude_slides: PathLike | None
    include: PathLike | None
    exclude: PathLike | None
    include_classes: str | Sequence[str] | None
    exclude_classes: str | Sequence[str] | None
    drop_blurred: bool | None
    drop_patterns: str | Sequence[int] | None
    patterns_from: PathLike | None
    name: str | None
    aggregator: str | type | None
    workers: int | None
    scheduler: str | None
    shard: str | None
    out: PathLike | None
    device: str | None


class QcFlags(TypedDict, total=False):
    slide_mpp: float | None
    fallback_mpp: float | None
    tile_size: int | None
    mpp: float | None
    tile_overlap: float | None
    extractor: str | Sequence[str] | None
    weights: PathLike | Sequence[PathLike] | None
    read: Literal["exact", "fast"] | None
    stain: Literal["macenko"] | None
    colour: Literal["icc"] | None
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] | None
    features: PathLike | None
    name: str | None
    workers: int | None
    scheduler: str | None
    shard: str | None
    out: PathLike | None
    device: str | None


class ExploreFlags(TypedDict, total=False):
    features: PathLike | None
    extractor: str | Sequence[str] | None
    include: PathLike | None
    exclude: PathLike | None
    include_classes: str | Sequence[str] | None
    exclude_classes: str | Sequence[str] | None
    drop_blurred: bool | None
    drop_patterns: str | Sequence[int] | None
    patterns_from: PathLike | None
    review: bool | None
    name: str | None
    labels: PathLike | Sequence[PathLike] | None
    target: str | Sequence[str] | None
    site_column: str | None
    slide_column: str | Sequence[str] | None
    patient_column: str | Sequence[str] | None
    patient_pattern: str | None
    where: str | Sequence[str] | None
    exclude_slides: PathLike | None
    out: PathLike | None
    device: str | None


class SelectFlags(TypedDict, total=False):
    features: PathLike | None
    extractor: str | Sequence[str] | None
    name: str | None
    out: PathLike | None
    device: str | None


class ExplainFlags(TypedDict, total=False):
    name: str | None
    aggregator: str | type | None
    out: PathLike | None
    device: str | None


class ReportFlags(TypedDict, total=False):
    name: str | None
    aggregator: str | type | None
    out: PathLike | None
    device: str | None


class ViewFlags(TypedDict, total=False):
    name: str | None
    aggregator: str | type | None
    out: PathLike | None
    device: str | None


class StatusFlags(TypedDict, total=False):
    out: PathLike | None
    device: str | None


class RunsFlags(TypedDict, total=False):
    out: PathLike | None
    device: str | None


class ImportFeaturesFlags(TypedDict, total=False):
    slide_mpp: float | None
    out: PathLike | None
    device: str | None


class ExportFeaturesFlags(TypedDict, total=False):
    features: PathLike | None
    include: PathLike | None
    exclude: PathLike | None
    include_classes: str | Sequence[str] | None
    exclude_classes: str | Sequence[str] | None
    drop_blurred: bool | None
    drop_patterns: str | Sequence[int] | None
    patterns_from: PathLike | None
    slide_mpp: float | None
    out: PathLike | None
    device: str | None


class CleanFlags(TypedDict, total=False):
    features: PathLike | None
    name: str | None
    out: PathLike | None
    device: str | None


class ForgetFlags(TypedDict, total=False):
    labels: PathLike | Sequence[PathLike] | None
    slide_column: str | Sequence[str] | None
    patient_column: str | Sequence[str] | None
    patient_pattern: str | None
    out: PathLike | None
    device: str | None


class DoctorFlags(TypedDict, total=False):
    extractor: str | Sequence[str] | None
    weights: PathLike | Sequence[PathLike] | None
    read: Literal["exact", "fast"] | None
    stain: Literal["macenko"] | None
    colour: Literal["icc"] | None
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] | None
    out: PathLike | None
    device: str | None


class DemoFlags(TypedDict, total=False):
    extractor: str | Sequence[str] | None
    weights: PathLike | Sequence[PathLike] | None
    read: Literal["exact", "fast"] | None
    stain: Literal["macenko"] | None
    colour: Literal["icc"] | None
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] | None
    out: PathLike | None
    device: str | None
