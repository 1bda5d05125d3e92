"""Whether the training defaults hold on bags of thousands of tiles, with coordinates.

    python benchmarks/large_bags.py FOLDER --tasks speck layout --aggregators deltamil,querent,auto --seeds 0,1

Bags are composed from ResNet-50 features of real colon tiles (Kather et al. 2016, who labelled them).
Half of the bags train and half test, each on their own source tiles.

    lesion   Half of the bags hold one patch of tumour, 2% of their tiles.
    speck    The same with 0.5%.
    fleck    With 0.25%.
    grain    With 0.1%: one to three tiles.
    layout   All bags hold tumour and lymphocytes in the same amounts. In half, the two are mingled.

Mistakes are those of a cut at a probability of one half.
A seed makes a cohort. Each has its own output folder in FOLDER, so finished folds are never trained again.
"""

import argparse
import csv
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from make_cohort import NORMAL, load_tiles
from measuring import headline_cells

import wsi_pipeline

PARTS, FOOTPRINT = ("train", "test"), 512
NOISE = 0.3  # in a blended tile, as a share of its tissue's spread in each channel
Pool = dict[str, np.ndarray]


def tile_features(cache: Path) -> Pool:
    """Return the source tiles' features by tissue class."""
    if not cache.exists():
        import torch

        from wsi_pipeline.stages.extract.encoder import Encoder, resize_tiles
        from wsi_pipeline.stages.extract.encoders.backbones import load_backbone
        from wsi_pipeline.stages.extract.encoders.catalogue import find_encoder
        from wsi_pipeline.stages.extract.encoders.weights import locate_weights

        weights, features = locate_weights(find_encoder("resnet50"), None, True), {}
        encoder = Encoder(partial(load_backbone, weights), "cpu")
        for kind, tiles in load_tiles().items():
            batches = (resize_tiles(batch, encoder.preprocessing) for batch in torch.from_numpy(tiles).split(8))
            features[kind] = np.concatenate([encoder(batch) for batch in batches]).astype(np.float16)
        np.savez(cache, **features)
    return dict(np.load(cache))


