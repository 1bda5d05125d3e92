"""Who is to be forgotten: the slides and patients that some ids stand for, and how to find them in a text."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from wsi_pipeline.features.places import EARLIER, stored_slides
from wsi_pipeline.features.set_record import all_set_records, read_latest_job
from wsi_pipeline.models.run_records import RunRecord, ScoredRecord, TrainingRecord
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.forgotten import IN_THEIR_PLACE, read_forgotten
from wsi_pipeline.runner.records import Fields
from wsi_pipeline.stages.cohort.identifiers import bare_name
from wsi_pipeline.stages.cohort.reader import CohortReader
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.errors import UsageError, listing


class Subjects(Fields):
    """The ids to erase."""

    slides: list[str]
    patients: list[str]

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Matches an id as a whole word, as it is and as JSON spells it."""
        names = [*self.slides, *self.patients]
        spellings = sorted({*names, *(json.dumps(name)[1:-1] for name in names)}, key=len, reverse=True)
        return re.compile(rf"(?<![\w-])({'|'.join(map(re.escape, spellings))})(?![\w-])")

    def are_named_in(self, text: str) -> bool:
        return bool(self._pattern.search(text))

    def are_named_in_file(self, path: Path) -> bool:
        return self.are_named_in(path.name) or self.are_named_in(path.read_bytes().decode(errors="replace"))

    def redacted(self, value: Any) -> Any:
        """Return a JSON value with their ids replaced, in its texts and in its keys."""
        if isinstance(value, dict):
            return {self.redacted(key): self.redacted(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.redacted, value))
        return self._pattern.sub(IN_THEIR_PLACE, value) if isinstance(value, str) else value


def samples_of(record: RunRecord) -> list[Sample]:
    parts = record.parts if isinstance(record, ScoredRecord) else []
    if isinstance(record, TrainingRecord):
        parts = [*parts, *(cohort.part for cohort in record.held_out.values())]
    return [*getattr(record, "samples", ()), *(sample for part in parts for sample in part.samples)]


def find_subjects(
    folder: OutputFolder, ids: Sequence[str], labels: LabelSettings, runs: Sequence[RunRecord]
) -> Subjects:
    """Return whom the ids stand for. With label tables, an id is a patient's if it can be."""
    known = _known_slides(folder, runs)
    slides_of: dict[str, set[str]] = defaultdict(set)
    for record in runs:  # A patient who has withdrawn may be gone from the tables already.
        for sample in samples_of(record):
            slides_of[sample.patient].update(sample.slides)
    if labels.file and known:
        reader = CohortReader(labels.model_copy(update={"where": (), "exclude_slides": None}), known)
        for slide, patient in reader.patients.of_slide.items():
            for name in (patient, *reader.patients.other_names[slide]):
                slides_of[name].add(slide)
        for listed, patient in reader.listed:
            slides_of[patient].add(listed if listed in known else bare_name(listed))

    forgotten = read_forgotten(folder)
    patients = {name for name in ids if (labels.file and name in slides_of) or forgotten.has_patient(name)}
    slides = {name for name in set(ids) - patients if name in known or forgotten.has_slide(name)}
    if unknown := sorted(set(ids) - patients - slides):
        remedy = "Check the spelling." if labels.file else "For a patient's id, add --labels FILE."
        raise UsageError(f"{folder.root} knows no slide called {listing(unknown)}. {remedy}")
    slides.update(*(slides_of[patient] for patient in patients))
    return Subjects(slides=sorted(slides), patients=sorted(patients))


def _known_slides(folder: OutputFolder, runs: Sequence[RunRecord]) -> set[str]:
    latest = read_latest_job(folder)
    known = set(latest.slides if latest else ())
    known.update(*(record.slides for record in all_set_records(folder).values()))
    known.update(*map(stored_slides, [*folder.root.glob("features/*/"), *folder.linked.glob("*/")]))
    for pattern in (f"features/*/{EARLIER}/*", "tissue/*/*.json", "failures/*/*.json"):
        known.update(path.stem for path in folder.root.glob(pattern))
    for record in runs:
        known.update(record.stamps, *(sample.slides for sample in samples_of(record)))
    return known
