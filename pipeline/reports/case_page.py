"""A page for one case, which works offline and prints on one sheet: its prediction, its map, and the reasons for doubt.

The page may be passed on by itself, so it names nobody but its own patient.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from wsi_pipeline.features.focus import quality_warnings
from wsi_pipeline.features.masking.review import Review
from wsi_pipeline.models.origins import MODEL_FOLDERS
from wsi_pipeline.models.prediction.prediction_run import FAILURE
from wsi_pipeline.models.run_records import PredictionRecord
from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.reports.maps.case_maps import case_maps
from wsi_pipeline.reports.maps.files import UNFAMILIAR, MapsStep
from wsi_pipeline.reports.maps.run_models import PredictedBag, RunModels
from wsi_pipeline.reports.maps.slide_pictures import SlidePictures
from wsi_pipeline.reports.maps.tile_scores import ColourScaleStep, TileScoresStep, evidence_to_show
from wsi_pipeline.reports.pages.rendering import data_uri, render
from wsi_pipeline.reports.predictions import describe_target, list_predictions, slides_left_out
from wsi_pipeline.reports.records import MapsRecord
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.evaluate.external import estimate_text
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.scores.permutation import SIGNIFICANT
from wsi_pipeline.stages.evaluate.sites import site_check_text
from wsi_pipeline.stages.explain.attention import SlideAttention

CASES = "cases"
PAGE_VERSION = 1  # Raise it when a change to the code alters the page.
LONGEST_FILE_NAME = 200  # bytes
MOST_CLASSES = 5
MOST_METRICS = 4
OF_THE_FLAG = ("sensitivity", "specificity")
SEEN = "The model has seen this patient in training or calibration, so the prediction is no test of it."
MAYBE_SEEN = "It could not be checked whether the model was trained on this patient."
DOUBTFUL = "Doubtful: the model cannot rule out another answer."
NO_BETTER = "This model has not been shown to do better than chance."


class Scores(NamedTuple):
    """A model's metrics on one cohort."""

    cohort: str
    metrics: Mapping[str, Json]


