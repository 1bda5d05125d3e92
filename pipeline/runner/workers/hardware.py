"""The cores, memory and GPUs that this job was really given."""

import logging
import math
import os
import platform
import shutil
import subprocess
from collections.abc import Hashable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from wsi_pipeline.runner.workers.cuda_build import SELECTOR, check_gpu
from wsi_pipeline.stages.common.errors import UsageError

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")

Limits = dict[Hashable, int]
"""Amounts by what sets them. Processes of one host share the limits whose keys they have in common."""


def usable_cores() -> int:
    return max(1, min(core_limits().values()))


def usable_memory() -> int:
    return min(memory_limits().values())


def core_limits() -> Limits:
    """Return the affinity mask, Slurm's share and the cgroup quotas."""
    mask = frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    limits: Limits = {mask: len(mask)}
    if cores := os.environ.get("SLURM_CPUS_PER_TASK"):
        slurm_task = tuple(os.environ.get(name) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID"))
        limits[slurm_task] = int(cores)
    for group in _groups("cpu"):
        version_1 = _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        match _numbers(group / "cpu.max") or version_1:
            case [quota, period]:
                limits[group] = math.ceil(quota / period)
    return limits


def memory_limits() -> Limits:
    """Return the machine's memory, Slurm's share and the cgroup limits, in bytes."""
    limits: Limits = {"machine": psutil.virtual_memory().total}
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE") or 0):
        limits["slurm", os.environ.get("SLURM_JOB_ID")] = megabytes << 20
    for group in _groups("memory"):
        for limit in _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes"):
            limits[group] = limit
    return limits


def gpu_view() -> Hashable:
    """Return a value that is equal for those processes of a host that see the same GPUs."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible and (visible, os.environ.get("SLURM_JOB_ID"))  # Slurm may number each job's GPUs from 0.


def visible_gpus() -> int:
    """Count the GPUs that CUDA_VISIBLE_DEVICES leaves, importing torch only where there is a driver."""
    if not shutil.which("nvidia-smi") and not Path("/dev/nvidiactl").exists():
        return 0
    import torch

    return torch.cuda.device_count()


def choose_device(wanted: str, index: int = 0) -> str:
    """Resolve --device for a node's worker number `index`, and make a GPU this thread's current one."""
    import torch

    gpus = torch.cuda.device_count()
    if wanted == "cpu":
        return wanted
    if wanted == "auto" and not gpus:
        _warn_of_unseen_gpu(torch.__version__)
        return "cpu"
    if wanted == "mps":
        if not torch.backends.mps.is_available():
            raise UsageError("--device mps: torch sees no Apple GPU here. Leave --device out.")
        return wanted
    number = int(wanted.partition(":")[2] or index % max(gpus, 1))
    if number >= gpus:
        raise UsageError(f"--device {wanted}: torch sees {gpus} GPU(s) here. `wsi-pipeline doctor` says more.")
    check_gpu(number)
    torch.cuda.set_device(number)
    return f"cuda:{number}"


def describe_hardware() -> dict[str, Any]:
    """Return what a job's record and `doctor` say about this machine."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "system": platform.platform(),
        "processor": names[0] if names else platform.processor(),
        "cores": usable_cores(),
        "memory_gb": round(usable_memory() / 1e9, 1),
        "gpus": _listed_gpus(),
        "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }


def _listed_gpus() -> list[str]:
    listing = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    gpus = subprocess.run(listing, capture_output=True, text=True).stdout if shutil.which("nvidia-smi") else ""
    return gpus.splitlines()


@cache
def _warn_of_unseen_gpu(build: str) -> None:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    # nvidia-smi prints its own failures too. Only a mismatch of versions means that there is a GPU.
    gpus = [] if hidden else [line for line in _listed_gpus() if "MiB" in line or "mismatch" in line]
    if gpus:
        logging.getLogger(__name__).warning(
            f"Running on the CPU: torch {build} sees no GPU, but nvidia-smi says '{gpus[0]}'. Check the driver and "
            f"CUDA_VISIBLE_DEVICES, and install a CUDA build of torch ({SELECTOR}). --device cpu silences this."
        )


def _groups(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors: a batch system sets the limit on one of the latter."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            yield from (CGROUPS / controllers / part for part in (inner, *inner.parents))


def _numbers(path: Path) -> list[int]:
    """Return a limit file's numbers. 'max' and -1, which mean no limit, are left out."""
    return [int(word) for word in path.read_text().split() if word.isdigit()] if path.is_file() else []
