"""`--dry-run`: what would be computed, and why. Nothing is written."""

from collections.abc import Mapping

from wsi_pipeline.commands.result import Result
from wsi_pipeline.commands.slidework import SlideWork
from wsi_pipeline.features.feature_set import open_set
from wsi_pipeline.models.training.experiment import plan_training
from wsi_pipeline.models.training.running import folds_left
from wsi_pipeline.runner.console import say, table
from wsi_pipeline.runner.step import find_anywhere


def foretell(work: SlideWork, trainings: Mapping[str, str]) -> Result:
    """`trainings` has the name of the run for each feature set."""
    if not work.weights:
        say("Would download weights, and cannot tell which features are cached without them.")
    unfinished = work.survey()
    left = [slide for slide in unfinished if not (work.weights and all(map(find_anywhere, work.steps(slide).stores)))]
    if left:
        print(table(["would compute", "why"], sorted([slide.id, work.states[slide.id].message] for slide in left)))
    print(f"Slides: {len(left)} to compute, {len(work.states) - len(left)} cached.")
    for name, run in trainings.items():
        if unfinished or not work.done() or work.settings.labels.screen:
            print(f"{run}: would train on the result, unless the folds turn out to be cached.")
        else:
            features = open_set(work.folder, name, work.done())
            experiments = plan_training(features, {run: work.settings})
            folds = folds_left(work.folder, experiments)
            why = ": none is stored for these features, labels and settings" * bool(folds)
            print(f"{run}: {len(folds)} folds to train{why}.")
    return Result(work.folder.root, list(work.states.values()))
