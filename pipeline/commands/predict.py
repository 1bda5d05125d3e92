"""`predict`: a saved model on new slides or stored features."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Unpack

from wsi_pipeline.commands.new_bags import on_new_bags
from wsi_pipeline.commands.result import Result
from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.keys import VERSIONS
from wsi_pipeline.features.sources import Slides, listed
from wsi_pipeline.features.steps.slide_state import SlideState
from wsi_pipeline.models.prediction.prediction_run import PredictionStep
from wsi_pipeline.models.run_step import account_of
from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.reports.report import ensure_report
from wsi_pipeline.runner.console import say, warn
from wsi_pipeline.runner.job import Job
from wsi_pipeline.runner.records import digest
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.settings.config import Config, Overrides, PathLike, given_values, read_configs
from wsi_pipeline.settings.keyword_types import PredictFlags
from wsi_pipeline.settings.keywords import shows_flags
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.common.errors import listing
from wsi_pipeline.stages.evaluate.confidence.recognition import seen_by_id


@shows_flags
def predict(
    slides: Slides = (),
    *,
    model: PathLike,
    dry_run: bool = False,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[PredictFlags],
) -> Result:
    """Apply a saved model to slides, with the settings it was trained on, or to stored features."""
    saved, given = SavedModel.open(Path(model)), given_values(settings, flags)
    chosen = saved.settings_for(read_configs(config), given, from_slides=bool(slides := listed(slides)))
    saved = saved.trusting(chosen.network.aggregator)
    return on_new_bags(
        "predict", slides, chosen, saved, partial(_predict, saved, chosen), partial(_cohort, saved, chosen), dry_run
    )


def _cohort(model: SavedModel, settings: Settings, slides: list[str]) -> Cohort:
    cohort = model.cohort(settings, slides)
    # A model's own horizons may lie beyond a new cohort's follow-up, where they are only not scored.
    asked = model.evidence(settings.evidence).model_copy(update={"horizons": settings.evidence.horizons})
    model.task.scoring.check_evidence(asked, replace(cohort, classes=tuple(model.record.classes)))
    return cohort


def _predict(
    model: SavedModel, settings: Settings, job: Job, features: FeatureSet, states: Sequence[SlideState]
) -> ScoredRun:
    slides, evidence = list(features.stores), model.evidence(settings.evidence)
    described = features.describe(slides)
    model.check_features(described.identity, features.name)
    cohort = _cohort(model, settings, slides)
    warnings = [
        *features.warnings(slides),
        *cohort.notices(),
        *model.doubts(described),
    ]
    for warning in warnings:
        warn(warning)
    trained_on, (by_id, unseen) = set(model.record.trained_on), _recognise(model, cohort, evidence.match_ids)
    recognised = by_id | {slide for slide, store in features.stores.items() if store.fingerprint in trained_on}
    bags = [
        described.model_dump(exclude={"settings"}),
        features.stamps(slides),
        [asdict(each) for each in cohort.samples],
    ]
    judged = [cohort.level, cohort.patients_known, evidence.content(), sorted(recognised), unseen]
    key, name = digest(VERSIONS["predict"], model.key, bags, judged), settings.name or "predict"
    account = account_of(slides, states, cohort, warnings)
    step = PredictionStep(job.folder, name, key, model, features, cohort, evidence, recognised, unseen)
    run = ScoredRun(job.folder, ensure(step, account, job.engines))
    say(f"Predictions: {len(cohort.samples)} {'computed' if run.stored.fresh else 'cached'}.")

    def flagged(column: str) -> list[str]:
        return [each.id for each, flag in zip(cohort.samples, run.record.parts[0].columns[column], strict=True) if flag]

    if seen := flagged("seen_in_training"):
        note = f"{len(seen)} were in the model's training cohort, and count towards no score: {listing(seen)}"
        if any(features.stores[slide].fingerprint not in trained_on for slide in by_id):
            note += ". If these are other people under the same ids, add --set match_ids=false."
        warn(note)
        account = account.model_copy(update={"warnings": [*warnings, note]})
    if strange := flagged("unfamiliar"):
        warn(
            f"{len(strange)} unfamiliar: unlike the training cohort, so do not trust the prediction: {listing(strange)}"
        )
    ensure_report(run, account)
    return run


def _recognise(model: SavedModel, cohort: Cohort, match_ids: bool) -> tuple[set[str], str]:
    """Return the slides that their ids tie to training, and what is then proven of the others."""
    members, unproven = model.members() if match_ids else None, "new slides, whose patients may be in training: "
    if not members:
        return set(), unproven + ("this model holds no ids" if match_ids else "ids were not compared")
    if not (members.patients_known and cohort.patients_known):
        return seen_by_id(members, cohort), unproven + f"{'the' if members.patients_known else 'its'} table names none"
    return seen_by_id(members, cohort), "patients that the model never saw"
