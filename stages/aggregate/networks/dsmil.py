"""DSMIL (Li et al., 2021): a tile classifier picks each output's critical tile, and the bag is pooled around it.

With x [N,D], queries q [N,128] and m_c the tile that scores highest for output c:

    a_ic = softmax over i of q_i · q_{m_c} / √128;  B_c = Σ a_ic x_i
    logits = (Linear(B) + the critical tiles' scores) / 2

Averaging the two streams trains the tile classifier under any task, also one without class labels.
"""

from torch import Tensor, nn

from wsi_pipeline.stages.aggregate.contract import MakeHead, Output, OwnLogits, output

QUERY_DIM = 128


class DSMIL(OwnLogits):
    def __init__(self, in_dim: int, outputs: int = 1, make_head: MakeHead = nn.Linear) -> None:
        super().__init__()
        self.instance_head = nn.Linear(in_dim, outputs)
        self.query = nn.Sequential(nn.Linear(in_dim, QUERY_DIM), nn.ReLU(), nn.Linear(QUERY_DIM, QUERY_DIM), nn.Tanh())
        self.width = outputs * in_dim
        self.head = make_head(self.width, outputs)

    def with_logits(self, features: Tensor, cells: Tensor | None, label: int | None) -> Output:
        critical_logits, critical = self.instance_head(features).max(0)
        queries = self.query(features)
        attention = (queries.index_select(0, critical) @ queries.T * QUERY_DIM**-0.5).softmax(1)
        embedding = (attention @ features).flatten()
        logits = (self.head(embedding) + critical_logits) / 2
        loss = None if label is None else -critical_logits.log_softmax(0)[label]
        return output(embedding, logits, attention[logits.argmax()], loss)
