"""Carrying out a plan. It is stored first and removed last, and until then every other command refuses the folder."""

from pathlib import Path

from wsi_pipeline.features.masking.review import Review
from wsi_pipeline.features.set_record import (
    LATEST_JOB_FILE,
    SET_FILE,
    LatestJob,
    SetRecord,
    all_set_records,
    changing_set,
    read_latest_job,
)
from wsi_pipeline.features.sources import PATHS_FILE, SlidePaths, slide_paths
from wsi_pipeline.models.forgetting.plan import Plan, without_subjects
from wsi_pipeline.models.run_records import RunRecord
from wsi_pipeline.runner.files import read_record, remove, write_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.forgotten import add_forgotten
from wsi_pipeline.runner.stored import Damaged


def unfinished_plan(folder: OutputFolder) -> Plan | None:
    """Return the plan of a `forget` that was stopped."""
    plan = read_record(folder.forgetting, Plan)
    if not plan and folder.forgetting.exists():
        raise Damaged(f"{folder.forgetting} is damaged. Delete it, and repeat the `forget` that was stopped.")
    return plan


def erase(folder: OutputFolder, plan: Plan) -> None:
    """Do all of the plan. Any part of it can be done twice. The caller holds the lock of the notes."""
    write_record(folder.forgetting, plan)
    add_forgotten(folder, plan.subjects.slides, plan.subjects.patients)
    for name in plan.removed:
        remove(folder.root / name)
    _rewrite_notes(folder, plan)
    for path in (folder.root / name for name in plan.rewritten if name.startswith("runs/")):
        if record := read_record(path, RunRecord):
            write_record(path, without_subjects(record, plan.subjects))
    folder.forgetting.unlink()


def _rewrite_notes(folder: OutputFolder, plan: Plan) -> None:
    slides = set(plan.subjects.slides)
    for name in all_set_records(folder):
        with changing_set(folder, name) as record:
            record.slides = {slide: member for slide, member in record.slides.items() if slide not in slides}
            record.latest = [slide for slide in record.latest if slide not in slides]
            for rule in record.rules:
                if rule.classifier and rule.classifier.key in plan.classifiers:
                    rule.classifier = None
    if latest := read_latest_job(folder):
        latest.slides = {slide: member for slide, member in latest.slides.items() if slide not in slides}
        write_record(folder.root / LATEST_JOB_FILE, latest)
    if (folder.root / PATHS_FILE).exists():
        paths = {key: path for key, path in slide_paths(folder).items() if key not in plan.fingerprints}
        kept = {key: path for key, path in paths.items() if not plan.subjects.are_named_in(Path(path).name)}
        write_record(folder.root / PATHS_FILE, SlidePaths(paths=kept))
    review = Review(folder)
    for slide in slides & review.excluded().keys():
        review.take_back(slide)
    for slide, note in review.excluded().items():
        if plan.subjects.are_named_in(note):
            review.exclude(slide, plan.subjects.redacted(note))
    # One that is damaged could not be rewritten, and is of no use as it is.
    for path in (folder.root / name for name in plan.rewritten if name.endswith((SET_FILE, LATEST_JOB_FILE))):
        if path.exists() and not read_record(path, SetRecord if path.name == SET_FILE else LatestJob):
            path.unlink()
