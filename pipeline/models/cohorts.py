"""What a call's settings tell the reader of label tables."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.masking.review import review_exclusions
from wsi_pipeline.features.summaries import find_duplicates
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.forgotten import read_forgotten
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.cohort.new_slides import held_out_cohort
from wsi_pipeline.stages.cohort.patients import merge_groups
from wsi_pipeline.stages.cohort.reader import CohortReader, Context
from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.cohort.settings import LabelSettings, SplitSettings
from wsi_pipeline.stages.cohort.spelling import value_key
from wsi_pipeline.stages.cohort.splits.own_file import SPLITS_FILE
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables.cells import header_key
from wsi_pipeline.stages.common.user_code import folder_safe
from wsi_pipeline.stages.tasks.catalogue import in_a_screen, task_for


def reading_context(settings: Settings) -> Context:
    """Return what the reader needs beside the label settings, for new slides."""
    standing = [name for name in LabelSettings.model_fields if f"labels.{name}" not in settings.set_by_call]
    reviewed_out = review_exclusions(OutputFolder(settings.out)) if settings.segment.review else []
    return Context(subgroups=settings.evidence.subgroups, reviewed_out=reviewed_out, standing=standing)


def training_reader(settings: Settings, slides: Collection[str], sets: Sequence[FeatureSet] = ()) -> CohortReader:
    """Read the label tables for one training or for a whole screen. Duplicates are found in the feature `sets`."""
    labels = settings.labels
    if not labels.file:
        raise UsageError("Training needs a label table. Give --labels FILE with --target, or with --time and --event.")
    task_for(labels.for_target(labels.screen[0]) if labels.screen else labels)
    split = settings.split
    duplicates = partial(_duplicates_in_any, sets) if sets else None
    context = replace(
        reading_context(settings), find_duplicates=duplicates, fold_column=split.fold_column, holdout=split.holdout
    )
    reader = CohortReader(labels, slides, context)
    for target in labels.screen:  # A column that is not there is a slip, and stops the whole screen.
        reader.tables.column(target, "--target")
    if len({folder_safe(target).casefold() for target in labels.screen}) < len(labels.screen):
        raise UsageError("Two --target columns differ only in letter case or punctuation. Rename one of them.")
    reader.check_flags(labels)
    if labels.screen:
        _check_positives(reader, settings)
    return reader


def _duplicates_in_any(sets: Sequence[FeatureSet], slides: Collection[str]) -> dict[str, str]:
    """Feature sets that are compared share their folds, so a duplicate in one counts in all."""
    return merge_groups([pair for features in sets for pair in find_duplicates(features, slides).items()])


def training_cohort(reader: CohortReader, settings: Settings) -> Cohort:
    """Return the labelled bags with any held-out cohorts, and refuse evidence that they cannot give."""
    task = task_for(settings.labels)
    folder = OutputFolder(settings.out)
    cohort = without_forgotten(reader.training_cohort(task, settings.labels), folder)
    task.scoring.check_evidence(settings.evidence, cohort)
    held_out = {}
    for name, own in reader.held_out.items():
        try:
            held_out[name] = without_forgotten(held_out_cohort(own, task, settings.labels, cohort), folder)
        except UsageError as error:
            raise UsageError(f"Held-out {name}: {error}") from error
    return replace(cohort, held_out=held_out)


def target_settings(
    reader: CohortReader, settings: Settings, target: str, also_ignored: Sequence[str] = ()
) -> Settings:
    """Return the settings of one target of a screen. It has no operating point if no --positive is meant for it."""
    labels = in_a_screen(settings.labels, settings.labels.for_target(target, also_ignored), reader.tables)
    evidence = settings.evidence
    named, plain = _positives(settings)
    if named or plain:
        positive = named.get(header_key(target))
        if not positive:
            classes = set(map(value_key, reader.training_cohort(task_for(labels), labels).classes))
            fitting = [name for name in plain if value_key(name) in classes]
            if len(fitting) > 1:
                raise UsageError(
                    f"--positive names its classes {listing(fitting)}. Choose with --positive {target}=CLASS."
                )
            positive = next(iter(fitting), None)
        no_level = {} if positive else {"sensitivity": None, "specificity": None}
        evidence = evidence.model_copy(update={"positive": positive, "positives": (), **no_level})
    return settings.model_copy(update={"labels": labels, "evidence": evidence})


def _positives(settings: Settings) -> tuple[dict[str, str], list[str]]:
    """Return the classes that a screen's --positive gives to one target, by the target's key, and the others."""
    targets = set(map(header_key, settings.labels.screen))
    named: dict[str, str] = {}
    plain = []
    for text in filter(None, (settings.evidence.positive, *settings.evidence.positives)):
        target, equals, name = text.partition("=")
        if not equals or header_key(target) not in targets:
            plain.append(text)
        elif named.setdefault(header_key(target), name.strip()) != name.strip():
            raise UsageError(f"--positive gives {target} two classes. Keep one.")
    return named, plain


def _check_positives(reader: CohortReader, settings: Settings) -> None:
    """Refuse a class to flag that none of a screen's targets has: that is a slip."""
    _, plain = _positives(settings)
    labels = settings.labels
    cells = {cell for target in labels.screen for cell in reader.tables.column(target, "--target").cells}
    known = set(map(value_key, cells.union(new for _, new in labels.renamings)))
    if unknown := [name for name in plain if value_key(name) not in known]:
        raise UsageError(f"--positive {unknown[0]}: none of the targets has that class. Give CLASS or TARGET=CLASS.")


def without_forgotten(cohort: Cohort, folder: OutputFolder) -> Cohort:
    """Keep the rows that the tables still have for forgotten slides out of the run, and refuse new slides of theirs."""
    forgotten = read_forgotten(folder)
    returned = [sample for sample in cohort.samples if forgotten.has_patient(sample.patient)]
    if new_slides := [slide for sample in returned for slide in sample.slides if not forgotten.has_slide(slide)]:
        raise UsageError(
            f"These slides are of patients who were forgotten: {listing(new_slides)}. "
            "Repeat `forget` for them, with --labels."
        )
    return replace(cohort, without_features=tuple(name for name in cohort.without_features if not forgotten.has(name)))


def split_settings(settings: Settings) -> SplitSettings:
    """Return the settings of the folds, with a run's name after --splits replaced by that run's splits.csv."""
    given = settings.split.file
    if not given or given.exists() or len(given.parts) != 1:
        return settings.split
    run = OutputFolder(settings.out).runs / given
    if (run / SPLITS_FILE).exists():
        return settings.split.model_copy(update={"file": run / SPLITS_FILE})
    if (run / "run.json").exists():
        raise UsageError(
            f"--splits {given}: that run has no {SPLITS_FILE}. Name a run of one model, not a comparison. "
            "A run of an earlier release gets the file when its training command is repeated."
        )
    return settings.split
