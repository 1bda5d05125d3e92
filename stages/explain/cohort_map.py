"""Bags as points in a plane, coloured by outcome and by site. Sites that lie apart are a batch effect."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from wsi_pipeline.stages.cohort.identifiers import tcga_patient
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.drawing import Chart, figure_of, new_axes, with_legend

MOST_COLOURS, UNKNOWN = 10, "0.8"


def cohort_maps(vectors: np.ndarray, samples: Sequence[Sample], task: Task | None) -> list[Chart]:
    """Draw the first two principal components. A TCGA barcode names its site where the table does not."""
    from sklearn.decomposition import PCA

    if min(vectors.shape) < 2 or not np.ptp(vectors, axis=0).any():
        return []
    points = (plane := PCA(2, random_state=0)).fit_transform(vectors.astype(np.float64))
    labels = [
        f"Component {n}, {share:.0%} of the variance" for n, share in enumerate(plane.explained_variance_ratio_, 1)
    ]
    truths: list[Mapping[str, Any]] = [task.presenting.truth_columns(sample) if task else {} for sample in samples]
    colourings = {name: [truth[name] for truth in truths] for name in truths[0]}
    colourings["site"] = [sample.site or (tcga_patient(sample.patient) or "")[5:7] or None for sample in samples]
    known = {name: values for name, values in colourings.items() if any(value is not None for value in values)}
    return [_map(points, name, labels, values) for name, values in known.items()] or [
        _map(points, "", labels, [None] * len(samples))
    ]


def _map(points: np.ndarray, name: str, labels: Sequence[str], values: Sequence[Any]) -> Chart:
    axes = new_axes(f"map_{name}".rstrip("_"), f"Bags by {name}" if name else "Bags", labels[0], labels[1])
    figure_of(axes).rows = [
        {"x": x, "y": y, name or "value": v} for (x, y), v in zip(points.tolist(), values, strict=True)
    ]
    style = dict[str, Any](s=14, linewidths=0)
    axes.set(xticks=[], yticks=[])
    counts = Counter(value for value in values if value is not None)
    if any(isinstance(value, float) for value in counts):
        shades = np.array(values, float)
        axes.scatter(*points[np.isnan(shades)].T, color=UNKNOWN, **style)
        figure_of(axes).colorbar(axes.scatter(points[:, 0], points[:, 1], c=shades, **style))
        return figure_of(axes)
    named, marks = sorted(value for value, _ in counts.most_common(MOST_COLOURS)), {}
    for value in named:
        marks[str(value)] = axes.scatter(*points[[each == value for each in values]].T, zorder=2, **style)
    if any(rest := [each not in named for each in values]):
        marks["other or unknown"] = axes.scatter(*points[rest].T, color=UNKNOWN if named else None, **style)
    with_legend(axes, marks if named else {}, "upper left")
    if legend := axes.get_legend():
        legend.set_bbox_to_anchor((1, 1))
    return figure_of(axes)
