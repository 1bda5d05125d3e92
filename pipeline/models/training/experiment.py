"""An experiment: one cohort, one set of folds and one way to train."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from statistics import median
from typing import ClassVar, Self

from wsi_pipeline.features.feature_set import FeatureSet
from wsi_pipeline.features.keys import VERSIONS
from wsi_pipeline.features.records import Features
from wsi_pipeline.models.cohorts import split_settings, training_cohort, training_reader
from wsi_pipeline.models.run_records import RunRecord, TrainingRecord
from wsi_pipeline.models.runs import run_at
from wsi_pipeline.models.training.trials import trials_of
from wsi_pipeline.runner.console import say, warn
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.config import Values
from wsi_pipeline.settings.effects import check_training, refuse_shard
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.cohort.covariates import describe_covariates
from wsi_pipeline.stages.cohort.reader import CohortReader, describe_cohort
from wsi_pipeline.stages.cohort.samples import Cohort, Sample, Split
from wsi_pipeline.stages.cohort.splits.folds import make_splits
from wsi_pipeline.stages.cohort.splits.own_file import SPLITS_FILE, splits_text
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.task import Task
from wsi_pipeline.stages.evaluate.combining import giveaways
from wsi_pipeline.stages.evaluate.parts import CrossValidated, Outputs
from wsi_pipeline.stages.evaluate.sites import SIGNIFICANT, site_dependence
from wsi_pipeline.stages.tasks.catalogue import TASKS
from wsi_pipeline.upgrade.earlier_folds import EARLIER_DRAWING
from wsi_pipeline.upgrade.unsound_folds import was_trained_wrongly

Divide = Callable[["Experiment"], Iterable[Split]]
"""Gives new folds of an experiment's cohort."""


@dataclass(frozen=True)
class Experiment:
    """A model to cross-validate.

    Attributes:
        name: The name of its run.
        stamps: A key of each training slide's bag.
        held_out_stamps: The same for the slides of `--holdout`.
        typical_tiles: The median number of tiles in a slide's bag.
        candidates: The members of `auto`, or the trials of a search. With these, no fold of it is trained: each is the
            average, or the best, of theirs.
        varied: For a candidate, the settings that set it apart.
        trial: Whether it is a trial of a search, whose failure to converge stops nothing.
        is_shared: Whether it is the network that the targets of `--joint` share.
    """

    name: str
    settings: Settings
    features: Features
    stamps: dict[str, str]
    cohort: Cohort
    splits: tuple[Split, ...]
    typical_tiles: int
    warnings: tuple[str, ...]
    candidates: tuple["Experiment", ...] = ()
    varied: Values = field(default_factory=dict)
    trial: bool = False
    held_out_stamps: dict[str, str] = field(default_factory=dict)
    is_shared: ClassVar[bool] = False

    @property
    def task(self) -> Task:
        return TASKS[self.cohort.task]

    @property
    def all_stamps(self) -> dict[str, str]:
        return self.stamps | self.held_out_stamps

    @property
    def averages(self) -> bool:
        """Whether its candidates are averaged, and not chosen among."""
        return bool(self.settings.network.members())

    @property
    def trained(self) -> list["Experiment"]:
        """Itself, or else those of its candidates, and of theirs, whose folds are trained."""
        return [model for candidate in self.candidates for model in candidate.trained] or [self]

    @property
    def learnt_from(self) -> "Experiment":
        """The experiment whose cohort and folds its weights learn from. Under `--joint`, that has other bags too."""
        return self

    def redivided(self, divide: Divide, suffix: str = "") -> Self:
        """Return it and its candidates on other folds, with a suffix to their names."""
        splits = tuple(divide(self))
        candidates = tuple(candidate.redivided(lambda _: splits, suffix) for candidate in self.candidates)
        return replace(self, name=self.name + suffix, splits=splits, candidates=candidates)

    def validation(self, fold: int) -> list[Sample]:
        return [self.cohort.samples[index] for index in self.splits[fold].validation]

    def cross_validated(self, outputs: Sequence[Outputs]) -> CrossValidated:
        balanced = self.settings.train.balance != "none"
        return CrossValidated(self.task, self.cohort, self.splits, outputs, self.settings.evidence, balanced)

    @cached_property
    def model_key(self) -> str:
        """A key of all that the trained weights depend on."""
        if self.candidates:
            return digest(VERSIONS["train"], self.averages, [candidate.model_key for candidate in self.candidates])
        data = [self.features.name, self.stamps, self.cohort.task, self.cohort.level, self.cohort.classes]
        rows = [[sample.for_training() for sample in self.cohort.samples], [asdict(split) for split in self.splits]]
        network, train = self.settings.network, self.settings.train
        version = VERSIONS["train"]
        if not network.is_linear and was_trained_wrongly(train, self.cohort, self.splits):
            version += 1
        return digest(version, data, rows, network.content(), train.content())

    @property
    def key(self) -> str:
        """A key of all that its run depends on: the weights, and how they are scored."""
        cohort = self.cohort
        clinical = [[sample.covariates, sample.group, sample.tied_to] for sample in cohort.samples]
        covariates = [asdict(covariate) for covariate in cohort.covariates]
        asked = [section.content() for section in (self.settings.labels, self.settings.split, self.settings.evidence)]
        asked += [{"rule": key} for key in self.features.rule_keys]
        if cohort.held_out:
            held_out = {name: [asdict(sample) for sample in own.samples] for name, own in cohort.held_out.items()}
            asked.append(
                {"held_out": held_out, "stamps": self.held_out_stamps, "ids": self.settings.evidence.match_ids}
            )
        return digest(VERSIONS["evaluate"], self.model_key, asked, clinical, covariates, cohort.patients_known)


