"""Mean pooling: the average of the tiles' logits. Attention is uniform."""

from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.layers.pack import Pack
from wsi_pipeline.stages.aggregate.layers.pooling import stem

WIDTH = 512


class MeanPooling(nn.Module):
    width = WIDTH
    packs = True

    def __init__(self, in_dim: int, *, dropout: float) -> None:
        super().__init__()
        self.stem = stem(in_dim, WIDTH, nn.ReLU(), dropout)

    def forward(self, features: Tensor, cells: Tensor | None, pack: Pack | None = None) -> tuple[Tensor, Tensor]:
        if pack is not None:
            weights = pack.softmax(features.new_zeros(len(features)))
            return weights @ self.stem(features), weights
        embedding = self.stem(features).mean(0)  # the head is linear, so it may come after the mean
        return embedding, features.new_full((len(features),), 1 / len(features))
