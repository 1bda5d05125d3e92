"""A run of `qc`: a row for each slide with its size, its blur, and whether it is a duplicate or an outlier."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.focus import MOSTLY, find_focus, is_scrap, tiled_mm2
from wsi_pipeline.features.linked_sets import home_of
from wsi_pipeline.features.sources import slide_paths
from wsi_pipeline.features.steps.focus import FocusStep, lacking_focus, measure_focus
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.features.summaries import find_duplicates, slide_summaries
from wsi_pipeline.models.run_records import Account, Flow, QualityRecord, RunRecord, SlideQuality
from wsi_pipeline.models.run_step import RunStep
from wsi_pipeline.models.runs import QUALITY, Run
from wsi_pipeline.reports.maps.slide_pictures import SlideFinder, tissue_behind
from wsi_pipeline.runner.console import say, table, warn
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.job import Counts, Job
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import listing
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.confidence.outliers import FEWEST_SLIDES, outlier_scores
from wsi_pipeline.stages.evaluate.predictions import Row

PARTLY = 0.1  # of a slide's tiles, from which blur is a finding
MOST_PRINTED = 10


@dataclass(frozen=True)
class QualityStep(RunStep):
    features: FeatureSet
    slides: list[SlideQuality]

    def fill(self, partial: Path, account: Account) -> RunRecord:
        write_atomic(partial / QUALITY, write_csv(list(map(quality_row, self.slides))))
        stores = self.features.stores
        return self.record(
            QualityRecord,
            account,
            features=self.features.describe(list(stores)[:1]),
            stamps=self.features.stamps(stores),
            slides=self.slides,
        )


def check_quality(
    job: Job, name: str, features: FeatureSet, given: Mapping[str, SlideState] | None, stall_seconds: float
) -> tuple[Run[QualityRecord], Account]:
    """Measure any focus that is lacking, and make the run or find it.

    Args:
        job: The running command.
        name: That of the run.
        features: The whole cohort, among which duplicates and outliers are looked for.
        given: The states of the slides that get a row, or None for all.
        stall_seconds: How long a slide's reader may be silent.
    """
    usable = [slide for slide in features.stores if given is None or slide in given]
    lost = features.left_out if given is None else [state for state in given.values() if state.id not in usable]
    warnings = _measure_lacking(job, features, usable, stall_seconds)
    if len(features.stores) < FEWEST_SLIDES:
        warnings.append(f"With fewer than {FEWEST_SLIDES} slides, none is called an outlier.")
    for warning in warnings:
        warn(warning)

    originals = _originals(find_duplicates(features, features.stores), usable)
    distances = dict(
        zip(features.stores, outlier_scores(slide_summaries(features, features.stores)[:, 0]), strict=True)
    )
    slides = [_quality_of(features, slide, distances[slide], originals.get(slide)) for slide in usable]
    slides += [SlideQuality(slide_id=state.id, status=state.status, notes=[state.message]) for state in lost]
    slides.sort(key=_worst_first)

    account = Account(flow=_flow(len(usable), lost), warnings=warnings)
    key = digest("qc", features.name, features.stamps(features.stores), [slide.model_dump() for slide in slides])
    step = QualityStep(job.folder, name, key, features=features, slides=slides)
    run: Run[QualityRecord] = Run(job.folder, ensure(step, account))
    job.count("Checks", Counts.all_of(len(slides), run.stored.fresh), announce=False)
    return run, account


def findings(slide: SlideQuality) -> dict[str, str]:
    """Return what is wrong with a slide: each kind of fault, with its words for this slide."""
    if slide.status != "done":
        words = "unfinished" if slide.status in ("pending", "partial") else slide.status.replace("_", " ")
        return {words: words}
    found = {}
    if slide.blurred_share is not None and slide.blurred_share >= PARTLY:
        kind = "mostly blurred" if slide.blurred_share > MOSTLY else "partly blurred"
        found[kind] = f"{slide.blurred_share:.0%} blurred"
    if slide.scrap:
        found["scrap"] = "scrap"
    if slide.duplicate_of:
        found["duplicate"] = f"duplicate of {slide.duplicate_of}"
    if slide.distance and slide.distance > 1:
        found["outlier"] = "outlier"
    return found


def count_findings(slides: Sequence[SlideQuality]) -> Counter[str]:
    return Counter(kind for slide in slides for kind in findings(slide))


def quality_row(slide: SlideQuality) -> Row:
    """Return a slide's row of qc.csv."""
    is_done = slide.status == "done"
    return {
        "slide_id": slide.slide_id,
        "status": slide.status,
        "tissue_mm2": 0 if slide.status == "no_tissue" else slide.tissue_mm2,
        "tiles": 0 if slide.status == "no_tissue" else slide.tiles,
        "blurred_share": slide.blurred_share,
        "scrap": int(slide.scrap) if is_done else None,
        "outlier": int("outlier" in findings(slide)) if is_done else None,
        "distance": slide.distance,
        "duplicate_of": slide.duplicate_of,
        "notes": "; ".join(slide.notes),
    }