def check_models(settings: Settings, models: Sequence[Settings]) -> None:
    """Refuse settings that are wrong, or that none of these models would use, before any work is spent on them."""
    refuse_shard(settings.jobs.shard)
    options = {name for model in models for name in _options_taken(model)}
    check_training(settings, models, options)
    trials = [trial for model in models if not model.network.is_linear for trial in trials_of(model)]
    tuned = {name for trial in trials for name in trial.values if name.startswith("network.")}
    taken = {f"network.{name}" for trial in trials for name in ("zscore", *_options_taken(trial.settings))}
    if tuned - taken:
        raise UsageError(f"[tune] varies {min(tuned - taken)}, which has no effect on this aggregator. Take it out.")


def _options_taken(model: Settings) -> Collection[str]:
    network = model.network.located()
    if not network.code or not network.options():
        return network.options().keys()
    from wsi_pipeline.stages.aggregate.networks.own import class_and_options

    return class_and_options(network.code, network)[1].keys()


def read_tables(features: FeatureSet, settings: Settings, others: Sequence[FeatureSet] = ()) -> CohortReader:
    """Read the label tables, and match them to a feature set's slides. The `others` have the same slides."""
    return training_reader(settings, features.stores.keys(), [features, *others])


def plan_training(features: FeatureSet, models: Mapping[str, Settings]) -> list[Experiment]:
    """Read the cohort, say what was read, and return an experiment for each named model."""
    settings = next(iter(models.values()))
    cohort = training_cohort(read_tables(features, settings), settings)
    experiments = plan_on_features(features, models, cohort)
    give_warnings(experiments)
    return experiments


def plan_on_features(features: FeatureSet, models: Mapping[str, Settings], cohort: Cohort) -> list[Experiment]:
    say(f"Features: {features.name}")
    return plan_experiments(features, models, cohort, heading="Cohort")


def give_warnings(experiments: Sequence[Experiment]) -> None:
    for warning in dict.fromkeys(warning for experiment in experiments for warning in experiment.warnings):
        warn(warning)


def plan_experiments(
    features: FeatureSet,
    models: Mapping[str, Settings],
    cohort: Cohort,
    heading: str,
    folds: tuple[Sequence[Split], Sequence[str]] | None = None,
) -> list[Experiment]:
    """Describe a cohort under a heading, and draw the folds of each named model.

    `folds` are the splits and the warnings about them, where those were drawn for several targets together.
    """
    task = TASKS[cohort.task]
    slides = cohort.slides
    say(f"{heading}: {describe_cohort(task, cohort)}")
    for name, held_out in cohort.held_out.items():
        say(f"Held out as {name}: {describe_cohort(task, held_out)}")
    for line in describe_covariates(cohort):
        say(f"Covariate {line}")
    everyone = [*slides, *cohort.held_out_slides]
    features.describe(everyone)  # This refuses held-out tiles of another width.
    shared_warnings = [
        *features.warnings(everyone),
        *cohort.notices(),
        *_site_warnings(cohort),
        *giveaways(task, cohort),
    ]
    without_coords = sum(not features.stores[slide].has_coords for slide in everyone)

    experiments = []
    for name, given in models.items():
        # The model records the patient column that was really used, so that `predict` can look for the same.
        labels = given.labels.model_copy(update={"patient_column": cohort.patient_columns})
        settings = given.model_copy(update={"network": given.network.located(), "labels": labels})
        splits, of_folds = folds or make_splits(task, cohort, split_settings(settings), settings.train.seed, labels)
        warnings = list(of_folds)
        if without_coords and settings.network.uses_positions:
            warnings.append(f"{without_coords} slides have no tile coordinates, so their stored order stands in.")
        experiment = Experiment(
            name=name,
            settings=settings,
            features=features.describe(slides),
            stamps=features.stamps(slides),
            held_out_stamps=features.stamps(cohort.held_out_slides),
            cohort=cohort,
            splits=tuple(splits),
            typical_tiles=int(median(features.tiles(slide) for slide in slides)),
            warnings=(*shared_warnings, *warnings),
        )
        experiments.append(experiment)
    if not folds:
        experiments = _keeping_earlier_folds(features.folder, experiments)
    if len(experiments) == 1 and (earlier := _earlier_training(features.folder, experiments[0])):
        return [earlier]
    return list(map(_with_candidates, experiments))


