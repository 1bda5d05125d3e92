"""The gated delta rule through flash-linear-attention's Triton kernel, where it proves itself.

Some pairs of Triton and GPU give a wrong backward pass, so the kernel is used only after it
has matched the torch path on this device, in its output and in all five gradients, over two segments.
"""

import logging
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from wsi_pipeline.stages.aggregate.layers.delta_rule import gated_delta_rule
from wsi_pipeline.stages.common.extras import install_command

log = logging.getLogger(__name__)

PROBE_TILES = 200
PROBE_SEGMENT = 130  # two of the kernel's chunks and part of a third
TOLERANCE = 2e-2  # relative RMS error; the kernel works in bfloat16


def fla_continue_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, *, scale: float
) -> tuple[Tensor, Tensor]:
    """As `continue_rule`, by the kernel. The state stays in float32 from one segment to the next."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def batch(x: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return x.to(dtype).contiguous()[None]

    # Keywords only: the library's functions differ in the order of g and beta.
    out, last = chunk_gated_delta_rule(
        q=batch(q),
        k=batch(k),
        v=batch(v),
        g=batch(g, torch.float32),
        beta=batch(beta),
        scale=scale,
        initial_state=None if state is None else batch(state, torch.float32),
        output_final_state=True,
        use_qk_l2norm_in_kernel=False,
    )
    return out[0].to(v.dtype), last[0]


def use_fla(device: torch.device, heads: int, key_dim: int, value_dim: int) -> bool:
    """Say whether the kernel should run on `device`. It has no CPU path."""
    return device.type == "cuda" and probe(device, heads, key_dim, value_dim)


@cache
def probe(device: torch.device, heads: int, key_dim: int, value_dim: int) -> bool:
    """Try the kernel once on `device`, and warn if it is missing, raises or disagrees with torch."""
    try:
        # The first call may come during inference or under autocast, and the probe needs exact gradients.
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            _compare_with_torch(device, heads, key_dim, value_dim)
    except ImportError as error:
        log.warning("DeltaMIL runs in plain torch (%s). For its faster kernel: %s", error, install_command("gpu"))
        return False
    except Exception as error:  # Triton, its compiler and the driver share no exception type
        log.warning("DeltaMIL runs in plain torch: flash-linear-attention failed its check on %s: %s", device, error)
        return False
    return True


def _compare_with_torch(device: torch.device, heads: int, key_dim: int, value_dim: int) -> None:
    generator = torch.Generator().manual_seed(0)  # probing must not move the run's random state

    def noise(*shape: int) -> Tensor:
        return torch.randn(PROBE_TILES, heads, *shape, generator=generator).to(device)

    q = F.normalize(noise(key_dim), dim=-1)
    k = F.normalize(noise(key_dim), dim=-1)
    inputs = [x.requires_grad_() for x in (q, k, noise(value_dim), F.logsigmoid(noise() + 4), noise().sigmoid())]
    upstream = noise(value_dim)
    scale = key_dim**-0.5
    outputs = []
    state = None
    for q, k, v, g, beta in zip(*(x.split(PROBE_SEGMENT) for x in inputs), strict=True):
        out, state = fla_continue_rule(q, k, v, g, beta, state, scale=scale)
        outputs.append(out)
    results = [
        [out.detach(), *torch.autograd.grad(out, inputs, upstream)]
        for out in (torch.cat(outputs), gated_delta_rule(*inputs, scale=scale))
    ]
    names = ["output", *(f"gradient of {name}" for name in ("q", "k", "v", "g", "beta"))]
    for name, got, expected in zip(names, *results, strict=True):
        error = float((got - expected).norm() / expected.norm())
        if not error < TOLERANCE:  # NaN fails too
            raise ArithmeticError(f"the {name} has a relative error of {error:.2g}")