def nearest(cells: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the rows of a round patch of `count` cells."""
    return np.linalg.norm(cells - rng.choice(cells), axis=1).argsort()[:count]


def lesion(cells: np.ndarray, positive: bool, rng: np.random.Generator, share: float) -> np.ndarray:
    seeds, kinds = rng.choice(cells, 8), rng.choice(NORMAL, 8)
    tissue = kinds[np.linalg.norm(cells[:, None] - seeds, axis=2).argmin(1)].astype(object)
    if positive:
        tissue[nearest(cells, round(share * len(cells)), rng)] = "tumour"
    return tissue


def layout(cells: np.ndarray, positive: bool, rng: np.random.Generator) -> np.ndarray:
    tissue, mass = np.full(len(cells), "stroma", object), nearest(cells, int(rng.uniform(0.3, 0.6) * len(cells)), rng)
    tissue[mass] = "tumour"
    count = int(rng.uniform(0.15, 0.35) * len(mass))
    immune = rng.choice(mass, count, replace=False) if positive else mass[nearest(cells[mass], count, rng)]
    tissue[immune] = "lymphocytes"
    return tissue


TASKS: dict[str, Callable[[np.ndarray, bool, np.random.Generator], np.ndarray]] = {
    "lesion": partial(lesion, share=0.02),
    "speck": partial(lesion, share=0.005),
    "fleck": partial(lesion, share=0.0025),
    "grain": partial(lesion, share=0.001),
    "layout": layout,
}


def blends(source: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return tiles that occur nowhere else: each mixes two source tiles, keeping their spread, and has fresh noise."""
    centre, angle = source.mean(0, dtype=np.float32), rng.uniform(0, np.pi / 4, (count, 1)).astype(np.float32)
    offsets = source - centre
    mixed = np.cos(angle) * rng.choice(offsets, count) + np.sin(angle) * rng.choice(offsets, count)
    return centre + mixed + NOISE * offsets.std(0) * rng.standard_normal(mixed.shape, np.float32)


def compose(task: str, pool: Pool, index: int, tiles: int, seed: int, distinct: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return a bag's features and cells: a disc of about `tiles`. Odd bags are the positive ones."""
    rng = np.random.default_rng([seed, index])
    radius = (rng.uniform(0.5, 1.5) * tiles / np.pi) ** 0.5
    cells = np.argwhere(np.hypot(*np.indices([int(2 * radius) + 1] * 2) - radius) < radius)[:, ::-1]
    tissue, features = TASKS[task](cells, bool(index % 2), rng), np.empty((len(cells), 1024), np.float16)
    for kind, source in pool.items():
        own, count = source[part_of(index) :: len(PARTS)], int(np.sum(tissue == kind))
        features[tissue == kind] = blends(own, count, rng) if distinct else rng.choice(own, count)
    return features, cells


def part_of(index: int) -> int:
    return index // 2 % len(PARTS)


def import_bags(cohort: Path, task: str, pool: Pool, seed: int, arguments: argparse.Namespace) -> None:
    """Write the bags as CLAM would, and import them."""
    (written := cohort / "h5_files").mkdir(parents=True, exist_ok=True)
    for index in range(arguments.bags):
        features, cells = compose(task, pool, index, arguments.tiles, seed, arguments.distinct)
        with h5py.File(written / f"bag-{index:03}.h5", "w") as file:
            file["features"], file["coords"] = features, cells * FOOTPRINT
    wsi_pipeline.import_features(written, task, out=cohort / "out")
    shutil.rmtree(written)


def write_labels(path: Path, labels: np.ndarray) -> Path:
    rows = (f"bag-{index:03},case-{index:03},{label},{PARTS[part_of(index)]}" for index, label in enumerate(labels))
    path.write_text("\n".join(["slide_id,case_id,label,fold", *rows, ""]))
    return path


def mistakes(run: Path) -> str:
    """Return the cells for the test bags that are wrongly called positive, and wrongly negative."""
    rows = csv.DictReader((run / "predictions.csv").read_text().splitlines())
    wrong = [row["label"] for row in rows if (float(row["p_1"]) > 0.5) != (row["label"] == "1")]
    return f"{wrong.count('0')} | {wrong.count('1')}"


def scores(task: str, pool: Pool, seed: int, arguments: argparse.Namespace) -> dict[str, str]:
    cohort = arguments.folder / f"{task}-{arguments.bags}-{arguments.tiles}-{seed}{'-distinct' * arguments.distinct}"
    labels, truth = cohort / "labels.csv", np.arange(arguments.bags) % 2
    if not labels.exists():
        import_bags(cohort, task, pool, seed, arguments)
        write_labels(labels, truth)
    if arguments.shuffle:
        labels = write_labels(cohort / "shuffled.csv", np.random.default_rng(seed).permutation(truth))
    result = wsi_pipeline.compare(
        out=cohort / "out",
        name="shuffled" if arguments.shuffle else None,
        aggregators=arguments.aggregators,
        config=arguments.config,
        labels=labels,
        target="label",
        fold_column="fold",
    )
    cells = headline_cells(result.runs[0])
    return {model: f"{auc} | {mistakes(run)}" for (model, auc), run in zip(cells.items(), result.runs[1:], strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--aggregators", default="deltamil,querent,abmil,max", help="as for `compare`: `auto` too")
    parser.add_argument("--bags", type=int, default=160)
    parser.add_argument("--tiles", type=int, default=2000, help="in the average bag")
    parser.add_argument("--seeds", nargs="+", default=["0"], help="of the bags, such as 0,1,2")
    parser.add_argument("--distinct", action="store_true", help="blend the source tiles, so that no tile repeats")
    parser.add_argument("--shuffle", action="store_true", help="permute the labels")
    parser.add_argument("--config", type=Path, help="other settings, or variants to compare")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    pool = tile_features(arguments.folder / "tiles.npz")
    print("| Task | Seed | Model | AUC | False positives | False negatives |\n|---|--:|---|---|--:|--:|")
    for task in arguments.tasks:
        for seed in map(int, ",".join(arguments.seeds).split(",")):
            for model, cell in scores(task, pool, seed, arguments).items():
                print(f"| {task} | {seed} | `{model}` | {cell} |", flush=True)


if __name__ == "__main__":
    main()
