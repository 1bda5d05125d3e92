"""The sentences of the methods paragraph that name the statistics."""

from wsi_pipeline.stages.cohort.samples import Covariate
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings


def statistics_text(
    task: Task, evidence: EvidenceSettings, covariates: list[Covariate], corrected: bool, compared: bool
) -> list[str]:
    sentences = ["Intervals are 95% percentile intervals from 1,000 bootstrap resamples of patients."]
    if corrected:
        sentences = [
            "The variance of each score came from 1,000 bootstrap resamples of patients, and was multiplied by "
            "1 + k/(k − 1) for the dependence between k folds (Nadeau and Bengio, 2003). Intervals are 95%: Wilson's "
            "for AUC, C-index and proportions, and widened percentile intervals otherwise."
        ]
    if covariates:
        sentences.append(
            f"A ridge model of {', '.join(each.name for each in covariates)} was fitted in each fold, with missing "
            "values imputed there, and was stacked with the slide score on held-out predictions for that fold's "
            "training patients. The gain over each part was tested by a paired t-test on the bootstrap variance. "
            f"The adjusted {task.scoring.effect_name.lower()} of each term is from one regression "
            "on the held-out slide score and the covariates, with Wald tests"
            + "; the slide score's variance was corrected likewise" * corrected
            + "."
        )
    if compared:
        sentences.append(
            "Each model was compared with the first by a paired t-test on that variance, with Holm's correction."
        )
    return sentences + task.presenting.evidence_text(evidence, corrected)
