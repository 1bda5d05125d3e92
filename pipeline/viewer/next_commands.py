"""The commands that apply a review: the user's own earlier ones, with its files added."""

import shlex
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.runner.console import shown
from wsi_pipeline.runner.files import read_record
from wsi_pipeline.runner.job_records import JobRecord
from wsi_pipeline.runner.records import Json
from wsi_pipeline.viewer.results import Selection
from wsi_pipeline.viewer.review import Review

PROGRAMS = ("wsi-pipeline", "__main__.py")
LABEL_FLAGS = ("target", "task", "time", "event", "censored", "slide_column", "patient_column", "site_column", "level")
OUTLINE_ONLY = " Add any other settings that you used."


@dataclass(frozen=True)
class Command:
    """Where the job was not `typed`, but called from Python or by `demo`, there is only an outline of it."""

    words: list[str]
    typed: bool = True

    def having(self, flag: str, value: str | None) -> Self:
        """Give a flag this value in place of any that it had. None drops it."""
        dropped = {at + step for at, word in enumerate(self.words) if word == flag for step in (0, 1)}
        kept = [word for at, word in enumerate(self.words) if at not in dropped and not word.startswith(f"{flag}=")]
        return replace(self, words=[*kept, flag, value] if value else kept)

    def to(self, purpose: str) -> Json:
        line = shlex.join(["wsi-pipeline", *self.words])
        return {"purpose": purpose + OUTLINE_ONLY * (not self.typed), "command": line}


def review_commands(review: Review, selection: Selection) -> list[Json]:
    """Return each command with a sentence on what it does. Regions come first, since they change the features."""
    jobs = [job for path in sorted(review.folder.jobs.glob("2*.json")) if (job := read_record(path, JobRecord))]
    run, table = selection.run, shown(review.table) if review.excluded() else None
    own = _behind(run, jobs) if run else jobs
    predicting = bool(run and run.record.kind == "predict")
    verbs = ["predict"] if predicting else ["train", "run", "compare"]
    modelling = _typed([job for job in own if job.settings["labels"]["file"]], verbs) or _outline(selection)
    modelling, again = modelling.having("--exclude-slides", table), "score again" if predicting else "train again"
    if not review.with_regions():
        return [modelling.to(f"Leave out the excluded slides, and {again}.")] if table else []

    purpose = "Leave out the drawn regions. No tile is encoded twice."
    earlier = next((path for job in reversed(jobs) if (path := job.settings["segment"]["exclude"])), None)
    if earlier and Path(earlier).absolute() != review.regions_folder:
        purpose += f" This replaces the regions in {earlier}, so first add those to the review's."
    regions = shown(review.regions_folder)
    if modelling.typed and modelling.words[0] in ("run", "predict"):
        return [modelling.having("--exclude", regions).to(purpose)]
    if not (reading := _typed(jobs, ["predict"] if predicting else ["run", "extract", "tile", "segment"])):
        outline = _outline(selection, with_slides=True)
        return [outline.having("--exclude", regions).having("--exclude-slides", table).to(purpose)]
    # The regions give another feature set, and a --features that named the old one would undo them.
    then = modelling.having("--features", None).to(f"Then {again}. If it asks, give the new set as --features.")
    return [reading.having("--exclude", regions).to(purpose), *[then] * bool(table or (run and not predicting))]


def _behind(run: ScoredRun, jobs: list[JobRecord]) -> list[JobRecord]:
    """Return the jobs that could have made a run. One that gave no name had the default."""
    jobs = [job for job in jobs if job.job not in ("explain", "report")]
    name = run.name if any(job.settings.get("name") == run.name for job in jobs) else None
    named = [job for job in jobs if job.settings.get("name") == name]
    if run.record.kind == "predict":
        return [job for job in named if job.job == "predict"]
    same = (("labels", "file"), ("labels", "target"), ("labels", "time"), ("network", "aggregator"))
    return [job for job in named if all(job.settings[a].get(b) == run.record.settings[a].get(b) for a, b in same)]


def _typed(jobs: list[JobRecord], verbs: Collection[str]) -> Command | None:
    """Return the latest of these commands that was typed and ran to its end."""
    for job in reversed(jobs):
        program, *words = job.command or [""]
        if Path(program).name in PROGRAMS and words and words[0] in verbs and job.outcome == "finished":
            return Command(words)
    return None


def _outline(selection: Selection, with_slides: bool = False) -> Command:
    run, folders = selection.run, {path.rpartition("/")[0] for path in selection.roster.paths.values()}
    slides = folders.pop() if len(folders) == 1 else "SLIDES"
    given: Json = {"out": shown(selection.folder.root), "labels": "FILE", "target": "COLUMN"}
    if run and run.record.kind == "predict":
        verb, given = (
            ["predict", slides],
            given | {"target": None, "model": shown(run.path / "model"), "name": run.name},
        )
    else:
        verb = ["run", slides] if with_slides else ["train"]
    if run and run.record.kind == "train":
        labels, split, network = (run.record.settings[section] for section in ("labels", "split", "network"))
        given |= {"labels": labels["file"], **{name: labels[name] for name in LABEL_FLAGS}}
        given |= {"fold_column": split["fold_column"], "splits": split["file"], "aggregator": network["aggregator"]}
        given |= {} if with_slides else {"features": run.record.features.name}
    flags = [word for name, value in given.items() if value for word in (f"--{name.replace('_', '-')}", str(value))]
    return Command([*verb, *flags], typed=False)
