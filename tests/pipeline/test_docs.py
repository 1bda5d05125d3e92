import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import typer
from support import cli, rows, write_bags

import wsi_pipeline
from wsi_pipeline.cli.commands import app
from wsi_pipeline.settings.config import load_settings
from wsi_pipeline.settings.sections import FIELDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    return [(language, text) for language, text in FENCED.findall(page.read_text()) if language in languages]


def commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("wsi-pipeline ")]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_config_files_and_links_are_real(page, tmp_path):
    for _, block in blocks(page, "sh", "bash"):
        for name, *arguments in commands(block):
            COMMANDS[name].make_context(name, arguments)
    for _, block in blocks(page, "toml"):
        (tmp_path / "a.toml").write_text(block)
        load_settings(tmp_path / "a.toml", None, {})
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", FENCED.sub("", page.read_text())):
        target = page.parent / (file or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_readme_lists_every_page_and_the_api_page_every_function():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
    described = (ROOT / "docs/python.md").read_text()
    assert [name for name in wsi_pipeline.__all__ if not re.search(rf"`{name}\b", described)] == []


def test_the_reference_is_complete_and_up_to_date():
    assert [name for name, field in FIELDS.items() if not field.description] == []
    flags = [(name, flag) for name, command in COMMANDS.items() for flag in command.params]
    assert [(name, flag.name) for name, flag in flags if not flag.help] == []
    maker = runpy.run_path(str(ROOT / "docs/make_reference.py"))
    assert maker["PAGE"].read_text() == maker["reference"](), "Run python docs/make_reference.py"
    assert maker["KEYWORD_TYPES"].read_text() == maker["keyword_types"](), "Run python docs/make_reference.py"


def write_tcga_stand_in(name):
    """A small cohort with the columns of the manual's TCGA tables."""
    lines = ["slide_id,case_id,censorship,survival_months,age,sex,stage,grade,fold,site,subtype,er,her2,TP53"]
    for i, slide in enumerate(write_bags(f"{name}-features", 32)):
        clinical = f"{int(i % 7 == 0)},{90 - 30 * (i % 2) - i * 11 % 50},{50 + i % 13},{'MF'[i % 3 > 0]}"
        steps = f"Stage {'I' * (1 + i % 3)},G{1 + i % 5 // 2},{i // 16},site{i // 8}"
        her2 = "ny"[i % 3 > 0] if i > 1 else ("Equivocal", "Indeterminate")[i]
        markers = f"{('IDC', 'ILC')[i % 2]},{'ny'[i % 2]},{her2},{i // 2 % 2}"
        lines.append(f"{slide},p{i},{clinical},{steps},{markers}")
    Path(f"{name}.csv").write_text("\n".join(lines))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh", "python")], ids=lambda page: page.name)
def test_the_manuals_commands_run(page, project, tiny, inline, monkeypatch):
    """Each page starts from the same finished cohort, whose slide s01 stands in for the demo's."""
    shutil.copytree("slides", "new-slides", ignore=shutil.ignore_patterns("s0*"))
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(project)
    for name in set(re.findall(r"import (\w+)-features/ --as", "".join(text for _, text in blocks(page, "sh")))):
        write_tcga_stand_in(name)
    own_encoder = page.name == "own-models.md"
    encoder = "" if own_encoder else f"extractor = '{tiny[1]}'\nweights = '{tiny[3]}'\ntile_size = 256\n"
    Path("wsi-pipeline.toml").write_text(f"{encoder}folds = 2\nepochs = 1")

    variables = {}
    for language, text in blocks(page, "sh", "python"):
        block = text.replace("demo-01", "s01")
        if language == "python":
            exec(block, variables)
        for command in commands(block):
            assert not app(command, standalone_mode=False), command
    if own_encoder:
        assert len(runpy.run_path("notebook.py")["result"].predictions) == 12
        del sys.modules["top_pool"]


def test_the_demo_runs_from_a_built_wheel_on_real_weights(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "wsi-*", "*.egg-info")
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
