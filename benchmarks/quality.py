"""How well `qc` finds blur and duplicates, and what that costs.

    python benchmarks/quality.py focus FOLDER       real slides, defocused by known amounts
    python benchmarks/quality.py cost FOLDER        the focus measure beside the rest of extraction
    python benchmarks/quality.py duplicates FOLDER  the colon cohort and real slides, with altered copies
    python benchmarks/quality.py many FOLDER        10,000 simulated bags, with copies

`duplicates` and `many` use ResNet-50's features, and `many` needs those that `duplicates` left in the same folder.
"""

import argparse
import csv
import resource
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import combinations
from pathlib import Path

import cv2
import h5py
import numpy as np
from fixtures import tiny_encoder_flags, write_svs
from make_cohort import GLASS, write_cohort
from measuring import PIPELINE, data_folder, measure

import wsi_pipeline
from wsi_pipeline.features.focus import is_blurred
from wsi_pipeline.stages.extract.focus import tile_focus
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.reading.direct import open_plane

# Each real slide's file, the microns that its pixels are taken to have, and the x, y, width and height to read.
REAL = {
    "skin": ("CMU-1-Small-Region.svs", 0.5, (0, 0, 2220, 2967)),
    "frozen": ("TCGA-CR-7395-01A-01-TS1.svs", 0.5, (0, 0, 4443, 3567)),
    "breast": ("CropBreastSlide.tiff", 0.5, (0, 0, 2048, 1536)),
    "faint-ihc": ("luna-1065626.svs", 0.5, (3584, 5632, 5120, 2560)),
    "ki67-x40": ("OS-2-ndpi.ome.tif", 0.25, (0, 0, 2048, 2048)),
}
WITH_NO_GLASS = ("breast", "ki67-x40", "fat")
BLURS = (0, 1, 1.5, 4)  # a Gaussian's standard deviation, in microns
NOISE = 1.5  # grey levels, added after the blur as a sensor would
COLON = (3584, 2560)


def read_pixels(path: Path, region: tuple[int, int, int, int]) -> np.ndarray:
    with open_slide(path) as slide:
        return np.array(open_plane(slide, 0, 1).read(*region))


def write_slide(path: Path, pixels: np.ndarray, mpp: float = 0.5, quality: int = 80) -> None:
    write_svs(path, np.ascontiguousarray(pixels), f"|MPP = {mpp}", compressionargs={"level": quality})


