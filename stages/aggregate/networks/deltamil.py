"""DeltaMIL: a gated delta rule over the tiles in raster order, fused with a 2D local branch.

Each block is X ← X + Mixer(RMSNorm X), then X ← X + SwiGLU(RMSNorm X), on X [N,128].
The mixer follows the paper's equations 6 to 17. On Z [N,128]:

    L = 3×3 depthwise convolution of Z over the tile grid
    H = Z + tanh(λ) L
    Y = W_o RMSNorm(delta rule(q, k, v, α, β)), all five from H; 6 heads, keys 64, values 128
    G = σ(W_g H);  output = G ⊙ Y + (1 − G) ⊙ W_l L
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from wsi_pipeline.stages.aggregate.layers import delta_cuda
from wsi_pipeline.stages.aggregate.layers.causal_conv import TAPS, CausalConv
from wsi_pipeline.stages.aggregate.layers.delta_rule import (
    CHUNK,
    FORGET,
    continue_rule,
    gated_delta_rule,
    short_rules,
)
from wsi_pipeline.stages.aggregate.layers.local_conv import LocalConv
from wsi_pipeline.stages.aggregate.layers.neighbours import neighbour_table, square_neighbour_table
from wsi_pipeline.stages.aggregate.layers.norms import RMSNorm, unit_length
from wsi_pipeline.stages.aggregate.layers.pack import Pack
from wsi_pipeline.stages.aggregate.layers.pooling import AttentionPool, Dropout, stem, widened

WIDTH = 128
HIDDEN = 512  # of the SwiGLU
HEADS = 6
KEY_DIM = 64
VALUE_DIM = 128
SCALE = KEY_DIM**-0.5
SEGMENT = 1024  # tiles that pass through the wide layers at one time
KEPT_SEGMENTS = 12  # whose activations are kept for the backward pass, which recomputes those of the others


class Memory(nn.Module):
    """The global branch, from H [N,128] to Y [N,128]."""

    def __init__(self, gated: bool, delta: bool) -> None:
        super().__init__()
        self.delta = delta
        self.qkv = nn.Linear(WIDTH, HEADS * (2 * KEY_DIM + VALUE_DIM), bias=False)
        self.conv = CausalConv(self.qkv.out_features, bias=False)
        self.update = nn.Linear(WIDTH, HEADS, bias=False)
        self.retention = _retention_gate() if gated else None
        self.norm = RMSNorm(VALUE_DIM)
        self.out = nn.Linear(HEADS * VALUE_DIM, WIDTH, bias=False)

    @property
    def uses_fla(self) -> bool:
        return self.delta and delta_cuda.use_fla(self.qkv.weight.device, HEADS, KEY_DIM, VALUE_DIM)

    def forward(self, tiles: Tensor, pack: Pack | None = None) -> Tensor:
        if pack is None:
            return self._scan(tiles, *self._gates(tiles))
        # After each bag lie empty rows, which flush the causal convolution, write nothing and empty the state.
        rows, shelves, length = pack.shelved(gap=TAPS - 1)

        def shelve(x: Tensor, between: float) -> Tensor:
            return x.new_full((shelves * length, x.shape[1]), between).index_copy_(0, rows, x)

        projected = self.qkv(tiles)
        g, beta = self._gates(tiles)
        projected = shelve(projected, between=0)
        g = shelve(g, between=FORGET)
        beta = shelve(beta, between=0)
        inputs = (x.unflatten(0, (shelves, length)) for x in (*_split_heads(self.conv(projected)), g, beta))
        return self._read_out(short_rules(*inputs, scale=SCALE, delta=self.delta).flatten(0, 1).index_select(0, rows))

    def _gates(self, tiles: Tensor) -> tuple[Tensor, Tensor]:
        """Return g = log α and β."""
        with torch.autocast(tiles.device.type, enabled=False):
            beta = self.update(tiles).sigmoid()
            g = torch.zeros_like(beta) if self.retention is None else F.logsigmoid(self.retention(tiles))
        return g, beta

    def _scan(self, tiles: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        # One chunk gains nothing from the kernel, and torch's path can be mapped over many such bags at once.
        if len(tiles) <= CHUNK:
            return self._read_out(gated_delta_rule(*self._qkv(tiles, None), g, beta, scale=SCALE, delta=self.delta))
        # The kernel's first check must not run inside a checkpoint, which would record it.
        kept = partial(self._segment, uses_fla=self.uses_fla)
        recomputed = partial(checkpoint, kept, use_reentrant=False, preserve_rng_state=False)
        outputs = []
        state = None
        before = None
        segments = zip(tiles.split(SEGMENT), g.split(SEGMENT), beta.split(SEGMENT), strict=True)
        for index, (segment, *gates) in enumerate(segments):
            run = kept if index < KEPT_SEGMENTS else recomputed
            out, state = run(segment, gates, before, state)
            outputs.append(out)
            before = segment[1 - TAPS :]
        return torch.cat(outputs)

    def _segment(
        self, tiles: Tensor, gates: list[Tensor], before: Tensor | None, state: Tensor | None, uses_fla: bool
    ) -> tuple[Tensor, Tensor]:
        """Go on from `state`. The tiles `before` the segment feed only its causal convolution."""
        g, beta = gates
        inputs = (*self._qkv(tiles, before), g, beta)
        if uses_fla:
            out, state = delta_cuda.fla_continue_rule(*inputs, state, scale=SCALE)
        else:
            out, state = continue_rule(*inputs, state, scale=SCALE, delta=self.delta)
        return self._read_out(out), state

    def _qkv(self, tiles: Tensor, before: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        if before is None:
            return _split_heads(self.conv(self.qkv(tiles)))
        return _split_heads(self.conv(self.qkv(torch.cat([before, tiles])))[len(before) :])

    def _read_out(self, recalled: Tensor) -> Tensor:
        return self.out(self.norm(recalled).flatten(1))


def _split_heads(mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return q and k [N,6,64], of unit length, and v [N,6,128]."""
    qk, v = F.silu(mixed).chunk(2, dim=1)
    q, k = unit_length(qk.view(-1, 2 * HEADS, KEY_DIM)).chunk(2, dim=1)
    return q, k, v.view(-1, HEADS, VALUE_DIM)


