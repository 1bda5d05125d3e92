"""The records of runs: run.json for each kind of run, and metrics.json."""

from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from pydantic import ConfigDict

from wsi_pipeline.features.records import Features
from wsi_pipeline.models.model_records import Described, Learning
from wsi_pipeline.runner.records import Fields, Json, Record, Sealed
from wsi_pipeline.stages.cohort.samples import Level, Sample
from wsi_pipeline.stages.evaluate.predictions import Confidence, Part, Predictions, Row
from wsi_pipeline.stages.patterns.galleries import ShownTile


class Flow(Fields):
    """What became of every slide that was given."""

    given: int
    failed: dict[str, str]
    no_tissue: list[str]
    unfinished: list[str]
    unlabelled: list[str]
    used: int
    labelled_without_features: list[str]
    excluded: list[str] = []
    left_out: dict[str, list[str]] = {}  # slides by the reason, such as "by --where sex=female"
    held_out: dict[str, list[str]] = {}  # the slides of each cohort of --holdout


class Account(Fields):
    """What a call knew of the slides around its cohort. It can change while the predictions stay the same."""

    flow: Flow
    warnings: list[str]


class PartRecord(Learning):
    """A `Part` as it is stored, with how its fold's training went and how many samples each part of that had."""

    name: str
    fold: int | None
    samples: list[Sample]
    output: list[Any]
    scored_rows: list[int]
    confidence: Confidence
    fold_outputs: list[Any] | None = None
    columns: dict[str, list[Any]] = {}
    extras: Json = {}
    alone: dict[str, list[Any]] = {}
    alone_confidence: dict[str, Confidence] = {}
    sizes: dict[str, int] = {}

    @classmethod
    def of(cls, part: Part, **more: Any) -> Self:
        arrays = {
            "output": part.output.tolist(),
            "fold_outputs": None if part.fold_outputs is None else part.fold_outputs.tolist(),
            "alone": {source: output.tolist() for source, output in part.alone.items()},
        }
        return cls(**vars(part) | arrays | more)

    def part(self) -> Part:
        return Part(
            name=self.name,
            fold=self.fold,
            samples=self.samples,
            output=np.array(self.output),
            scored_rows=self.scored_rows,
            confidence=self.confidence,
            fold_outputs=None if self.fold_outputs is None else np.array(self.fold_outputs),
            columns=self.columns,
            extras=self.extras,
            alone={source: np.array(output) for source, output in self.alone.items()},
            alone_confidence=self.alone_confidence,
        )


class HeldOutRecord(Fields):
    """A training's predictions for one cohort of `--holdout`. Most fields are as in a `ScoredRecord`."""

    part: PartRecord
    patients_known: bool
    labelled: bool
    unseen: str
    notes: list[str]  # whom it did not score, as the model's own patients


class Provenance(Fields):
    """When and by what a run was made. The date is in UTC."""

    date: str
    version: str | None = None
    command: str | None = None
    slurm_job: str | None = None


class RunRecord(Sealed, Account):
    """What every run.json has. Each kind of run has a subclass, and reading a record gives that subclass."""

    stored_as = "run"

    kind: str
    key: str
    task: str
    features: Features
    versions: dict[str, str]
    stamps: dict[str, str] = {}  # for each slide that was used, a key of its bag's content
    provenance: Provenance | None = None

    @classmethod
    def _kind_of(cls, data: Json) -> Any:
        return RECORD_OF_KIND[data["kind"]]

    def member_keys(self) -> dict[str, str]:
        """Return the keys of the runs that this one compares, by the names that they had."""
        return {}


class ScoredRecord(RunRecord, Described):
    """A run that holds predictions, and scores those that have a label."""

    parts: list[PartRecord]
    patients_known: bool
    labelled: bool = True
    corrected: bool = False  # whether its intervals allow for cross-validation
    unseen: str = "held-out slides"  # whom the scores are about, to follow "on"
    failures: list[Row] = []  # the table's rows for slides that have no prediction

    def predictions(self) -> Predictions:
        return Predictions(
            parts=[part.part() for part in self.parts],
            classes=self.classes,
            level=self.level,
            patients_known=self.patients_known,
            labelled=self.labelled,
            coverage=self.settings["evidence"]["coverage"],
            covariates=self.covariates,
            failures=self.failures,
        )


class TrainingRecord(ScoredRecord):
    """A cross-validated training, with a part for each fold."""

    kind: Literal["train"] = "train"
    model_key: str
    samples: list[Sample] = []  # in the order of the rows of the run's mean features
    validation_score: float | None = None  # the headline metric on the folds' validation patients
    held_out: dict[str, HeldOutRecord] = {}

    def held_out_predictions(self) -> dict[str, Predictions]:
        """Return the finished model's predictions for each held-out cohort."""
        of_folds = self.predictions()
        return {
            name: replace(of_folds, parts=[own.part.part()], patients_known=own.patients_known, labelled=own.labelled)
            for name, own in self.held_out.items()
        }


