"""Bringing a list of slides up to a stage: what is cached is skipped, and a failure stays its slide's own."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from wsi_pipeline.console import ProgressDisplay, duration, say, warn
from wsi_pipeline.engines.engine import Engines
from wsi_pipeline.engines.worker import Crash
from wsi_pipeline.files import Record, write_record
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.settings import Settings
from wsi_pipeline.slidework.identity import KnownSlide
from wsi_pipeline.slidework.plan import Plan, Stage, find_weights, make_plan
from wsi_pipeline.slidework.state import FINISHED, SlideState, StoredSlide
from wsi_pipeline.slidework.task import SlideOutcome, SlideTask
from wsi_pipeline.stages.errors import PipelineError, listing
from wsi_pipeline.stages.extract.weights import Weights, WeightsNotHere

CRASHES_IN_A_ROW = 3
BUSY_ENOUGH = 0.85


@dataclass
class SlideRunner:
    folder: OutputFolder
    plan: Plan
    settings: Settings
    weights: list[Weights]
    states: dict[str, SlideState] = field(default_factory=dict)
    computed: set[str] = field(default_factory=set)
    spent: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, folder: OutputFolder, settings: Settings, until: Stage, download: bool = True) -> "SlideRunner":
        """Plan a job. One that stops before features needs no weights, but `status` uses them where they are."""
        try:
            weights = find_weights(settings.extract, download and until == "extract")
        except WeightsNotHere:
            if until == "extract":
                raise
            weights = []
        return cls(folder, make_plan(settings, until, weights), settings, weights)

    def survey(self, slides: list[KnownSlide]) -> list[KnownSlide]:
        """Note each slide's state, and return those with work left, largest first."""
        for slide in slides:
            failed = slide.problem and SlideState(slide.id, "failed", message=slide.problem)
            self.states[slide.id] = failed or self._stored(slide).state(self.plan.until)
        left = [slide for slide in slides if self.states[slide.id].status not in FINISHED]
        return sorted(left, key=lambda slide: -slide.size)

    def run(self, slides: list[KnownSlide], engines: Engines) -> None:
        left = self.survey(slides)
        self._forget_failures({slide.id for slide in slides})
        for slide in left:
            if slide.problem:
                self._record_failure(slide, SlideOutcome(failure=slide.problem))
        weights = tuple(self.weights) if self.plan.until == "extract" else ()
        tasks = [
            SlideTask(self.folder, self.plan, self.settings, weights, slide) for slide in left if not slide.problem
        ]
        if not tasks:
            return
        crashes = 0
        with ProgressDisplay("Slides", len(tasks)) as display:
            for task, outcome in engines.share(tasks, display.event):
                state = self._conclude(task.slide, outcome)
                display.finish(task.slide.id, _outcome_line(state, outcome), state.status == "failed")
                crashes = crashes + 1 if isinstance(outcome, Crash) else 0
                if crashes == CRASHES_IN_A_ROW:
                    raise PipelineError(
                        f"For {crashes} slides in a row, the worker {outcome.cause}. The fault is probably the node's: "
                        "try `wsi-pipeline doctor --full`. Finished work is kept."
                    )

    def summarise(self) -> Record:
        """Print the closing summary, and return it for the job's record."""
        states, by_warning = list(self.states.values()), defaultdict(list)
        for state in states:
            for warning in [state.message] * (state.status == "no_tissue") + state.warnings:
                by_warning[warning].append(state.id)
        for warning, names in by_warning.items():
            warn(f"{listing(names, 5)}: {warning}")
        failed = [state for state in states if state.status == "failed"]
        for state in failed:
            say(f"Failed: {state.id}: {state.message}", "red")
        counts = {
            "computed": len(self.computed),
            "cached": len(states) - len(self.computed) - len(failed),
            "failed": len(failed),
        }
        empty = sum(state.status == "no_tissue" for state in states)
        say(
            "Slides: "
            + ", ".join(f"{count} {what}" for what, count in counts.items())
            + f" ({empty} with no tissue)" * bool(empty)
            + "."
        )
        if self.spent["encoded"]:
            say(_bottleneck(self.spent, self.settings.extract.read))
        return counts | dict(self.spent)

    def _stored(self, slide: KnownSlide) -> StoredSlide:
        return StoredSlide(self.folder, self.plan, slide.id, slide.source)

    def _conclude(self, slide: KnownSlide, outcome: SlideOutcome | Crash) -> SlideState:
        if isinstance(outcome, Crash):
            outcome = SlideOutcome(failure=f"its worker {outcome.cause}. Run the command again.")
        state = self._stored(slide).state(self.plan.until)
        if state.status not in FINISHED:
            outcome.failure = outcome.failure or f"its results changed while they were being made: {state.message}"
            self._record_failure(slide, outcome)
            state = SlideState(slide.id, "failed", state.tiles, outcome.failure)
        elif outcome.computed:
            self.computed.add(slide.id)
        if outcome.spent:
            self.spent.update(outcome.spent)
            with self.folder.lock("jobs"):
                write_record(self.folder.jobs / "pace.json", dict(self.spent))
        self.states[slide.id] = state
        return state

    def _record_failure(self, slide: KnownSlide, outcome: SlideOutcome) -> None:
        record = {"source": slide.source, "message": outcome.failure, "traceback": outcome.traceback}
        with self.folder.lock("failures"):
            write_record(self.folder.failure(self.plan.key, slide.id), record)

    def _forget_failures(self, retried: set[str]) -> None:
        with self.folder.lock("failures"):
            for path in self.folder.failure(self.plan.key, "any").parent.glob("*"):
                if path.stem in retried or path.suffix == ".partial":
                    path.unlink()


def _outcome_line(state: SlideState, outcome: SlideOutcome | Crash) -> str:
    if state.status != "done":
        return f"failed: {state.message}" if state.status == "failed" else state.message
    if isinstance(outcome, SlideOutcome) and outcome.spent:
        return f"{state.tiles} tiles, {outcome.spent['encoded'] / outcome.spent['seconds']:.1f} tiles/s"
    return "done" if state.tiles is None else f"{state.tiles} tiles"


def _bottleneck(spent: Counter[str], read: str) -> str:
    share = spent["reading_seconds"] / (spent["reading_seconds"] + spent["encoding_seconds"])
    tiles, seconds = spent["encoded"], spent["seconds"]
    pace = f"Encoded {tiles} tiles in {duration(seconds)}, {tiles / seconds:.1f} tiles/s a worker."
    remedy = "more cores or --read fast" if read == "exact" else "more cores"
    if spent["accelerated"]:
        advice = "" if 1 - share >= BUSY_ENOUGH else f"; {remedy} would help"
        return f"{pace} The GPU was busy {1 - share:.0%} of the time{advice}."
    if share < 0.5:
        return f"{pace} Encoding held it back ({1 - share:.0%} of the time); a faster device would help."
    return f"{pace} Reading held it back ({share:.0%} of the time); {remedy} would help."
