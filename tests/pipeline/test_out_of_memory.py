from pathlib import Path

import pytest
from support import cli, rows, with_startup_code

import wsi_pipeline

COMPARE = ["compare", "--labels", "labels.csv", "--target", "label", "--folds", 2, "--epochs", 1, "--device", "cpu"]
FAULT = """
import torch
from wsi_pipeline.stages.aggregate.layers.pooling import GatedAttentionPool

def fail(*_):
    raise {error}

GatedAttentionPool.forward = fail
"""


def with_failing_abmil(error):
    """Return an environment in which every process's ABMIL raises this error."""
    return with_startup_code(FAULT.format(error=error))


def compared():
    return [row["model"] for row in rows("wsi-out/runs/compare/comparison.csv") if row["metric"] == "auc"]


def test_a_model_that_runs_out_of_memory_fails_alone_and_joins_later(project, inline, uncharted, capsys):
    env = with_failing_abmil('torch.OutOfMemoryError("CUDA out of memory")')
    done = cli(*COMPARE, "--aggregators", "abmil,mean", env=env, status=1)
    assert "abmil fold 0 ran out of memory on cpu, so abmil has no result. The largest bag is s" in done.stderr
    assert "4 computed, 0 cached, 2 failed" in done.stderr and "minus mean" in done.stdout
    assert compared() == ["mean", "linear"] and not Path("wsi-out/runs/abmil").exists()
    wsi_pipeline.compare(aggregators="abmil,mean", labels="labels.csv", target="label", folds=2, epochs=1)
    assert "2 computed, 4 cached" in capsys.readouterr().err and compared() == ["abmil", "mean", "linear"]


@pytest.mark.parametrize(("cause", "is_memory"), [("CUBLAS_STATUS_ALLOC_FAILED", True), ("a bug", False)])
def test_only_a_lack_of_memory_is_called_one(project, cause, is_memory):
    errors = cli(
        *COMPARE,
        "--aggregators",
        "abmil",
        "--set",
        "floor=false",
        env=with_failing_abmil(f"RuntimeError({cause!r})"),
        status=1,
    ).stderr
    assert ("ran out of memory" in errors) == is_memory
    assert not Path("wsi-out/runs/compare").exists()
