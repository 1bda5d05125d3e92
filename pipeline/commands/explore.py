"""`explore` and `select`: kinds of tile, from stored features and with no labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from wsi_pipeline.commands.result import Result, announce
from wsi_pipeline.features.feature_set import open_set
from wsi_pipeline.features.linked_sets import require_features
from wsi_pipeline.features.masking.review import Review
from wsi_pipeline.features.masking.tile_rules import EXPLORE, SETTING_OF_KIND
from wsi_pipeline.models.patterns.exploring import explore_set
from wsi_pipeline.models.patterns.selecting import select_in_set
from wsi_pipeline.models.run_records import Account, ClassifiedRecord
from wsi_pipeline.models.runs import Run
from wsi_pipeline.reports.patterns.gallery import ensure_gallery
from wsi_pipeline.reports.report import ensure_report
from wsi_pipeline.runner.folder import OutputFolder, checked_name
from wsi_pipeline.runner.job import Job, open_job
from wsi_pipeline.settings.config import Config, Overrides, PathLike, Values, build_settings, given_values, read_configs
from wsi_pipeline.settings.keyword_types import ExploreFlags, SelectFlags
from wsi_pipeline.settings.keywords import takes_flags
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.patterns.clustering import MOST_PATTERNS, USUAL_PATTERNS
from wsi_pipeline.stages.segment.settings import REGION_SETTINGS


@takes_flags
def explore(
    *,
    patterns: int | None = None,
    slide_folder: PathLike | None = None,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[ExploreFlags],
) -> Result:
    """Cluster the tiles of a feature set into patterns. With `labels`, also say which go with which column.

    Args:
        patterns: How many to find. By default, 12.
        slide_folder: Where the slides are now, if they have moved. Only the pictures of tiles need them.
        config: TOML files or recipes. The patterns that they leave out of the bags are explored too.
        settings: Any settings by name, as `--set` gives them.
        flags: The command's flags, as keywords.
    """
    patterns = USUAL_PATTERNS if patterns is None else patterns
    if not 2 <= patterns <= MOST_PATTERNS:
        raise UsageError(f"--patterns {patterns}: give a number from 2 to {MOST_PATTERNS}.")
    chosen = _settings(config, given_values(settings, flags), unused=("bags.drop_patterns", "bags.patterns_from"))
    name = checked_name(chosen.name or EXPLORE, "--name")
    with open_job(chosen, "explore") as job:
        features = open_set(job.folder, chosen, unmasked=["patterns"])
        return _report(job, *explore_set(job, name, patterns, chosen, features), slide_folder)


@takes_flags
def select(
    *,
    examples: PathLike | None = None,
    examples_classes: str | Sequence[str] | None = None,
    slide_folder: PathLike | None = None,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[SelectFlags],
) -> Result:
    """Learn which tiles are like a few marked regions, and write such regions for every slide of a feature set.

    Args:
        examples: A folder with a region file for each marked slide. By default, what was drawn in the viewer.
        examples_classes: The classes of region to select, where there are several. The others are counter-examples.
        slide_folder: Where the slides are now, if they have moved. Only the pictures of tiles need them.
        config: TOML files or recipes. Their regions and other masks do not apply: every stored tile is classified.
        settings: Any settings by name, as `--set` gives them.
        flags: The command's flags, as keywords.
    """
    masks = ("bags.", *(f"segment.{name}" for name in REGION_SETTINGS))
    chosen = _settings(config, given_values(settings, flags), unused=masks)
    name = checked_name(chosen.name or "select", "--name")
    folder = Path(examples).expanduser() if examples else Review(OutputFolder(chosen.out)).examples_folder
    if not examples and not folder.is_dir():
        raise UsageError("`select` learns from regions. Give --examples FOLDER, or draw some in `wsi-pipeline view`.")
    classes = examples_classes.split(",") if isinstance(examples_classes, str) else examples_classes or ()
    with open_job(chosen, "select") as job:
        features = open_set(job.folder, chosen, unmasked=SETTING_OF_KIND.keys())
        return _report(job, *select_in_set(job, name, folder, classes, features), slide_folder)


def _settings(config: Config, given: Values, unused: tuple[str, ...]) -> Settings:
    """`unused` are how the names begin of the config files' settings that do not apply. Their `name` is a model's."""
    configured = {name: value for name, value in read_configs(config).items() if not name.startswith(("name", *unused))}
    chosen = build_settings(configured, given)
    require_features(OutputFolder(chosen.out), chosen.features)
    return chosen


def _report(job: Job, run: Run[ClassifiedRecord], account: Account, slide_folder: PathLike | None) -> Result:
    ensure_gallery(run, slide_folder)
    ensure_report(run, account)
    result = Result(job.folder.root, features=[job.folder.feature_set(run.record.features.name)], counts=job.counts)
    announce(result, run)
    return result
