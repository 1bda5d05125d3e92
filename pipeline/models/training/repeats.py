"""`train --seeds`: one training for each seed, and a run that scores them together."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.models.model_records import MEAN_FEATURES
from wsi_pipeline.models.run_records import Account, RepeatedRecord, RunRecord, Scores
from wsi_pipeline.models.run_step import RunStep
from wsi_pipeline.models.runs import ComparisonRun, ScoredRun
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.models.training.running import Summary, Training, train_all
from wsi_pipeline.models.training.training_run import permutation_p
from wsi_pipeline.runner.files import write_atomic, write_record
from wsi_pipeline.runner.folder import checked_name
from wsi_pipeline.runner.job import Job
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.step import ensure
from wsi_pipeline.settings.config import changed
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.external import EXTERNAL
from wsi_pipeline.stages.evaluate.predictions import Predictions, Row
from wsi_pipeline.stages.evaluate.results import all_scores, prediction_table
from wsi_pipeline.stages.evaluate.scores.intervals import interval_cells


class RepeatedStep(RunStep):
    """Writes the scores over all seeds' folds, and their predictions in one table."""

    def fill(
        self, partial: Path, runs: Mapping[int, ScoredRun], experiments: Sequence[Experiment], account: Account
    ) -> RunRecord:
        first = next(iter(runs.values()))
        task = first.task
        rows = [{"seed": seed} | row for seed, run in runs.items() for row in prediction_table(task, run.predictions)]
        write_atomic(partial / "predictions.csv", write_csv(rows))

        together = Predictions.repeated({seed: run.predictions for seed, run in runs.items()})
        scores = all_scores(task, together, permutation_p(experiments, together, first.stored.array(MEAN_FEATURES)))
        if first.held_out:
            scores[EXTERNAL] = {cohort: _held_out_metrics(runs, cohort) for cohort in first.held_out}
        if site_check := first.scores().model_dump().get("site_check"):
            scores["site_check"] = site_check
        write_record(partial / "metrics.json", Scores(**scores, seeds=list(runs)))

        metrics = {f"seed {seed}": run.scores().metrics for seed, run in runs.items()} | {"all": scores["metrics"]}
        return self.record(
            RepeatedRecord,
            account,
            **first.record.described(),
            patients_known=first.record.patients_known,
            members={experiments[0].settings.network.label: {run.name: run.record.key for run in runs.values()}},
            table=[_headline_row(name, task.scoring.headline, own) for name, own in metrics.items()],
            corrected=first.record.corrected,
            unseen=first.record.unseen,
        )


def runs_by_seed(name: str, settings: Settings) -> dict[str, Settings]:
    """Return the names and settings of a training's runs. Seeds from a config file are for `compare` alone."""
    seeds = dict.fromkeys(settings.compare.seeds if "compare.seeds" in settings.set_by_call else ())
    runs = {}
    for seed in seeds:
        own_name = checked_name(f"{name}-seed{seed}", "--name") if len(seeds) > 1 else name
        runs[own_name] = changed(settings, {"train.seed": seed}, "--seeds")
    return runs or {name: settings}


def train_repeats(job: Job, name: str, experiments: Sequence[Experiment], features: FeatureSet) -> Training:
    """Train the experiments of `runs_by_seed`. If there are several and all finish, sum them up under this name."""
    training = train_all(job, experiments, features)
    if len(experiments) > 1 and len(training.runs) == len(experiments):
        runs = {experiment.settings.train.seed: training.runs[experiment.name].run for experiment in experiments}
        key = digest("seeds", [(run.name, run.key) for run in runs.values()])
        account = training.runs[experiments[0].name].account
        stored = ensure(RepeatedStep(job.folder, name, key), runs, experiments, account)
        training.summary = Summary(ComparisonRun(job.folder, stored), account)
    return training


def _held_out_metrics(runs: Mapping[int, ScoredRun], cohort: str) -> Json:
    together = Predictions.repeated({seed: run.held_out[cohort] for seed, run in runs.items()})
    return all_scores(next(iter(runs.values())).task, together)["metrics"]


def _headline_row(name: str, headline: str, metrics: Json) -> Row:
    score = metrics[headline]
    return {"model": name, "metric": headline, "mean": score["mean"], **interval_cells(score["ci95"])}
