"""Writing a model's folder, which can be shared, and beside it the record of its patients, which stays in the run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.records import Features
from wsi_pipeline.models.card import card_markdown
from wsi_pipeline.models.model_records import CohortFacts, Described, ModelRecord, OriginRecord, SavedFold
from wsi_pipeline.runner.files import write_atomic
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.stored import Place, seal
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.cohort.tcga import site_of
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.combining import Combiner
from wsi_pipeline.stages.evaluate.confidence.familiarity import Reference
from wsi_pipeline.stages.evaluate.confidence.recognition import Members

MODEL_FILE = "model.json"
REFERENCE_FILE = "cohort.safetensors"
CARD_FILE = "README.md"
SHARED_SECTIONS = ("labels", "network", "train", "evidence", "tune", "final")


def weights_file(fold: int) -> str:
    return f"fold-{fold}.safetensors"


def origin_place(run: Path) -> Place:
    return Place(run / "origin", "origin.json")


def shareable(described: Described, replaced: Mapping[str, Json] | None = None) -> Json:
    """Return a model's description without the paths, values and names that belong to the place where it was made.

    `replaced` has sections that take the place of its own settings'.
    """
    sections = described.settings | dict(replaced or {})
    settings = {name: values for name, values in sections.items() if name in SHARED_SECTIONS}
    settings["labels"] = LabelSettings(**settings["labels"]).for_sharing().model_dump(mode="json")
    return described.described() | {"settings": settings, "features": _shareable_features(described.features)}


def _shareable_features(features: Features) -> Features:
    """A resolution that was given for the training slides says nothing of other slides."""
    settings = {name: dict(values) for name, values in features.settings.items() if name != "slides"}
    if "extract" in settings:
        settings["extract"]["weights"] = []
    return features.model_copy(update={"name": "", "settings": settings})


def saved_fold(task: Task, description: Mapping[str, Any], combiner: Combiner | None) -> SavedFold:
    """Return a trained fold as a saved model keeps it."""

    def cleaned(model: Mapping[str, Any]) -> Json:
        if "members" in model:
            return {**model, "members": [cleaned(member) for member in model["members"]]}
        return {**model, "task": task.objective.shareable(model["task"])}

    return SavedFold(model=cleaned(description), combiner=combiner)


def cohort_facts(task: Task, samples: Sequence[Sample], classes: Sequence[str], patients_known: bool) -> CohortFacts:
    return CohortFacts(
        patients=len({sample.patient for sample in samples}),
        patients_known=patients_known,
        slides=sum(len(sample.slides) for sample in samples),
        sites=len(set(map(site_of, samples)) - {None}),
        outcomes=task.presenting.describe_in_aggregate(samples, classes),
    )


def encoder_weights(features: Features) -> list[str]:
    """Return the local files of weights that some features were made with."""
    return list(features.settings.get("extract", {}).get("weights", []))


def write_model(folder: Path, record: ModelRecord, reference: Reference) -> None:
    """Finish a model folder, in which the folds' weights lie already.

    The card is not among the files that model.json vouches for, so that whoever publishes the model can edit it.
    """
    write_atomic(folder / REFERENCE_FILE, safetensors.numpy.save(asdict(reference)))
    seal(folder, MODEL_FILE, record)
    write_atomic(folder / CARD_FILE, card_markdown(record))


def write_origin(
    run: Path, features: FeatureSet, samples: Sequence[Sample], patients_known: bool, of_slides: Iterable[np.ndarray]
) -> None:
    """Keep in a run what recognises its model's patients. `of_slides` are their slides' mean features."""
    place = origin_place(run)
    slides = [slide for sample in samples for slide in sample.slides]
    record = OriginRecord(
        members=Members.of(samples, patients_known),
        fingerprints=sorted(features.stores[slide].fingerprint for slide in slides),
        mean_features="slides.safetensors",
        weights=encoder_weights(features.describe(slides)),
    )
    write_atomic(place.file(record.mean_features), safetensors.numpy.save({"signatures": np.stack(list(of_slides))}))
    seal(place.root, place.record, record)
