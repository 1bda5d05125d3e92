"""The columns, charts and words of survival. Charts need matplotlib, so they are imported on use."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.presenting import Call, Mistake, PresentingPart
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions, Row
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.tasks.survival.outcome import times_and_events
from wsi_pipeline.stages.tasks.survival.risks import (
    by_patient,
    curve_times,
    high_risk,
    risk_models,
    survival_curves,
)

if TYPE_CHECKING:
    from wsi_pipeline.stages.evaluate.drawing import Chart


class SurvivalPresenting(PresentingPart):
    output_label = "Risk"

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

        patients = [by_patient(fold) for fold in predictions.scored(self.scoring)]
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
            times_and_events([part.samples[row] for row in part.scored_rows]),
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
