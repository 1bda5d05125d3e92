"""A program that follows the last release's manual still runs.

The pages with Python are run. With WSI_PIPELINE_WHOLE_MANUAL set, every page is, which takes minutes.
"""

import os
import re
from pathlib import Path

import pytest
from manual import COMMANDS, blocks, commands, run_page

from wsi_pipeline.settings.sections import FIELDS

CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
PAGES = ["python", "own-models"]
if os.environ.get("WSI_PIPELINE_WHOLE_MANUAL"):
    PAGES += [
        "aggregators",
        "choosing",
        "encoders",
        "evidence",
        "first-cohort",
        "gpu-node",
        "moving",
        "screen",
        "slides",
        "study",
        "tissue",
        "training",
    ]


def test_a_flag_or_setting_that_is_gone_is_in_the_changelog(checkout):
    reference = (checkout(2) / "docs/reference.md").read_text()
    flags = {flag for command in COMMANDS.values() for option in command.params for flag in option.opts}
    flags |= {flag for command in COMMANDS.values() for option in command.params for flag in option.secondary_opts}
    documented = re.findall(r"^\| `(--[\w-]+|\w+\.\w+)", reference, re.MULTILINE)
    gone = [name for name in documented if name not in flags and name not in FIELDS]
    assert len(documented) > 100
    assert [name for name in gone if name.rpartition(".")[2] not in CHANGELOG] == []


def test_its_commands_are_still_accepted(checkout):
    pages = [checkout(2) / "README.md", *checkout(2).glob("docs/*.md")]
    lines = [line for page in pages for _, block in blocks(page, "sh", "bash") for line in commands(block)]
    assert len(lines) > 50
    for name, *arguments in lines:
        if not any(word.startswith("--") and _is_withdrawn(name, word) for word in arguments):
            COMMANDS[name].make_context(name, arguments)


@pytest.mark.parametrize("page", PAGES)
def test_its_programs_run(page, checkout, project, tiny, inline, uncharted, monkeypatch):
    run_page(checkout(2) / f"docs/{page}.md", checkout(2) / "examples", tiny, monkeypatch)


def _is_withdrawn(command, flag):
    return all(flag not in option.opts for option in COMMANDS[command].params) and flag in CHANGELOG
