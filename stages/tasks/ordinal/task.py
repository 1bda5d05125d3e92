"""The ordinal task: classification with an order, scored by quadratic kappa."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from wsi_pipeline.stages.aggregate.family import Loss
from wsi_pipeline.stages.aggregate.settings import TrainSettings
from wsi_pipeline.stages.cohort.grades import evident_order, step_of
from wsi_pipeline.stages.cohort.identifiers import folded
from wsi_pipeline.stages.cohort.samples import Sample
from wsi_pipeline.stages.cohort.settings import LabelSettings
from wsi_pipeline.stages.cohort.task import Columns
from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.common.tables import Table
from wsi_pipeline.stages.evaluate.scores.metrics import Scored, ratio
from wsi_pipeline.stages.tasks.classification.family import Multinomial
from wsi_pipeline.stages.tasks.classification.metrics import call_metrics
from wsi_pipeline.stages.tasks.classification.task import Classification

if TYPE_CHECKING:
    from wsi_pipeline.stages.aggregate.objective import Objective


@dataclass(frozen=True)
class Cumulative(Multinomial):
    def loss(self, samples: Sequence[Sample]) -> Loss:
        truth, weights = self.truth(samples)
        at_most = truth.cumsum(1)[:, :-1] > 0

        def loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
            found = self.predict(logits)
            right = np.where(at_most, found.cumsum(1)[:, :-1], found[:, ::-1].cumsum(1)[:, -2::-1]) + 1e-300
            sides = at_most[:, :, None] == (np.arange(self.outputs) <= np.arange(self.outputs - 1)[:, None])
            slopes = found * (self.outputs - 1 - (sides / right[:, :, None]).sum(1))
            return float(-(weights * np.log(right)).sum()), weights * slopes

        return loss


class Ordinal(Classification):
    name = "ordinal"
    headline, headline_title = "kappa", "Quadratic kappa"
    chance, near_chance = 0.0, 0.2
    limits = MappingProxyType({"kappa": (-1, 1)})
    site_metrics = ("kappa", "accuracy")
    effect_name = "Odds ratio of a higher grade"

    def read_outcome(self, table: Table, labels: LabelSettings, warnings: list[str]) -> Columns:
        ((column, cells),) = super().read_outcome(table, labels, warnings).values()
        named = set(map(folded, labels.order))
        if unknown := {c for c in cells if c and folded(c) not in named and (step := step_of(c)) and step[0] is None}:
            warnings.append(f"{table.path}, column '{column}': {listing(sorted(unknown))} read as no grade.")
        return {"label": (column, [None if cell in unknown else cell for cell in cells])}

    def in_order(self, classes: Sequence[str], labels: LabelSettings) -> Sequence[str]:
        ranks = {folded(name): rank for rank, name in enumerate(labels.order)}
        if ranks and (unplaced := [name for name in classes if folded(name) not in ranks]):
            raise UsageError(
                f"--order lacks {listing(unplaced)}. Add each in its place, or leave it out with --ignore."
            )
        order = sorted(classes, key=lambda name: ranks[folded(name)]) if ranks else evident_order(classes)
        if not order:
            raise UsageError(
                f"The order of {listing(list(classes))} is not evident. Give it, lowest first, with --order."
            )
        return order

    def calls(self, output: np.ndarray) -> np.ndarray:
        """The nearest grade to the expected one, which costs least when a miss costs its square."""
        return np.rint(output @ np.arange(output.shape[-1])).astype(int)

    def metrics(self, fold: Scored, weights: np.ndarray) -> dict[str, np.ndarray]:
        truth, calls, total = fold.truth, self.calls(fold.output), weights.sum(1)
        by_chance = weights @ (truth**2 + calls**2) - ratio(2 * (weights @ truth) * (weights @ calls), total)
        return {"kappa": 1 - ratio(weights @ (truth - calls) ** 2, by_chance.round(9))} | call_metrics(
            fold, calls, weights
        )

    def fit_objective(self, classes: Sequence[str], training: Sequence[Sample], settings: TrainSettings) -> "Objective":
        from wsi_pipeline.stages.tasks.ordinal.objective import CumulativeEntropy

        return CumulativeEntropy.fit(classes, training, settings)

    def objectives(self) -> "Sequence[type[Objective]]":
        from wsi_pipeline.stages.tasks.ordinal.objective import CumulativeEntropy

        return [CumulativeEntropy]

    def family(self) -> type[Multinomial]:
        return Cumulative

    def contrasts(self, output: np.ndarray, classes: Sequence[str], extras: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return {"": output @ np.arange(len(classes))}

    def regress(
        self, design: np.ndarray, samples: Sequence[Sample], classes: Sequence[str], contrast: str
    ) -> tuple[np.ndarray, np.ndarray]:
        from statsmodels.miscmodels.ordinal_model import OrderedModel

        grades = np.array([classes.index(sample.label) for sample in samples])
        fitted = OrderedModel(grades, design, distr="logit").fit(method="bfgs", disp=False)
        return fitted.params, fitted.bse

    def loss_text(self, settings: TrainSettings) -> str:
        return f"the {super().loss_text(settings)} of each cut between two grades"
