"""Bringing slides up to a stage: what is cached is skipped, and a failure stays its slide's own."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from wsi_pipeline.commands.result import Result
from wsi_pipeline.features.identity import KnownSlide, identify_all
from wsi_pipeline.features.ink_rule import with_ink_rule
from wsi_pipeline.features.plans import find_weights, make_plan
from wsi_pipeline.features.records import Tissue
from wsi_pipeline.features.roster import choose_edition, enrol, forerunner, read_roster
from wsi_pipeline.features.roster_records import Enrolment, Stage
from wsi_pipeline.features.sources import shard_of
from wsi_pipeline.features.steps.slide_state import FINISHED, SlideState, SlideSteps
from wsi_pipeline.features.steps.slide_task import SlideOutcome, SlideTask
from wsi_pipeline.reports.pages.contact_sheet import write_contact_sheet
from wsi_pipeline.runner.console import ProgressDisplay, duration, say, shown, warn
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job import Job
from wsi_pipeline.runner.job_records import Failure, Pace
from wsi_pipeline.runner.step import adopt
from wsi_pipeline.runner.workers.worker import Crash
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import PipelineError, UsageError, listing
from wsi_pipeline.stages.extract.encoders.weights import WeightsNotHere
from wsi_pipeline.stages.segment.region_files import misnamed_files, rival_files
from wsi_pipeline.stages.slides.find.finding import SlideFile

CRASHES_IN_A_ROW = 3
BUSY_ENOUGH = 0.85


class SlideWork:
    """One call's slides, their plan and their states. Nothing is written before `run`."""

    def __init__(
        self, slides: list[SlideFile], settings: Settings, until: Stage, download: bool = True, predicting: bool = False
    ) -> None:
        self.slides, self.folder = slides, OutputFolder(settings.out.absolute())
        try:
            self.weights = find_weights(settings.extract, download and until == "extract")
        except WeightsNotHere:  # A job that stops before features needs none, but `status` uses them where they are.
            self.weights = []
        self._roster, self.states = read_roster(self.folder), dict[str, SlideState]()
        self.settings = settings = with_ink_rule(self.folder, self._roster, settings, self.weights)
        plan = make_plan(settings, until, self.weights).model_copy(update={"for_prediction": predicting})
        self.plan = choose_edition(self.folder, self._roster, plan, slides, settings.segment)
        self.known = identify_all(slides, settings.segment, shard_of(slides, settings.jobs.shard))
        self._computed, self._spent = 0, Counter[str]()
        self._check_regions()

    def steps(self, slide: KnownSlide) -> SlideSteps:
        return SlideSteps(self.folder, self.plan, slide.id, slide.source)

    def survey(self) -> list[KnownSlide]:
        """Note each slide's state, and return those with work left, largest first."""
        for slide in self.known:
            failed = slide.problem and SlideState(slide.id, "failed", message=slide.problem)
            self.states[slide.id] = failed or self.steps(slide).state(self.plan.until)
        left = [slide for slide in self.known if self.states[slide.id].status not in FINISHED]
        return sorted(left, key=lambda slide: -slide.size)

    def done(self) -> list[str]:
        return [state.id for state in self.states.values() if state.status == "done"]

    def run(self, job: Job) -> Result:
        job.record.settings["segment"]["ink_rule"] = self.plan.ink_rule
        # Every shard enrols every slide, so that `status` shows the share of a job that never started.
        enrol(self.folder, self.plan, self.slides, self.known, self._carry_over())
        left = self.survey()
        with self.folder.lock("notes"):
            for path in self.folder.failures(self.plan.key).glob("*"):
                if path.stem in self.states or path.suffix != ".json":
                    path.unlink()
        for slide in left:
            if slide.problem:
                self._note_failure(job, slide, SlideOutcome(failure=slide.problem))
        self._compute(job, [slide for slide in left if not slide.problem])
        job.record.slides = self._summarise() | dict(self._spent)
        say(f"Check the outlines in {shown(write_contact_sheet(self.folder, self.plan, self.states))}")
        sets = self.plan.feature_sets if self.plan.until == "extract" else ()
        return Result(self.folder.root, list(self.states.values()), list(map(self.folder.feature_set, sets)))

    def _check_regions(self) -> None:
        """Refuse a slide with two region files, unless this folder has already used the first."""
        segment, enrolments = self.settings.segment, self._roster.enrolments
        for slide in self.known:
            if not slide.problem and (rivals := rival_files(slide.id, segment)):
                problem = f"{rivals[0].parent} has several files for {slide.id}: {listing([f.name for f in rivals])}."
                if not any(each.slides.get(slide.id, ("", ""))[1] == slide.source for each in enrolments):
                    raise UsageError(f"{problem} Keep one there.")
                warn(f"{problem} The first is used, as it was before.")
        if misnamed := misnamed_files([slide.id for slide in self.slides], segment):
            warn(f"These regions are not used, as a file must have its slide's very name: {listing(misnamed)}")

    def _carry_over(self) -> Enrolment | None:
        """Start a new edition with the rest of the cohort, so that a call on one slide does not leave it alone."""
        plan, given = self.plan, {slide.id for slide in self.slides}
        begun = any(each.plan.key == plan.key for each in self._roster.enrolments)
        if begun or plan.for_prediction or not (before := forerunner(self._roster, plan)):
            return None
        for slide, (_, source) in before.slides.items():
            if slide not in given:
                tissue = SlideSteps(self.folder, before.plan, slide, source).tissue.place.read_record(Tissue)
                own = plan.model_copy(update={"fallback_mpp": tissue.fallback_mpp}) if tissue else plan
                steps = SlideSteps(self.folder, own, slide, source)
                adopt(steps.tissue)
                adopt(steps.tiles)
                for store in steps.stores:
                    adopt(store)
        say(f"Regions or resolutions have changed. Results go to {plan.tissue_key}, beside {before.plan.tissue_key}.")
        return before

    def _compute(self, job: Job, slides: list[KnownSlide]) -> None:
        former_names, given = defaultdict(set), {slide.id for slide in self.slides}
        for enrolment in self._roster.enrolments:
            for name in enrolment.slides.keys() - given:
                former_names[enrolment.slides[name][0]].add(name)
        common = (self.settings, self.settings.jobs, tuple(self.weights) if self.plan.until == "extract" else ())
        tasks = [SlideTask(self.steps(s), s, (s.id, *sorted(former_names[s.fingerprint])), *common) for s in slides]
        crashes = 0
        with ProgressDisplay("Slides", len(tasks)) as display:
            for task, outcome in job.engines.share(tasks, display.event):
                display.finish(task.slide.id, *self._conclude(job, task.slide, outcome))
                crashes = crashes + 1 if isinstance(outcome, Crash) else 0
                if crashes == CRASHES_IN_A_ROW:
                    raise PipelineError(
                        f"For {crashes} slides in a row, the worker {outcome.cause}. The fault is probably the node's: "
                        "try `wsi-pipeline doctor --full`. Finished work is kept."
                    )

    def _conclude(self, job: Job, slide: KnownSlide, outcome: SlideOutcome | Crash) -> tuple[str, bool]:
        """Return a line on how it went, and whether it failed."""
        if isinstance(outcome, Crash):
            outcome = SlideOutcome(failure=f"its worker {outcome.cause}. Run the command again.")
        self.states[slide.id] = state = self.steps(slide).state(self.plan.until)
        if state.status not in FINISHED:
            outcome.failure = outcome.failure or f"its results changed while they were being made: {state.message}"
            self._note_failure(job, slide, outcome)
            self.states[slide.id] = SlideState(slide.id, "failed", state.tiles, outcome.failure)
            return f"failed: {outcome.failure}", True
        self._computed += outcome.computed
        if spent := outcome.spent:
            self._spent.update(spent)
            job.note(
                self.folder.jobs / "pace.json", Pace(encoded=self._spent["encoded"], seconds=self._spent["seconds"])
            )
            return f"{state.tiles} tiles, {spent['encoded'] / spent['seconds']:.1f} tiles/s", False
        return state.message or ("done" if state.tiles is None else f"{state.tiles} tiles"), False

    def _note_failure(self, job: Job, slide: KnownSlide, outcome: SlideOutcome) -> None:
        failure = Failure(source=slide.source, message=outcome.failure or "", traceback=outcome.traceback)
        job.note(self.folder.failures(self.plan.key) / f"{slide.id}.json", failure)

    def _summarise(self) -> dict[str, int | float]:
        states, by_warning = list(self.states.values()), defaultdict(list)
        for state in states:
            for warning in [state.message] * (state.status == "no_tissue") + state.warnings:
                by_warning[warning].append(state.id)
        for warning, names in by_warning.items():
            warn(f"{listing(names, 5)}: {warning}")
        failed = [state for state in states if state.status == "failed"]
        for state in failed:
            say(f"Failed: {state.id}: {state.message}", "red")
        cached, empty = len(states) - self._computed - len(failed), sum(s.status == "no_tissue" for s in states)
        without = f" ({empty} with no tissue)" * bool(empty)
        say(f"Slides: {self._computed} computed, {cached} cached, {len(failed)} failed{without}.")
        if self._spent["encoded"]:
            say(_bottleneck(self._spent, self.settings.extract.read))
        return {"computed": self._computed, "cached": cached, "failed": len(failed)}


@contextmanager
def after_slides(states: Sequence[SlideState]) -> Iterator[None]:
    """The call was checked before the slides were read. If it no longer holds, their failures are the cause."""
    try:
        yield
    except UsageError as error:
        if failed := sum(state.status == "failed" for state in states):
            raise PipelineError(f"With {failed} slide(s) failed, it cannot go on. {error}") from error
        raise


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
