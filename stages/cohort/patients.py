"""Knowing each slide's patient, and refusing to go on where a patient is evident but was not named.

A model recognises a patient's tissue far more easily than their disease. So one patient on both sides of a fold gives
a high score that means nothing.
"""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from wsi_pipeline.stages.cohort.identifiers import barcode_patient, bare_name, folded, loose_id
from wsi_pipeline.stages.cohort.joining import Column
from wsi_pipeline.stages.cohort.label_tables import read_patient_ids
from wsi_pipeline.stages.cohort.samples import Notes, Sample
from wsi_pipeline.stages.cohort.spelling import one_spelling
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table

EACH_ITS_OWN = "--patient-pattern '.*'"
AFTER_A_WORD = r"(?i)(?<![a-z])(?:patient|pat|pt|case|subject|sub)[-_ ]?\d+"
UP_TO_A_SEPARATOR = (r"^[^-_. ]+", *(rf"^[^-_. ]+(?:[-_. ]+[^-_. ]+){{0,{more}}}" for more in (1, 2, 3, 4)))
UP_TO_A_NUMBER = r"^\D*\d*"
FEWEST_PATIENTS = 4


@dataclass(frozen=True)
class Patients:
    """Who the slides belong to.

    Attributes:
        of_slide: The patient of each slide for which one is known.
        other_names: Every name that a table or the slide's own id gives its patient.
        columns: The columns that named patients.
        stated_in: Those of them that are in tables of slides, for messages.
        pattern: That of `--patient-pattern`.
    """

    of_slide: dict[str, str]
    other_names: dict[str, set[str]]
    columns: tuple[str, ...]
    stated_in: Column | None
    pattern: str | None

    @classmethod
    def combine(
        cls,
        stated: Mapping[str, str],
        in_names: Mapping[str, str],
        stated_in: Column | None,
        columns: tuple[str, ...],
        pattern: str | None,
        notes: Notes,
    ) -> "Patients":
        """Join the patients that tables state with those in the slides' ids.

        A table's name for a patient stands, unless it would cut in two a patient whom the ids show.
        """
        aliases = defaultdict(set)
        for slide in sorted(in_names.keys() & stated.keys()):
            barcode = barcode_patient(stated[slide])
            if barcode and barcode_patient(slide) not in (None, barcode):
                place = stated_in.place_of_slides([slide]) if stated_in else "The table"
                raise UsageError(
                    f"{place}: slide {slide} is given to patient {stated[slide]}, against its barcode. "
                    "Check whether the columns were sorted apart."
                )
            if folded(bare_name(stated[slide])) != folded(slide):
                aliases[in_names[slide]].add(barcode or stated[slide])

        of_slide = dict(stated)
        for slide, patient in in_names.items():
            of_slide[slide] = min(aliases[patient]) if len(aliases[patient]) == 1 else patient
        if joined := sorted(patient for patient, names in aliases.items() if len(names) > 1):
            notes.warnings.append(f"The table has several names for {listing(joined)}. The slides' ids are followed.")
        other_names = {
            slide: {name for name in (stated.get(slide), in_names.get(slide), barcode_patient(slide)) if name}
            for slide in of_slide
        }
        return cls(of_slide, other_names, columns, stated_in, pattern)

    def check(self, slides: Collection[str], notes: Notes) -> None:
        """Refuse slides whose patient should be known and is not. These are the slides with an outcome."""
        unknown = sorted(slide for slide in slides if slide not in self.of_slide)
        if unknown and self.pattern:
            raise UsageError(f"--patient-pattern {self.pattern} finds no patient in {listing(unknown)}. Widen it.")
        blank = [slide for slide in unknown if self.stated_in and slide in self.stated_in.rows_of]
        if self.stated_in and blank:
            raise UsageError(
                f"{self.stated_in.place_of_slides(blank)}: no patient for {listing(blank, 3)}. "
                "Fill in every row, so that patients can be kept apart."
            )
        self.refuse_evident(slides)
        if unknown:
            notes.warnings.append(
                f"No patient is named for {len(unknown)} slides, so each counts as its own, and scores are of slides. "
                "If patients have several, name them with --patient-column or --patient-pattern."
            )

    def refuse_evident(self, slides: Collection[str]) -> None:
        """Refuse slides that count as a patient each, if their names show that some belong together."""
        if not self.pattern:
            _refuse_patients_in_names(self._each_their_own(slides))

    def tie(self, samples: Sequence[Sample], sections: Mapping[str, str], notes: Notes) -> list[Sample]:
        """Tie together the patients whose slides are duplicates, or who have ids so alike that they may be one person.

        Args:
            sections: For each slide that has a duplicate, a name for the section that they show.
        """
        by_section: dict[str, dict[str, str]] = defaultdict(dict)
        by_name = defaultdict(set)
        for sample in samples:
            for slide in sample.slides:
                by_section[sections.get(slide, slide)][sample.patient] = slide
                for name in self.other_names.get(slide, ()):
                    by_name[loose_id(name)].add(sample.patient)
        copies = [owners for owners in by_section.values() if len(owners) > 1]
        namesakes = [patients for patients in by_name.values() if len(patients) > 1]
        if copies:
            shown = [" = ".join(sorted(owners.values())) for owners in copies]
            notes.warnings.append(f"These slides are duplicates, so their patients share a fold: {listing(shown)}")
        if namesakes:
            shown = [" and ".join(sorted(patients)) for patients in namesakes]
            notes.warnings.append(f"These patients may be one person, so they share a fold: {listing(shown)}")
        first_of = merge_groups([*copies, *namesakes])
        return [replace(sample, tied_to=first_of.get(sample.patient)) for sample in samples]

    def joined_by_duplicates(self, sections: Mapping[str, str]) -> dict[str, str]:
        """Return each slide's patient, with one name for all patients whose slides show the same section."""
        patient_of = {slide: slide for slide in sections} | self.of_slide
        owners = defaultdict(set)
        for slide, section in sections.items():
            owners[section].add(patient_of[slide])
        first_of = merge_groups(list(owners.values()))
        return {slide: first_of.get(patient, patient) for slide, patient in patient_of.items()}

    def _each_their_own(self, slides: Collection[str]) -> list[str]:
        """Return the slides that have no patient, or one that is only their own name again."""
        sizes = Counter(self.of_slide.values())
        own = []
        for slide in sorted(slides):
            patient = self.of_slide.get(slide)
            if not patient or (
                sizes[patient] == 1 and loose_id(patient) == loose_id(slide) and not barcode_patient(slide)
            ):
                own.append(slide)
        return own