def _keeping_earlier_folds(folder: OutputFolder, experiments: list[Experiment]) -> list[Experiment]:
    """Put all of the experiments on the folds that an earlier release drew, if one of them was trained on those."""
    has_checkpoints = any(folder.root.glob("checkpoints/*"))
    if not has_checkpoints and not any(folder.run(experiment.name).exists() for experiment in experiments):
        return experiments
    redrawn = []
    for experiment in experiments:
        settings = experiment.settings
        inputs = (experiment.task, experiment.cohort, split_settings(settings), settings.train.seed, settings.labels)
        try:
            splits, _ = make_splits(*inputs, drawing=EARLIER_DRAWING)
        except UsageError:  # No earlier release can have trained on them.
            return experiments
        redrawn.append(replace(experiment, splits=tuple(splits)))
    for earlier, today in zip(redrawn, experiments, strict=True):
        if earlier.splits != today.splits and _was_trained_on(folder, earlier):
            say(
                f"{earlier.name} keeps the division of its patients that an earlier release drew. Another --name gets "
                f"folds that last as the cohort changes, or these with --splits {earlier.name}."
            )
            return redrawn
    return experiments


def _was_trained_on(folder: OutputFolder, experiment: Experiment) -> bool:
    """Tell whether the run of the experiment's name, or else an unfinished training, has these very folds."""
    record = run_at(folder.run(experiment.name)).read_record(RunRecord)
    if isinstance(record, TrainingRecord):
        cohort = experiment.cohort
        if SPLITS_FILE in record.files:
            return record.vouches_for(SPLITS_FILE, splits_text(cohort, experiment.splits).encode())
        tested = [[cohort.samples[index].id for index in split.test] for split in experiment.splits]
        return tested == [[sample.id for sample in part.samples] for part in record.parts]
    return not experiment.settings.tune and folder.checkpoints(_with_candidates(experiment).model_key).exists()


def _earlier_training(folder: OutputFolder, experiment: Experiment) -> Experiment | None:
    """Return the experiment without the floor, if its run holds just those folds from before there was one."""
    settings = experiment.settings
    if settings.network.is_linear or settings.train.floor_share is not None:
        return None
    stored = run_at(folder.run(experiment.name)).open(RunRecord)
    if not stored or not isinstance(stored.record, TrainingRecord):
        return None
    if any(part.floor_share is not None for part in stored.record.parts):
        return None
    train = settings.train.model_copy(update={"floor_share": 0.0})
    earlier = _with_candidates(replace(experiment, settings=settings.model_copy(update={"train": train})))
    if earlier.model_key != stored.record.model_key:
        return None
    say(
        f"{experiment.name} keeps the folds that an earlier release trained, which are not shrunk toward the linear "
        "floor. To train with today's defaults, give another --name."
    )
    return earlier


def _with_candidates(experiment: Experiment) -> Experiment:
    """Add the members of `auto`, or the trials of a search, and decide the settings that depend on the bags' size."""
    given = experiment.settings
    candidates = _members(experiment) or _trials(experiment)
    train = given.train.for_bags(experiment.typical_tiles)
    if given.network.is_linear:
        train = train.model_copy(update={"epoch_tiles": 0, "floor_share": 0.0})
    settings = given.model_copy(update={"train": train, "tune": given.tune if candidates else {}})
    return replace(experiment, settings=settings, candidates=tuple(candidates))


def _members(experiment: Experiment) -> list[Experiment]:
    members = []
    for network in experiment.settings.network.members():
        member = replace(
            experiment,
            name=f"{experiment.name} {network.aggregator}",
            settings=experiment.settings.model_copy(update={"network": network}),
            varied={"aggregator": network.aggregator},
        )
        members.append(_with_candidates(member))
    return members


def _trials(experiment: Experiment) -> list[Experiment]:
    """`linear` has none, since it chooses its one setting itself."""
    trials = [] if experiment.settings.network.is_linear else trials_of(experiment.settings)
    if trials and not all(split.validation for split in experiment.splits):
        raise UsageError("[tune] chooses on validation patients, and a fold has none. Raise split.validation_share.")
    distinct: dict[str, Experiment] = {}
    for number, trial in enumerate(trials, 1):
        name = f"{experiment.name} trial {number}"
        model = _with_candidates(
            replace(experiment, name=name, settings=trial.settings, varied=trial.values, trial=True)
        )
        distinct.setdefault(model.model_key, model)
    if len(distinct) < len(trials):
        say(f"{experiment.name}: {len(trials)} trials give {len(distinct)} different models, and each is trained once.")
    return list(distinct.values())


def _site_warnings(cohort: Cohort) -> list[str]:
    p = site_dependence(TASKS[cohort.task], cohort.samples)
    if p is None or p >= SIGNIFICANT:
        return []
    return [f"The site alone predicts the label (p = {p:.2g}). A model can score by recognising the site."]