def drawn_fat(rng: np.random.Generator, side: int = 3072) -> np.ndarray:
    """Return empty cells about 80 µm wide, with pink walls of 1.5 µm, as a scanner at ×20 would show them."""
    centres = np.ones((side, side), np.uint8)
    centres[*rng.integers(side, size=(2, (side // 160) ** 2))] = 0
    cells = cv2.distanceTransformWithLabels(centres, cv2.DIST_L2, 5)[1].astype(np.float32)
    walls = cv2.morphologyEx(cells, cv2.MORPH_GRADIENT, np.ones((3, 3))) > 0
    depth = cv2.resize(rng.uniform(0.3, 1, (24, 24)), (side, side))
    return (GLASS - cv2.GaussianBlur(walls * depth, (0, 0), 0.9)[..., None] * (30, 120, 60)).astype(np.uint8)


def focus(folder: Path) -> None:
    rng = np.random.default_rng(0)
    write_cohort(folder / "colon", 2, *COLON, seed=2)
    sources = {name: (read_pixels(data_folder() / "slides" / file, at), mpp) for name, (file, mpp, at) in REAL.items()}
    sources["colon"] = read_pixels(folder / "colon/slides/colon-001.svs", (0, 0, *COLON)), 0.5
    sources["fat"] = drawn_fat(rng), 0.5
    blurred_up_to = {}
    for name, (sharp, mpp) in sources.items():
        footprint = round(256 / mpp)
        noise = NOISE * rng.standard_normal(sharp.shape, np.float32)
        half = sharp.shape[1] // footprint // 2 * footprint
        for microns, width in [*((microns, None) for microns in BLURS), (1.5, half)]:
            pixels = sharp.copy()
            if microns:
                pixels[:, :width] = cv2.GaussianBlur(sharp, (0, 0), microns / mpp)[:, :width]
            slide = f"{name}_{microns}_{'half' if width else 'whole'}"
            blurred_up_to[slide] = width or np.inf
            group = "plain" if name in WITH_NO_GLASS else "on-glass"
            write_slide(folder / group / f"{slide}.svs", np.clip(pixels + noise, 0, 255).astype(np.uint8), mpp)

    _, extractor, _, weights = tiny_encoder_flags(folder)  # Focus does not depend on the encoder.
    flagged = defaultdict(list)
    for group, method in (("on-glass", "auto"), ("plain", "all")):
        flags = {"out": folder / f"out-{group}", "extractor": extractor, "weights": weights}
        (features,) = wsi_pipeline.qc(folder / group, settings={"segment.method": method}, **flags).features
        for path in features.glob("focus/*.npy"):
            name, microns, _ = path.stem.split("_")
            for x, _, value in np.load(path):
                flagged[name, float(microns) if x < blurred_up_to[path.stem] else 0].append(is_blurred(value))
    print(f"| Tissue | {' | '.join(f'{microns} µm' if microns else 'Sharp' for microns in BLURS)} |")
    print("|---|" + "--:|" * len(BLURS))
    for name in (*sources, "all"):
        found = [np.concatenate([flagged[own, blur] for own in sources if name in (own, "all")]) for blur in BLURS]
        print(f"| {name} | {' | '.join(f'{tiles.sum()} of {len(tiles)}' for tiles in found)} |")


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cost(folder: Path) -> None:
    """A tile's extraction costs the difference between a large slide and a small one, which leaves out starting."""
    file, _, region = REAL["frozen"]
    pixels = read_pixels(data_folder() / "slides" / file, region)
    spent = []
    for name, side in (("small", 1024), ("large", 6144)):
        write_slide(folder / f"{name}.svs", np.tile(pixels[1024:3072, 1024:3072], (3, 3, 1))[:side, :side])
        shutil.rmtree(folder / name, ignore_errors=True)
        before = cpu_seconds_of_children()
        measure(*PIPELINE, "extract", folder / f"{name}.svs", "--out", folder / name, "--set", "segment.method=all")
        spent.append(cpu_seconds_of_children() - before)
    extracting = (spent[1] - spent[0]) / (12**2 - 2**2)

    cv2.setNumThreads(1)
    tiles = [pixels[y : y + 512, x : x + 512].copy() for y in range(0, 3000, 256) for x in range(0, 3900, 256)]
    began = time.process_time()
    for tile in tiles:
        tile_focus(tile, 256)
    measuring = (time.process_time() - began) / len(tiles)
    print(f"CPU ms for a tile: {1e3 * measuring:.2f} of {1e3 * extracting:.1f}, or {measuring / extracting:.1%}")


def shifted(pixels: np.ndarray, x: int, y: int) -> np.ndarray:
    return np.pad(pixels, ((y, 0), (x, 0), (0, 0)), constant_values=GLASS)


def copies(rng: np.random.Generator) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    return {
        "again": lambda pixels: pixels,
        "shifted": lambda pixels: shifted(pixels, *rng.integers(30, 1000, 2)),
        "half-a-tile": lambda pixels: shifted(pixels, 256, 256),
        "cropped-left": lambda pixels: pixels[len(pixels) // 10 :, pixels.shape[1] // 10 :],
        "cropped-right": lambda pixels: pixels[: -len(pixels) // 10, : -pixels.shape[1] // 10],
    }


def report_pairs(run: Path) -> None:
    """A copy's id is its original's, an underscore, and how it was made."""
    rows = list(csv.DictReader((run / "qc.csv").read_text().splitlines()))
    group = {row["slide_id"]: row["duplicate_of"] or row["slide_id"] for row in rows}
    found = defaultdict(list)
    members = defaultdict(list)
    for slide, first in group.items():
        original, _, how = slide.partition("_")
        members[first].append(original)
        if how:
            found[how].append(first == group[original])
    for how, hits in sorted(found.items()):
        print(f"{how}: {sum(hits)} of {len(hits)} found")
    false = sum(one != other for originals in members.values() for one, other in combinations(originals, 2))
    print(f"False pairs among {len(rows)} slides: {false}")


def duplicates(folder: Path) -> None:
    if not (folder / "cohort/labels.csv").exists():
        write_cohort(folder / "cohort", 60, *COLON, seed=0)
    alterations = list(copies(np.random.default_rng(0)).items())
    for number in range(20, 40):
        how, alter = alterations[number % len(alterations)]
        pixels = read_pixels(folder / f"cohort/slides/colon-{number:03}.svs", (0, 0, *COLON))
        write_slide(folder / f"copies/colon-{number:03}_{how}.svs", alter(pixels), quality=60)
    for name in ("skin", "frozen"):
        file, _, region = REAL[name]
        pixels = read_pixels(data_folder() / "slides" / file, region)
        write_slide(folder / f"copies/{name}.svs", pixels, quality=90)
        for how, alter in alterations[:2] + alterations[3:4]:
            write_slide(folder / f"copies/{name}_{how}.svs", alter(pixels), quality=60)
    report_pairs(wsi_pipeline.qc([folder / "cohort/slides", folder / "copies"], out=folder / "out").runs[0])


def many(folder: Path, slides: int = 10_000, copied: int = 100) -> None:
    """Each bag is 6 × 6 tiles, with the colon cohort's spread within slides and between them.

    A tile is the mean of its four quarters, so that a copy can be shifted by half a tile.
    """
    rng = np.random.default_rng(0)
    stored = wsi_pipeline.open_features(out=folder / "out")
    colon = [stored[f"colon-{number:03}"].features.astype(np.float32) for number in range(60)]
    means = np.stack([bag.mean(0) for bag in colon])
    within = np.concatenate(colon) - np.repeat(means, list(map(len, colon)), axis=0)
    (folder / "bags").mkdir(exist_ok=True)

    def write_bag(slide: str, quarters: np.ndarray) -> None:
        rows, columns = np.array(quarters.shape[:2]) // 2
        with h5py.File(folder / f"bags/{slide}.h5", "w") as h5:
            tiles = quarters[: 2 * rows, : 2 * columns].reshape(rows, 2, columns, 2, -1).mean((1, 3))
            h5["features"] = tiles.reshape(rows * columns, -1).astype(np.float16)
            h5["coords"] = 512 * np.argwhere(np.ones((rows, columns)))[:, ::-1]

    for number in range(slides):
        mean = means.mean(0) + rng.standard_normal(60) @ (means - means.mean(0)) / 60**0.5
        quarters = mean + 2 * within[rng.integers(len(within), size=(12, 12))] * rng.choice((-1, 1), (12, 12, 1))
        write_bag(f"s{number:05}", quarters)
        if number < copied:
            how, part = ("half-a-tile", quarters[1:, 1:]) if number % 2 else ("cropped", quarters[2:])
            write_bag(f"s{number:05}_{how}", part)
    wsi_pipeline.import_features(folder / "bags", "simulated", out=folder / "many")
    shutil.rmtree(folder / "bags")
    for title in ("First", "Again"):
        before = cpu_seconds_of_children()
        took = measure(*PIPELINE, "qc", "--out", folder / "many")
        print(f"{title}: {cpu_seconds_of_children() - before:.0f} CPU s, {took.seconds:.0f} s, {took.gigabytes:.1f} GB")
    report_pairs(folder / "many/runs/qc")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (focus, cost, duplicates, many)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    parts[arguments.part](arguments.folder)
