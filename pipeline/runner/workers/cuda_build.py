"""Whether the installed torch can drive a GPU. It counts GPUs that it cannot use, and fails at the first kernel."""

import ctypes

from wsi_pipeline.stages.common.errors import UsageError

OLDEST_DRIVER = {12: 525, 13: 580}  # by major version of CUDA
SELECTOR = "https://pytorch.org/get-started/locally/"


def check_gpu(number: int) -> None:
    """Refuse a GPU that this build of torch or this driver cannot run, and name the remedy."""
    import torch

    driver = driver_cuda() if torch.version.cuda else None
    if not torch.version.cuda or not driver:  # ROCm has neither.
        return
    built_for = int(torch.version.cuda.partition(".")[0])
    build = f"torch {torch.__version__} is built for CUDA {torch.version.cuda}"
    if driver[0] < built_for:
        update = f"Update the driver to {OLDEST_DRIVER.get(built_for, 'the newest version')} or later"
        remedy = f"{update}, or install {_build('a CUDA 12.6')}" if driver[0] == 12 else update
        raise _unusable(f"{build}, and the NVIDIA driver stops at CUDA {driver[0]}.{driver[1]}", remedy)
    try:
        name = torch.cuda.get_device_name(number)
        capability = torch.cuda.get_device_capability(number)
    except RuntimeError as error:
        cause = f"CUDA does not start ({str(error).splitlines()[0]})"
        raise _unusable(cause, "Check that nvidia-smi works, and that this job was given the GPU") from error
    kernels = torch.cuda.get_arch_list()
    if kernels and not any(_runs_on(kernel, capability) for kernel in kernels):
        cause = f"{build}, with no kernels for the {name} (compute capability {capability[0]}.{capability[1]})"
        if capability < (5, 0):
            raise _unusable(cause, "No build of torch supports it: use a newer GPU")
        raise _unusable(cause, f"Install {_build('a CUDA 12.6' if capability < (10, 0) else 'the newest CUDA')}")


def driver_cuda() -> tuple[int, int] | None:
    """Return the newest CUDA that the driver runs. Unlike the driver's own number, this counts NVIDIA's shims."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _runs_on(kernel: str, capability: tuple[int, int]) -> bool:
    """sm_80 runs on 8.0 to 8.9, and sm_90a on 9.0 alone. The driver compiles compute_80 for anything newer."""
    kind, _, code = kernel.partition("_")
    oldest = divmod(int(code.rstrip("af")), 10)
    if code.endswith("a"):
        return capability == oldest
    return capability >= oldest and (kind == "compute" or capability[0] == oldest[0])


def _build(which: str) -> str:
    return f"{which} build of torch and torchvision ({SELECTOR} gives the command)"


def _unusable(cause: str, remedy: str) -> UsageError:
    return UsageError(f"Cannot use the GPU: {cause}. {remedy}. --device cpu runs without it.")
