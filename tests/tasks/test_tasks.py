"""Tasks stay in their own package."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from wsi_pipeline.stages.tasks.catalogue import TASKS

ROOT = Path(__file__).parents[2]
OUTSIDE = [
    path
    for folder in ("pipeline", "stages")
    for path in sorted((ROOT / folder).rglob("*"))
    if not path.is_relative_to(ROOT / "stages/tasks") and not path.is_relative_to(ROOT / "pipeline/upgrade")
]
# QuPath has a key of that name.
QUPATH_FILES = ("stages/segment/geojson.py", "stages/tile/regions/geojson.py", "pipeline/viewer/regions.py")
DOCTOR = "pipeline/reports/diagnosis.py"  # It builds a classifier as a check.


def named_in(source):
    """Return the tasks that some code names: in a string of its own, or by importing from the task's package."""
    nodes = list(ast.walk(ast.parse(source)))
    words = {node.value for node in nodes if isinstance(node, ast.Constant)}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and "tasks" in (node.module or ""):
            words |= {*node.module.split("."), *(alias.name.lower() for alias in node.names)}
    return words & set(TASKS)


@pytest.mark.parametrize(
    "source", ['task == "survival"', '{"survival": 1}[task]', "from wsi_pipeline.stages.tasks.survival.loss import x"]
)
def test_the_search_finds_a_named_task(source):
    assert named_in(source) == {"survival"}


def test_no_code_outside_the_tasks_names_one():
    files = [path for path in OUTSIDE if path.suffix == ".py"]
    found = {(path.relative_to(ROOT).as_posix(), name) for path in files for name in named_in(path.read_text("utf-8"))}
    assert files and found <= {(path, "classification") for path in (*QUPATH_FILES, DOCTOR)}


def test_no_template_names_a_task():
    pages, quoted = [path for path in OUTSIDE if path.suffix in (".html", ".js")], f"[\"']({'|'.join(TASKS)})[\"']"
    assert pages and [path.name for path in pages if re.search(quoted, path.read_text("utf-8"))] == []


def test_planning_a_job_loads_no_heavy_library():
    code = (
        "import sys, wsi_pipeline.commands.run; print(*{'torch', 'matplotlib', 'scipy', 'sklearn'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split() == []
