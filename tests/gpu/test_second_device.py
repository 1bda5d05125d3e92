"""The code that only a GPU reaches, on a device that refuses what CUDA and MPS refuse."""

import json
import subprocess
import sys
from pathlib import Path

from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS
from wsi_pipeline.stages.tasks.catalogue import TASKS


def test_extraction_every_aggregator_and_every_task_keep_to_their_device():
    script = Path(__file__).with_name("device_checks.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    failures = json.loads(done.stdout)
    assert len(failures) > len(AGGREGATORS) + len(TASKS)
    assert not any(failures.values()), "\n".join(f"{name}: {text}" for name, text in failures.items() if text)
