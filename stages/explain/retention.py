"""Does attention matter? Predict again from the top, bottom or a random share of each bag's tiles."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.common.task.scoring import Scorer
from wsi_pipeline.stages.evaluate.predictions import Part, Predictions, Row
from wsi_pipeline.stages.evaluate.scores.intervals import summarise
from wsi_pipeline.stages.explain.attending import attend
from wsi_pipeline.stages.explain.attention import SHARES, STRATEGIES, retained
from wsi_pipeline.stages.extract.store import SlideFeatures

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.model import Model


def retention_rows(
    task: Scorer,
    predictions: Predictions,
    models_of: "Callable[[Part], Sequence[Model]]",
    slides_of: Callable[[Sample], Mapping[str, SlideFeatures]],
    on_done: Callable[[Sample], None] = lambda sample: None,
) -> list[Row]:
    """Return each metric's mean over folds, for each strategy and share. Kept tiles keep their positions."""
    folds = defaultdict(list)
    for part in predictions.alone("slides").scored_parts:
        models = models_of(part)
        outputs = {(strategy, share): part.output.copy() for strategy in STRATEGIES for share in (*SHARES, 1.0)}
        for row in part.scored_rows:
            sample = part.samples[row]
            whole, rng = attend(models, slides_of(sample)), np.random.default_rng(zlib.crc32(sample.id.encode()))
            for (strategy, share), output in outputs.items():
                if share < 1:
                    kept, cells = retained(whole.weights, share, strategy, rng), whole.bag.cells
                    bag = Bag(whole.bag.features[kept], None if cells is None else cells[kept])
                    output[row] = np.mean([model.predict([bag])[0] for model in models], axis=0)
            on_done(sample)
        for condition, output in outputs.items():
            folds[condition].append(replace(part, output=output).scored(task, predictions.classes))
    return [
        {"strategy": strategy, "share": share}
        | {name: metric["mean"] for name, metric in summarise(task, scored, draws=1).items()}
        for (strategy, share), scored in folds.items()
    ]
