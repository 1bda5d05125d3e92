"""Mean pooling: the average of the tiles' logits. Attention is uniform."""

from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.networks.base import Aggregator, Output, output
from wsi_pipeline.stages.aggregate.networks.layers import stem
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings

WIDTH = 512


class MeanPooling(Aggregator):
    def __init__(self, settings: NetworkSettings, in_dim: int, outputs: int) -> None:
        super().__init__(settings)
        self.stem = stem(in_dim, WIDTH, nn.ReLU(), settings.dropout)
        self.head = nn.Linear(WIDTH, outputs)

    def aggregate(self, features: Tensor, cells: Tensor | None, label: int | None) -> Output:
        embedding = self.stem(features).mean(0)  # the head is linear, so it may come after the mean
        return output(embedding, self.head(embedding), features.new_full((len(features),), 1 / len(features)))


NETWORK = MeanPooling
