"""The one reader of label tables: tables → selected rows → patients → bags → outcomes and covariates.

Training, screens, `predict` and `embed` all go through it, so they form the same patients and bags, and make the same
checks. The first three steps do not depend on the outcome, so a screen takes them once for all of its targets.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from wsi_pipeline.stages.cohort.columns import read_groups
from wsi_pipeline.stages.cohort.covariates import AS_CATEGORY, learn_covariates, values_by_bag
from wsi_pipeline.stages.cohort.identifiers import match_patients, match_slides
from wsi_pipeline.stages.cohort.joining import SlideValues
from wsi_pipeline.stages.cohort.label_tables import LabelTable, open_label_table, with_tcga_sites
from wsi_pipeline.stages.cohort.matching import match_tables
from wsi_pipeline.stages.cohort.samples import Cohort, Level, Notes, Sample
from wsi_pipeline.stages.cohort.selection import (
    Condition,
    Selection,
    condition_columns,
    hold_out,
    parse_conditions,
    read_exclusions,
    select_rows,
)
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.cohort.spelling import value_key
from wsi_pipeline.stages.cohort.tcga import frozen_warning, is_normal_tissue
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.task import Task


@dataclass(frozen=True)
class Context:
    """What a call knows beside its label settings.

    Attributes:
        find_duplicates: Takes slides, and gives one name to all that show the same section. These share a fold.
        fold_column: The column that gives the folds.
        holdout: The conditions that set cohorts aside from training.
        subgroups: The column by whose values scores are also given.
        reviewed_out: Slides that the viewer's review leaves out.
        standing: The label settings that came from a config file, and so may be meant for another cohort or target.
    """

    find_duplicates: Callable[[Collection[str]], Mapping[str, str]] | None = None
    fold_column: str | None = None
    holdout: Sequence[str] = ()
    subgroups: str | None = None
    reviewed_out: Collection[str] = ()
    standing: Collection[str] = ()


class CohortReader:
    """Label tables, read and matched to the slides at hand. The order of neither rows nor slides matters.

    Attributes:
        slides: The slides that `--where` and the exclusions keep, apart from those that are held out.
        tables: Their columns.
        patients: Their patients.
        held_out: A reader of each cohort that `--holdout` sets aside, by its name.
    """

    def __init__(self, labels: LabelSettings, slides: Collection[str], context: Context | None = None) -> None:
        self.labels = labels
        self.context = context or Context()
        self._notes = Notes()
        at_hand = set(slides)

        wanted = _columns_in_use(labels, self.context)
        self._files = with_tcga_sites([open_label_table(path, labels, wanted, at_hand) for path in labels.file])
        conditions = parse_conditions(labels.where, self._files)
        selected = [select_rows(found, conditions) for found in self._files]
        matched = match_tables(selected, at_hand, labels.patient_pattern, self._notes)
        self.tables = matched.tables
        self.patients = matched.patients
        self.listed = matched.listed

        at_hand -= self._excluded(at_hand)
        at_hand -= self._deselected(at_hand, conditions)
        if not at_hand:
            reasons = [f"{len(slides)} {why}" for why, slides in self._notes.left_out.items()]
            raise UsageError(f"Every slide is left out: {'; '.join(reasons)}. Loosen the selection.")
        self.slides = sorted(at_hand)
        self.tables = self.tables.only_slides(at_hand)
        self.held_out: dict[str, CohortReader] = {}
        if self.context.holdout:
            self._hold_out(parse_conditions(self.context.holdout, self._files, "--holdout"))

    def check_flags(self, given: LabelSettings) -> None:
        """Refuse a column of ids that no table has, and a value to ignore or recode that no outcome has."""
        for flag, names in {"--slide-column": given.slide_column, "--patient-column": given.patient_column}.items():
            for name in names:
                self.tables.column(name, flag)
        new_names = {value_key(new) for _, new in self.labels.renamings}
        self._check_values("ignore", [value for value in given.ignore if value_key(value) not in new_names])
        self._check_values("recode", [old for old, _ in given.renamings])

    def training_cohort(self, task: Task, labels: LabelSettings | None = None) -> Cohort:
        """Return the labelled bags. `labels` are a screen's settings for one of its targets."""
        labels = labels or self.labels
        notes = self.new_notes()
        outcome = task.outcome.read_outcome(self.tables, labels, notes)
        labelled = self.labelled_slides(outcome, notes)
        if not labelled:
            columns = " and ".join(values.column.place() for values in outcome.values())
            raise UsageError(
                f"{columns}: none of the {len(self.slides)} slides has a value that can be used. Check that these are "
                "the right columns. In a workbook, formulas must have been calculated and saved."
            )
        self.patients.check(labelled, notes)
        level = self.level(labels.level, task.outcome.level, labelled)
        samples = self.samples(task, outcome, labelled, labelled, level, notes)
        samples, covariates = learn_covariates(self.tables, labels.covariates, samples)
        samples = self.tied(samples, notes)

        unlabelled = set(self.slides) - set(labelled) - notes.slides_left_out()
        classes = sorted({sample.label for sample in samples if sample.label is not None})
        return replace(
            self.cohort(task.name, level, samples, outcome, labelled, notes),
            classes=tuple(task.outcome.in_order(classes, labels)),
            without_label=tuple(sorted(unlabelled)),
            task_declared=labels.task is not None,
            covariates=covariates,
        )

    def tied(self, samples: Sequence[Sample], notes: Notes) -> list[Sample]:
        """Return the samples, with those tied together whose patients may be one person."""
        return self.patients.tie(samples, self._sections, notes)

    def new_notes(self) -> Notes:
        """Return what has been noted so far, for one cohort to add to."""
        return copy.deepcopy(self._notes)

    def labelled_slides(self, outcome: Mapping[str, SlideValues], notes: Notes) -> list[str]:
        """Return the slides that have the whole outcome. Normal tissue does not take its patient's label."""
        if not outcome:
            return []
        labelled = [slide for slide in self.slides if all(slide in values.values for values in outcome.values())]
        normal = {
            slide
            for slide in filter(is_normal_tissue, labelled)
            if not any(values.column.is_about_slide_itself(slide) for values in outcome.values())
        }
        notes.leave_out(normal, "as normal tissue, which the table does not label itself")
        return [slide for slide in labelled if slide not in normal]

    def level(self, asked: Level | None, usual: Level, slides: Sequence[str]) -> Level:
        """Decide what makes a bag. With no patient known, a patient's bag would only be a slide's, renamed."""
        if any(slide in self.patients.of_slide for slide in slides):
            return asked or usual
        if asked == "patient":
            raise UsageError(
                "--level patient joins a patient's slides, but no patients are known. "
                "Name them in a table with --patient-column, or with --patient-pattern."
            )
        return "slide"

    def samples(
        self,
        task: Task | None,
        outcome: Mapping[str, SlideValues],
        slides: Sequence[str],
        labelled: Collection[str],
        level: Level,
        notes: Notes,
    ) -> list[Sample]:
        """Put the slides in bags, and give each its site and subgroup. Those of `labelled` slides get their outcome."""
        slides_of = defaultdict(list)
        for slide in slides:
            slides_of[self.patients.of_slide.get(slide, slide)].append(slide)
        labelled = set(labelled)
        fields = {
            name: SlideValues(values.column, {slide: values.values[slide] for slide in labelled})
            for name, values in outcome.items()
        }
        remedy = task.outcome.one_outcome_a_patient if task else None
        if level == "patient":
            remedy = remedy or "A patient's bag needs one label: correct them, or use --level slide."
        for values in fields.values() if remedy else ():
            values.by_patient(slides_of, remedy or "")

        if self.labels.site_column:
            fields["site"] = self._groups(self.labels.site_column, "site", slides, labelled)
            fields["site"].by_patient(slides_of, "--site-column needs one site for each patient.")
        if self.context.fold_column:
            fields["fold"] = self._groups(self.context.fold_column, "fold", slides, labelled)
            if level == "patient":
                fields["fold"].by_patient(slides_of, "Put all of a patient's slides in one fold.")

        samples = []
        for patient, own in slides_of.items():
            bags = {patient: own} if level == "patient" else {slide: [slide] for slide in own}
            for name, bag in bags.items():
                known: dict[str, Any] = {key: values.values.get(bag[0]) for key, values in fields.items()}
                samples.append(Sample(name, tuple(bag), patient, **known))
        if warning := frozen_warning(slides):
            notes.warnings.append(warning)
        return self._with_subgroups(sorted(samples, key=lambda sample: sample.id))

    def cohort(
        self,
        task: str,
        level: Level,
        samples: Sequence[Sample],
        outcome: Mapping[str, SlideValues],
        labelled: Sequence[str],
        notes: Notes,
    ) -> Cohort:
        """Return the samples with the account of how they were found."""
        judged = labelled or [slide for sample in samples for slide in sample.slides]
        first = next(iter(outcome.values()), None)
        scored = set(labelled)
        left_out = {
            why: tuple(slide for slide in slides if slide not in scored) for why, slides in notes.left_out.items()
        }
        return Cohort(
            task=task,
            level=level,
            samples=tuple(samples),
            patients_known=all(slide in self.patients.of_slide for slide in judged),
            without_features=tuple(sorted(first.column.absent_ids())) if first else (),
            left_out={why: slides for why, slides in left_out.items() if slides},
            warnings=tuple(notes.warnings),
            patient_columns=self.patients.columns,
        )

    @cached_property
    def _sections(self) -> Mapping[str, str]:
        """The section that each duplicate shows. Only the slides in the tables are looked at, held-out ones too."""
        find = self.context.find_duplicates
        return find([slide for slide in self.slides if self.tables.lists(slide)]) if find else {}

    def _hold_out(self, conditions: Sequence[Condition]) -> None:
        self.patients.refuse_evident([slide for slide in self.slides if self.tables.lists(slide)])
        everyone = Selection(set(self.slides), self.tables)
        patient_of = self.patients.joined_by_duplicates(self._sections)
        training, held_out = hold_out(conditions, everyone, patient_of, self._notes)
        self.held_out = {name: self._reader_of(cohort) for name, cohort in held_out.items()}
        self.slides = sorted(training.slides)
        self.tables = training.tables
        del self._sections  # They are found again among the training slides alone.

    def _reader_of(self, cohort: Selection) -> "CohortReader":
        """Return a reader of one held-out cohort, whose slides are in no fold."""
        reader = copy.copy(self)
        reader.slides = sorted(cohort.slides)
        reader.tables = cohort.tables
        reader.context = replace(self.context, fold_column=None)
        reader._notes = Notes()
        return reader

    def _check_values(self, flag: str, values: Sequence[str]) -> None:
        if not values:
            return
        labels = self.labels
        outcomes = [name for name in (labels.target, *labels.screen, labels.event, labels.censored) if name]
        if not outcomes:
            raise UsageError(f"--{flag} is about the outcome's values. Name the outcome, or leave it out.")
        for name in outcomes:
            self.tables.column(name, f"--{flag}")
        cells = {cell for name in outcomes for found in self._files for cell in _cells(found, name)}
        absent = set(map(value_key, values)) - set(map(value_key, cells))
        if absent and flag in self.context.standing:
            absent -= set(map(value_key, {cell for found in self._files for row in found.table.rows for cell in row}))
        for value in values:
            if value_key(value) in absent:
                present = listing(sorted(cells - {""}), 20)
                raise UsageError(f"--{flag} {value}: the outcome has no such value. It holds {present}.")

    def _excluded(self, slides: set[str]) -> set[str]:
        reviewed = slides.intersection(self.context.reviewed_out)
        self._notes.leave_out(reviewed, "by the review")
        path = self.labels.exclude_slides
        if not path:
            return reviewed
        excluded, strangers = read_exclusions(path, slides)
        # A patient's id stands for all of their slides.
        patients = match_patients(strangers, self.patients.of_slide.values(), str(path))
        excluded |= {slide for slide, patient in self.patients.of_slide.items() if patient in patients.values()}
        without_features = [name for matched in self.tables.tables for name in matched.absent.values()]
        unknown = sorted(set(strangers) - patients.keys() - match_slides(strangers, without_features, str(path)).keys())
        if unknown == strangers and unknown and not excluded and "exclude_slides" not in self.context.standing:
            raise UsageError(
                f"--exclude-slides {path} matches no slide. It lists {listing(unknown, 3)}; the slides are "
                f"{listing(sorted(slides), 3)}. Correct the ids, or leave the flag out."
            )
        if unknown:
            self._notes.warnings.append(f"{path} excludes slides that are not among these: {listing(unknown)}")
        self._notes.leave_out(excluded - reviewed, "by --exclude-slides")
        return excluded | reviewed

    def _deselected(self, slides: set[str], conditions: Sequence[Condition]) -> set[str]:
        """Return the slides that have no selected row in the tables which hold a condition's column."""
        deselected: set[str] = set()
        for condition in conditions:
            deselected |= slides - self.tables.column(condition.column, "--where").rows_of.keys()
        self._notes.leave_out(deselected, f"by --where {', '.join(self.labels.where)}")
        return deselected

    def _groups(self, name: str, what: str, slides: Sequence[str], labelled: Collection[str]) -> SlideValues:
        """Read the sites or the folds, which every labelled slide must have."""
        column = self.tables.column(name, f"--{what}-column")
        groups = column.by_slide(read_groups(column), slides)
        if blank := [slide for slide in labelled if slide not in groups.values]:
            raise UsageError(
                f"{column.place_of_slides(blank)}: no value for {listing(sorted(blank), 3)}. "
                f"Give every labelled slide a {what}, or leave out --{what}-column."
            )
        return groups

    def _with_subgroups(self, samples: list[Sample]) -> list[Sample]:
        if not self.context.subgroups:
            return samples
        column = self.tables.column(self.context.subgroups, "--subgroups")
        groups = values_by_bag(column, read_groups(column), samples)
        return [replace(sample, group=group) for sample, group in zip(samples, groups, strict=True)]


