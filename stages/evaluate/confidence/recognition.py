"""Telling which new bags come from a model's training patients, by their ids and by their content."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from wsi_pipeline.stages.cohort.identifiers import bare_name, folded, tcga_patient
from wsi_pipeline.stages.cohort.samples import Cohort, Sample

CHANCE_OF_A_STRANGER, LARGEST_SHARE, MOST_GAPS = 1e-5, 0.3, 500


@dataclass(frozen=True)
class Members:
    """Hashes of a training cohort's ids, so that a model can be shared without a list of names."""

    slides: list[str]
    patients: list[str]
    patients_known: bool

    @classmethod
    def of(cls, samples: Sequence[Sample], patients_known: bool) -> "Members":
        slides = [slide for sample in samples for slide in sample.slides]
        patients = {sample.patient for sample in samples if patients_known} | set(
            filter(None, map(tcga_patient, slides))
        )
        return cls(sorted(map(_hashed, slides)), sorted(map(_hashed, patients)), patients_known)


def seen_by_id(members: Members, cohort: Cohort) -> set[str]:
    """Return the slides that have a training slide's id, or whose patient has a training patient's id or slide."""
    slides, patients = set(members.slides), set(members.patients)
    tied = {folded(patient) for slide, patient in cohort.listed if _hashed(slide) in slides}
    return {
        slide
        for sample in cohort.samples
        for slide in sample.slides
        if _hashed(slide) in slides
        or folded(sample.patient) in tied
        or any(name and _hashed(name) in patients for name in (sample.patient, tcga_patient(slide)))
    }


def seen_by_content(trained: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Tell, from slides' mean features, which new ones are training slides in another file, order or precision.

    A copy lies far closer to its original than any other training slide does. In d dimensions a stranger comes within
    a share s of that gap with a chance of about s to the power d, so the share follows from the features' dimension.
    """
    from sklearn.neighbors import NearestNeighbors

    known, new = np.unique(trained.astype(np.float64), axis=0), new.astype(np.float64)
    if len(known) < 2:
        return np.isclose(new, known).all(1)
    index = NearestNeighbors().fit(known)

    def gaps(points: np.ndarray) -> np.ndarray:
        return points - known[index.kneighbors(points, 2, return_distance=False)[:, 1]]

    spread = np.linalg.svd(gaps(known[:: -(-len(known) // MOST_GAPS)]), compute_uv=False) ** 2
    share = min(CHANCE_OF_A_STRANGER ** ((spread**2).sum() / spread.sum() ** 2), LARGEST_SHARE)
    nearest = known[index.kneighbors(new, 1, return_distance=False)[:, 0]]
    return np.linalg.norm(new - nearest, axis=1) <= max(share, 0.01) * np.linalg.norm(gaps(nearest), axis=1)


def seen_samples(samples: Sequence[Sample], seen_slides: Collection[str]) -> list[bool]:
    """A patient with one seen slide is seen in all of their bags."""
    patients = {sample.patient for sample in samples if any(slide in seen_slides for slide in sample.slides)}
    return [sample.patient in patients for sample in samples]


def _hashed(name: str) -> str:
    return hashlib.sha256(folded(bare_name(name)).encode()).hexdigest()[:16]
