"""Telling which new bags come from a model's training patients, by their ids and by their content."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from wsi_pipeline.stages.cohort.identifiers import barcode_patient, bare_name, folded, loose_id
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.common.digests import checksum

CHANCE_OF_A_STRANGER = 1e-5
SMALLEST_SHARE = 0.01
LARGEST_SHARE = 0.3
MOST_GAPS = 500


@dataclass(frozen=True)
class Members:
    """Hashes of a cohort's ids. Anyone can test a guess against them, so they stay in the run and out of the model."""

    slides: list[str]
    patients: list[str]
    patients_known: bool

    @classmethod
    def of(cls, samples: Sequence[Sample], patients_known: bool) -> "Members":
        slides = [slide for sample in samples for slide in sample.slides]
        patients = set(filter(None, map(barcode_patient, slides)))
        if patients_known:
            patients |= {sample.patient for sample in samples}
        hashes = {spelling for patient in patients for spelling in _patient_hashes(patient)}
        return cls(sorted(map(_hashed, slides)), sorted(hashes), patients_known)


def seen_by_id(members: Members, cohort: Cohort) -> set[str]:
    """Return the slides that have a member's id, or whose patient has a member's id or a member's slide."""
    known_slides = set(members.slides)
    known_patients = set(members.patients)
    with_known_slide = {loose_id(patient) for slide, patient in cohort.listed if _hashed(slide) in known_slides}
    seen = set()
    for sample in cohort.samples:
        for slide in sample.slides:
            names = filter(None, (sample.patient, barcode_patient(slide)))
            is_known_patient = any(_patient_hashes(name) & known_patients for name in names)
            if is_known_patient or _hashed(slide) in known_slides or loose_id(sample.patient) in with_known_slide:
                seen.add(slide)
    return seen


def seen_by_content(trained: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Tell, from slides' mean features, which new ones are training slides in another file, order or precision.

    A copy lies far closer to its original than any other training slide does. In d dimensions a stranger comes within
    a share s of that gap with a chance of about s to the power d, so the share follows from the features' dimension.
    """
    from sklearn.neighbors import NearestNeighbors

    known = np.unique(trained.astype(np.float64), axis=0)
    new = new.astype(np.float64)
    if len(known) < 2:
        return np.isclose(new, known).all(1)
    index = NearestNeighbors().fit(known)

    def gaps(points: np.ndarray) -> np.ndarray:
        """Return the vector to each training slide from its nearest other one."""
        return points - known[index.kneighbors(points, 2, return_distance=False)[:, 1]]

    stride = math.ceil(len(known) / MOST_GAPS)
    variances = np.linalg.svd(gaps(known[::stride]), compute_uv=False) ** 2
    dimension = variances.sum() ** 2 / (variances**2).sum()
    share = np.clip(CHANCE_OF_A_STRANGER ** (1 / dimension), SMALLEST_SHARE, LARGEST_SHARE)
    nearest = known[index.kneighbors(new, 1, return_distance=False)[:, 0]]
    return np.linalg.norm(new - nearest, axis=1) <= share * np.linalg.norm(gaps(nearest), axis=1)


def seen_samples(samples: Sequence[Sample], seen_slides: Collection[str]) -> list[bool]:
    """Tell which samples were seen. A patient with one seen slide is seen in all of their bags."""
    seen = {sample.unit for sample in samples if any(slide in seen_slides for slide in sample.slides)}
    return [sample.unit in seen for sample in samples]


def _patient_hashes(name: str) -> set[str]:
    """Another table may write P-007 as p7."""
    return {_hashed(name), _hashed(loose_id(name))}


def _hashed(name: str) -> str:
    return checksum(folded(bare_name(name)).encode())
