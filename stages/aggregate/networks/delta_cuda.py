"""The gated delta rule through flash-linear-attention's Triton kernel, where it proves itself.

Some pairs of Triton and GPU give a wrong backward pass, so the kernel is used only after it
has matched the torch path on this device, in its output and in all five gradients.
"""

import logging
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.networks.delta_rule import gated_delta_rule

log = logging.getLogger(__name__)

PROBE_TILES = 130  # two of the kernel's chunks and part of a third
TOLERANCE = 2e-2  # relative RMS error; the kernel works in bfloat16


def fla_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, scale: float) -> Tensor:
    """As `gated_delta_rule`, by the kernel."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # The kernel may retune for a new length, so lengths are rounded up to four an octave.
    # Padding comes last and so changes no earlier output.
    tiles = len(q)
    padding = -tiles % max(64, 1 << max(tiles.bit_length() - 3, 0))

    def batch(x: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return F.pad(x.to(dtype), (0, 0) * (x.dim() - 1) + (0, padding)).contiguous()[None]

    # Keywords only: the library's functions differ in the order of g and beta.
    out, _ = chunk_gated_delta_rule(
        q=batch(q),
        k=batch(k),
        v=batch(v),
        g=batch(g, torch.float32),
        beta=batch(beta),
        scale=scale,
        use_qk_l2norm_in_kernel=False,
        output_final_state=False,
    )
    return out[0, :tiles].to(v.dtype)


def use_fla(device: torch.device, heads: int, key_dim: int, value_dim: int) -> bool:
    """Say whether the kernel should run on `device`. It has no CPU path."""
    return device.type == "cuda" and probe(device, heads, key_dim, value_dim)


@cache
def probe(device: torch.device, heads: int, key_dim: int, value_dim: int) -> bool:
    """Try the kernel once on `device`, and warn if it is missing, raises or disagrees with torch."""
    try:
        # The first call may come during inference, and the probe needs gradients.
        with torch.inference_mode(False), torch.enable_grad():
            _compare_with_torch(device, heads, key_dim, value_dim)
    except ImportError as error:
        log.warning("DeltaMIL runs in plain torch (%s). For its faster kernel, install wsi-pipeline[gpu].", error)
        return False
    except Exception as error:  # Triton, its compiler and the driver share no exception type
        log.warning("DeltaMIL runs in plain torch: flash-linear-attention failed its check on %s: %s", device, error)
        return False
    return True


def _compare_with_torch(device: torch.device, heads: int, key_dim: int, value_dim: int) -> None:
    generator = torch.Generator().manual_seed(0)  # probing must not move the run's random state

    def noise(*shape: int) -> Tensor:
        return torch.randn(PROBE_TILES, heads, *shape, generator=generator).to(device)

    q, k = F.normalize(noise(key_dim), dim=-1), F.normalize(noise(key_dim), dim=-1)
    inputs = [x.requires_grad_() for x in (q, k, noise(value_dim), F.logsigmoid(noise() + 4), noise().sigmoid())]
    upstream = noise(value_dim)
    results = []
    for rule in (fla_delta_rule, gated_delta_rule):
        out = rule(*inputs, scale=key_dim**-0.5)
        results.append([out.detach(), *torch.autograd.grad(out, inputs, upstream)])
    names = ["output", *(f"gradient of {name}" for name in ("q", "k", "v", "g", "beta"))]
    for name, got, expected in zip(names, *results, strict=True):
        error = float((got - expected).norm() / expected.norm())
        if not error < TOLERANCE:  # NaN fails too
            raise ArithmeticError(f"the {name} has a relative error of {error:.2g}")
