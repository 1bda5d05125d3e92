"""Whatever the tables look like, training and `predict` see the study that they describe, and no fold leaks."""

import contextlib
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from label_tables import read, read_new

from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.tasks.catalogue import TASKS

# How a study names a patient's slide and the patient, and what else must be said for the patient to be known.
NAMINGS = {
    "apart": ("scan{serial}", "{patient}", {}),
    "zeros": ("{serial:05}", "P{patient}", {}),
    "prefix": ("P{patient}_{slide}", "P{patient}", {}),
    "pattern": ("HE{slide}x{patient}", "{patient}", {"patient_pattern": r"x(\d+)"}),
    "tcga": ("TCGA-AA-{patient:04}-01Z-00-DX{slide}", "TCGA-AA-{patient:04}", {}),
    "cptac": ("C3L-{patient:05}-2{slide}", "C3L-{patient:05}", {}),
}


@dataclass
class Slide:
    """The truth about one slide."""

    id: str
    patient: int
    name_of_patient: str
    content: str
    stain: str
    excluded: bool


@dataclass
class Study:
    slides: list[Slide]
    text: str
    flags: dict
    ignored: set[int]
    ages: dict[int, int | None]


def respelt(draw, text, endings=("",)):
    if text.isdigit():
        return draw(st.sampled_from([text, str(int(text)), f"{int(text)}.0"]))
    return draw(st.sampled_from([text, text.lower(), text.upper()])) + draw(st.sampled_from(endings))


@st.composite
def studies(draw):
    naming = draw(st.sampled_from(list(NAMINGS)))
    slide_form, patient_form, flags = NAMINGS[naming]
    flags = dict(flags)
    slides = []
    for patient in range(1, draw(st.integers(10, 14))):
        for number in range(draw(st.integers(1, 3))):
            name = slide_form.format(patient=patient, slide=number, serial=700 + len(slides))
            extra = number > 0  # Every patient keeps a first slide, so that folds can be drawn.
            slides.append(
                Slide(
                    id=name,
                    patient=patient,
                    name_of_patient=patient_form.format(patient=patient),
                    content=draw(st.sampled_from([name, "copy"])) if patient < 3 else name,
                    stain=draw(st.sampled_from(["HE", "IHC"])) if extra else "HE",
                    excluded=extra and draw(st.booleans()),
                )
            )
    names = {slide.patient: slide.name_of_patient for slide in slides}
    ages = {patient: draw(st.integers(30, 80) | st.none()) if patient > 1 else 55 for patient in names}
    survival = draw(st.booleans())
    ignored = set() if survival else {patient for patient in names if patient > 9 and draw(st.booleans())}

    def clinical(patient):
        age = draw(st.sampled_from(["", "NA"])) if ages[patient] is None else respelt(draw, str(ages[patient]))
        if survival:
            return f"{patient},{draw(st.sampled_from(['0', 'Alive'] if patient % 3 == 0 else ['1.0', 'dead']))},{age}"
        label = "Equivocal" if patient in ignored else ("Low-grade", "High grade")[patient % 2]
        return f"{respelt(draw, label)},{age}"

    outcome = "t,e,age" if survival else "y,age"
    flags |= {"time": "t", "event": "e"} if survival else {"ignore": ["equivocal"] if ignored else []}
    flags |= {
        "level": draw(st.sampled_from([None, "slide", "patient"])),
        "covariates": draw(st.sampled_from(["", "age"])),
    }
    column = draw(st.sampled_from(["case_id", "Patient ID", "who"]))
    flags |= {"patient_column": column} if column == "who" else {}

    def table(header, rows):
        return "|".join([header, *draw(st.permutations(rows))])

    def slide_cells(slide):
        return f"{respelt(draw, slide.id, ['', '.svs', '.ome.zarr'])},{slide.stain}"

    layout = draw(st.sampled_from(["one", "two", "patients" if naming not in ("apart", "zeros") else "two"]))
    if layout == "one":
        rows = [f"{slide_cells(s)},{respelt(draw, s.name_of_patient)},{clinical(s.patient)}" for s in slides]
        tables = [table(f"slide_id,stain,{column},{outcome}", rows + rows[:1])]
    else:
        tables = [table(f"{column},{outcome}", [f"{respelt(draw, names[p])},{clinical(p)}" for p in names])]
    if layout == "two":
        rows = [f"{slide_cells(slide)},{respelt(draw, slide.name_of_patient)}" for slide in slides]
        tables = draw(st.permutations([*tables, table(f"slide_id,stain,{column}", rows)]))
    if layout != "patients" and draw(st.booleans()):
        flags["where"] = "stain=he"
    return Study(slides, "||".join(tables), flags, ignored, ages)


def grouped(pairs):
    groups = defaultdict(set)
    for key, member in pairs:
        groups[key].add(member)
    return sorted(map(sorted, groups.values()))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(studies(), st.integers(0, 100))
def test_training_and_predict_form_the_true_patients_and_bags_and_no_fold_leaks(study, seed):
    truth = {slide.id: slide for slide in study.slides}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("out.csv").write_text("\n".join(["slide_id", *(slide.id for slide in study.slides if slide.excluded)]))
        selection = {"exclude_slides": "out.csv", "where": study.flags.get("where", ())}
        contents = {slide.id: slide.content for slide in study.slides}
        cohort = read(study.text, truth, contents=contents, **study.flags | selection)
        new = read_new(cohort, study.flags, study.text, truth, **selection)

    selected = [s for s in study.slides if not s.excluded and (s.stain == "HE" or "where" not in study.flags)]
    used = [slide for slide in selected if slide.patient not in study.ignored]
    by_patient = (study.flags["level"] or ("patient" if "time" in study.flags else "slide")) == "patient"
    for found, slides in ((cohort, used), (new, selected)):
        assert found.patients_known
        patients = grouped((sample.patient, slide) for sample in found.samples for slide in sample.slides)
        assert patients == grouped((slide.patient, slide.id) for slide in slides)
        bags = sorted(list(sample.slides) for sample in found.samples)
        assert bags == (patients if by_patient else sorted([slide.id] for slide in slides))
    assert {*cohort.slides, *(slide for slides in cohort.left_out.values() for slide in slides)} == truth.keys()

    scored = [replace(s, covariate_note=None) for s in new.samples if TASKS[new.task].outcome.is_labelled(s)]
    assert scored == [replace(sample, tied_to=None) for sample in cohort.samples]
    for sample in cohort.samples:
        patient = truth[sample.slides[0]].patient
        assert sample.covariates == ((study.ages[patient],) if study.flags["covariates"] else ())
        if sample.label:
            assert sample.label.lower().startswith(("low", "high")[patient % 2])
        else:
            assert (sample.time, sample.event) == (patient, patient % 3 > 0)

    for split in make_splits(TASKS[cohort.task], cohort, SplitSettings(folds=2), seed)[0]:
        parts = [
            [truth[slide] for index in part for slide in cohort.samples[index].slides]
            for part in (split.train, split.validation, split.test)
        ]
        for one, other in combinations(parts, 2):
            assert not {slide.patient for slide in one} & {slide.patient for slide in other}
            assert not {slide.content for slide in one} & {slide.content for slide in other}
