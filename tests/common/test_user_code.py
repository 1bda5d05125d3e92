"""The key of a user's code covers the files that it imports, and the very bytes that were hashed are run."""

import os
import pickle
import runpy
import sys
from pathlib import Path

import pytest

from wsi_pipeline.stages.common.user_code import PassedCode, locate_code

LAYOUTS = {
    "beside": {"mine.py": "from helper import VALUE\ndef get(): return VALUE", "helper.py": "VALUE = {}"},
    "inside a function": {"mine.py": "def get():\n import helper\n return helper.VALUE", "helper.py": "VALUE = {}"},
    "through another": {
        "mine.py": "import numpy, middle\ndef get(): return middle.VALUE",
        "middle.py": "from helper import *",
        "helper.py": "VALUE = {}",
    },
    "in a package": {
        "mine.py": "from own_package import VALUE\ndef get(): return VALUE",
        "own_package/__init__.py": "from .inner import VALUE",
        "own_package/inner.py": "VALUE = {}",
    },
    "in a plain folder": {
        "mine.py": "from own_folder.deep import inner\ndef get(): return inner.VALUE",
        "own_folder/deep/inner.py": "VALUE = {}",
    },
}


@pytest.fixture(autouse=True)
def own_imports(here, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if name.startswith(("helper", "middle", "own_", "_wsi_user_")):
            del sys.modules[name]


def write(files, value):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text.format(value))
        os.utime(name, (1, 1))  # With the same size and date, Python itself would take its cached bytecode.


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edit_to_an_imported_file_changes_the_key_and_what_runs(layout):
    versions = []
    for value in (1, 2, 1):
        write(LAYOUTS[layout], value)
        Path("unused.py").write_text(f"VALUE = {len(versions)}")
        versions.append(locate_code("mine:get", "aggregator"))
    first, second, again = versions
    assert first.sha256 == again.sha256 != second.sha256
    assert [pickle.loads(pickle.dumps(code)).load()() for code in (first, second)] == [1, 2]


def test_installed_libraries_are_no_part_of_the_key():
    write({"mine.py": "import json, numpy.linalg, wsi_pipeline.stages\ndef get(): pass"}, 0)
    code = locate_code("mine:get", "aggregator")
    assert not code.imports and code.sha256 == code.file_sha256


def test_a_class_from_a_notebook_covers_the_files_that_it_uses():
    sys.path.append(str(Path.cwd()))
    keys = []
    for value in (1, 2):
        write({"helper.py": "def pool(): return {}"}, value)
        Path("cell.py").write_text("from helper import pool\nclass Net:\n def forward(self): return pool()")
        sys.modules.pop("helper", None)
        code = PassedCode(runpy.run_path("cell.py", run_name="__main__")["Net"])
        keys.append(code.recorded())
        assert code.load()().forward() == value
    assert keys[0] != keys[1]
