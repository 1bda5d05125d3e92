"""A learning curve: the score when each fold is trained on growing shares of its patients.

Every point is scored on the run's own test patients, and the last point is the run itself.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wsi_pipeline.models.derived import DerivedStep, derived_place
from wsi_pipeline.models.run_records import Derived
from wsi_pipeline.models.runs import ComparisonRun, Run, ScoredRun
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.models.training.merged_fold import fold_steps
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.stages.cohort.samples import Split
from wsi_pipeline.stages.cohort.splits.thinning import thinned, training_patients
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.common.task.scoring import Scored
from wsi_pipeline.stages.evaluate.predictions import Row
from wsi_pipeline.stages.evaluate.scores.intervals import interval_cells, summarise
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings

LEARNING_CURVE = "learning_curve"
SHARES = (0.125, 0.25, 0.5, 0.75)


class LearningCurveRecord(Derived):
    """The rows of learning_curve.csv, from the fewest patients to the most."""

    rows: list[Row]


@dataclass(frozen=True)
class LearningCurveStep(DerivedStep[LearningCurveRecord]):
    """Writes learning_curve.csv, once the folds of the `smaller_experiments` are trained."""

    run: ScoredRun
    kind = LearningCurveRecord

    def fill(self, partial: Path, whole: Experiment, smaller: Mapping[float, Experiment]) -> LearningCurveRecord:
        rows = [self._row(share, experiment, self._tested(experiment)) for share, experiment in smaller.items()]
        rows.append(self._row(1.0, whole, self.run.scored()))
        write_atomic(partial / f"{LEARNING_CURVE}.csv", write_csv(rows))
        return LearningCurveRecord(key=self.key, rows=rows)

    def _tested(self, experiment: Experiment) -> list[Scored]:
        outputs = [step.record().outputs for step in fold_steps(self.folder, experiment)]
        # Few patients cannot set an operating point, and the headline score needs none.
        cross_validated = replace(experiment.cross_validated(outputs), evidence=EvidenceSettings())
        parts = cross_validated.parts(cross_validated.fit_folds())
        return [part.scored(experiment.task.scoring, experiment.cohort.classes) for part in parts]

    def _row(self, share: float, experiment: Experiment, folds: Sequence[Scored]) -> Row:
        scoring = experiment.task.scoring
        headline = summarise(scoring, folds, inflation=self.run.predictions.inflation)[scoring.headline]
        return {
            "share": share,
            "patients": training_patients(experiment.cohort, experiment.splits),
            "metric": scoring.headline,
            "score": headline["mean"],
            **interval_cells(headline["ci95"]),
        }


def smaller_experiments(experiment: Experiment) -> dict[float, Experiment]:
    """Return the experiment on each share of its patients. A share that leaves out nobody more is skipped."""
    smaller: dict[float, Experiment] = {}
    larger = experiment
    for share in reversed(SHARES):
        own = _on_share(experiment, share)
        if own.splits != larger.splits:
            smaller[share] = own
            larger = own
    return dict(sorted(smaller.items()))


def learning_curves(run: Run) -> dict[str, list[list[Row]]]:
    """Return the curves that a run has, or that a comparison's runs have: by model, one for each seed."""
    members = run.members() if isinstance(run, ComparisonRun) else {run.name: [run]}
    curves = {}
    for model, runs in members.items():
        records = (derived_place(member, LEARNING_CURVE).read_record(LearningCurveRecord) for member in runs)
        if of_seeds := [record.rows for record in records if record]:
            curves[model] = of_seeds
    return curves


def _on_share(experiment: Experiment, share: float) -> Experiment:
    def divide(whole: Experiment) -> list[Split]:
        return [thinned(whole.task, whole.cohort, split, share, whole.settings.train.seed) for split in whole.splits]

    return experiment.redivided(divide, suffix=f" on {share:.0%}")
