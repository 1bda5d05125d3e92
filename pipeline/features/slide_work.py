"""Segments, tiles and encodes a command's slides. What is cached is skipped, and one slide's failure stops no other.

`SlideWork` identifies the slides, lists them in each feature set's `set.json`, and hands those with work left to the
workers. It then marks which tiles of each slide count, given the regions that the user included or excluded.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import count

from wsi_pipeline.features.bags import pack_mask, unpack_mask
from wsi_pipeline.features.feature_set import FeatureSet, open_stores, tell_masks
from wsi_pipeline.features.identity import KnownSlide, identify_all
from wsi_pipeline.features.keys import Keys, Stage, feature_identity, find_weights, make_keys
from wsi_pipeline.features.masking.masks import NO_TILE_LEFT, RegionKeys, Regions, combined, with_files
from wsi_pipeline.features.masking.tile_rules import flag_kinds, rules_of_call
from wsi_pipeline.features.places import extractor_of
from wsi_pipeline.features.set_choice import candidates
from wsi_pipeline.features.set_record import (
    SetRecord,
    StoreMasks,
    all_set_records,
    changing_set,
    read_set_record,
    record_job,
    record_masks,
    record_rules,
)
from wsi_pipeline.features.sources import record_paths, shard_of
from wsi_pipeline.features.steps.focus import FocusStep, lacking_focus, measure_focus
from wsi_pipeline.features.steps.slide_state import FINISHED, SlideState, SlideSteps, member_state
from wsi_pipeline.features.steps.slide_task import SlideOutcome, SlideTask
from wsi_pipeline.runner.console import ProgressDisplay, duration, say, table, warn
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.forgotten import forgotten_among
from wsi_pipeline.runner.job import Counts, Job
from wsi_pipeline.runner.job_records import Failure, Pace
from wsi_pipeline.runner.step import find, find_anywhere
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.runner.workers.worker import Crash
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import PipelineError, SlideError, UsageError, listing
from wsi_pipeline.stages.extract.encoders.weights import WeightsNotHere
from wsi_pipeline.stages.slides.find.finding import SlideFile

CRASHES_IN_A_ROW = 3
BUSY_ENOUGH = 0.85  # of a GPU's time
SAVE_MASKS_SECONDS = 30  # A set's record lists the whole cohort, so it is not written after every slide.


class SlideWork:
    """One call's slides, their keys and their states. Nothing is written before `run`.

    Args:
        slides: All slides of the call. With --shard, only that share of them is worked on.
        settings: The call's settings.
        until: The last stage to run.
        download: Whether weights that are not on this machine may be fetched.
        predicting: Whether the slides are new ones for a model, which must not join a training set.

    Attributes:
        states: The state of each slide of this job's share.
    """

    def __init__(
        self, slides: list[SlideFile], settings: Settings, until: Stage, download: bool = True, predicting: bool = False
    ) -> None:
        self.settings = settings
        self.folder = OutputFolder(settings.out.absolute())
        forgotten = forgotten_among(self.folder, (slide.id for slide in slides))
        self.slides = [slide for slide in slides if slide.id not in forgotten]
        self.states: dict[str, SlideState] = {}
        self._predicting = predicting
        self._computed: set[str] = set()
        self._spent = Counter[str]()

        self._regions = Regions()
        if settings.segment.has_regions:
            known_ids = {slide.id for slide in slides}.union(*(record.slides for record in self._set_records.values()))
            self._regions = Regions.open(settings.segment, self.folder, known_ids, more_to_come=len(slides) == 1)
            if until == "segment":  # Regions choose tiles, and the contact sheet shows which.
                until = "tile"
        self._region_keys, unreadable = self._read_region_keys()

        try:
            self.weights = find_weights(settings.extract, download and until == "extract")
        except WeightsNotHere:  # A job that stops before features needs none, but `status` uses them where they are.
            self.weights = []
        keys = make_keys(settings, until, self.weights)
        self.keys = _keys_for_prediction(self.folder, keys) if predicting else keys
        self._masks: dict[str, dict[str, StoreMasks]] = {name: {} for name in self.feature_sets}
        self._rules = {
            name: rules_of_call(settings, self.folder, feature_identity(settings, weights))
            for name, weights in zip(self.feature_sets, self.weights, strict=False)
        }

        identified = identify_all(shard_of(self.slides, settings.jobs.shard))
        self.known = [replace(slide, problem=slide.problem or unreadable.get(slide.id)) for slide in identified]

    @property
    def feature_sets(self) -> tuple[str, ...]:
        """The names of the sets that the job fills."""
        return self.keys.feature_sets if self.keys.until == "extract" else ()

    def done(self) -> list[str]:
        return [state.id for state in self.states.values() if state.status == "done"]

    def dry_run(self) -> bool:
        """Print which slides would be computed, and why. Return True if every slide's results are in place."""
        if not self.weights:
            say("Would download weights, and cannot tell which features are cached without them.")
        unfinished = self._survey()
        to_compute = [slide for slide in unfinished if not self._could_reuse(slide)]
        if to_compute:
            rows = sorted([slide.id, self.states[slide.id].message] for slide in to_compute)
            print(table(["would compute", "why"], rows))
        print(f"Slides: {len(to_compute)} to compute, {len(self.states) - len(to_compute)} cached.")
        if not unfinished:
            self._mask_cached_slides()
        return not unfinished

    def run(self, job: Job) -> None:
        """Compute whatever the slides lack, and say how it went."""
        self._tell_of_older_outlines()
        replaced = record_job(self.folder, self.keys, self._region_keys, self.known, self._predicting)
        for name, rules in self._rules.items():
            record_rules(self.folder, name, rules, flag_kinds(self.settings), self._region_keys)
        record_paths(self.folder, self.known)
        if replaced:
            warn(
                f"Other files had these ids before, and are now replaced: {listing(replaced)}. Earlier runs keep "
                "their features. Use a separate --out for a cohort whose names repeat another's."
            )
        unfinished = self._survey()
        self._forget_failures()
        self._mask_cached_slides()
        self._save_masks()
        for slide in self.known:
            if self.states[slide.id].status == "failed":
                self._note_failure(job, slide, SlideOutcome(failure=self.states[slide.id].message))
        try:
            self._compute(job, [slide for slide in unfinished if not slide.problem])
        finally:
            self._save_masks()
        if self.settings.bags.drop_blurred or self._predicting:
            self._measure_cached_slides(job)
        counts = self._summarise()
        job.count("Slides", counts, announce=False)
        job.record.slides = counts._asdict() | self._spent

    def run_new_slides(self, job: Job) -> None:
        """Run only the slides that the one feature set lacks. The others keep the masks that they were run with."""
        (name,) = self.feature_sets
        before = read_set_record(self.folder, name) or SetRecord()
        record_paths(self.folder, self.known)
        finished = {}
        for slide in self.known:
            if not slide.problem and slide.id in before.slides and before.slides[slide.id].source == slide.source:
                state = member_state(self.folder, name, before, slide.id)
                if state.status in FINISHED:
                    finished[slide.id] = state
        self.known = [slide for slide in self.known if slide.id not in finished]
        self._region_keys = {slide: keys for slide, keys in self._region_keys.items() if slide not in finished}
        if self.known:
            self.run(job)
            with changing_set(self.folder, name) as record:
                record.latest = sorted({*before.latest, *record.latest})
        self.states |= finished
        job.count("Slides", Counts(cached=len(finished)), announce=False)

    def feature_set(self, name: str) -> FeatureSet:
        """Return the bags of this call's finished slides in one of its sets, and of no other slides."""
        stores = {slide: stored.record for slide, stored in open_stores(self.folder, name, self.done()).items()}
        masks = {}
        for slide, store in stores.items():
            recorded = self._masks[name].get(slide)
            if recorded and recorded.stamp != store.stamp:
                raise Damaged(f"Another job replaced the store of {slide} just now. Run the command again.")
            mask = combined([unpack_mask(runs) for runs in recorded.packed.values()]) if recorded else None
            if mask is not None:
                masks[slide] = mask
        features = FeatureSet(
            self.folder,
            name,
            stores=stores,
            masks=masks,
            mask_kinds=frozenset(self._regions.folders),
            rules=tuple(rule for rule in self._rules[name] if rule.is_selection),
            left_out=[state for state in self.states.values() if state.status != "done"],
        ).with_rules(self._rules[name])
        tell_masks(features)
        return features

    @cached_property
    def _set_records(self) -> dict[str, SetRecord]:
        return all_set_records(self.folder)

    def _tell_of_older_outlines(self) -> None:
        """Explain why a job that begins a set works on slides that seem to be done."""
        new = [extractor_of(name) for name in self.feature_sets if not self.folder.feature_set(name).exists()]
        if not new or self._predicting:
            return
        stored = candidates(self.folder).values()
        older = [found.name for found in stored if found.has_older_outlines and extractor_of(found.name) in new]
        if older:
            say(
                f"An earlier tissue finder drew the outlines of {listing(older)}. Today's results go to a set of "
                "their own, for which only tiles that are new are encoded."
            )

    def _read_region_keys(self) -> tuple[dict[str, RegionKeys], dict[str, str]]:
        """Return the hashes of each slide's region files, and why those of some slides could not be read."""
        keys = {}
        unreadable = {}
        for slide in self.slides:
            try:
                keys[slide.id] = self._regions.keys(slide.id)
            except SlideError as error:
                keys[slide.id] = dict.fromkeys(self._regions.folders, "unreadable")
                unreadable[slide.id] = str(error)
        return keys, unreadable

    def _steps(self, slide: KnownSlide) -> SlideSteps:
        return SlideSteps(self.folder, self.keys, slide.id, slide.source, self._region_keys[slide.id])

    def _survey(self) -> list[KnownSlide]:
        """Find each slide's state, and return those with work left, largest first."""
        for slide in self.known:
            if slide.problem:
                self.states[slide.id] = SlideState(slide.id, "failed", message=slide.problem)
            else:
                self.states[slide.id] = self._steps(slide).state(self.keys.until)
        unfinished = [slide for slide in self.known if self.states[slide.id].status not in FINISHED]
        return sorted(unfinished, key=lambda slide: -slide.size)

    def _could_reuse(self, slide: KnownSlide) -> bool:
        """Tell whether all that a slide lacks lies in another place, from which a run would link it."""
        steps = self._steps(slide)
        if with_files(steps.regions) and not find_anywhere(steps.tiles):
            return False
        return bool(self.weights) and all(find_anywhere(step) for step in steps.stores)

    def _forget_failures(self) -> None:
        """Remove the recorded failures of the slides that are about to be tried again."""
        with self.folder.lock("notes"):
            for path in self.folder.failures(self.keys.failures).glob("*"):
                if path.stem in self.states or path.suffix != ".json":
                    path.unlink()

    def _compute(self, job: Job, slides: list[KnownSlide]) -> None:
        former_names = self._former_names() if slides else {}
        tasks = [
            SlideTask(
                steps=self._steps(slide),
                slide=slide,
                names=(slide.id, *sorted(former_names.get(slide.fingerprint, ()))),
                regions=self._regions.only(slide.id),
                settings=self.settings,
                jobs=self.settings.jobs,
                weights=tuple(self.weights) if self.keys.until == "extract" else (),
            )
            for slide in slides
        ]
        crashes = 0
        saved_at = time.monotonic()
        cached = sum(state.status in FINISHED for state in self.states.values())
        with ProgressDisplay("Slides", len(tasks), cached=cached) as display:
            for task, outcome in job.engines.share(tasks, display.event):
                line = self._conclude(job, task.slide, outcome)
                display.finish(task.slide.id, line, failed=self.states[task.slide.id].status == "failed")
                if time.monotonic() - saved_at > SAVE_MASKS_SECONDS:
                    self._save_masks()
                    saved_at = time.monotonic()
                crashes = crashes + 1 if isinstance(outcome, Crash) else 0
                if crashes == CRASHES_IN_A_ROW:
                    raise PipelineError(
                        f"For {crashes} slides in a row, the worker {outcome.cause}. The fault is probably the node's: "
                        "try `wsi-pipeline doctor --full`. Finished work is kept."
                    )

    def _measure_cached_slides(self, job: Job) -> None:
        """Measure the focus of the finished slides that lack it."""
        done = {slide.id: slide for slide in self.known if self.states[slide.id].status == "done"}
        for name in self.feature_sets:
            stores = {slide: stored.record for slide, stored in open_stores(self.folder, name, done).items()}
            steps = [
                FocusStep(self.folder, name, slide, store, done[slide].file.path, self.settings.jobs.stall_seconds)
                for slide, store in lacking_focus(self.folder.feature_set(name), stores).items()
            ]
            for slide, failure in measure_focus(job, steps).items():
                warn(f"{slide}: {failure}")
            for step in steps:
                self.states[step.slide] = self._steps(done[step.slide]).state(self.keys.until)

    def _former_names(self) -> dict[str, set[str]]:
        """Return, by fingerprint, the ids in any set that this call lacks. Their files may have been renamed."""
        names = defaultdict(set)
        for record in self._set_records.values():
            for slide in record.slides.keys() - self._region_keys.keys():
                names[record.slides[slide].fingerprint].add(slide)
        return names

    def _conclude(self, job: Job, slide: KnownSlide, outcome: SlideOutcome | Crash) -> str:
        """Take in what a worker did with a slide, and return a line that says so."""
        if isinstance(outcome, Crash):
            outcome = SlideOutcome(failure=f"its worker {outcome.cause}. Run the command again.")
        self.states[slide.id] = self._steps(slide).state(self.keys.until)
        self._mask(slide, records={})
        state = self.states[slide.id]
        if state.status not in FINISHED:
            if not outcome.failure:
                changed = f"its results changed while they were being made: {state.message}"
                outcome.failure = state.message if state.status == "failed" else changed
            self._note_failure(job, slide, outcome)
            self.states[slide.id] = SlideState(slide.id, "failed", tiles=state.tiles, message=outcome.failure)
            return f"failed: {outcome.failure}"
        if outcome.computed:
            self._computed.add(slide.id)
        if outcome.spent:
            self._spent.update(outcome.spent)
            pace = Pace(encoded=self._spent["encoded"], seconds=self._spent["seconds"])
            job.note(self.folder.jobs / "pace.json", pace)
            return f"{state.tiles} tiles, {outcome.spent['encoded'] / outcome.spent['seconds']:.1f} tiles/s"
        return state.message or ("done" if state.tiles is None else f"{state.tiles} tiles")

    def _mask_cached_slides(self) -> None:
        if self._regions.folders:
            records = {name: read_set_record(self.folder, name) or SetRecord() for name in self.feature_sets}
            for slide in self.known:
                self._mask(slide, records)

    def _mask(self, slide: KnownSlide, records: dict[str, SetRecord]) -> None:
        """Find the masks of a finished slide's stores, in the sets' `records` or else from its region files."""
        state = self.states[slide.id]
        if state.status != "done" or not self.feature_sets or not with_files(self._region_keys[slide.id]):
            return
        steps = self._steps(slide)
        try:
            for name, step in zip(self.feature_sets, steps.stores, strict=True):
                stored = find(step)
                if stored is None:
                    raise SlideError("another job replaced its store just now. Run the command again.")
                member = records[name].slides.get(slide.id) if name in records else None
                masks = member.masks if member and member.regions == steps.regions else None
                if masks is None or masks.stamp != stored.record.stamp:
                    found = self._regions.store_masks(slide.id, stored)
                    steps.tiles.confirm(self._regions)
                    packed = {kind: pack_mask(mask) for kind, mask in found.items()}
                    masks = StoreMasks(stamp=stored.record.stamp, packed=packed)
                self._masks[name][slide.id] = masks
                kept = combined([unpack_mask(runs) for runs in masks.packed.values()])
                if kept is not None and not kept.any():  # Every tile that the regions keep is a damaged one.
                    self.states[slide.id] = SlideState(slide.id, "no_tissue", tiles=0, message=NO_TILE_LEFT)
        except (SlideError, Damaged) as error:
            self.states[slide.id] = SlideState(slide.id, "failed", tiles=state.tiles, message=str(error))

    def _save_masks(self) -> None:
        for name, masks in self._masks.items():
            if masks:
                record_masks(self.folder, name, masks, self._region_keys)

    def _note_failure(self, job: Job, slide: KnownSlide, outcome: SlideOutcome) -> None:
        failure = Failure(source=slide.source, message=outcome.failure or "", traceback=outcome.traceback)
        job.note(self.folder.failures(self.keys.failures) / f"{slide.id}.json", failure)

    def _summarise(self) -> Counts:
        """Say each warning once, with its slides, and then the failures and the counts."""
        by_warning = defaultdict(list)
        for state in self.states.values():
            if state.status == "no_tissue":
                by_warning[state.message].append(state.id)
            for warning in state.warnings:
                by_warning[warning].append(state.id)
        for warning, slides in by_warning.items():
            warn(f"{listing(slides, 5)}: {warning}")

        failed = [state for state in self.states.values() if state.status == "failed"]
        for state in failed:
            say(f"Failed: {state.id}: {state.message}", "red")
        computed = len(self._computed)
        cached = len(self.states) - computed - len(failed)
        empty = sum(state.status == "no_tissue" for state in self.states.values())
        without = f" ({empty} with no tissue)" if empty else ""
        say(f"Slides: {computed} computed, {cached} cached, {len(failed)} failed{without}.")
        if self._spent["encoded"]:
            say(_bottleneck(self._spent, self.settings.extract.read))
        return Counts(computed=computed, cached=cached, failed=len(failed))


