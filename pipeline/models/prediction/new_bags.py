"""What `predict`, `embed` and `calibrate` share: each makes one run from the bags of a feature set."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple

from wsi_pipeline.features.bags import BagSource
from wsi_pipeline.features.feature_set import FeatureSet, open_set
from wsi_pipeline.features.keys import feature_identity
from wsi_pipeline.features.linked_sets import require_features
from wsi_pipeline.features.records import Features, MaskKind
from wsi_pipeline.features.slide_work import SlideWork
from wsi_pipeline.features.sources import find_slides
from wsi_pipeline.models.cohorts import without_forgotten
from wsi_pipeline.models.prediction.model_features import check_features, check_identity, require_regions, rules_of
from wsi_pipeline.models.run_records import Account, RunRecord
from wsi_pipeline.models.runs import Run
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.console import say, warn
from wsi_pipeline.runner.folder import OutputFolder, checked_name
from wsi_pipeline.runner.job import Job
from wsi_pipeline.runner.job_records import versions
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.settings.effects import check_no_slides, refuse_shard
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.cohort.samples import Cohort
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.evaluate.settings import EvidenceSettings


def check_source(command: str, settings: Settings, from_slides: bool) -> None:
    """Refuse a call that does not name one set of features: stored ones, or those of slides and one encoder."""
    refuse_shard(settings.jobs.shard)
    if not from_slides:
        check_no_slides(settings)
        require_features(OutputFolder(settings.out), settings.features)
    elif settings.features:
        raise UsageError(f"Give `{command}` either slides or --features, not both.")
    elif len(settings.extract.extractor) > 1:
        raise UsageError(f"`{command}` works on one encoder's features. Give one --extractor.")


class Made(NamedTuple):
    """A finished run, and what its report should say of this call."""

    run: Run[RunRecord]
    account: Account


@dataclass(frozen=True)
class NewBags:
    """A cohort of a feature set's bags, checked against the model that is to take them."""

    features: FeatureSet
    cohort: Cohort
    described: Features
    source: BagSource
    warnings: list[str]

    def key(self) -> list[object]:
        """Return what a result of these bags depends on."""
        cohort = self.cohort
        features = self.described.model_dump(exclude={"settings", "rules"})
        samples = [asdict(sample) for sample in cohort.samples]
        bags = [features, dict(self.source.stamps), *self.described.rule_keys]
        return [*bags, samples, cohort.task, cohort.level, cohort.patients_known]

    def run_fields(self, model: SavedModel, evidence: EvidenceSettings) -> dict[str, Any]:
        """Return what a run's record says of this model, used on these bags."""
        return model.record.described() | {
            "level": self.cohort.level,
            "features": self.described,
            "settings": model.record.settings | {"evidence": evidence.model_dump(mode="json")},
            "versions": versions(),
            "stamps": dict(self.source.stamps),
        }


@dataclass(frozen=True)
class BagsCommand(ABC):
    """One call of a command on new bags."""

    settings: Settings
    model: SavedModel | None

    command: ClassVar[str]
    default_name: ClassVar[str]

    @property
    def name(self) -> str:
        """The name of its run."""
        return self.settings.name or self.default_name

    @abstractmethod
    def read_cohort(self, slides: list[str]) -> Cohort:
        """Read the tables for these slides, and refuse whatever is wrong with the call. No bag is needed yet."""

    @abstractmethod
    def make(self, job: Job, features: FeatureSet) -> Made:
        """Make the run, or find it."""

    def check(self, from_slides: bool) -> None:
        """Refuse a call that is wrong whatever its slides are."""
        checked_name(self.name, "--name")
        if self.model:
            rules_of(self.model, self.settings)
        check_source(self.command, self.settings, from_slides)

    def stored_features(self, job: Job) -> FeatureSet:
        """Open the feature set that the call names, or else the one that fits its model."""
        if not self.model:
            return open_set(job.folder, self.settings)
        # The model says how its bags are made, whatever the set's slides were last run with.
        own: set[MaskKind] = {"blurred", "patterns"}
        own.update(rule.kind for rule in rules_of(self.model, self.settings) if rule.kind == "include")
        return self.with_model_rules(open_set(job.folder, self.settings, self.model.record.features, unmasked=own))

    def with_model_rules(self, features: FeatureSet) -> FeatureSet:
        """Choose the tiles as they were chosen for the model's training."""
        rules = rules_of(self.model, self.settings) if self.model else []
        if not self.model or not rules:
            return features
        check_identity(self.model, next(iter(features.stores.values())).identity, features.name)
        chosen = features.with_rules(rules)
        used = sum(map(chosen.tiles, chosen.stores))
        as_trained = " and ".join(rule.describe() for rule in rules)
        say(f"As in training, the model {as_trained}: {used} of {sum(map(features.tiles, features.stores))} are used.")
        return chosen

    def plan_slides(self, sources: Sequence[PathLike], download: bool) -> SlideWork:
        """Return the work that takes slides to bags. Wrong tables or weights are refused before any of it is done."""
        slides = find_slides(sources)
        self.read_cohort([slide.id for slide in slides])
        work = SlideWork(slides, self.settings, "extract", download=download, predicting=True)
        if self.model:
            require_regions(self.model, self.settings)
            for weights in work.weights:
                check_identity(self.model, feature_identity(self.settings, weights), "this call")
        return work

    def open_bags(self, features: FeatureSet) -> NewBags:
        """Read the cohort, refuse features that the model does not take, and give the warnings about them."""
        cohort = without_forgotten(self.read_cohort(list(features.stores)), features.folder)
        slides = cohort.slides
        described = features.describe(slides)
        warnings = [*features.warnings(slides), *cohort.notices()]
        if self.model:
            require_regions(self.model, self.settings, described.masks)
            warnings += check_features(self.model, described, self.settings.evidence.same_tile_width)
        for warning in warnings:
            warn(warning)
        return NewBags(features, cohort, described, features.source(slides), warnings)
