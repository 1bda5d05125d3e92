"""Does attention matter? Predict again from the top, bottom or a random share of each bag's tiles."""

import zlib
from collections import defaultdict
from dataclasses import replace

import numpy as np

from wsi_pipeline.console import ProgressDisplay
from wsi_pipeline.files import Record
from wsi_pipeline.reporting.attending import Attender
from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.aggregate.metrics import summarise
from wsi_pipeline.stages.explain.attention import SHARES, STRATEGIES, retained


def retention_rows(attender: Attender, model: str) -> list[Record]:
    """Return each metric's mean over folds, for each strategy and share. Kept tiles keep their positions."""
    run, folds = attender.run, defaultdict(list)
    with ProgressDisplay("Retention", sum(len(part.scored_rows) for part in run.parts), quiet=True) as display:
        for part in (part for part in run.parts if part.scored_rows):
            outputs = {(strategy, share): part.output.copy() for strategy in STRATEGIES for share in (*SHARES, 1.0)}
            for row in part.scored_rows:
                sample = part.samples[row]
                whole, rng = attender.attend(part, sample), np.random.default_rng(zlib.crc32(sample.id.encode()))
                for (strategy, share), output in outputs.items():
                    if share < 1:
                        kept, cells = retained(whole.weights, share, strategy, rng), whole.bag.cells
                        output[row] = attender.predict(
                            part, Bag(whole.bag.features[kept], None if cells is None else cells[kept])
                        )
                display.finish(sample.id, "predicted again")
            for condition, output in outputs.items():
                folds[condition].append(replace(part, output=output).scored(run.task, run.classes))
    return [
        {"model": model, "strategy": strategy, "share": share}
        | {name: metric["mean"] for name, metric in summarise(run.task, scored, draws=1).items()}
        for (strategy, share), scored in folds.items()
    ]