def print_quality(record: QualityRecord) -> None:
    """Show how many slides have each fault, and the worst of them."""
    doubted = [slide for slide in record.slides if findings(slide)]
    counts = ", ".join(f"{count} {kind}" for kind, count in count_findings(record.slides).items())
    say(f"{len(doubted)} of {len(record.slides)} slides deserve a look{': ' if counts else ''}{counts}.")
    if doubted:
        rows = [[slide.slide_id, ", ".join(findings(slide).values())] for slide in doubted[:MOST_PRINTED]]
        print(table(["slide", "findings"], rows))


def _measure_lacking(job: Job, features: FeatureSet, slides: Collection[str], stall_seconds: float) -> list[str]:
    """Measure the slides that lack a focus and are at hand, and return warnings about the rest."""
    folder = features.folder
    lacking = lacking_focus(folder.feature_set(features.name), {slide: features.stores[slide] for slide in slides})
    if lacking and folder.is_linked(features.name):
        return [f"The focus of {len(lacking)} slides is unknown. Run `qc` in the folder that holds their features."]
    finder = SlideFinder(None)
    last_seen = slide_paths(folder)
    steps = []
    reasons = {}
    for slide, store in lacking.items():
        if path := finder.find(slide, store.fingerprint, last_seen):
            steps.append(FocusStep(folder, features.name, slide, store, path, stall_seconds))
        else:
            reasons[slide] = "its focus is unknown, since its file is not where it was. Give `qc` the slides."
    by_reason = defaultdict(list)
    for slide, reason in (reasons | measure_focus(job, steps)).items():
        by_reason[reason].append(slide)
    return [f"{listing(names, 5)}: {reason}" for reason, names in by_reason.items()]


def _originals(group_of: Mapping[str, str], checked: Collection[str]) -> dict[str, str]:
    """Name one slide of each group of duplicates for the others: one from before this call, or else the first."""
    is_checked = set(checked).__contains__
    first: dict[str, str] = {}
    for slide in sorted(group_of, key=lambda slide: (is_checked(slide), slide)):
        first.setdefault(group_of[slide], slide)
    return {slide: first[group] for slide, group in group_of.items() if slide != first[group]}


def _quality_of(features: FeatureSet, slide: str, distance: float, duplicate_of: str | None) -> SlideQuality:
    store = features.stores[slide]
    home, _ = home_of(features.folder, features.name) or (features.folder, features.name)
    tissue = tissue_behind(home, slide, store)
    area = tissue.record.tissue_mm2 if tissue else tiled_mm2(store)
    focus = find_focus(features.folder.feature_set(features.name), slide, store)
    return SlideQuality(
        slide_id=slide,
        status="done",
        tissue_mm2=area and round(area, 3),
        tiles=store.tiles,
        blurred_share=round(focus.record.blurred_share, 4) if focus else None,
        scrap=is_scrap(store),
        distance=round(distance, 3) if distance else None,
        duplicate_of=duplicate_of,
        notes=store.warnings,
    )


def _worst_first(slide: SlideQuality) -> tuple[object, ...]:
    found = findings(slide)
    is_unusable = "mostly blurred" in found or "scrap" in found
    how_bad = (slide.status == "failed", slide.status != "done", is_unusable, len(found))
    return (*(-part for part in how_bad), -(slide.blurred_share or 0), -(slide.distance or 0), slide.slide_id)


def _flow(used: int, lost: Sequence[SlideState]) -> Flow:
    return Flow(
        given=used + len(lost),
        failed={state.id: state.message for state in lost if state.status == "failed"},
        no_tissue=[state.id for state in lost if state.status == "no_tissue"],
        unfinished=[state.id for state in lost if state.status not in ("failed", "no_tissue")],
        unlabelled=[],
        used=used,
        labelled_without_features=[],
    )
