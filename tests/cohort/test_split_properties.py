"""What holds for the folds of any cohort that is not refused."""

from collections import Counter
from dataclasses import replace

from hypothesis import given, reject, settings
from hypothesis import strategies as st

from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.cohort.settings import SplitSettings
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.tasks.catalogue import TASKS

repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=60)
split_settings = st.builds(SplitSettings, folds=st.integers(2, 5), validation_share=st.sampled_from([0, 0.1, 0.5, 0.9]))
seeds = st.integers(0, 2**32)


@st.composite
def cohorts(draw, most_slides=3, most_sites=8):
    """Every sample has every kind of outcome, and a patient's slides may differ in class and value."""
    task, sites, samples = draw(st.sampled_from(list(TASKS))), draw(st.sampled_from([0, most_sites])), []
    for patient in range(draw(st.integers(8, 30))):
        site, event = f"h{draw(st.integers(1, sites))}" if sites else None, draw(st.booleans())
        for slide in range(draw(st.integers(1, most_slides))):
            name, label, value = f"s{patient:02}-{slide}", draw(st.sampled_from("abc")), draw(st.integers(0, 9))
            samples.append(Sample(name, (name,), f"p{patient}", label, value, 1.0, event, site))
    return Cohort(task, "slide", tuple(samples), tuple(sorted({sample.label for sample in samples})))


def folds_of(cohort, options, seed):
    try:
        return make_splits(TASKS[cohort.task], cohort, options, seed)[0]
    except UsageError:
        reject()


def values(cohort, part, field):
    return {getattr(cohort.samples[index], field) for index in part}


@repeatable
@given(cohorts(), split_settings, seeds)
def test_each_sample_is_tested_once_and_no_patient_or_site_is_on_both_sides(cohort, options, seed):
    folds, everything = folds_of(cohort, options, seed), list(range(len(cohort.samples)))
    assert len(folds) == options.folds
    assert sorted(index for fold in folds for index in fold.test) == everything
    for fold in folds:
        assert fold.train and fold.test and sorted(fold.train + fold.validation + fold.test) == everything
        patients = [values(cohort, part, "patient") for part in (fold.train, fold.validation, fold.test)]
        assert sum(map(len, patients)) == len(set.union(*patients))
        assert values(cohort, fold.test, "site") & values(cohort, fold.train + fold.validation, "site") <= {None}


@repeatable
@given(cohorts(), split_settings, seeds)
def test_validation_never_takes_the_last_of_a_class_or_the_last_event(cohort, options, seed):
    field = {"classification": "label", "survival": "event"}.get(cohort.task) or reject()
    for fold in folds_of(cohort, options, seed):
        assert values(cohort, fold.validation, field) <= values(cohort, fold.train, field)


@repeatable
@given(cohorts(most_slides=1, most_sites=0), split_settings, seeds)
def test_single_slides_are_dealt_evenly_within_each_stratum(cohort, options, seed):
    folds = folds_of(cohort, options, seed)
    strata = TASKS[cohort.task].outcome.strata(cohort.samples, len(cohort.samples) // options.folds)
    counts = [Counter(strata[list(fold.test)]) for fold in folds]
    for stratum in set(strata):
        assert max(each[stratum] for each in counts) - min(each[stratum] for each in counts) <= 1


@repeatable
@given(cohorts(most_sites=0), seeds)
def test_the_test_patients_outcomes_never_move_a_validation_patient(cohort, seed):
    options = SplitSettings(fold_column="fold")
    samples = [replace(sample, fold=str(int(sample.patient[1:]) % 3)) for sample in cohort.samples]
    held_out = [sample for sample in samples if sample.fold == "0"]
    swapped = {
        sample.id: replace(sample, label=other.label, value=other.value + 100, event=not sample.event)
        for sample, other in zip(held_out, reversed(held_out), strict=True)
    }
    before, after = (
        folds_of(replace(cohort, samples=tuple(each)), options, seed)[0]
        for each in (samples, [swapped.get(sample.id, sample) for sample in samples])
    )
    assert before == after
