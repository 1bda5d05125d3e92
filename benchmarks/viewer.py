"""The viewer's speed and memory, in Chromium, each beside a baseline from the same run. It takes about a minute.

python benchmarks/make_slide.py big.svs --width 80000 --height 60000
python benchmarks/viewer.py big.svs
"""

import argparse
import io
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

import h5py
import numpy as np
import openslide
import psutil
from measuring import PIPELINE
from openslide.deepzoom import DeepZoomGenerator
from playwright.sync_api import Page, sync_playwright

import wsi_pipeline
from wsi_pipeline.features.set_record import LATEST_JOB_FILE, read_latest_job
from wsi_pipeline.runner.files import write_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.slides.reading.deepzoom import TILE
from wsi_pipeline.viewer.pictures import QUALITY

SLIDES = 10_000
GRID = (400, 250)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
FIRST_VIEW = """() => {
    const tiles = performance.getEntriesByType("resource").filter((entry) => entry.name.includes("_files/"));
    const last = Math.max(...tiles.map((entry) => entry.responseEnd));
    return tiles.length && performance.now() > last + 1500 && last - window.clicked;
}"""
FRAMES = """async (step) => {
    const act = { scroll: () => (document.querySelector(".scroller").scrollTop += 70),
        zoom: (frame) => frame % 15 || document.body.dispatchEvent(
            new KeyboardEvent("keydown", { key: frame < 90 ? "+" : "-", bubbles: true })) }[step];
    const times = [];
    for (let frame = 0; frame < 180; frame++) {
        act(frame);
        times.push(await new Promise(requestAnimationFrame));
    }
    return times;
}"""


@contextmanager
def viewing(*flags: object) -> Iterator[tuple[SplitResult, psutil.Process]]:
    command = [*PIPELINE, "view", "--port", "0", *map(str, flags)]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            yield urlsplit(server.stdout.readline().strip()), server
        finally:
            server.terminate()


def tile_rates(slide: Path, address: SplitResult) -> tuple[float, float]:
    """Fetch a screenful at each of six magnifications, one tile at a time. The baseline pays for no HTTP."""
    theirs = DeepZoomGenerator(openslide.OpenSlide(slide), TILE, 0)
    connection = HTTPConnection(address.netloc)
    seconds = np.zeros(2)
    tiles = 0
    for level in range(theirs.level_count - 6, theirs.level_count):
        columns, rows = theirs.level_tiles[level]
        for column, row in np.ndindex(min(8, columns), min(6, rows)):
            column, row = column + max(0, columns // 2 - 4), row + max(0, rows // 2 - 3)
            began = time.perf_counter()
            connection.request("GET", f"/slides/{slide.stem}_files/{level}/{column}_{row}.jpeg?{address.query}")
            assert connection.getresponse().read()[:2] == b"\xff\xd8"
            between = time.perf_counter()
            theirs.get_tile(level, (column, row)).save(io.BytesIO(), "JPEG", quality=QUALITY)
            seconds += np.diff([began, between, time.perf_counter()])
            tiles += 1
    return tiles / seconds[0], tiles / seconds[1]


def frames(page: Page, step: str) -> str:
    spans = np.diff(page.evaluate(FRAMES, step))
    return f"{spans.mean():.0f} ms (95th percentile {np.percentile(spans, 95):.0f})"


def memory(page: Page, server: psutil.Process) -> str:
    heap = page.evaluate("performance.memory.usedJSHeapSize")
    return f"server {server.memory_info().rss / 1e6:.0f} MB, page {heap / 1e6:.0f} MB"


def multiply(out: Path, slide: str) -> None:
    """Make a cohort of one slide's outlines under many names."""
    (tissue,) = out.glob("tissue/*")
    names = [f"copy-{number:05}" for number in range(SLIDES - 1)]
    for name in names:
        for suffix in (".geojson", ".jpg", ".json"):
            os.link(tissue / f"{slide}{suffix}", tissue / f"{name}{suffix}")
    latest = read_latest_job(OutputFolder(out))
    latest.slides |= dict.fromkeys(names, latest.slides[slide])
    write_record(out / LATEST_JOB_FILE, latest)


def train_on_a_large_bag(folder: Path, slide: Path) -> None:
    rng = np.random.default_rng(0)
    side = openslide.OpenSlide(slide).dimensions[0] // GRID[0]
    (folder / "bags").mkdir()
    names = [slide.stem, *(f"small-{number}" for number in range(7))]
    for number, name in enumerate(names):
        cells = np.array(list(np.ndindex(*(GRID[::-1] if name == slide.stem else (4, 4)))))[:, ::-1]
        with h5py.File(folder / "bags" / f"{name}.h5", "w") as h5:
            h5["features"] = (rng.normal(size=(len(cells), 16)) + number % 2).astype(np.float32)
            h5["coords"] = cells * side
    (folder / "labels.csv").write_text("slide_id,label\n" + "".join(f"{n},{i % 2}\n" for i, n in enumerate(names)))
    wsi_pipeline.import_features(folder / "bags", "bags", out=folder / "trained")
    wsi_pipeline.train(
        labels=folder / "labels.csv", target="label", aggregator="linear", folds=2, out=folder / "trained"
    )


def measure(page: Page, slide: Path, folder: Path) -> Iterator[tuple[str, str, str]]:
    out = folder / "out"
    wsi_pipeline.segment(slide, out=out)
    with viewing("--out", out) as (address, server):
        page.goto(address.geturl())
        page.locator(".slide-row").evaluate("row => { window.clicked = performance.now(); row.click(); }")
        yield (
            "First view, from the click in the table to its last tile",
            f"{page.wait_for_function(FIRST_VIEW, polling=200).json_value():.0f} ms",
            "",
        )
        yield "Tiles a second; `DeepZoomGenerator`", *(f"{rate:.0f}" for rate in tile_rates(slide, address))
    multiply(out, slide.stem)
    with viewing("--out", out) as (address, server):
        began = time.perf_counter()
        page.goto(address.geturl())
        page.wait_for_selector(".slide-row")
        yield f"Reading {SLIDES:,} slides' records, once", f"{time.perf_counter() - began:.1f} s", ""
        whole = frames(page, "scroll"), memory(page, server)
        page.fill("input[type=search]", "copy-09")
        yield f"A frame while scrolling {SLIDES:,} rows; 1,000 rows", whole[0], frames(page, "scroll")
        yield "Memory with that table", whole[1], ""
    train_on_a_large_bag(folder, slide)
    with viewing("--out", folder / "trained", "--slides", slide) as (address, server):
        page.goto(f"{address.geturl()}#slide={slide.stem}")
        page.wait_for_selector(".strongest .gallery")
        frames(page, "zoom")  # fetches the slide's own tiles, which both then have
        coloured = frames(page, "zoom"), memory(page, server)
        page.keyboard.press("e")
        yield (
            f"A frame while zooming with {np.prod(GRID):,} coloured tiles; with none",
            coloured[0],
            frames(page, "zoom"),
        )
        yield "Memory with that overlay", coloured[1], ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slide", type=Path)
    slide = parser.parse_args().slide.absolute()
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        flags = [*QUIET, "--disable-gpu", "--enable-precise-memory-info"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1440, "height": 800})
        page.set_default_timeout(120_000)
        lines = [f"| {' | '.join(row)} |" for row in measure(page, slide, Path(folder))]
    print("\n".join(["| Figure; its baseline | Viewer | Baseline |", "|---|--:|--:|", *lines]))


if __name__ == "__main__":
    main()
