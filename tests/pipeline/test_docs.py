import re
import runpy
from pathlib import Path

import pytest
from manual import COMMANDS, FENCED, blocks, commands, run_page

import wsi_pipeline
from wsi_pipeline.settings.config import load_settings
from wsi_pipeline.settings.sections import FIELDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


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


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh", "python")], ids=lambda page: page.name)
def test_the_manuals_commands_run(page, project, tiny, inline, monkeypatch):
    run_page(page, ROOT / "examples", tiny, monkeypatch)
