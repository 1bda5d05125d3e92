"""What must go, or be rewritten, for an output folder to hold nothing of some slides."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from wsi_pipeline.features.focus import focus_place
from wsi_pipeline.features.masking.review import Review
from wsi_pipeline.features.places import earlier_folder
from wsi_pipeline.features.records import Features
from wsi_pipeline.features.set_record import LATEST_JOB_FILE, SET_FILE, all_set_records
from wsi_pipeline.features.sources import PATHS_FILE, RESULT_FOLDERS
from wsi_pipeline.features.summaries import summaries_folder
from wsi_pipeline.models.derived import RECORDS
from wsi_pipeline.models.forgetting.subjects import Subjects, samples_of
from wsi_pipeline.models.kept_models import KEPT_MODELS
from wsi_pipeline.models.model_folder import MODEL_FILE
from wsi_pipeline.models.model_records import ModelRecord
from wsi_pipeline.models.run_records import (
    ClassifiedRecord,
    QualityRecord,
    RunRecord,
    ScoredRecord,
    ScreenRecord,
    TrainingRecord,
)
from wsi_pipeline.models.runs import Run
from wsi_pipeline.runner.files import PARTIAL, read_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Json, Record, Sealed
from wsi_pipeline.runner.step import EDITED
from wsi_pipeline.upgrade import FORMAT

TEXT_FILES = (".csv", ".err", ".geojson", ".html", ".json", ".log", ".md", ".out", ".toml", ".tsv", ".txt")
ABOUT_OTHERS = ("flow", "warnings", "notes", "provenance")
"""The fields of run.json that can name a slide which the run did not use."""

Reasons = dict[Path, str]


class Plan(Record):
    """What `forget` does, by paths inside the output folder. It is stored until all of it is done.

    Attributes:
        fingerprints: Those of the subjects' slides.
        removed: The files and folders that go, each with the reason.
        classifiers: The keys of the tile classifiers that learnt from them.
        rewritten: The records and tables that lose the ids, and stay.
    """

    subjects: Subjects
    fingerprints: list[str]
    removed: dict[str, str]
    classifiers: list[str] = []
    rewritten: list[str]


def make_plan(folder: OutputFolder, subjects: Subjects, runs: list[Run]) -> Plan:
    sets = all_set_records(folder)
    members = [record.slides[slide] for record in sets.values() for slide in subjects.slides if slide in record.slides]
    going = _runs_that_go(runs, subjects)
    staying = [run for run in runs if run.path not in going]
    renamed = [run for run in staying if without_subjects(run.record, subjects) != run.record]

    removed = _files_of_slides(folder, subjects) | going | _with_the_runs(folder, runs, going, subjects)
    for run in staying:
        removed |= _pages_naming(run, subjects, is_rewritten=run in renamed)
    notes = [folder.root / LATEST_JOB_FILE, folder.root / PATHS_FILE, Review(folder).table]
    notes += folder.root.glob(f"features/*/{SET_FILE}")
    logs = [*folder.jobs.rglob("*"), *folder.root.glob("features/*/*.json*"), *folder.root.glob("workflow/**/*")]
    for path in logs:
        if path.is_file() and path not in notes and subjects.are_named_in_file(path):
            removed[path] = "a job's record that names them"
    for path in summaries_folder(folder).glob("*"):
        removed[path] = "sums up the features; it is made again when it is needed"
    for path in folder.root.glob("contact-sheet.html*"):
        removed[path] = "shows the slides; the next job writes it again"

    rewritten = [path for path in notes if path.exists() and subjects.are_named_in_file(path)]
    rewritten += [run.path / "run.json" for run in renamed]
    return Plan(
        subjects=subjects,
        fingerprints=sorted({member.fingerprint for member in members} - {""}),
        classifiers=sorted(_learnt_classifiers(runs, subjects)),
        removed={str(path.relative_to(folder.root)): why for path, why in sorted(removed.items())},
        rewritten=sorted(str(path.relative_to(folder.root)) for path in rewritten),
    )


def without_subjects(record: RunRecord, subjects: Subjects) -> RunRecord:
    """Return the record of a run that did not use them, without their ids."""
    data: Json = record.model_dump(mode="json", include={*ABOUT_OTHERS, "settings"})
    changed = {name: subjects.redacted(value) for name, value in data.items() if name in ABOUT_OTHERS}
    if changed["provenance"]:
        changed["provenance"] = data["provenance"] | {"command": changed["provenance"]["command"]}
    if labels := data.get("settings", {}).get("labels"):
        where = {"where": subjects.redacted(labels["where"])} if "where" in labels else {}
        changed["settings"] = data["settings"] | {"labels": labels | where}
    if all(data[name] == value for name, value in changed.items()):
        return record
    return type(record).model_validate(record.model_dump(mode="json") | changed)


def out_of_reach(folder: OutputFolder, plan: Plan, runs: list[Run]) -> list[str]:
    """Return a line for each thing that holds them, as far as can be seen from here, and that the plan leaves."""
    subjects = plan.subjects
    lines = []
    for link in sorted(folder.linked.glob("*/")):
        if any((link / f"{slide}.zarr").exists() for slide in subjects.slides):
            lines.append(f"{link.resolve()}: their features, in another folder; run `forget` there too")
    for record in all_set_records(folder).values():
        for slide, member in record.slides.items():
            if member.fingerprint in plan.fingerprints and slide not in subjects.slides:
                lines.append(f"{slide}: the same file under another id; name it too")

    ours = (*RESULT_FOLDERS, KEPT_MODELS, "review", "tensorboard", "workflow")
    others = [path for path in folder.root.glob("[!.]*") if path.name not in ours]
    files = [file for path in others for file in (path, *path.rglob("*"))]
    for run in runs:
        if str(run.path.relative_to(folder.root)) not in plan.removed:
            files += [file for file in run.path.glob("[!.]*") if file.name not in (*run.record.files, "run.json")]
    for file in sorted(files):
        is_planned = str(file.relative_to(folder.root)) in plan.removed
        is_text = file.is_file() and file.suffix in TEXT_FILES
        if not is_planned and (subjects.are_named_in_file(file) if is_text else subjects.are_named_in(file.name)):
            lines.append(f"{file}: a file of yours that names them")
    return list(dict.fromkeys(lines))


def _files_of_slides(folder: OutputFolder, subjects: Subjects) -> Reasons:
    found = {}
    for stage, why in (("tissue", "outlines or preview"), ("tiles", "tiles"), ("failures", "a failure")):
        for path in folder.root.glob(f"{stage}/**/*"):
            stem = Path(path.name.removesuffix(PARTIAL)).stem
            names = {stem, re.sub(r"-\d+$", "", stem)} if path.parent.name == EDITED else {stem}
            if not names.isdisjoint(subjects.slides) and path.is_file():
                found[path] = why
    for slide in subjects.slides:
        found[Review(folder).region_file(slide)] = "regions of the review"
        found[Review(folder).examples_file(slide)] = "examples for `select`"
        for path in folder.root.glob("features/*/"):
            stores = (path / f"{slide}.zarr", path / f"{slide}.zarr{PARTIAL}", earlier_folder(path, slide))
            found |= dict.fromkeys(stores, "features")
            found |= dict.fromkeys(map(focus_place(path, slide).file, (".json", ".npy")), "focus")
    return {path: why for path, why in found.items() if path.exists()}


def _runs_that_go(runs: list[Run], subjects: Subjects) -> Reasons:
    going = {}
    for run in runs:
        if _has_used(run.record, subjects):
            has_learnt = "model/model.json" in run.record.files and not _only_held_out(run.record, subjects)
            going[run.path] = "learnt from them" if has_learnt else "has their results"
        elif without_subjects(run.record, subjects) != run.record and _format_of(run) < FORMAT:
            going[run.path] = "names them, and is of an earlier release, whose runs cannot be rewritten"
    learnt = _trained_weights(runs, going, subjects)
    classifiers = _learnt_classifiers(runs, subjects)
    for run in runs:
        if _has_classifier(run.record.features, classifiers):
            going.setdefault(run.path, "chose its tiles by patterns or a selection that were learnt from them")
        if _weights(run.record) & learnt:
            going.setdefault(run.path, "has a model that learnt from them")
    while summaries := [run for run in runs if run.path not in going and _sums_up(run, runs, going)]:
        going |= dict.fromkeys((run.path for run in summaries), "sums up runs that go")
    return going


def _has_used(record: RunRecord, subjects: Subjects) -> bool:
    slides = {*record.stamps, *(slide for sample in samples_of(record) for slide in sample.slides)}
    if isinstance(record, QualityRecord):
        slides.update(slide.slide_id for slide in record.slides)
    failures = record.failures if isinstance(record, ScoredRecord) else []
    notes = [part.columns.get("failure") for part in record.parts] if isinstance(record, ScoredRecord) else []
    return not slides.isdisjoint(subjects.slides) or subjects.redacted([failures, notes]) != [failures, notes]


def _only_held_out(record: RunRecord, subjects: Subjects) -> bool:
    """Tell whether this is a training with held-out cohorts, whose networks never saw the subjects."""
    if not isinstance(record, TrainingRecord) or not record.held_out:
        return False
    return all(set(sample.slides).isdisjoint(subjects.slides) for sample in record.samples)


def _sums_up(summary: Run, runs: list[Run], going: Mapping[Path, str]) -> bool:
    record = summary.record
    if isinstance(record, ScreenRecord):
        return any(path.name == row.get("run") for row in record.table for path in going)
    return any(run.path in going and run.is_among(record.member_keys().items()) for run in runs)


def _with_the_runs(folder: OutputFolder, runs: list[Run], going: Reasons, subjects: Subjects) -> Reasons:
    """Return the copies of models, the curves and the unfinished work that go too."""
    unfinished = _files_named(folder.root, "checkpoints/*", f"runs/*{PARTIAL}", f".locks/*{PARTIAL}")
    found = dict.fromkeys(unfinished, "unfinished work, which does not say whom it used")
    for path in going:
        if (curves := folder.root / "tensorboard" / path.name).exists():
            found[curves] = "the curves of a run that goes"
    learnt = _trained_weights(runs, going, subjects)
    classifiers = _learnt_classifiers(runs, subjects)
    for path in folder.root.glob(f"{KEPT_MODELS}/*/{MODEL_FILE}"):
        model = read_record(path, ModelRecord)
        if model and (_weights(model) & learnt or _has_classifier(model.features, classifiers)):
            found[path.parent] = "a copy of a model that learnt from them"
    for path in set(folder.runs.glob("*/")) - {run.path for run in runs}:
        if any(_names_them(file, subjects) for file in _files_named(path, "run.json", "*.csv", "report.html")):
            found[path] = "the remains of a run that names them"
    return found


def _pages_naming(run: Run, subjects: Subjects, is_rewritten: bool) -> Reasons:
    """A report also says which slides the latest call left out, which its run may never have heard of."""
    report = run.path / RECORDS / "report.json"
    pages = [report, run.path / "report.html"] if is_rewritten or _names_them(report, subjects) else []
    pages += [page for page in run.path.glob(f"{EDITED}/*.html") if _names_them(page, subjects)]
    if is_rewritten:
        pages.append(run.path / RECORDS / "summary.json")
    cases = [page for page in run.path.glob("cases/*.html") if is_rewritten and _names_them(page, subjects)]
    found = {page: "names them; `report` writes it again" for page in pages if page.exists()}
    return found | dict.fromkeys(cases, "names them; `explain` writes it again")


def _files_named(root: Path, *patterns: str) -> Iterator[Path]:
    return (file for pattern in patterns for file in root.glob(pattern))


def _names_them(path: Path, subjects: Subjects) -> bool:
    return path.is_file() and subjects.are_named_in_file(path)


def _trained_weights(runs: list[Run], going: Reasons, subjects: Subjects) -> set[str]:
    trainings = [run.record for run in runs if run.path in going and isinstance(run.record, TrainingRecord)]
    return {checksum for record in trainings if not _only_held_out(record, subjects) for checksum in _weights(record)}


def _learnt_classifiers(runs: list[Run], subjects: Subjects) -> set[str]:
    records = [run.record for run in runs if isinstance(run.record, ClassifiedRecord)]
    return {record.classifier for record in records if not set(record.learnt_from).isdisjoint(subjects.slides)}


def _has_classifier(features: Features, keys: set[str]) -> bool:
    return any(rule.classifier and rule.classifier.key in keys for rule in features.rules)


def _weights(record: Sealed) -> set[str]:
    """Return the checksums of the networks among a result's files."""
    files = record.files.items()
    return {checksum for name, (_, checksum) in files if checksum and Path(name).match("fold-*.safetensors")}


def _format_of(run: Run) -> int:
    return json.loads((run.path / "run.json").read_bytes())["format"]
