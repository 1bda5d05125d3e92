"""Which new bags are of patients whom a model was trained or calibrated on, and what is proven of the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.places import store_place, stored_slides
from wsi_pipeline.features.records import Store
from wsi_pipeline.features.summaries import find_duplicates
from wsi_pipeline.models.origins import Origins
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.common.errors import listing
from wsi_pipeline.stages.evaluate.confidence.recognition import seen_by_content, seen_by_id, seen_samples

PROVEN = "patients that the model never saw"
UNPROVEN = "new slides, whose patients may be in training"
NOT_CHECKED = (
    "Could not check whether the model was trained on any of these patients: the run that made it is not at hand, "
    "and the model itself holds no ids."
)


@dataclass(frozen=True)
class Overlap:
    """What is known before any bag is read.

    Attributes:
        by_file: Slides whose files the model has seen, and duplicates of those.
        by_id: Slides that an id ties to one of its patients.
        unseen: What the other bags can be called, to follow "scores on".
    """

    origins: Origins
    by_file: set[str]
    by_id: set[str]
    unseen: str

    @classmethod
    def find(cls, origins: Origins, cohort: Cohort, features: FeatureSet, match_ids: bool) -> "Overlap":
        fingerprints = {fingerprint for origin in origins.found for fingerprint in origin.record.fingerprints}
        by_file = {slide for slide in cohort.slides if features.stores[slide].fingerprint in fingerprints}
        by_file |= _duplicates_of(fingerprints, features, set(cohort.slides) - by_file)
        by_id: set[str] = set()
        for origin in origins.found:
            if match_ids and origin.record.members:
                by_id |= seen_by_id(origin.record.members, cohort)
        doubt = _doubt(origins, cohort, match_ids)
        return cls(origins, by_file, by_id, f"{UNPROVEN}: {doubt}" if doubt else PROVEN)

    def key(self) -> list[object]:
        """Return what a result that rests on it depends on."""
        at_hand = [origin.holder.record.files[origin.record.mean_features] for origin in self.origins.found]
        return [at_hand, sorted(self.by_file | self.by_id), self.unseen]

    def seen(self, samples: Sequence[Sample], slide_means: Mapping[str, np.ndarray]) -> list[bool]:
        """Tell which samples the model has seen, also by the content of their slides' mean features."""
        slides = self.by_file | self.by_id
        for origin in self.origins.found:
            is_copy = seen_by_content(origin.mean_features(), np.stack(list(slide_means.values())))
            slides |= {slide for slide, copy in zip(slide_means, is_copy, strict=True) if copy}
        return seen_samples(samples, slides)

    def notes(self, seen_ids: list[str], fate: str) -> list[str]:
        """Return the warnings about the samples that were seen, whose `fate` is such as "count towards no score"."""
        notes = [] if self.origins.complete else [NOT_CHECKED]
        if seen_ids:
            cohort = "training or calibration" if self.origins.calibrated else "training"
            note = f"{len(seen_ids)} were in the model's {cohort} cohort, and {fate}: {listing(seen_ids)}"
            if self.by_id - self.by_file:
                note += ". If these are other people under the same ids, add --set match_ids=false."
            notes.append(note)
        return notes


def _duplicates_of(fingerprints: set[str], features: FeatureSet, slides: set[str]) -> set[str]:
    """Return the slides that show the same section as one of these files. That takes the files' stores in this set."""
    if not fingerprints or not slides:
        return set()
    path = features.folder.feature_set(features.name)
    others = {slide: store_place(path, slide).open(Store) for slide in stored_slides(path) if slide not in slides}
    seen = {
        slide: store.record for slide, store in others.items() if store and store.record.fingerprint in fingerprints
    }
    if not seen:
        return set()
    group_of = find_duplicates(replace(features, stores=features.stores | seen), [*slides, *seen])
    seen_groups = {group_of[slide] for slide in seen if slide in group_of}
    return {slide for slide in slides if group_of.get(slide) in seen_groups}


def seen_column(origins: Origins, seen: Sequence[bool]) -> list[int | None]:
    """Return the column seen_in_training. It is empty where nobody can tell."""
    otherwise = 0 if origins.complete else None
    return [1 if is_seen else otherwise for is_seen in seen]


def _doubt(origins: Origins, cohort: Cohort, match_ids: bool) -> str | None:
    """Say why it is not established that every scored patient is new."""
    members = [origin.record.members for origin in origins.found]
    if not origins.complete:
        return "that could not be checked without the model's run"
    if not match_ids:
        return "ids were not compared"
    if not all(members):
        return "the model's ids are not known"
    if not all(known and known.patients_known for known in members):
        return "its table did not name them all"
    if not cohort.patients_known:
        return "the table does not name them all"
    if not cohort.same_patient_ids:
        return "the two tables name them in different ways"
    return None
