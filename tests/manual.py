"""Reading the manual's pages, and running the commands and programs on them."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import typer
from support import write_bags

from wsi_pipeline.cli.commands import app

COMMANDS = typer.main.get_command(app).commands
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    return [(language, text) for language, text in FENCED.findall(page.read_text()) if language in languages]


def commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("wsi-pipeline ")]


def write_tcga_stand_in(name):
    """A small cohort with the columns of the manual's TCGA tables."""
    lines = ["slide_id,case_id,censorship,survival_months,age,sex,stage,grade,fold,site,subtype,er,her2,TP53"]
    for i, slide in enumerate(write_bags(f"{name}-features", 48, seed=len(name), prefix=name)):
        clinical = f"{int(i % 7 == 0)},{90 - 30 * (i % 2) - i * 11 % 50},{50 + i % 13},{'MF'[i % 3 > 0]}"
        steps = f"Stage {'I' * (1 + i % 3)},G{1 + i % 5 // 2},{i // 24},site{i // 12}"
        her2 = "ny"[i % 3 > 0] if i > 1 else ("Equivocal", "Indeterminate")[i]
        markers = f"{('IDC', 'ILC')[i % 2]},{('Negative', 'Positive')[i % 2]},{her2},{i // 2 % 2}"
        lines.append(f"{slide},{name}-p{i},{clinical},{steps},{markers}")
    Path(f"{name}.csv").write_text("\n".join(lines))


def run_page(page, examples, tiny, monkeypatch):
    """Run a page in a copy of the finished cohort, whose slide s01 stands in for the demo's."""
    shutil.copytree("slides", "new-slides", ignore=shutil.ignore_patterns("s0*"))
    shutil.copytree(examples, ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(Path.cwd())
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
        for source, target in re.findall(r"^cp -r (\S+) (\S+)$", block, re.MULTILINE):
            shutil.copytree(source, target)
        for command in commands(block):
            assert not app(command, standalone_mode=False), command
    if own_encoder:
        assert len(runpy.run_path("notebook.py")["result"].predictions) == 12
        for module in ("top_pool", "colour_encoder"):
            sys.modules.pop(module, None)
