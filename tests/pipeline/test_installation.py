"""The package as users get it: its wheel, its extras, and what it imports."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from fixtures import write_small_cohort
from support import cli, rows, with_startup_code, write_bags

import wsi_pipeline
from wsi_pipeline.stages.common.extras import EXTRAS

ROOT = Path(__file__).parents[2]
NOT_FOR_ONE_DEVICE = ["dask", "distributed", "dask_jobqueue", "flask", "werkzeug", "waitress"]


def test_the_demo_runs_from_a_wheel_that_is_built_from_the_sdist(tmp_path, tiny):
    ignored = shutil.ignore_patterns(".*", "build", "wsi-*", "*.egg-info")
    source = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    for name, target in (("pipeline", ""), ("stages", "stages"), ("workflows", "workflows")):
        files = [path for path in (source / name).rglob("*") if path.is_file() and path.suffix != ".pyc"]
        installed = tmp_path / "site/wsi_pipeline" / target
        assert [file for file in files if not (installed / file.relative_to(source / name)).exists()] == []

    cli("demo", "--set", "epochs=6", *tiny, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    run = tmp_path / "wsi-demo/runs/deltamil"
    assert sum(row["prediction"] == row["label"] for row in rows(run / "predictions.csv")) >= 18
    assert rows(run / "annotations.csv")[0]["top_tile_touches"] == "1"


def test_run_and_doctor_on_one_device_need_neither_dask_nor_the_web_server(tmp_path, tiny):
    trap = f"""
import sys
class Trap:
    def find_spec(self, name, path, target=None):
        # torch asks whether some libraries are installed, which imports nothing.
        if name in {NOT_FOR_ONE_DEVICE} and sys._getframe(2).f_code.co_name != "find_spec":
            open("imported", "a").write(name + " ")
sys.meta_path.insert(0, Trap())
"""
    write_small_cohort(tmp_path, 6, 512, 512)
    program = """
import sys
from wsi_pipeline.cli.commands import app
training = "--labels labels.csv --target label --folds 2 --epochs 1 --tile-size 256".split()
for command in (["run", "slides", *training], ["doctor"]):
    assert not app([*command, *sys.argv[1:]], standalone_mode=False)
import waitress  # The trap does spring.
"""
    cli(*tiny, prefix=[sys.executable, "-c", program], cwd=tmp_path, env=with_startup_code(trap, tmp_path))
    assert (tmp_path / "imported").read_text().split() == ["waitress"]


def test_a_small_linear_training_loads_no_heavy_library_and_starts_no_worker(here):
    write_bags("bags", 20, step=256)
    wsi_pipeline.import_features("bags", "f")
    program = """
import sys, wsi_pipeline, wsi_pipeline.runner.workers.process
wsi_pipeline.runner.workers.process.Child = None
wsi_pipeline.train(labels="bags.csv", target="label", aggregator="linear", device="cpu")
print(*{"torch", "sklearn", "scipy.stats", "statsmodels", "pandas"} & set(sys.modules))
"""
    assert cli(prefix=[sys.executable, "-c", program]).stdout.split() == []
    assert Path("wsi-out/runs/linear/figures/roc.svg").exists()


def test_messages_name_the_libraries_that_the_extras_install():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert {name: libraries for name, libraries in declared.items() if name != "dev"} == EXTRAS


def test_slurm_without_its_extra_says_what_to_install(here, monkeypatch):
    write_small_cohort(Path(), 1, 256, 256)
    Path("wsi-pipeline.toml").write_text("[slurm]\ncores = 1\nmemory = '1GB'")
    monkeypatch.setitem(sys.modules, "dask_jobqueue", None)
    with pytest.raises(wsi_pipeline.UsageError, match="pip install 'dask-jobqueue>="):
        wsi_pipeline.segment("slides")


def test_windows_is_told_about_wsl_even_for_help(tmp_path):
    env = with_startup_code("import sys; sys.platform = 'win32'", tmp_path)
    assert "WSL" in cli("--help", status=1, env=env).stderr