def describe_cohort(task: Task, cohort: Cohort) -> str:
    """Say in one line what was read, so that a wrong column or a reversed event flag shows."""
    size = f"{len(cohort.slides)} slides"
    if cohort.patients_known:
        size += f" of {len({sample.patient for sample in cohort.samples})} patients"
    labelled = tuple(filter(task.outcome.is_labelled, cohort.samples))
    counts = [task.outcome.describe_outcomes(replace(cohort, samples=labelled))] if labelled else []
    if len(labelled) < len(cohort.samples):
        counts.append(f"{len(cohort.samples) - len(labelled)} unlabelled")
    return f"{size}: {', '.join(counts)}"


def _columns_in_use(labels: LabelSettings, context: Context) -> list[str]:
    """Return the columns that the call names, apart from those of ids."""
    names = [
        labels.target,
        *labels.screen,
        *(labels.time or "").split(","),
        labels.event,
        labels.censored,
        labels.site_column,
        context.fold_column,
        context.subgroups,
        *(name.removesuffix(AS_CATEGORY) for name in labels.covariates),
        *condition_columns([*labels.where, *context.holdout]),
    ]
    return [name for name in names if name]


def _cells(found: LabelTable, name: str) -> list[str]:
    return found.table.column(name) if found.table.has(name) else []
