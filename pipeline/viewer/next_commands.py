"""The commands that apply a review: the user's own earlier ones, with its files added."""

import shlex
from collections.abc import Collection
from pathlib import Path

from wsi_pipeline.inputs.runs import Run
from wsi_pipeline.records.base import Json
from wsi_pipeline.records.jobs import JobRecord
from wsi_pipeline.runner.console import shown
from wsi_pipeline.runner.files import read_record
from wsi_pipeline.viewer.review import Review

PROGRAMS = ("wsi-pipeline", "__main__.py")
LABEL_FLAGS = ("target", "task", "time", "event", "censored", "slide_column", "patient_column", "site_column", "level")


def review_commands(review: Review, run: Run | None) -> list[Json]:
    """Return each command with a sentence on what it does. Regions come first, since they change the features."""
    jobs = [job for path in sorted(review.folder.jobs.glob("2*.json")) if (job := read_record(path, JobRecord))]
    table = ["--exclude-slides", shown(review.table)] if review.excluded() else []
    out, commands = ["--out", shown(review.folder.root)], []
    predicting = bool(run and run.record.kind == "predict")
    own = [job for job in jobs if not run or _made(job, run)]
    if review.with_regions():
        verbs = ["predict"] if predicting else ["run", "extract", "tile", "segment"]
        job = _latest(own, verbs) or _latest(jobs, verbs)
        words = _with(job.command[1:] if job else ["run", "SLIDES", *out], "--exclude", shown(review.regions_folder))
        earlier = job and job.settings["segment"]["exclude"]
        purpose = "Drop the drawn regions. Only tiles that are new are encoded."
        if earlier and Path(earlier).absolute() != review.regions_folder:
            purpose += f" This replaces the regions in {earlier}, so add those to the review's folder first."
        trains = job and job in own and job.settings["labels"]["file"]
        commands.append({"purpose": purpose, "words": _with(words, *table) if table and trains else words})
        table = [] if trains else table
    if table:
        job = _latest(own, ["predict"] if predicting else ["train", "run", "compare"])
        words = job.command[1:] if job and job.settings["labels"]["file"] else ["train", *out, *_label_flags(run)]
        purpose = "Score again" if words[0] == "predict" else "Train again"
        commands.append({"purpose": f"{purpose} without the excluded slides.", "words": _with(words, *table)})
    return [{"purpose": each["purpose"], "command": shlex.join(["wsi-pipeline", *each["words"]])} for each in commands]


def _made(job: JobRecord, run: Run) -> bool:
    if (job.job == "predict") != (run.record.kind == "predict") or job.settings.get("name") not in (None, run.name):
        return False
    return job.job == "predict" or all(
        job.settings[section].get(name) == run.record.settings[section].get(name)
        for section, name in (("labels", "file"), ("labels", "target"), ("labels", "time"), ("network", "aggregator"))
    )


def _latest(jobs: list[JobRecord], verbs: Collection[str]) -> JobRecord | None:
    """A job that was started from Python has no command to repeat."""
    typed = (job for job in reversed(jobs) if len(job.command) > 1 and Path(job.command[0]).name in PROGRAMS)
    return next((job for job in typed if job.command[1] in verbs and job.outcome == "finished"), None)


def _label_flags(run: Run | None) -> list[str]:
    if not run or run.record.kind != "train":
        return ["--labels", "FILE", "--target", "COLUMN"]
    labels, split = run.record.settings["labels"], run.record.settings["split"]
    given = {"labels": labels["file"], **{name: labels[name] for name in LABEL_FLAGS}}
    given |= {"fold_column": split["fold_column"], "splits": split["file"], "features": run.record.features.name}
    given["aggregator"] = run.record.settings["network"]["aggregator"]
    return [word for name, value in given.items() if value for word in (f"--{name.replace('_', '-')}", str(value))]


def _with(words: list[str], flag: str, value: str) -> list[str]:
    """Give a flag this value, in place of any that it had."""
    dropped = {at + step for at, word in enumerate(words) if word == flag for step in (0, 1)}
    return [word for at, word in enumerate(words) if at not in dropped and not word.startswith(f"{flag}=")] + [
        flag,
        value,
    ]