def _retention_gate() -> nn.Linear:
    """Start the heads remembering 16, 64, …, 16384 tiles. With no bias, all would forget within ten."""
    gate = nn.Linear(WIDTH, HEADS)
    spans = 16 * 4.0 ** torch.arange(HEADS)
    with torch.no_grad():
        gate.weight.zero_()
        gate.bias.copy_(-torch.expm1(1 / spans).log())  # logit(exp(−1/span))
    return gate


class FusedMixer(nn.Module):
    """The global branch between the local branch's two entries: into its input, and gated into its output."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self.memory = memory
        self.conv = LocalConv(WIDTH)
        self.local_share = nn.Parameter(torch.zeros(()))
        self.local_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, tiles: Tensor, neighbours: Tensor, pack: Pack | None = None) -> Tensor:
        local = self.conv(tiles, neighbours)
        mixed = torch.addcmul(tiles, local, self.local_share.tanh())
        return torch.lerp(self.local_out(local), self.memory(mixed, pack), self.gate(mixed).sigmoid())


class Block(nn.Module):
    """The mixer and the SwiGLU, each on a residual branch."""

    def __init__(self, dropout: float, local: bool, gated: bool, delta: bool) -> None:
        super().__init__()
        memory = Memory(gated, delta)
        self.mixer_norm = RMSNorm(WIDTH)
        self.mixer = FusedMixer(memory) if local else memory
        self.mlp_norm = RMSNorm(WIDTH)
        self.mlp_in = nn.Linear(WIDTH, 2 * HIDDEN, bias=False)
        self.mlp_out = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.dropout = Dropout(dropout)

    def forward(self, tiles: Tensor, neighbours: Tensor | None, pack: Pack | None) -> Tensor:
        normed = self.mixer_norm(tiles)
        mixed = self.mixer(normed, pack) if neighbours is None else self.mixer(normed, neighbours, pack)
        tiles = tiles + self.dropout(mixed)
        if len(tiles) <= SEGMENT:
            return tiles + self.dropout(self._swiglu(tiles))
        return tiles + self.dropout(torch.cat([self._swiglu(segment) for segment in tiles.split(SEGMENT)]))

    def _swiglu(self, tiles: Tensor) -> Tensor:
        gate, content = self.mlp_in(self.mlp_norm(tiles)).chunk(2, dim=1)
        return self.mlp_out(F.silu(gate) * content)


class DeltaMIL(nn.Module):
    """Input layer, `layers` blocks, RMSNorm, attention pooling."""

    width = WIDTH
    packs = True
    takes_bfloat16 = True
    mixer_ends = ("blocks.*.out", "blocks.*.local_out")
    branch_ends = (*mixer_ends, "blocks.*.mlp_out")
    pooling_layers = ("pool",)
    hard_negatives = True

    def __init__(self, in_dim: int, *, dropout: float, local: bool, gated: bool, delta: bool, layers: int) -> None:
        super().__init__()
        self.local = local
        self.stem = stem(in_dim, WIDTH, nn.GELU(), dropout)
        self.blocks = nn.ModuleList(Block(dropout, local, gated, delta) for _ in range(layers))
        self.norm = RMSNorm(WIDTH)
        self.pool = AttentionPool(WIDTH)

    @property
    def backend(self) -> str:
        return "fla" if any(isinstance(module, Memory) and module.uses_fla for module in self.modules()) else "torch"

    def forward(self, features: Tensor, cells: Tensor | None, pack: Pack | None = None) -> tuple[Tensor, Tensor]:
        tiles = widened(self.stem(features))
        neighbours = None
        if self.local and pack is None:
            neighbours = _neighbours(len(tiles), cells, tiles.device)
        elif self.local and pack is not None:
            neighbours = pack.join_tables(
                [_neighbours(*bag, tiles.device) for bag in zip(pack.sizes, pack.cells, strict=True)]
            )
        for block in self.blocks:
            tiles = block(tiles, neighbours, pack)
        return self.pool(self.norm(tiles), pack)


def _neighbours(tiles: int, cells: Tensor | None, device: torch.device) -> Tensor:
    return square_neighbour_table(tiles, device) if cells is None else neighbour_table(cells)
