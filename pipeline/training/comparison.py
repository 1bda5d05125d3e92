"""Several models on the same folds, in one table."""

from wsi_pipeline.config import changed, flatten
from wsi_pipeline.console import table
from wsi_pipeline.files import digest, write_atomic, write_record
from wsi_pipeline.folder import OutputFolder, checked_name
from wsi_pipeline.settings import Settings
from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS
from wsi_pipeline.stages.errors import UsageError
from wsi_pipeline.stages.evaluate.comparison import comparison_cells, comparison_rows
from wsi_pipeline.stages.tables import write_csv
from wsi_pipeline.training.runs import Run, cached_run, folds_by_model, publishing


def plan_comparison(settings: Settings) -> dict[str, dict[str, Settings]]:
    """Return, for each model, its runs' names and settings: one run a seed."""
    compare = settings.compare
    aggregators = AGGREGATORS if compare.aggregators == ("all",) else compare.aggregators
    models = {name: {"aggregator": name} for name in aggregators} | compare.variants
    if not models:
        raise UsageError("Say what to compare: --aggregators a,b,c (or all), or a --config with [compare.variants].")
    seeds, plans = compare.seeds or (settings.train.seed,), {}
    for model, overrides in models.items():
        names = flatten(overrides, f"variant {model}")
        if fixed := [name for name in names if name == "train.seed" or not name.startswith(("network.", "train."))]:
            raise UsageError(f"Variant {model} sets {fixed[0]}. Variants share folds, so only network and train vary.")
        stem = f"{settings.name}-{model}" if settings.name else model
        plans[model] = {
            checked_name(f"{stem}-seed{seed}" if len(seeds) > 1 else stem, "The run name"): changed(
                settings, names | {"train.seed": seed}, f"variant {model}"
            )
            for seed in seeds
        }
    return plans


def publish_comparison(folder: OutputFolder, name: str, members: dict[str, list[Run]]) -> Run:
    keys = {model: {run.name: run.record["key"] for run in runs} for model, runs in members.items()}
    key, first = digest(list(keys.items())), next(iter(members.values()))[0]
    with folder.lock("runs"):
        if run := cached_run(folder, name, key):
            return run
        from wsi_pipeline.reporting.report import write_report

        record = {
            field: first.record[field]
            for field in (
                "task",
                "classes",
                "level",
                "features",
                "flow",
                "warnings",
                "settings",
                "versions",
                "patients_known",
            )
        }
        record |= {
            "kind": "compare",
            "key": key,
            "members": keys,
            "table": comparison_rows(first.task, folds_by_model(members)),
        }
        with publishing(folder, name, record) as staged:
            write_atomic(staged.path / "comparison.csv", write_csv(record["table"]))
            write_report(folder, staged)
            for member in (run for runs in members.values() for run in runs):
                member.record["comparison"] = record["table"]
                write_report(folder, member)
                write_record(member.path / "run.json", member.record, indent=None)
    return Run(folder.run(name), record)


def comparison_text(run: Run) -> str:
    metric = run.task.headline
    rows = [row for row in run.record["table"] if row["metric"] == metric]
    return table(
        ["model", f"{metric} (95% CI)", f"minus {rows[0]['model']} (95% CI)", "p"],
        [comparison_cells(row) for row in rows],
    )
