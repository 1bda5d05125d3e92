"""The runner by itself: what a commit keeps, and what a job says about its progress."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from wsi_pipeline.runner.console import ProgressDisplay
from wsi_pipeline.runner.files import write_atomic, write_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job import job_states, open_job
from wsi_pipeline.runner.records import Sealed
from wsi_pipeline.runner.step import Step, ensure, find, withdraw
from wsi_pipeline.runner.stored import Place
from wsi_pipeline.settings.sections import Settings

RUN = Path("out/runs/x")
FIGURE = RUN / "figures/roc.svg"


class Keyed(Sealed):
    key: str


@dataclass(frozen=True)
class Drawing(Step):
    key: str
    alone: bool = False
    kind = Keyed
    in_runs = True
    subject = ("drawing",)

    @property
    def place(self):
        return Place(RUN, "record.json", alone=self.alone)

    def accepts(self, record):
        return record.key == self.key

    def aside(self, other):
        return RUN.with_name("x-earlier")

    def fill(self, partial):
        write_atomic(partial / "figures/roc.svg", self.key)
        return Keyed(key=self.key)


@pytest.fixture
def folder(here):
    folder = OutputFolder(Path("out"))
    folder.prepare()
    return folder


def edits():
    return {path.name: path.read_text() for path in RUN.glob("edited/figures/*")}


@pytest.mark.parametrize("then", ["the same", "another", "withdrawn first", "no record"])
def test_an_edited_file_is_kept_whenever_it_is_replaced(folder, capsys, then):
    for edit in ("first edit", "second edit"):
        ensure(Drawing(folder, "ours"))
        FIGURE.write_text(edit)
        step = Drawing(folder, "new" if then == "another" else "ours")
        if then == "withdrawn first":
            withdraw(step, its_own_too=True)
        if then == "no record":
            (RUN / "record.json").unlink()
        ensure(step)
        assert FIGURE.read_text() == step.key
    assert edits() == {"roc.svg": "first edit", "roc-2.svg": "second edit"}
    assert "edited/figures/roc-2.svg" in capsys.readouterr().err


def test_our_own_files_are_replaced_without_a_copy(folder):
    ensure(Drawing(folder, "old"))
    ensure(Drawing(folder, "new"))
    (RUN / "record.json").unlink()  # as a kill between the files and their record leaves it
    ensure(Drawing(folder, "new"))
    assert edits() == {}


def test_a_folder_that_holds_no_run_is_used_and_keeps_its_log(folder):
    write_atomic(RUN / "job.log", "started")
    step = Drawing(folder, "ours", alone=True)
    ensure(step)
    assert find(step) and os.listdir("out/runs") == ["x"] and (RUN / "job.log").read_text() == "started"


def test_a_run_that_has_lost_its_record_is_still_kept(folder):
    ensure(Drawing(folder, "old", alone=True))
    (RUN / "record.json").unlink()
    ensure(Drawing(folder, "new", alone=True))
    assert Path("out/runs/x-earlier/figures/roc.svg").read_text() == "old" and FIGURE.read_text() == "new"


def test_a_job_tells_its_own_progress_and_how_it_ended(folder):
    settings = Settings(out=folder.root)
    with open_job(settings, "run") as first, ProgressDisplay("Slides", 2, cached=3) as display:
        display.finish("a", "done")
        display.finish("b", "unreadable", failed=True)
        (seen,) = job_states(folder)
        assert seen.state == "running" and dict(seen.record.progress["Slides"]) == {"total": 5, "done": 5, "failed": 1}
    with pytest.raises(KeyboardInterrupt), open_job(settings, "train"):
        raise KeyboardInterrupt
    write_record(folder.jobs / "2000-killed.json", first.record.model_copy(update={"outcome": None}))
    assert [job.state for job in job_states(folder)] == ["stopped", "finished", "killed"]