class CasePages:
    """Writes the pages of one run's bags. What they share is worked out once."""

    def __init__(self, run: ScoredRun) -> None:
        self.run = run

    def words(self, bag: PredictedBag) -> Json:
        """Return all that a bag's page says, apart from its maps."""
        run = self.run
        presenting = run.task.presenting
        row = self._rows[bag.sample.id]
        call = presenting.call(row, run.predictions)
        chances = sorted((call.chances or {}).items(), key=lambda pair: -pair[1])
        own_metrics = self._scores[0].metrics if self._scores else {}
        return {
            "title": bag.sample.id,
            "patient": bag.sample.patient if bag.sample.patient != bag.sample.id else None,
            "slides": len(bag.sample.slides),
            "target": describe_target(run),
            "output_label": presenting.output_label,
            "call": call._asdict(),
            "chances": chances[:MOST_CLASSES],
            "confidence": presenting.case_confidence(bag.part, bag.row, run.predictions, own_metrics),
            "covariates": [(column.name, row[f"covariate_{column.name}"]) for column in run.record.covariates],
            "warnings": list(dict.fromkeys(self._warnings(bag, row, bool(call.doubtful)))),
            "model": self._model_text(bag),
            "scores": self._score_table,
            "site_check": self._site_check_text(),
            "run": run.name,
            "version": run.record.versions.get("wsi-pipeline"),
        }

    def page(
        self,
        bag: PredictedBag,
        attention: Mapping[str, SlideAttention],
        pictures: Mapping[str, SlidePictures],
        strong: float | None,
    ) -> str:
        """Return a bag's page.

        Args:
            bag: The prediction.
            attention: Each of its slides' attention and evidence.
            pictures: What each of its slides is drawn on.
            strong: The end of the run's colour scale, or None if the aggregator gives no evidence.
        """
        shown = evidence_to_show(self.run, bag)
        maps = case_maps(attention, pictures, shown, strong)
        evidence = {"name": shown, "strong": strong, "unit": self.run.task.presenting.evidence_unit}
        return render("case.html", **self.words(bag), maps=maps, evidence=evidence, data_uri=data_uri)

    @cached_property
    def _rows(self) -> dict[str, Row]:
        """Each bag's row of the predictions, from the first fold that held it out."""
        return {prediction.bag: prediction.row for prediction in reversed(list_predictions(self.run))}

    @cached_property
    def _model(self) -> SavedModel | None:
        with suppress(Damaged):  # The predictions stand even if their model has since been removed.
            return self.run.saved_model()
        return None

    def _model_text(self, bag: PredictedBag) -> str:
        record = self.run.record
        aggregator = record.settings["network"]["aggregator"]
        name = self.run.name
        if isinstance(record, PredictionRecord):
            folder = self._model.stored.place.root if self._model else Path()
            is_in_a_run = folder.name in MODEL_FOLDERS and folder.parent.parent == self.run.folder.runs
            name = f"{folder.parent.name}/{folder.name}" if is_in_a_run else "A model from elsewhere"
        checksum = f" (checksum {self._model.checksum[:12]})" if self._model else ""
        text = f"{name}{checksum}: {aggregator} on the features {record.features.name}."
        if bag.part.fold is not None:
            text += f" The prediction is by its fold {bag.part.name}, which held this case out."
        return text

    @cached_property
    def _scores(self) -> list[Scores]:
        """The model's scores on its own cohort, then on any that were held out, then on this run's new slides."""
        model = self._model.record if self._model else None
        of_run = self.run.scores().metrics
        is_prediction = isinstance(self.run.record, PredictionRecord)
        own = of_run
        if is_prediction:
            own = model.training.metrics if model and model.training else {}
        scores = [Scores("Its own cohort, held out", own)]
        for name, facts in model.external.items() if model else ():
            scores.append(Scores(f"External: {name}", facts.metrics))
        if is_prediction:
            scores.append(Scores("This run's slides", of_run))
        return [cohort for cohort in scores if cohort.metrics]

    @cached_property
    def _score_table(self) -> list[list[str]]:
        if not self._scores:
            return []
        scoring = self.run.task.scoring
        known = self._scores[0].metrics
        names = [name for name in dict.fromkeys([scoring.headline, *OF_THE_FLAG, *known]) if name in known]
        names = names[:MOST_METRICS]
        head = [scoring.headline_title if name == scoring.headline else name.replace("_", " ") for name in names]
        rows = [[own.cohort, *(estimate_text(own.metrics.get(name)) for name in names)] for own in self._scores]
        return [["Score (95% CI)", *head], *rows]

    def _site_check_text(self) -> str:
        training = self._model.record.training if self._model else None
        if not training or not training.site_check:
            return ""
        _, _, by_patient, by_site = site_check_text(self.run.task, training.site_check)
        return f"Site check, by a linear model. {by_patient} {by_site}"

    def _warnings(self, bag: PredictedBag, row: Row, is_doubtful: bool) -> Iterator[str]:
        if row.get("unfamiliar"):
            yield UNFAMILIAR
        if row.get("seen_in_training"):
            yield SEEN
        if row.get("seen_in_training", 0) is None:
            yield MAYBE_SEEN
        if is_doubtful:
            yield DOUBTFUL
        if self._is_unproven():
            yield NO_BETTER
        if row.get(FAILURE):
            yield f"It was {row[FAILURE]}"
        if row.get("covariate_note"):
            yield f"Covariates: {row['covariate_note']}"

        reasons = {slide: self._slide_warnings(slide) for slide in bag.sample.slides}
        for slide, own in reasons.items():
            yield from (f"{slide}: {reason}" for reason in own)
        own_ids = {bag.sample.patient, *bag.sample.slides}
        for warning, named in self._run_warnings.items():
            is_repeated = any(reason in warning for own in reasons.values() for reason in own)
            if not is_repeated and (not named or named & own_ids):
                yield _without(warning, named - own_ids)

    def _is_unproven(self) -> bool:
        scoring = self.run.task.scoring
        score = self._scores[0].metrics.get(scoring.tested, {}) if self._scores else {}
        if score.get("p") is not None:
            return score["p"] > SIGNIFICANT
        return bool(score.get("ci95")) and score["ci95"][0] <= scoring.chance

    def _slide_warnings(self, slide: str) -> list[str]:
        store = self.run.bags.store(slide).record
        feature_set = self.run.folder.feature_set(self.run.record.features.name)
        warnings = [*store.warnings, *quality_warnings(feature_set, slide, store)]
        if slide in self._excluded:
            warnings.append(f"excluded in the review. {self._excluded[slide]}".strip())
        return warnings

    @cached_property
    def _excluded(self) -> Mapping[str, str]:
        return Review(self.run.folder).excluded()

    @cached_property
    def _run_warnings(self) -> dict[str, set[str]]:
        """The run's warnings, each with the slides and patients that it names."""
        record = self.run.record
        ids = {*record.stamps, *record.flow.labelled_without_features}
        ids.update(*slides_left_out(record.flow).values())
        ids.update(sample.patient for part in self.run.all_parts for sample in part.samples)
        return {
            warning: {name for name in ids if name in warning and _as_a_word(name).search(warning)}
            for warning in record.warnings
        }


@dataclass(frozen=True)
class CaseStep(MapsStep):
    """Writes one bag's page."""

    run: ScoredRun

    def fill(self, partial: Path, models: RunModels, pages: CasePages) -> MapsRecord:
        scores_step = TileScoresStep.of(self.run, self.bag, models.saved.key)
        scores = ensure(scores_step, models)
        strong = None
        if scores.record.names:
            strong = ensure(ColourScaleStep.of(self.run, models.saved.key), models).record.strong
        page = pages.page(self.bag, scores_step.by_slide(scores), self.pictures, strong)
        write_atomic(partial / CASES / case_file(self.bag.sample.id), page)
        return self._new_record()


def case_file(name: str) -> str:
    """Return the file name of a case's page. A patient's id comes from a table, and may be no name for a file."""
    safe = re.sub(r"[/\\%\x00-\x1f]|^\.", lambda found: f"%{ord(found[0]):02X}", name)
    if len(safe.encode()) > LONGEST_FILE_NAME:
        safe = f"{safe[: LONGEST_FILE_NAME // 5]}-{digest(name)}"
    return f"{safe}.html"


def _as_a_word(name: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![\w.-]){re.escape(name)}(?![\w-]|\.\w)")


def _without(text: str, names: set[str]) -> str:
    for name in sorted(names, key=len, reverse=True):
        text = _as_a_word(name).sub("another", text)
    return text
