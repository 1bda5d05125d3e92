"""Whether the training defaults hold on bags of thousands of tiles, with coordinates.

    python benchmarks/large_bags.py FOLDER --tasks lesion layout --aggregators deltamil,querent

Bags are composed from ResNet-50 features of real colon tiles (Kather et al. 2016, who labelled them).
Half of the bags train and half test, each on their own source tiles.

    lesion   Half of the bags hold one patch of tumour, 2% of their tiles.
    speck    The same with 0.5%.
    layout   All bags hold tumour and lymphocytes in the same amounts. In half, the two are mingled.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from make_cohort import NORMAL, load_tiles
from measuring import headline_cells

import wsi_pipeline

PARTS, FOOTPRINT = ("train", "test"), 512
Pool = dict[str, np.ndarray]


def tile_features(cache: Path) -> Pool:
    """Return the source tiles' features by tissue class."""
    if not cache.exists():
        import torch

        from wsi_pipeline.stages.extract.backbones import load_backbone
        from wsi_pipeline.stages.extract.catalogue import find_encoder
        from wsi_pipeline.stages.extract.encoder import Encoder, resize_tiles
        from wsi_pipeline.stages.extract.weights import locate_weights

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
    "layout": layout,
}


def compose(task: str, pool: Pool, index: int, tiles: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a bag's features and cells: a disc of about `tiles`. Odd bags are the positive ones."""
    rng = np.random.default_rng([seed, index])
    radius = (rng.uniform(0.5, 1.5) * tiles / np.pi) ** 0.5
    cells = np.argwhere(np.hypot(*np.indices([int(2 * radius) + 1] * 2) - radius) < radius)[:, ::-1]
    tissue, features = TASKS[task](cells, bool(index % 2), rng), np.empty((len(cells), 1024), np.float16)
    for kind, source in pool.items():
        features[tissue == kind] = rng.choice(source[part_of(index) :: len(PARTS)], np.sum(tissue == kind))
    return features, cells


def part_of(index: int) -> int:
    return index // 2 % len(PARTS)


def write_bags(folder: Path, task: str, pool: Pool, bags: int, tiles: int, seed: int) -> None:
    """Write the bags as CLAM would, and labels.csv."""
    (folder / "h5_files").mkdir(parents=True, exist_ok=True)
    rows = ["slide_id,case_id,label,fold"]
    for index in range(bags):
        features, cells = compose(task, pool, index, tiles, seed)
        with h5py.File(folder / "h5_files" / f"bag-{index:03}.h5", "w") as file:
            file["features"], file["coords"] = features, cells * FOOTPRINT
        rows.append(f"bag-{index:03},case-{index:03},{index % 2},{PARTS[part_of(index)]}")
    (folder / "labels.csv").write_text("\n".join(rows) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--aggregators", default="deltamil,querent,abmil,max")
    parser.add_argument("--bags", type=int, default=160)
    parser.add_argument("--tiles", type=int, default=2000, help="in the average bag")
    parser.add_argument("--seed", type=int, default=0, help="of the bags")
    parser.add_argument("--config", type=Path, help="other settings, or variants to compare")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    pool = tile_features(arguments.folder / "tiles.npz")
    print("| Task | Model | AUC |\n|---|---|---|")
    for task in arguments.tasks:
        cohort = arguments.folder / f"{task}-{arguments.bags}-{arguments.tiles}-{arguments.seed}"
        if not (cohort / "labels.csv").exists():
            write_bags(cohort, task, pool, arguments.bags, arguments.tiles, arguments.seed)
        wsi_pipeline.import_features(cohort / "h5_files", task, out=cohort / "out")
        labels = {"labels": cohort / "labels.csv", "target": "label", "fold_column": "fold"}
        result = wsi_pipeline.compare(
            out=cohort / "out", aggregators=arguments.aggregators, config=arguments.config, **labels
        )
        for model, cell in headline_cells(result.runs[0]).items():
            print(f"| {task} | `{model}` | {cell} |", flush=True)


if __name__ == "__main__":
    main()