def patients_in_names(slides: Iterable[str], pattern: str | None) -> dict[str, str]:
    """Return the patients that the slides' own ids show: by the user's pattern, or else by a known barcode."""
    found = {slide: _part_matching(pattern, slide) if pattern else barcode_patient(slide) for slide in sorted(slides)}
    spelt = one_spelling(list(found.values()), key=folded)
    return {slide: patient for slide, patient in zip(found, spelt, strict=True) if patient}


def refuse_rival_column(table: Table, column: str, rival: str) -> None:
    """Refuse to choose, if another column that seems to hold patients joins rows that the chosen one keeps apart."""
    joined = defaultdict(set)
    for chosen, other in zip(read_patient_ids(table, column), read_patient_ids(table, rival), strict=True):
        if chosen and other:
            joined[other].add(chosen)
    for other, patients in sorted(joined.items()):
        if len(patients) > 1:
            raise UsageError(
                f"{table.path} has two columns that may name the patients, and they disagree: '{rival}' has {other} "
                f"where '{column}' has {listing(sorted(patients), 3)}. Say which with --patient-column."
            )


def merge_groups(groups: Sequence[Collection[str]]) -> dict[str, str]:
    """Merge the groups that overlap. Return, for each of their members, the first member of its merged group."""
    if not groups:
        return {}
    from scipy.cluster.hierarchy import DisjointSet

    merged = DisjointSet(name for group in groups for name in group)
    for group in groups:
        for name in group:
            merged.merge(name, min(group))
    return {name: min(members) for members in merged.subsets() for name in members}


def _part_matching(pattern: str, slide: str) -> str | None:
    match = re.search(pattern, slide)
    if not match:
        return None
    return (match[1] if match.groups() else match[0]) or None


def _refuse_patients_in_names(slides: Sequence[str]) -> None:
    for pattern in (AFTER_A_WORD, *UP_TO_A_SEPARATOR, UP_TO_A_NUMBER):
        groups = defaultdict(list)
        for slide in slides:
            groups[folded(_part_matching(pattern, slide) or slide)].append(slide)
        if _look_like_patients(groups, pattern):
            patient, shared = next((name, group) for name, group in groups.items() if len(group) > 1)
            raise UsageError(
                f"The slides' names seem to hold their patients: {listing(shared, 3)} all have {patient}. If so, add "
                f"--patient-pattern {shlex.quote(pattern)}, or name the patients in a column. If every slide is of "
                f"another patient, say so with {EACH_ITS_OWN}."
            )


def _look_like_patients(groups: Mapping[str, Sequence[str]], pattern: str) -> bool:
    """Tell patients from classes, years and batches: those are few and large, and their slides are counted through."""
    slides = sum(map(len, groups.values()))
    if len(groups) == slides:
        return False
    if pattern == AFTER_A_WORD:
        return True
    shared = [name for name, group in groups.items() if len(group) > 1]
    numbered = [name for name in groups if re.search(r"\d", name)]
    if len(groups) < FEWEST_PATIENTS or not set(shared) & set(numbered) or len(numbered) < len(groups) / 2:
        return False
    endings = {re.sub(pattern, "", slide, count=1) for group in groups.values() for slide in group}
    if len(endings) <= slides / 2 and slides <= 20 * len(groups):  # such as _a, _b and _HE, again and again
        return True
    # Random hexadecimal names often begin with the same digit, so a number alone proves nothing.
    return pattern != UP_TO_A_NUMBER and slides <= 4 * len(groups)
