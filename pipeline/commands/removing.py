"""`clean` frees disk in an output folder, and `forget` erases slides or patients from it."""

from pathlib import Path
from typing import Unpack

from wsi_pipeline.features.sources import Slides, listed
from wsi_pipeline.models.cleaning import find_removable, remove_files
from wsi_pipeline.models.forgetting.erasing import erase, unfinished_plan
from wsi_pipeline.models.forgetting.plan import Plan, make_plan, out_of_reach
from wsi_pipeline.models.forgetting.subjects import find_subjects
from wsi_pipeline.models.runs import all_runs
from wsi_pipeline.runner.console import say, size, table, warn
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.job import running_jobs
from wsi_pipeline.settings.config import Config, Overrides, build_settings, given_values, load_settings, read_configs
from wsi_pipeline.settings.keyword_types import CleanFlags, ForgetFlags
from wsi_pipeline.settings.keywords import takes_flags
from wsi_pipeline.stages.common.errors import UsageError, listing


@takes_flags
def clean(
    *, yes: bool = False, config: Config = None, settings: Overrides = None, **flags: Unpack[CleanFlags]
) -> list[Path]:
    """List the files that can go and, with `yes`, remove them. Features and runs go only when a flag names them.

    Args:
        yes: Remove the files. Without it they are only listed.
        config: Config files, of which only `out` counts here.
        settings: Settings by name, as for `--set`.

    Returns:
        The files that were listed.
    """
    # A config file's `features` and `name` are there for training, and must not choose what is deleted.
    configured = {name: value for name, value in read_configs(config).items() if name == "out"}
    chosen = build_settings(configured, given_values(settings, flags))
    folder = OutputFolder(chosen.out)
    folder.require()
    folder.prepare()
    with folder.lock("notes"):  # No job can start while this is held.
        _refuse_during_a_job(folder, "Clean")
        groups = find_removable(folder, chosen)
        sizes = [group.size() for group in groups]
        rows = [[group.folder, size(taken), group.why] for group, taken in zip(groups, sizes, strict=True)]
        print(table(["path", "size", "why"], rows) if rows else "Nothing to clean.")
        files = [file for group in groups for file in group.files]
        total = size(sum(sizes))
        if yes:
            remove_files(files, folder.root)
    if files:
        say(f"Removed {total}." if yes else f"Nothing was removed. Add --yes to free {total}.")
    return files


ELSEWHERE = (
    "`forget` cannot reach the slides' own files, your tables and regions, exports, logs, backups, other output "
    "folders, or models that were copied or published."
)


@takes_flags
def forget(
    ids: Slides = (),
    *,
    yes: bool = False,
    config: Config = None,
    settings: Overrides = None,
    **flags: Unpack[ForgetFlags],
) -> list[Path]:
    """List all that holds some slides or patients, and the runs that learnt from them. With `yes`, remove it.

    Args:
        ids: Ids of slides or, with `labels`, of patients. None is needed to finish a `forget` that was stopped.
        yes: Remove what is listed, and leave these slides out from now on.
        config: Config files, of which `out` and the label tables count here.
        settings: Settings by name, as for `--set`.

    Returns:
        The files and folders that were listed.
    """
    chosen = load_settings(config, settings, flags)
    names = [str(name) for name in listed(ids)]
    folder = OutputFolder(chosen.out)
    folder.require(to_forget=True)
    folder.prepare()
    with folder.lock("notes"):  # No job can start while this is held.
        _refuse_during_a_job(folder, "Forget")
        paths = []
        if stopped := unfinished_plan(folder):
            say("An earlier `forget` was stopped before it had finished.")
            paths += _carry_out(folder, stopped, yes)
        elif not names:
            raise UsageError("Give the ids of the slides to forget, or of the patients with --labels.")
        if names and (yes or not stopped):
            runs = all_runs(folder)
            subjects = find_subjects(folder, names, chosen.labels, [run.record for run in runs])
            plan = make_plan(folder, subjects, runs)
            left = out_of_reach(folder, plan, runs)
            paths += _carry_out(folder, plan, yes)
            for line in left:
                warn(f"Out of reach: {line}")
    say(ELSEWHERE)
    return paths


def _refuse_during_a_job(folder: OutputFolder, verb: str) -> None:
    if running := running_jobs(folder):
        raise UsageError(f"A job is running in {folder.root}, on {running[0].host}. {verb} when it has ended.")


def _carry_out(folder: OutputFolder, plan: Plan, yes: bool) -> list[Path]:
    rows = [[folder.root / name, "remove", why] for name, why in plan.removed.items()]
    rows += [[folder.root / name, "rewrite", "names them"] for name in plan.rewritten]
    print(table(["path", "action", "why"], rows))
    slides = f"{len(plan.subjects.slides)} slides: {listing(plan.subjects.slides)}"
    if yes:
        erase(folder, plan)
    say(f"Forgot {slides}." if yes else f"Nothing was removed. Add --yes to forget {slides}.")
    return [folder.root / name for name in (*plan.removed, *plan.rewritten)]
