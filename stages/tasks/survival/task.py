"""The survival task. Its objective and charts load torch and matplotlib, so they are imported on use."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.columns import read_events, read_times
from wsi_pipeline.stages.cohort.samples import Cohort, Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.cohort.task import Columns
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.tables import Table
from wsi_pipeline.stages.evaluate.predictions import Confidence, Part, Predictions, Row
from wsi_pipeline.stages.evaluate.scores.intervals import summarise
from wsi_pipeline.stages.evaluate.scores.metrics import Scored, patients_of
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.explain.task import Call, ExplanationTask, Mistake
from wsi_pipeline.stages.tasks.survival.family import ProportionalHazards
from wsi_pipeline.stages.tasks.survival.horizons import AtHorizon
from wsi_pipeline.stages.tasks.survival.metrics import concordance
from wsi_pipeline.stages.tasks.survival.risks import (
    RiskModel,
    by_patient,
    curve_times,
    high_risk,
    log_rank,
    risk_models,
    survival_curves,
)

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.objective import Objective
    from wsi_pipeline.stages.evaluate.drawing import Chart


class Survival(ExplanationTask):
    name = "survival"
    fields = ("time", "event")
    level = "patient"
    one_outcome_a_patient = "A patient has one survival time and status: correct the rows."
    headline, headline_title = "c_index", "C-index"
    near_chance = 0.55
    site_metrics = ("c_index",)
    shares = frozenset({"c_index"})
    effect_name = "Hazard ratio"
    output_label = "Risk"
    confidence_needs_training = True

    def read_outcome(self, table: Table, labels: LabelSettings, warnings: list[str]) -> Columns:
        column = labels.event or labels.censored
        assert labels.time and column
        events = read_events(table, column, bool(labels.censored), warnings)
        return {"event": (column, events), "time": (labels.time, read_times(table, labels.time, events, warnings))}

    def fault(self, values: Mapping[str, Any]) -> tuple[str, str] | None:
        if values["time"] < 0:
            return "time", "a negative time. Correct it, or empty the cell to leave the patient out."
        return None

    def describe_outcomes(self, cohort: Cohort) -> str:
        patients, events = len({sample.patient for sample in cohort.samples}), _count_events(cohort.samples)
        return f"{events} events, {patients - events} censored"

    def strata(self, samples: Sequence[Sample], bins: int) -> np.ndarray:
        return np.array([sample.event for sample in samples])

    def check_cohort(self, cohort: Cohort) -> None:
        if (events := _count_events(cohort.samples)) < 2:
            raise UsageError(
                f"Survival training needs at least 2 events, and the cohort has {events}. "
                "Check the flag: 1 means an event under --event, and no event under --censored."
            )

    def check_fold(self, cohort: Cohort, train: Sequence[Sample], test: Sequence[Sample], where: str) -> list[str]:
        if not _count_events(train):
            raise UsageError(f"{where} has no event to train on. Spread the events over the folds.")
        return [] if _count_events(test) else [f"{where} has no event to test on, so its C-index is undefined."]

    def fit_objective(self, classes: Sequence[str], training: Sequence[Sample], settings: TrainSettings) -> "Objective":
        from wsi_pipeline.stages.tasks.survival.objective import fit_objective

        return fit_objective(training, settings)

    def objectives(self) -> "Sequence[type[Objective]]":
        from wsi_pipeline.stages.tasks.survival.objective import Cox, DiscreteSurvival

        return [DiscreteSurvival, Cox]

    def scored(self, classes: Sequence[str], samples: Sequence[Sample], output: np.ndarray) -> Scored:
        times, events = _outcomes(samples)
        return Scored(patients_of(samples), times, output, events)

    def scoring_units(self, fold: Scored) -> Scored:
        """Survival is scored by patient, on the mean risk of a patient's rows."""
        if fold.events is None:
            raise ValueError("Cannot score survival without events.")
        _, first, owner = np.unique(fold.patients, return_index=True, return_inverse=True)
        if any((column != column[first][owner]).any() for column in (fold.truth, np.asarray(fold.events, bool))):
            raise ValueError("Cannot score a patient whose rows disagree on time or event.")
        return by_patient(fold)

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        return concordance(fold, weights)

    def site_dependence(self, patients: Sequence[Sample], sites: np.ndarray) -> float | None:
        return log_rank(*_outcomes(patients), sites)

    def fit_confidence(self, training: Scored | None, validation: Scored, coverage: float) -> Confidence:
        assert training
        return [asdict(RiskModel.fit(by_patient(training), by_patient(validation) if len(validation.truth) else None))]

    def truth_columns(self, sample: Sample) -> Row:
        return {"time": sample.time, "event": None if sample.event is None else int(sample.event)}

    def output_columns(self, part: Part, classes: Sequence[str]) -> list[Row]:
        groups = np.where(high_risk(part, part.output), "high", "low").tolist()
        horizons = part.extras.get("horizons", [])
        return [
            {"risk": risk, "risk_group": group}
            | {f"survival_{h:g}": value for h, value in zip(horizons, curve, strict=True)}
            for risk, group, curve in zip(
                part.output.tolist(), groups, survival_curves(part, horizons).tolist(), strict=True
            )
        ]

    def raw_columns(self, output: np.ndarray, classes: Sequence[str]) -> list[Row]:
        return [{"risk": risk} for risk in output.tolist()]

    def fewest(self, folds: Sequence[Scored], metric: str) -> int:
        return len({patient for fold in folds for patient in fold.patients[np.asarray(fold.events, bool)]})

    def family(self) -> type[ProportionalHazards]:
        return ProportionalHazards

    def check_evidence(self, evidence: EvidenceSettings, cohort: Cohort) -> None:
        super().check_evidence(evidence.model_copy(update={"horizons": ()}), cohort)
        longest = max((sample.time for sample in cohort.samples if sample.time is not None), default=np.inf)
        if beyond := [horizon for horizon in evidence.horizons if horizon >= longest]:
            raise UsageError(
                f"--horizons {beyond[0]:g}: nobody was followed beyond {longest:g}. Use the unit of --time."
            )

    def fit_extras(self, held_out: Scored | None, classes: Sequence[str], evidence: EvidenceSettings) -> dict[str, Any]:
        return {"horizons": sorted(evidence.horizons)} if evidence.horizons else {}

    def extra_metrics(self, predictions: Predictions) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        for horizon in predictions.parts[0].extras.get("horizons", ()):
            folds = []
            for part, fold in zip(predictions.scored_parts, predictions.scored(self), strict=True):
                chances = by_patient(replace(fold, output=survival_curves(part, [horizon])[part.scored_rows, 0]))
                folds.append(replace(chances, output=np.c_[by_patient(fold).output, chances.output]))
            scores = summarise(AtHorizon(horizon), folds, inflation=predictions.inflation)
            metrics |= {f"{name}_{horizon:g}": score for name, score in scores.items()}
        return metrics

    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        from statsmodels.duration.hazard_regression import PHReg

        times, events = _outcomes(samples)
        fitted = PHReg(times, design, events, ties="efron").fit()
        return fitted.params, fitted.bse

    def extra_tables(self, predictions: Predictions) -> dict[str, list[Row]]:
        times = curve_times([model for part in predictions.parts for model in risk_models(part)])
        rows = []
        for part in predictions.parts:
            for sample, curve in zip(part.samples, survival_curves(part, times), strict=True):
                points = zip(times.round(6).tolist(), curve.round(6).tolist(), strict=True)
                rows += [predictions.names(part, sample) | {"time": time, "survival": value} for time, value in points]
        return {"survival_curves": rows}

    def charts(self, predictions: Predictions) -> "list[Chart]":
        from wsi_pipeline.stages.tasks.survival.charts import kaplan_meier_chart

        patients = [by_patient(fold) for fold in predictions.scored(self)]
        high = [high_risk(part, each.output) for part, each in zip(predictions.scored_parts, patients, strict=True)]
        # Where test sets overlap, a patient is counted once: a test on repeated patients would flatter.
        once = np.unique(np.concatenate([each.patients for each in patients]), return_index=True)[1]
        columns = ([each.truth for each in patients], [np.asarray(each.events) for each in patients], high)
        times, events, groups = (np.concatenate(column)[once] for column in columns)
        return [kaplan_meier_chart(times, events, groups, predictions.inflation)]

    def call(self, row: Row, predictions: Predictions) -> Call:
        known = row.get("time") is not None
        truth = f"{'event' if row['event'] else 'censored'} at {row['time']:g}" if known else None
        return Call(truth, row["risk"], remark=f"{row['risk_group']} risk")

    def verdict(self, output: np.ndarray, classes: Sequence[str]) -> str:
        return f"risk {float(output):.3g}"

    def mistakes(self, part: Part, classes: Sequence[str]) -> Iterator[Mistake]:
        (times, events), risks = (
            _outcomes([part.samples[row] for row in part.scored_rows]),
            part.output[part.scored_rows],
        )
        for index in np.flatnonzero(events):
            outlived = risks[times > times[index]] > risks[index]
            if outlived.sum() > len(outlived) / 2:
                later = f"{outlived.sum()} of the {len(outlived)} in its fold who lasted longer"
                caption = f"event at {times[index]:g}, yet at lower risk than {later}"
                yield Mistake(outlived.sum() / len(risks), part, part.scored_rows[index], caption)

    def evidence_text(self, evidence: EvidenceSettings, corrected: bool) -> list[str]:
        groups = "Risk groups were cut at the median risk of the training patients, and compared by a log-rank test"
        weighted = "Time-dependent AUC (Uno) and Brier score (Graf) used inverse probability of censoring weights."
        return [f"{groups}{' with that correction' * corrected}."] + [weighted] * bool(evidence.horizons)

    def loss_text(self, settings: TrainSettings) -> str:
        if settings.survival_loss == "cox":
            return "the Cox partial likelihood"
        return f"a discrete-time survival likelihood over {settings.bins} bins"

    def penalty_text(self, settings: TrainSettings) -> str:
        pulled = settings.survival_loss == "discrete" and settings.proportional_pull
        return "a pull towards proportional hazards" if pulled else ""


def _outcomes(samples: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
    return np.array([sample.time for sample in samples], float), np.array([sample.event for sample in samples], bool)


def _count_events(samples: Sequence[Sample]) -> int:
    return len({sample.patient for sample in samples if sample.event})
