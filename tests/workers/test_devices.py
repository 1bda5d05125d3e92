"""With stand-ins for the driver and the GPU."""

import pytest
import torch

from wsi_pipeline.runner.workers import cuda_build, hardware
from wsi_pipeline.stages.common.errors import UsageError

CUDA_13 = "13.0", ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
CUDA_12 = "12.6", ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def node(monkeypatch):
    def equip(build, driver, capability):
        def get_capability(_):
            if capability is None:
                raise RuntimeError("Error 802: system not yet initialized")
            return capability

        monkeypatch.setattr(torch.version, "cuda", build[0])
        monkeypatch.setattr(cuda_build, "driver_cuda", lambda: driver)
        monkeypatch.setattr("torch.cuda.get_arch_list", lambda: build[1])
        monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
        monkeypatch.setattr("torch.cuda.get_device_name", lambda _: "Card")
        monkeypatch.setattr("torch.cuda.get_device_capability", get_capability)
        monkeypatch.setattr("torch.cuda.set_device", lambda _: None)

    return equip


@pytest.mark.parametrize(
    ("build", "driver", "capability"),
    [
        (CUDA_13, (13, 0), (8, 9)),
        (CUDA_12, (12, 2), (7, 0)),
        (CUDA_12, (13, 0), (6, 1)),
        (("13.0", ["sm_90a", "compute_90"]), (13, 0), (12, 0)),
        ((None, ["gfx942"]), None, (9, 4)),
    ],
)
def test_a_gpu_that_the_build_can_drive_is_used(node, build, driver, capability):
    node(build, driver, capability)
    assert hardware.choose_device("auto") == "cuda:0"


@pytest.mark.parametrize(
    ("build", "driver", "capability", "message"),
    [
        (CUDA_13, (13, 0), (7, 0), r"compute capability 7.0\). Install a CUDA 12.6 build"),
        (CUDA_13, (12, 4), None, "driver to 580 or later, or install a CUDA 12.6 build"),
        (CUDA_12, (11, 8), None, r"driver to 525 or later\. "),
        (CUDA_12, (13, 0), (12, 0), "Install the newest CUDA build"),
        (CUDA_12, (12, 0), (3, 7), "use a newer GPU"),
        (CUDA_13, (13, 0), None, "Error 802"),
    ],
)
def test_any_other_gpu_is_an_error_with_its_remedy(node, build, driver, capability, message):
    node(build, driver, capability)
    with pytest.raises(UsageError, match=message):
        hardware.choose_device("auto")
    assert hardware.choose_device("cpu") == "cpu"


@pytest.mark.parametrize(
    ("listed", "visible", "warnings"),
    [("Tesla T4, 15360 MiB, 550.54", "0", 1), ("Tesla T4, 15360 MiB, 550.54", "", 0), ("No devices found", "0", 0)],
)
def test_auto_says_so_when_torch_overlooks_a_gpu(monkeypatch, caplog, listed, visible, warnings):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr(hardware, "_listed_gpus", lambda: [listed])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    hardware._warn_of_unseen_gpu.cache_clear()
    assert hardware.choose_device("auto") == hardware.choose_device("auto") == "cpu"
    assert caplog.text.count("Running on the CPU") == warnings
