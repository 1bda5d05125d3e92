"""The cohort's flow: what became of every slide that was given."""

from collections.abc import Iterable, Sequence

from wsi_pipeline.files import Record
from wsi_pipeline.slidework.state import SlideState
from wsi_pipeline.stages.cohort.samples import Cohort


def cohort_flow(with_features: Iterable[str], states: Sequence[SlideState], cohort: Cohort) -> Record:
    """`states` may also cover slides that have no features."""
    usable = set(with_features)
    lost = [state for state in states if state.id not in usable]
    return {
        "given": len(usable) + len(lost),
        "failed": {state.id: state.message for state in lost if state.status == "failed"},
        "no_tissue": [state.id for state in lost if state.status == "no_tissue"],
        "unfinished": [state.id for state in lost if state.status not in ("failed", "no_tissue")],
        "unlabelled": list(cohort.without_label),
        "used": sum(len(sample.slides) for sample in cohort.samples),
        "labelled_without_features": list(cohort.without_features),
    }
