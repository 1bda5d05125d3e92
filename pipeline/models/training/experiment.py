"""An experiment: one cohort, one set of folds and one way to train."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from statistics import median

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.plans import VERSIONS
from wsi_pipeline.features.records import Features
from wsi_pipeline.models.cohorts import training_reader
from wsi_pipeline.models.training.trials import trials_of
from wsi_pipeline.runner.console import say, warn
from wsi_pipeline.runner.records import digest
from wsi_pipeline.settings.config import Values
from wsi_pipeline.settings.sections import Modelling, Settings
from wsi_pipeline.stages.cohort.covariates import describe_covariates
from wsi_pipeline.stages.cohort.reader import CohortReader, describe_cohort
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.combining import giveaways
from wsi_pipeline.stages.evaluate.parts import CrossValidated, Outputs
from wsi_pipeline.stages.evaluate.sites import SIGNIFICANT, site_dependence
from wsi_pipeline.stages.tasks.catalogue import TASKS


@dataclass(frozen=True)
class Experiment:
    """With `candidates`, no fold of it is trained: each is the average, or the best, of theirs.

    `varied` are the settings that set a candidate apart. The failure of a `trial` to converge stops nothing.
    """

    name: str
    settings: Modelling
    features: Features
    stamps: dict[str, str]
    cohort: Cohort
    splits: tuple[Split, ...]
    typical_tiles: int
    warnings: tuple[str, ...]
    candidates: tuple["Experiment", ...] = ()
    varied: Values = field(default_factory=dict)
    trial: bool = False

    @property
    def task(self) -> Task:
        return TASKS[self.cohort.task]

    @property
    def averages(self) -> bool:
        return bool(self.settings.network.members())

    @property
    def trained(self) -> list["Experiment"]:
        """Itself, or else those of its candidates, and of theirs, whose folds are trained."""
        return [leaf for each in self.candidates for leaf in each.trained] or [self]

    def validation(self, fold: int) -> list[Sample]:
        return [self.cohort.samples[index] for index in self.splits[fold].validation]

    def cross_validated(self, outputs: Sequence[Outputs]) -> CrossValidated:
        balanced = self.settings.train.balance != "none"
        return CrossValidated(self.task, self.cohort, self.splits, outputs, self.settings.evidence, balanced)

    @cached_property
    def model_key(self) -> str:
        """Covers all that the trained weights depend on."""
        if self.candidates:
            return digest(VERSIONS["train"], self.averages, [each.model_key for each in self.candidates])
        data = [self.features.name, self.stamps, self.cohort.task, self.cohort.level, self.cohort.classes]
        rows = [[sample.for_training() for sample in self.cohort.samples], [asdict(split) for split in self.splits]]
        return digest(VERSIONS["train"], data, rows, self.settings.network.content(), self.settings.train.content())

    @property
    def key(self) -> str:
        beside = (
            [[each.covariates, each.group] for each in self.cohort.samples],
            list(map(asdict, self.cohort.covariates)),
        )
        asked = [each.content() for each in (self.settings.labels, self.settings.split, self.settings.evidence)]
        return digest(VERSIONS["evaluate"], self.model_key, asked, beside, self.cohort.patients_known)


def read_tables(features: FeatureSet, settings: Settings) -> CohortReader:
    """Read the label tables, and match them to a feature set's slides."""
    contents = {slide: store.fingerprint for slide, store in features.stores.items()}
    return training_reader(settings, contents.keys(), contents)


def plan_experiments(
    features: FeatureSet, variants: Mapping[str, Settings], cohort: Cohort, warn: Callable[[str], None] = warn
) -> list[Experiment]:
    """Say what was read, and draw the folds of each named variant."""
    task = TASKS[cohort.task]
    slides = [slide for sample in cohort.samples for slide in sample.slides]
    say(f"Features: {features.name}\nCohort: {describe_cohort(task, cohort)}")
    for line in describe_covariates(cohort):
        say(f"Covariate {line}")
    shared = [
        *features.warnings(slides),
        *cohort.notices(),
        *_data_warnings(features, cohort),
        *giveaways(task, cohort),
    ]
    typical = int(median(features.stores[slide].tiles for slide in slides))
    unplaced = sum(not features.stores[slide].has_coords for slide in slides)
    experiments = []
    for name, given in variants.items():
        settings = given.model_copy(
            update={
                "network": given.network.located(),
                "labels": given.labels.model_copy(update={"patient_column": cohort.patient_columns}),
            }
        )
        splits, warnings = make_splits(task, cohort, settings.split, settings.train.seed, settings.labels)
        if unplaced and settings.network.uses_positions:
            warnings.append(f"{unplaced} slides have no tile coordinates; their stored order stands in for position.")
        described, stamps = features.describe(slides), features.stamps(slides)
        plain = Experiment(name, settings, described, stamps, cohort, tuple(splits), typical, (*shared, *warnings))
        experiments.append(_with_candidates(plain))
    for warning in dict.fromkeys(warning for experiment in experiments for warning in experiment.warnings):
        warn(warning)
    return experiments


def _with_candidates(plain: Experiment) -> Experiment:
    """Add the members of `auto`, or the trials of a search. `linear` chooses its one setting itself."""

    def candidate(name: str, settings: Modelling, varied: Values, trial: bool) -> Experiment:
        return _with_candidates(
            replace(plain, name=f"{plain.name} {name}", settings=settings, varied=varied, trial=trial)
        )

    given = plain.settings
    found = [
        candidate(each.aggregator, given.model_copy(update={"network": each}), {"aggregator": each.aggregator}, False)
        for each in given.network.members()
    ]
    if not found and not given.network.is_linear and (trials := trials_of(given)):
        if not all(split.validation for split in plain.splits):
            raise UsageError(
                "[tune] chooses on validation patients, and a fold has none. Raise split.validation_share."
            )
        found = [candidate(f"trial {n}", own, values, True) for n, (values, own) in enumerate(trials, 1)]
        found = list({each.model_key: each for each in reversed(found)}.values())[::-1]
        if len(found) < len(trials):
            say(f"{plain.name}: {len(trials)} trials give {len(found)} different models, and each is trained once.")
    train = given.train.for_bags(plain.typical_tiles)
    settings = given.model_copy(update={"train": train, "tune": given.tune if found else {}})
    return replace(plain, settings=settings, candidates=tuple(found))


def _data_warnings(features: FeatureSet, cohort: Cohort) -> list[str]:
    warnings = []
    if (p := site_dependence(TASKS[cohort.task], cohort.samples)) is not None and p < SIGNIFICANT:
        warnings.append(f"The site alone predicts the label (p = {p:.2g}). A model can score by recognising the site.")
    return warnings
