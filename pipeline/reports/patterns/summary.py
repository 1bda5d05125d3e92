"""What `explore` and `select` found, in the terminal."""

import shlex

from wsi_pipeline.models.patterns.exploring import TILE_COUNTS, associations_of
from wsi_pipeline.models.run_records import ExploreRecord, SelectRecord
from wsi_pipeline.models.runs import REGIONS, Run
from wsi_pipeline.runner.console import say, shown, table
from wsi_pipeline.stages.common.errors import listing
from wsi_pipeline.stages.patterns.associations import SIGNIFICANT

MOST_COLUMNS = 3


def print_patterns(run: Run[ExploreRecord]) -> None:
    counts = run.stored.array(TILE_COUNTS).sum(0)
    clear = [row for row in associations_of(run).table if row["q"] < SIGNIFICANT]
    rows = []
    for number, count in enumerate(counts.tolist(), 1):
        columns = [f"{row['column']}: {row['more_in']}" for row in clear if row["pattern"] == number]
        rows.append([str(number), f"{count / counts.sum():.1%}", listing(columns, MOST_COLUMNS)])
    print(table(["pattern", "of all tiles", "more of it in" if clear else ""], rows))
    if run.record.outliers:
        say(f"Unlike the other slides: {listing(list(run.record.outliers))}")


def print_selection(run: Run[SelectRecord]) -> None:
    record = run.record
    scores = {name: score["mean"] for name, score in record.metrics.items() if score["mean"] is not None}
    of_class = f" of class {', '.join(record.classes)}" if record.classes else ""
    say(f"The examples are the regions{of_class} on {len(record.learnt_from)} marked slides.")
    if scores:
        say(f"{run.name}, on the tiles of marked slides that it did not learn from:")
    for name, value in scores.items():
        say(f"  {name:<18} {value:.3f}")
    selected = sum(row["selected_tiles"] for row in record.table)
    tiles = sum(row["tiles"] for row in record.table)
    slides = sum(row["regions"] > 0 for row in record.table)
    say(f"It selects {selected} of {tiles} tiles, in {slides} of {len(record.table)} slides.")
    say(f"To keep to them, add --include {shlex.quote(shown(run.path / REGIONS))} to `train`.")
