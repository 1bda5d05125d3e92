"""The records of runs, and of the results that are derived from one."""

from typing import Any, Literal, Self

import numpy as np
from pydantic import ConfigDict

from wsi_pipeline.models.model_records import Described, Learning
from wsi_pipeline.runner.records import Fields, Json, Record, Sealed
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.evaluate.predictions import Confidence, Part, Predictions, Row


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


class Account(Fields):
    """What a call knew of the slides around its cohort. It can change while the predictions stay the same."""

    flow: Flow
    warnings: list[str]


class PartRecord(Learning):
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
    sizes: dict[str, int] = {}

    @classmethod
    def of(cls, part: Part, **more: Any) -> Self:
        by_fold = None if part.fold_outputs is None else part.fold_outputs.tolist()
        alone = {source: output.tolist() for source, output in part.alone.items()}
        return cls(**vars(part) | {"output": part.output.tolist(), "fold_outputs": by_fold, "alone": alone} | more)

    def part(self) -> Part:
        output, by_fold = np.array(self.output), None if self.fold_outputs is None else np.array(self.fold_outputs)
        return Part(
            self.name,
            self.fold,
            self.samples,
            output,
            self.scored_rows,
            self.confidence,
            by_fold,
            self.columns,
            self.extras,
            {s: np.array(v) for s, v in self.alone.items()},
        )


class RunRecord(Sealed, Described, Account):
    """run.json. `stamps` names each bag that was used by its content. `unseen` says whom the scores are about.

    A training run has a `model_key`. A comparison has `members`, each model's runs with their keys, and a `table`,
    in place of `parts`. `samples` are in the order of the rows of its signatures or embeddings. A run of embeddings
    has no task unless a model or a table gave one.
    """

    stored_as = "run"

    kind: Literal["train", "predict", "compare", "embed", "screen"]
    key: str
    patients_known: bool
    labelled: bool = True
    corrected: bool = False  # whether its intervals allow for cross-validation
    unseen: str = "held-out slides"
    stamps: dict[str, str] = {}
    parts: list[PartRecord] = []
    samples: list[Sample] = []
    model_key: str | None = None
    members: dict[str, dict[str, str]] = {}
    table: list[Row] = []

    def predictions(self) -> Predictions:
        parts, coverage = [each.part() for each in self.parts], self.settings["evidence"]["coverage"]
        return Predictions(
            parts, self.classes, self.level, self.patients_known, self.labelled, coverage, self.covariates
        )


class Scores(Record):
    """metrics.json. A task may add sections."""

    stored_as = "scores"

    model_config = ConfigDict(extra="allow")
    checksummed = False

    metrics: dict[str, Json] = {}


class Derived(Sealed):
    key: str


class Evidence(Derived):
    """A bag's array has a row for each tile: its attention, then its evidence for each of `names`."""

    model: str
    output: Any
    names: list[str]


class Maps(Derived):
    """A bag's attention files. `at_hand` are the slides whose own files were there to draw on."""

    at_hand: list[str]
    region_scores: list[Row]
    notes: list[tuple[str, str]]  # a note and its slide


class Report(Derived):
    """What the page says beyond its run: the latest account, and the latest comparison that the run was in."""

    account: Account
    comparison: list[Row]