@contextmanager
def after_slides(states: Sequence[SlideState]) -> Iterator[None]:
    """Blame the failed slides for a refusal in the block, since the call was checked before they were read."""
    try:
        yield
    except UsageError as error:
        failed = sum(state.status == "failed" for state in states)
        if failed:
            raise PipelineError(f"With {failed} slide(s) failed, it cannot go on. {error}") from error
        raise


def _keys_for_prediction(folder: OutputFolder, keys: Keys) -> Keys:
    """Return the first of `<key>.2`, `<key>.3` and so on that no model was trained on."""

    def is_free(name: str) -> bool:
        record = read_set_record(folder, name)
        return record is None or record.for_prediction

    numbered = (keys.numbered(number) for number in count(2))
    return next(choice for choice in numbered if all(map(is_free, choice.feature_sets)))


def _bottleneck(spent: Counter[str], read: str) -> str:
    """Say how fast the encoding went, and what held it back."""
    tiles = spent["encoded"]
    seconds = spent["seconds"]
    reading = spent["reading_seconds"] / (spent["reading_seconds"] + spent["encoding_seconds"])
    encoding = 1 - reading
    pace = f"Encoded {tiles} tiles in {duration(seconds)}, {tiles / seconds:.1f} tiles/s a worker."
    remedy = "more cores or --read fast" if read == "exact" else "more cores"
    if spent["accelerated"]:
        advice = "" if encoding >= BUSY_ENOUGH else f"; {remedy} would help"
        return f"{pace} The GPU was busy {encoding:.0%} of the time{advice}."
    if encoding > reading:
        return f"{pace} Encoding held it back ({encoding:.0%} of the time); a faster device would help."
    return f"{pace} Reading held it back ({reading:.0%} of the time); {remedy} would help."
