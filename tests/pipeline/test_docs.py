import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import typer
from support import cli, rows

from wsi_pipeline.cli.commands import app
from wsi_pipeline.records.config import load_settings

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FIRST = ROOT / "docs/first-cohort.md"
OWN = ROOT / "docs/own-models.md"


def blocks(page, *languages):
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page, *languages):
    lines = "".join(blocks(page, *languages)).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("wsi-pipeline ")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_config_files_and_links_are_real(page, tmp_path):
    program = typer.main.get_command(app)
    for name, *arguments in commands(page, "sh", "bash"):
        program.commands[name].make_context(name, arguments)
    for block in blocks(page, "toml"):
        (tmp_path / "a.toml").write_text(block)
        load_settings(tmp_path / "a.toml", None, {})
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_manuals_commands_run(project, tiny, inline):
    shutil.rmtree("wsi-out")
    shutil.copytree("slides", "new-slides")
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    Path("wsi-pipeline.toml").write_text(f"extractor = '{tiny[1]}'\nweights = '{tiny[3]}'\nfolds = 2\nepochs = 2")
    for page in sorted(PAGES, key=lambda page: (page != FIRST, page == OWN)):
        if page == OWN:  # It brings its own encoder.
            Path("wsi-pipeline.toml").write_text("folds = 2\nepochs = 2")
        for command in commands(page, "sh"):
            assert not app(command, standalone_mode=False), command
        for block in blocks(page, "python"):
            subprocess.run([sys.executable, "-c", block], check=True)
    assert len(rows("wsi-out/runs/predict/predictions.csv")) == 12


def test_the_demo_runs_from_a_built_wheel_on_real_weights(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "wsi-*", "*.egg-info")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    for name, target in (("pipeline", ""), ("stages", "stages"), ("workflows", "workflows")):
        files = [path.relative_to(source / name) for path in (source / name).rglob("*.*") if path.suffix != ".pyc"]
        assert [file for file in files if not (tmp_path / "site/wsi_pipeline" / target / file).exists()] == []

    cli("demo", "--set", "epochs=6", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    run = tmp_path / "wsi-demo/runs/deltamil"
    assert sum(row["prediction"] == row["label"] for row in rows(run / "predictions.csv")) >= 18
    assert rows(run / "annotations.csv")[0]["top_tile_touches"] == "1"
