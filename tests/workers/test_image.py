"""The Dockerfile's lines, run outside Docker."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

LINES = (Path(__file__).parents[2] / "Dockerfile").read_text().replace("\\\n", " ").splitlines()


@pytest.mark.parametrize(("index", "flags"), [("", []), ("file:///cu126", ["--index-url", "file:///cu126"])])
def test_a_build_argument_chooses_torch(index, flags):
    first = next(line for line in LINES if line.startswith("RUN pip")).replace("RUN pip", "echo")
    words = subprocess.check_output(["/bin/sh", "-c", first], env={"TORCH_INDEX": index}, text=True).split()
    assert words[4:] == [*flags, "torch", "torchvision"] and 'ARG TORCH_INDEX=""' in LINES


def test_any_user_can_write_the_kernel_caches():
    pytest.importorskip("triton")
    image = dict(pair.split("=") for line in LINES if line.startswith("ENV ") for pair in line.split()[1:])
    ask = (
        "import pwd, triton; pwd.getpwuid = {}.__getitem__\n"  # Under --user, the user has no name.
        "from torch._inductor.runtime.cache_dir_utils import default_cache_dir\n"
        "print(triton.knobs.cache.dir, default_cache_dir())"
    )
    folders = subprocess.check_output([sys.executable, "-c", ask], env={"HOME": "/"} | image, text=True).split()
    assert len(folders) == 2 and os.path.commonpath(folders) == "/tmp"
