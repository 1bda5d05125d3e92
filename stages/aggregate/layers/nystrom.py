"""Nyström attention (Xiong et al., 2021) with a residual convolution of the values, as TransMIL uses it.

The sequence is left-padded with zeros to a multiple of 256, and Q̃, K̃ are 256 segment means. With scaled logits:

    out = softmax(QK̃ᵀ) · pinv(softmax(Q̃K̃ᵀ)) · softmax(Q̃Kᵀ) V + conv(V)

With a landmark for every token this is exact attention, which sequences of up to 256 tokens get directly.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.layers.pooling import Dropout
from wsi_pipeline.stages.aggregate.layers.tables import cached_when_small

HEADS = 8
LANDMARKS = 256
TAPS = 33  # of the values' convolution
REACH = TAPS // 2


class NystromAttention(nn.Module):
    """Eight heads of self-attention over tokens [n,E], in time linear in n."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.scale = (width // HEADS) ** -0.5
        self.q, self.k, self.v = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.value_filter = nn.Parameter(torch.empty(HEADS, TAPS).uniform_(-(TAPS**-0.5), TAPS**-0.5))
        self.out = nn.Sequential(nn.Linear(width, width), Dropout(dropout))

    def forward(self, tokens: Tensor) -> Tensor:
        """Map tokens [n,E] to [n,E]."""
        length = len(tokens)
        q, k, v = _heads(self.q(tokens)) * self.scale, _heads(self.k(tokens)), _heads(self.v(tokens))
        if length <= LANDMARKS:
            taps = F.pad(self.value_filter, (0, 1)).index_select(1, _tap_table(length, tokens.device))
            mixed = (torch.bmm(q, k.mT).softmax(2) + taps.view(HEADS, length, length)) @ v
        else:
            to_marks, inverse, from_marks = _factors(q, q, k)
            smoothed = F.conv2d(v[None], self.value_filter[:, None, :, None], padding=(REACH, 0), groups=HEADS)[0]
            mixed = to_marks @ (inverse @ (from_marks @ v)) + smoothed
        return self.out(mixed.transpose(0, 1).flatten(1))

    def first_token(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return row 0 of `forward` [E] and its attention [H,n], without computing the other rows."""
        length, width = tokens.shape
        if length <= LANDMARKS:
            query = self.q(tokens[0]).view(HEADS, 1, -1) * self.scale
            attention = F.linear(torch.bmm(query, self.k.weight.view(HEADS, -1, width))[:, 0], tokens).softmax(1)
        else:
            q = _heads(self.q(tokens)) * self.scale
            to_marks, inverse, from_marks = _factors(q[:, :1], q, _heads(self.k(tokens)))
            attention = (to_marks @ inverse @ from_marks)[:, 0]
        taps = F.pad(self.value_filter[:, REACH:], (0, length - REACH - 1))  # a negative pad crops
        pooled = ((attention + taps) @ tokens).unsqueeze(2)
        return self.out(torch.bmm(self.v.weight.view(HEADS, -1, width), pooled).flatten()), attention


def _heads(x: Tensor) -> Tensor:
    return x.view(len(x), HEADS, -1).transpose(0, 1)


@cached_when_small
def _tap_table(length: int, device: torch.device) -> Tensor:
    """Return, flat, the filter tap that joins each pair of tokens, or TAPS for a pair out of reach."""
    index = torch.arange(length, device=device)
    offset = index - index[:, None]
    return torch.where(offset.abs() <= REACH, offset + REACH, TAPS).flatten()


def _factors(queries: Tensor, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the three factors of the attention of `queries`: [H,·,256], [H,256,256] and [H,256,n]."""
    padding = -k.shape[1] % LANDMARKS
    q, k = F.pad(q, (0, 0, padding, 0)), F.pad(k, (0, 0, padding, 0))
    q_marks, k_marks = (x.unflatten(1, (LANDMARKS, -1)).mean(2) for x in (q, k))
    return (
        (queries @ k_marks.mT).softmax(2),
        pseudo_inverse((q_marks @ k_marks.mT).softmax(2)),
        (q_marks @ k.mT).softmax(2)[..., padding:],  # the padding's values are zero
    )


def pseudo_inverse(a: Tensor, steps: int = 6) -> Tensor:
    """Approach pinv of each non-negative matrix in a [H,m,m] by Z ← ¼ Z (13I − AZ (15I − AZ (7I − AZ)))."""
    identity = torch.eye(a.shape[1], dtype=a.dtype, device=a.device)
    z = a.mT / (a.sum(1).amax(1) * a.sum(2).amax(1))[:, None, None]
    for _ in range(steps):
        az = a @ z
        z = 0.25 * z @ (13 * identity - az @ (15 * identity - az @ (7 * identity - az)))
    return z
