"""The cores, memory and GPUs that this job was really given."""

import math
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from wsi_pipeline.stages.errors import UsageError

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Return the least of the affinity mask, the cgroup quotas and Slurm's share."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += [int(value) for value in [os.environ.get("SLURM_CPUS_PER_TASK")] if value]
    for group in _groups("cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us") + _numbers(
            group / "cpu.cfs_period_us"
        )
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return max(1, min(limits))


def usable_memory() -> int:
    """Return the least of the machine's memory, the cgroup limits and Slurm's share, in bytes."""
    limits = [psutil.virtual_memory().total]
    limits += [int(value) << 20 for value in [os.environ.get("SLURM_MEM_PER_NODE")] if value and value != "0"]
    for group in _groups("memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def visible_gpus() -> int:
    """Count the GPUs that CUDA_VISIBLE_DEVICES leaves, importing torch only where there is a driver."""
    if not shutil.which("nvidia-smi") and not Path("/dev/nvidiactl").exists():
        return 0
    import torch

    return torch.cuda.device_count()


def choose_device(wanted: str, index: int = 0) -> str:
    """Resolve --device for a node's worker number `index`, and make a GPU this process's current one."""
    import torch

    gpus = torch.cuda.device_count()
    if wanted == "cpu" or (wanted == "auto" and not gpus):
        return "cpu"
    if wanted == "mps":
        if not torch.backends.mps.is_available():
            raise UsageError("--device mps: torch sees no Apple GPU here. Leave --device out.")
        return wanted
    number = int(wanted.partition(":")[2] or index % max(gpus, 1))
    if number >= gpus:
        raise UsageError(f"--device {wanted}: torch sees {gpus} GPU(s) here. `wsi-pipeline doctor` says more.")
    torch.cuda.set_device(number)
    return f"cuda:{number}"


def describe_hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    listing = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    gpus = subprocess.run(listing, capture_output=True, text=True).stdout if shutil.which("nvidia-smi") else ""
    return {
        "system": platform.platform(),
        "processor": names[0] if names else platform.processor(),
        "cores": usable_cores(),
        "memory_gb": round(usable_memory() / 1e9, 1),
        "gpus": gpus.splitlines(),
        "cuda_visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }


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
