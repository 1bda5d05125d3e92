"""Keeping the roster: which slides each call was given, and which edition of its keys they go to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import count
from pathlib import Path

from wsi_pipeline.features.identity import EVERY_SCENE, KnownSlide, fingerprint, source
from wsi_pipeline.features.places import slide_place, store_place
from wsi_pipeline.features.records import Tissue
from wsi_pipeline.features.roster_records import Enrolment, Plan, Roster, family
from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.files import read_record, write_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.common.errors import SlideError, listing
from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.slides.find.finding import SlideFile
from wsi_pipeline.stages.slides.formats.sampling import is_more_than_its_first_image


def read_roster(folder: OutputFolder) -> Roster:
    roster = read_record(folder.jobs / "slides.json", Roster) or Roster()
    if roster.format == 1:  # That release took a file's first image for the slide. Until it is next written, look.
        seen = tuple((slide, then, roster.paths.get(then, "")) for slide, then in roster.fingerprints.items())
        roster.fingerprints |= _misread(seen)
    return roster


@lru_cache(maxsize=1)
def _misread(seen: tuple[tuple[str, str, str], ...]) -> dict[str, str]:
    """Return the true fingerprints of the files that are still in place, and are more than their first image."""
    found = {}
    for slide, then, path in seen:
        with suppress(OSError, SlideError):
            file = SlideFile(slide, Path(path))
            if is_more_than_its_first_image(file) and fingerprint(file)[1] == then + EVERY_SCENE:
                found[slide] = then + EVERY_SCENE
    _warn_of_misread(list(found))
    return found


def _warn_of_misread(slides: list[str]) -> None:
    if slides:
        warn(f"Earlier results covered only the first image of these files, and no longer count: {listing(slides)}.")


@contextmanager
def changing_roster(folder: OutputFolder) -> Iterator[Roster]:
    with folder.lock("notes"):
        yield (roster := read_roster(folder))
        write_record(folder.jobs / "slides.json", roster)


def choose_edition(
    folder: OutputFolder, roster: Roster, plan: Plan, slides: Sequence[SlideFile], settings: SegmentSettings
) -> Plan:
    """Return the plan in the edition that was used last of those that suit, or else in a new one.

    Training and prediction never share an edition. Every shard of a job comes to the same choice.
    """
    editions: dict[int, list[Enrolment]] = {}
    for each in reversed(roster.enrolments):
        if family(each.plan.tissue_key) == plan.tissue_key:
            editions.setdefault(each.plan.number, []).append(each)
    for number, enrolments in editions.items():
        ours = all(each.plan.for_prediction for each in enrolments) == plan.for_prediction
        if ours and not any(_would_displace(folder, each, plan, slides, settings) for each in enrolments):
            return plan.edition(number)
    # Without a roster, what is on disk is taken to be training's.
    unused = (plan.edition(number) for number in count(1) if number not in editions)
    return next(each for each in unused if not plan.for_prediction or not _on_disk(folder, each))


def forerunner(roster: Roster, plan: Plan) -> Enrolment | None:
    """Return the training enrolment that was last made in another edition of this plan."""
    others = (each for each in reversed(roster.enrolments) if each.plan.key != plan.key)
    same = (each for each in others if each.plan.edition(plan.number).key == plan.key)
    return next((each for each in same if not each.plan.for_prediction), None)


def enrol(
    folder: OutputFolder, plan: Plan, given: Sequence[SlideFile], known: Sequence[KnownSlide], start: Enrolment | None
) -> None:
    """Note all of the slides that a job was given, and the identity of those that are its share."""
    with changing_roster(folder) as roster:
        earlier = next((each for each in roster.enrolments if each.plan.key == plan.key), start)
        slides = {slide.id: ("", "") for slide in given} | (earlier.slides if earlier else {})
        # A file that cannot be read today says nothing about whether its features are stale.
        found = [slide for slide in known if not slide.problem]
        misread = [slide.id for slide in found if slides[slide.id][0] + EVERY_SCENE == slide.fingerprint]
        changed = [slide.id for slide in found if slides[slide.id][0] not in ("", slide.fingerprint)]
        slides |= {slide.id: (slide.fingerprint, slide.source) for slide in found}
        noticed = {slide.id for slide in found if roster.fingerprints.get(slide.id) == slide.fingerprint}
        roster.paths |= {slide.fingerprint: str(slide.file.path) for slide in found}
        if not plan.for_prediction:
            roster.fingerprints |= {slide.id: slide.fingerprint for slide in found}
        roster.enrolments = [each for each in roster.enrolments if each.plan.key != plan.key]
        roster.enrolments.append(Enrolment(plan=plan, slides=slides, latest=[slide.id for slide in given]))
    _warn_of_misread([slide for slide in misread if slide not in noticed])
    if replaced := [slide for slide in changed if slide not in misread]:
        warn(
            f"Other files had these ids before, and are now replaced: {listing(replaced)}. "
            "Use a separate --out for a cohort whose names repeat another's."
        )


def claim_for_training(folder: OutputFolder, feature_set: str) -> None:
    """Keep `predict` from adding to a set that it made, once a model is trained on it."""
    if any(
        each.plan.for_prediction and feature_set in each.plan.feature_sets for each in read_roster(folder).enrolments
    ):
        with changing_roster(folder) as roster:
            for each in roster.enrolments:
                each.plan.for_prediction &= feature_set not in each.plan.feature_sets


def _would_displace(
    folder: OutputFolder, enrolment: Enrolment, plan: Plan, slides: Sequence[SlideFile], settings: SegmentSettings
) -> bool:
    """Tell whether any slide has features there that were made with other regions or another resolution."""
    for slide in slides:
        sampled, then = enrolment.slides.get(slide.id, ("", ""))
        changed = False
        with suppress(OSError):  # The slide fails later, with the reason.
            changed = bool(then) and then != source(sampled, slide, settings)
        if then and plan.fallback_mpp and not changed:
            tissue = slide_place(folder.root / "tissue" / enrolment.plan.tissue_key, slide.id).read_record(Tissue)
            changed = tissue is not None and tissue.fallback_mpp not in (None, plan.fallback_mpp)
        if changed and any(
            store_place(folder.feature_set(s), slide.id).root.exists() for s in enrolment.plan.feature_sets
        ):
            return True
    return False


def _on_disk(folder: OutputFolder, plan: Plan) -> bool:
    return any(
        path.exists()
        for path in (folder.root / "tissue" / plan.tissue_key, *map(folder.feature_set, plan.feature_sets))
    )
