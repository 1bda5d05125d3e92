"""What differs between two runs: settings, slides, labels and folds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from wsi_pipeline.models.run_records import RunRecord, ScoredRecord
from wsi_pipeline.runner.records import Json
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.errors import listing


class Difference(NamedTuple):
    """One thing that differs. `kind` is setting, slide, label or fold. A run that lacks the thing has None."""

    kind: str
    name: str
    first: Any
    second: Any


@dataclass(frozen=True)
class Setup:
    """What went into a run.

    Attributes:
        settings: Its settings by their dotted names, and its feature set.
        stamps: A key of each slide's bag.
        labels: Each sample's outcome, as text.
        folds: The folds in which each patient is tested.
    """

    settings: Json
    stamps: Mapping[str, str]
    labels: Mapping[str, str]
    folds: Mapping[str, str]

    @classmethod
    def of(
        cls,
        settings: Mapping[str, Json],
        features: str,
        stamps: Mapping[str, str],
        samples: Sequence[Sample],
        tested: Mapping[str, Sequence[Sample]],
    ) -> Self:
        """Gather a run's inputs. `tested` has each fold's test samples, by the fold's name."""
        folds: dict[str, list[str]] = {}
        for fold, held_out in tested.items():
            for patient in {sample.patient for sample in held_out}:
                folds.setdefault(patient, []).append(fold)
        return cls(
            settings=flat_settings(settings) | {"features": features},
            stamps=stamps,
            labels={sample.id: _outcome_text(sample) for sample in samples},
            folds={patient: "+".join(names) for patient, names in folds.items()},
        )

    @classmethod
    def of_record(cls, record: RunRecord) -> Self:
        parts = record.parts if isinstance(record, ScoredRecord) else []
        return cls.of(
            settings=getattr(record, "settings", {}),
            features=record.features.name,
            stamps=record.stamps,
            samples=getattr(record, "samples", None) or [sample for part in parts for sample in part.samples],
            tested={part.name: part.samples for part in parts if part.fold is not None},
        )


def flat_settings(sections: Mapping[str, Json]) -> Json:
    return {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}


def differences(first: Setup, second: Setup) -> list[Difference]:
    """Return all that differs. Labels and folds are compared only for those who are in both runs."""
    return [
        *_unequal("setting", first.settings, second.settings, in_both_only=False),
        *_unequal("slide", first.stamps, second.stamps, in_both_only=False),
        *_unequal("label", first.labels, second.labels, in_both_only=True),
        *_unequal("fold", first.folds, second.folds, in_both_only=True),
    ]


def describe_differences(found: Sequence[Difference]) -> dict[str, str]:
    """Return a line for each kind of difference that there is, from the first run to the second."""
    settings, slides, labels, folds = (
        [change for change in found if change.kind == kind] for kind in ("setting", "slide", "label", "fold")
    )
    slides_by_fate = {
        "changed": [slide.name for slide in slides if slide.first and slide.second],
        "new": [slide.name for slide in slides if not slide.first],
        "no longer used": [slide.name for slide in slides if not slide.second],
    }
    lines = {}
    if settings:
        lines["Settings"] = ", ".join(map(_change_text, settings))
    if slides:
        lines["Slides"] = "; ".join(f"{len(ids)} {fate}: {listing(ids)}" for fate, ids in slides_by_fate.items() if ids)
    if labels:
        lines["Labels"] = f"{len(labels)} changed: {listing([_change_text(label) for label in labels])}"
    if folds:
        lines["Folds"] = f"{len(folds)} tested in another fold: {listing([fold.name for fold in folds])}"
    return lines


def _unequal(kind: str, first: Mapping[str, Any], second: Mapping[str, Any], in_both_only: bool) -> list[Difference]:
    names = first.keys() & second.keys() if in_both_only else first.keys() | second.keys()
    pairs = (Difference(kind, name, first.get(name), second.get(name)) for name in sorted(names))
    return [pair for pair in pairs if pair.first != pair.second]


def _change_text(change: Difference) -> str:
    first, second = ("unset" if value is None else value for value in (change.first, change.second))
    return f"{change.name} ({first} → {second})"


def _outcome_text(sample: Sample) -> str:
    if sample.time is not None:
        return f"{'event' if sample.event else 'censored'} at {sample.time}"
    return sample.label or ("no label" if sample.value is None else str(sample.value))
