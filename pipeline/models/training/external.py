"""External validation: the finished model on the cohorts that `--holdout` kept out of its training.

They go through the saved model exactly as `predict` would take them, so nothing is fitted on them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.models.model_folder import CARD_FILE, cohort_facts, origin_place, write_model
from wsi_pipeline.models.model_records import ExternalFacts, OriginRecord
from wsi_pipeline.models.origins import FoundOrigin, Origins
from wsi_pipeline.models.prediction.inference import Inference, InferenceTask
from wsi_pipeline.models.prediction.overlap import Overlap, seen_column
from wsi_pipeline.models.run_records import HeldOutRecord, PartRecord, Scores, TrainingRecord
from wsi_pipeline.models.run_step import on_a_worker
from wsi_pipeline.models.runs import ScoredRun
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.runner.files import write_atomic, write_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.workers.choice import Engines
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.evaluate.external import EXTERNAL, external_scores, external_tables

FEWEST_ON_A_CARD = 5  # patients. The name and the scores of a smaller cohort would say too much about one of them.


def validate_externally(
    partial: Path,
    record: TrainingRecord,
    scores: Scores,
    experiment: Experiment,
    features: FeatureSet,
    engines: Engines,
) -> TrainingRecord:
    """Add the held-out cohorts to a training run that is otherwise whole, and return its record with them.

    Args:
        partial: The run's temporary folder, with its model and the record of the model's patients.
        record: The run's record so far.
        scores: The content of its metrics.json so far.
    """
    if not experiment.cohort.held_out:
        return record
    model = _model_in(partial / "model", experiment)
    origin = origin_place(partial).open(OriginRecord)
    assert origin
    origins = Origins(FoundOrigin(origin.record, origin), local=None, calibrated=False)

    held_out = {}
    for name, cohort in experiment.cohort.held_out.items():
        inference = _infer(features.folder, model, experiment, name, engines)
        overlap = Overlap.find(origins, cohort, features, experiment.settings.evidence.match_ids)
        seen = overlap.seen(cohort.samples, inference.slide_means)
        seen_ids = [sample.id for sample, is_seen in zip(cohort.samples, seen, strict=True) if is_seen]
        held_out[name] = HeldOutRecord(
            part=_part(model, experiment, cohort.samples, inference, seen_column(origins, seen)),
            patients_known=cohort.patients_known,
            labelled=any(map(model.task.outcome.is_labelled, cohort.samples)),
            unseen=overlap.unseen,
            notes=overlap.notes(seen_ids, fate="count towards no score"),
        )
    record = record.model_copy(update={"held_out": held_out, "stamps": experiment.all_stamps})

    predictions = record.held_out_predictions()
    sections = external_scores(model.task, predictions)
    tables = external_tables(model.task, record.predictions(), scores.metrics, predictions, sections[EXTERNAL])
    for name, rows in tables.items():
        write_atomic(partial / f"{name}.csv", write_csv(rows))
    write_record(partial / "metrics.json", Scores(**scores.model_dump() | sections))
    _add_to_card(model, record, sections[EXTERNAL])
    return record


def validate_final(model_folder: Path, run: ScoredRun, experiment: Experiment, engines: Engines) -> None:
    """Give the card of a run's final model its own scores on the held-out cohorts."""
    record = run.record
    if not isinstance(record, TrainingRecord) or not record.held_out:
        return
    model = _model_in(model_folder, experiment)
    held_out = {}
    for name, of_ensemble in record.held_out.items():
        inference = _infer(run.folder, model, experiment, name, engines)
        seen = of_ensemble.part.columns["seen_in_training"]
        part = _part(model, experiment, of_ensemble.part.samples, inference, seen)
        held_out[name] = of_ensemble.model_copy(update={"part": part})
    own = record.model_copy(update={"held_out": held_out})
    _add_to_card(model, own, external_scores(model.task, own.held_out_predictions())[EXTERNAL])


def _model_in(folder: Path, experiment: Experiment) -> SavedModel:
    model = SavedModel.at(folder)
    assert model
    return replace(model, code=experiment.settings.network.code)


def _infer(folder: OutputFolder, model: SavedModel, experiment: Experiment, name: str, engines: Engines) -> Inference:
    source = BagSource(folder, experiment.features.name, experiment.held_out_stamps)
    task = InferenceTask(model, source, experiment.cohort.held_out[name].samples)
    inference: Inference = on_a_worker(task, engines, "Held-out predictions")
    return inference


def _part(
    model: SavedModel,
    experiment: Experiment,
    samples: Sequence[Sample],
    inference: Inference,
    seen: Sequence[int | None],
) -> PartRecord:
    part = model.uncalibrated_part(samples, inference.outputs, list(map(bool, seen)))
    part = replace(part, columns={"seen_in_training": seen})
    return PartRecord.of(model.calibrated(part, inference.bag_means, experiment.settings.evidence))


def _add_to_card(model: SavedModel, record: TrainingRecord, metrics: Mapping[str, Json]) -> None:
    external = {}
    for name, held_out in record.held_out.items():
        scored = [held_out.part.samples[row] for row in held_out.part.scored_rows]
        if len({sample.patient for sample in scored}) >= FEWEST_ON_A_CARD:
            external[name] = ExternalFacts(
                cohort=cohort_facts(model.task, scored, record.classes, held_out.patients_known),
                scored_on=held_out.unseen,
                metrics={metric: {"mean": own["mean"], "ci95": own["ci95"]} for metric, own in metrics[name].items()},
            )
    reference = model.reference()
    (model.folder / CARD_FILE).unlink()  # It is never among the files that model.json lists.
    write_model(model.folder, model.record.model_copy(update={"external": external}), reference)
