import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support import InlineEngine
from viewing import HOSTILE, serve, write_far_slide, write_offset_slide

import wsi_pipeline
from wsi_pipeline.runner.workers.choice import Engines

NO_REPORT = "wsi_pipeline.reports.pages.report.report_files", lambda *_: {"report.html": ""}
expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def study(finished, once):
    """`finished`, with a run called new: its model on two odd slides, one with a hostile name and a broken one."""

    def fill(folder):
        shutil.copytree(finished, folder, dirs_exist_ok=True)
        (new := folder / "new").mkdir()
        write_far_slide(new / "far.svs")
        write_offset_slide(new / "offset.scn")
        shutil.copy(folder / "slides/s01.svs", new / f"{HOSTILE}.svs")
        (new / "broken.svs").write_text("no slide")
        (folder / "new.csv").write_text(f"slide_id,case_id,label\nfar,<b>,pale\noffset,<b>,dark\n{HOSTILE},c,pale\n")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Engines, "started", lambda _: InlineEngine())
            patch.setattr(*NO_REPORT)
            patch.chdir(folder)
            wsi_pipeline.predict("new", model="wsi-out/runs/deltamil/model", labels="new.csv", name="new")

    return once("viewed", fill)


@pytest.fixture(scope="session")
def server(study):
    with serve(study / "wsi-out", name="deltamil") as address:
        yield address


@pytest.fixture
def unreported(monkeypatch):
    """Leave reports empty. They take longer than a small training, and the viewer does not read them."""
    monkeypatch.setattr(*NO_REPORT)


@pytest.fixture
def own(study, tmp_path, monkeypatch):
    """A copy of `study` as the current folder, for a test that changes it."""
    monkeypatch.chdir(shutil.copytree(study, tmp_path / "own"))
    return Path.cwd()


@pytest.fixture(scope="module")
def tab():
    if not (chromium := shutil.which("chromium")):
        assert not os.environ.get("CI"), "CI must have Chromium"
        pytest.skip("needs chromium on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=[*quiet, "--disable-gpu"])
        context = browser.new_context(viewport={"width": 1024, "height": 680}, reduced_motion="reduce")
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.trouble = []
        page.on("dialog", lambda dialog: (page.trouble.append(dialog.message), dialog.dismiss()))
        page.on("pageerror", lambda error: page.trouble.append(error.stack))
        page.on("console", lambda message: page.trouble.append(message.text))
        own_scheme = ("http://127.0.0.1:", "blob:", "data:")
        page.on("request", lambda request: request.url.startswith(own_scheme) or page.trouble.append(request.url))
        yield page


@pytest.fixture
def page(tab):
    """No page may raise a dialog, write to the console or ask another host for anything."""
    tab.trouble.clear()
    yield tab
    tab.goto("about:blank")
    assert not tab.trouble
