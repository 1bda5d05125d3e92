"""The columns and words of survival. Its charts are in `charts.py`, as they need matplotlib."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.samples import Sample, one_each
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.common.task.presenting import Call, Mistake, PresentingPart
from wsi_pipeline.stages.evaluate.confidence.coarse import two_figures
from wsi_pipeline.stages.evaluate.predictions import Confidence, Part, Predictions, Row
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings
from wsi_pipeline.stages.tasks.survival.outcome import times_and_events
from wsi_pipeline.stages.tasks.survival.risks import (
    curve_times,
    follow_up,
    high_risk,
    risk_models,
    survival_curves,
)

if TYPE_CHECKING:
    from wsi_pipeline.stages.evaluate.drawing import Chart


class SurvivalPresenting(PresentingPart):
    output_label = "Risk"
    mistake_rule = "A mistake is an event in a patient whose risk is below that of most who lasted longer."

    def truth_columns(self, sample: Sample) -> Row:
        return {"time": sample.time, "event": None if sample.event is None else int(sample.event)}

    def raw_columns(self, output: np.ndarray, classes: Sequence[str]) -> list[Row]:
        return [{"risk": risk} for risk in output.tolist()]

    def output_columns(self, part: Part, classes: Sequence[str]) -> list[Row]:
        rows = self.raw_columns(part.output, classes)
        horizons = part.extras.get("horizons", [])
        curves = survival_curves(part, horizons).tolist()
        for row, is_high, curve in zip(rows, high_risk(part, part.output), curves, strict=True):
            row["risk_group"] = "high" if is_high else "low"
            row |= {f"survival_{horizon:g}": chance for horizon, chance in zip(horizons, curve, strict=True)}
        return rows

    def extra_tables(self, predictions: Predictions) -> dict[str, list[Row]]:
        times = curve_times([model for part in predictions.parts for model in risk_models(part.confidence)])
        rows = []
        for part in predictions.parts:
            for sample, curve in zip(part.samples, survival_curves(part, times), strict=True):
                names = predictions.names(part, sample)
                for time, chance in zip(times.round(6).tolist(), curve.round(6).tolist(), strict=True):
                    rows.append(names | {"time": time, "survival": chance})
        return {"survival_curves": rows}

    def charts(self, predictions: Predictions) -> "list[Chart]":
        from wsi_pipeline.stages.tasks.survival.charts import kaplan_meier_chart

        return [kaplan_meier_chart(self.scoring, "kaplan_meier", {"Kaplan–Meier": predictions})]

    def cohorts_chart(self, cohorts: Mapping[str, Predictions]) -> "Chart":
        from wsi_pipeline.stages.tasks.survival.charts import kaplan_meier_chart

        return kaplan_meier_chart(self.scoring, "external_kaplan_meier", cohorts)

    def calibration_charts(self, cohorts: Mapping[str, Predictions]) -> "dict[str, Chart]":
        from wsi_pipeline.stages.tasks.survival.charts import calibration_charts

        return calibration_charts(self.scoring, cohorts)

    def call(self, row: Row, predictions: Predictions) -> Call:
        time = row.get("time")
        truth = None if time is None else f"{'event' if row['event'] else 'censored'} at {time:g}"
        return Call(truth, row["risk"], remark=f"{row['risk_group']} risk", truth_order=time)

    def verdict(self, output: np.ndarray, classes: Sequence[str], confidence: Confidence) -> str:
        return f"risk {float(output):.3g}"

    def case_confidence(self, part: Part, row: int, predictions: Predictions, metrics: Mapping[str, Any]) -> list[str]:
        end = follow_up(part.confidence)
        times = part.extras.get("horizons") or [two_figures(share * end) for share in (0.125, 0.25, 0.5)]
        curve = survival_curves(part, times)[row]
        chances = ", ".join(f"{chance:.0%} at time {time:g}" for chance, time in zip(curve, times, strict=True))
        return [
            f"The chance of no event is {chances}, in the unit of the training table.",
            "The risk only ranks patients. High means above the median of the model's own patients.",
        ]

    def mistakes(self, part: Part, classes: Sequence[str]) -> Iterator[Mistake]:
        times, events = times_and_events([part.samples[row] for row in part.scored_rows])
        risks = part.output[part.scored_rows]
        for index in np.flatnonzero(events):
            later = risks[times > times[index]]
            ranked_higher = int((later > risks[index]).sum())
            if ranked_higher > len(later) / 2:
                caption = (
                    f"event at {times[index]:g}, yet at lower risk than {ranked_higher} of the {len(later)} "
                    "in its fold who lasted longer"
                )
                yield Mistake(ranked_higher / len(risks), part, part.scored_rows[index], caption)

    def describe_target(self, labels: LabelSettings, classes: Sequence[str]) -> str:
        event = f"the event in {labels.event}" if labels.event else f"the event that {labels.censored} censors"
        return f"the risk of {event}, over {labels.time}"

    def describe_in_aggregate(self, samples: Sequence[Sample], classes: Sequence[str]) -> str:
        times, events = times_and_events(one_each(samples))
        mean_time = two_figures(float(times.mean()))
        return f"{events.sum()} events, {(~events).sum()} censored, mean time {mean_time:g}"

    def describe_outputs(self, classes: Sequence[str], confidence: Confidence, evidence: EvidenceSettings) -> list[str]:
        return [
            "A higher risk means an earlier event. It only ranks patients. "
            "risk_group is high above the median risk of the model's own patients.",
            "survival_curves.csv, and a column for each of --horizons, give the chance of no event by a time. "
            f"Times are in the unit of the training table, and go up to {follow_up(confidence):g}.",
        ]

    def evidence_text(self, evidence: EvidenceSettings, corrected: bool) -> list[str]:
        test = "a log-rank test with that correction" if corrected else "a log-rank test"
        sentences = [f"Risk groups were cut at the median risk of the training patients, and compared by {test}."]
        if evidence.horizons:
            sentences.append(
                "Time-dependent AUC (Uno) and Brier score (Graf) used inverse probability of censoring weights."
            )
        return sentences

    def loss_text(self, settings: TrainSettings) -> str:
        if settings.survival_loss == "cox":
            return "the Cox partial likelihood"
        return f"a discrete-time survival likelihood over {settings.bins} bins"

    def penalty_text(self, settings: TrainSettings) -> str:
        if settings.survival_loss == "discrete" and settings.proportional_pull:
            return "a pull towards proportional hazards"
        return ""