class PredictionRecord(ScoredRecord):
    """A saved model's predictions for new bags, in one part."""

    kind: Literal["predict"] = "predict"
    model: str | None = None  # the checksum of the model's model.json, unless the run holds the model itself


class CalibrationRecord(RunRecord, Described):
    """A saved model, calibrated again on local patients. `table` has each measure before and after."""

    kind: Literal["calibrate"] = "calibrate"
    table: list[Row]
    notes: list[str]  # whom it left out as the model's own patients, or that it could not check


class ComparisonRecord(RunRecord, Described):
    """Several models on the same folds. It is described as the first of them is."""

    kind: Literal["compare", "seeds"] = "compare"
    patients_known: bool
    corrected: bool = False
    members: dict[str, dict[str, str]]  # for each model, the names and keys of its runs
    table: list[Row]
    external: list[Row] = []  # such a table for each held-out cohort, which its column `cohort` names
    feature_sets: dict[str, str] = {}  # what tells them apart, by their names, if there are several
    site_checks: dict[str, Json] = {}  # that of each feature set, by its name
    trained_them: bool = True  # or else they were finished runs, which do not belong to it

    def member_keys(self) -> dict[str, str]:
        return {name: key for runs in self.members.values() for name, key in runs.items()}


class RepeatedRecord(ComparisonRecord):
    """One model's runs with several seeds. `table` has each seed's headline score, and then that of them all."""

    kind: Literal["seeds"] = "seeds"
    unseen: str  # whom the scores are about, to follow "on"


class CohortsRecord(RunRecord):
    """A comparison inside each of several cohorts. `cells` are the table of models by cohorts, its header first."""

    kind: Literal["cohorts"] = "cohorts"
    members: dict[str, str]  # the names and keys of the comparisons
    cells: list[list[str]]

    def member_keys(self) -> dict[str, str]:
        return self.members


class EmbeddingRecord(RunRecord):
    """A vector for each bag. `task` is empty unless a model or a table gave one."""

    kind: Literal["embed"] = "embed"
    level: Level
    settings: dict[str, Json]  # the model's, if there was one
    samples: list[Sample]  # in the order of the vectors


class ScreenRecord(RunRecord):
    """Many targets, with a row for each."""

    kind: Literal["screen"] = "screen"
    table: list[Row]


class ClassifiedRecord(RunRecord):
    """A run that learnt to tell kinds of tile apart, with no outcome.

    Attributes:
        classifier: The key of its classifier, by which the rules that hold a copy of it are known.
        learnt_from: The slides behind that.
        galleries: The tiles that its report shows, under their titles.
    """

    task: str = ""
    classifier: str
    learnt_from: list[str]
    galleries: dict[str, list[ShownTile]]


class ExploreRecord(ClassifiedRecord):
    """The patterns of a cohort, each with a gallery. `outliers` are slides with their distances, the farthest first."""

    kind: Literal["explore"] = "explore"
    outliers: dict[str, float]


class SelectRecord(ClassifiedRecord):
    """A selection of tiles.

    Attributes:
        classes: Those of the regions that were its examples, unless all regions were.
        alike: The share of the marked slides' unmarked tiles that look like the examples.
        metrics: Its scores on marked slides that it did not learn from.
        accuracy: The rows of accuracy.csv.
        table: The rows of selection.csv.
    """

    kind: Literal["select"] = "select"
    classes: list[str]
    alike: float
    metrics: dict[str, Json]
    accuracy: list[Row]
    table: list[Row]


class SlideQuality(Fields):
    """What `qc` found of a slide. One with no features has only its `status`, and the reason among its `notes`."""

    slide_id: str
    status: str
    tissue_mm2: float | None = None
    tiles: int | None = None
    blurred_share: float | None = None
    scrap: bool = False
    distance: float | None = None  # from the rest of the cohort; above 1 is an outlier
    duplicate_of: str | None = None
    notes: list[str] = []


class QualityRecord(RunRecord):
    """A check of a cohort's slides, the worst first."""

    kind: Literal["qc"] = "qc"
    task: str = ""
    slides: list[SlideQuality]


RECORD_OF_KIND: dict[str, type[RunRecord]] = {
    "train": TrainingRecord,
    "predict": PredictionRecord,
    "calibrate": CalibrationRecord,
    "compare": ComparisonRecord,
    "seeds": RepeatedRecord,
    "cohorts": CohortsRecord,
    "embed": EmbeddingRecord,
    "screen": ScreenRecord,
    "qc": QualityRecord,
    "explore": ExploreRecord,
    "select": SelectRecord,
}


class Scores(Record):
    """metrics.json. A task may add sections."""

    stored_as = "scores"

    model_config = ConfigDict(extra="allow")
    checksummed = False

    metrics: dict[str, Json] = {}


class Derived(Sealed):
    """A result that is made from a run, and lies in its folder."""

    key: str
