"""`explore` and `select`: what they find, and the memory that ten million tiles take.

python benchmarks/patterns.py colon FOLDER    # the composed cohort, in the folder that colon.py uses
python benchmarks/patterns.py partial FOLDER  # outlines that hold only some of the tumour
python benchmarks/patterns.py memory FOLDER
"""

import argparse
import csv
import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import h5py
import numpy as np
import shapely
from colon import SIZE
from make_cohort import write_cohort
from measuring import PIPELINE, data_folder, measure
from real_bags import FOOTPRINT, write_bag
from sklearn.metrics import roc_auc_score

import wsi_pipeline
from wsi_pipeline.stages.segment.geojson import tissue_geojson
from wsi_pipeline.stages.tile.mask import shares_inside, tile_outlines
from wsi_pipeline.stages.tile.regions.reading import read_region_file

MARKED = 6


def colon(folder: Path, draws: int = 5) -> None:
    cohort = folder / "cohort"
    out = folder / "colon-out"
    if not (cohort / "labels.csv").exists():
        write_cohort(cohort, 60, *SIZE, 0)
    wsi_pipeline.extract(cohort / "slides", out=out)
    lesions = {path.stem: read_region_file(path) for path in sorted(cohort.glob("lesions/*.geojson"))}

    (run,) = wsi_pipeline.explore(out=out).runs
    shares = list(csv.DictReader((run / "shares.csv").read_text().splitlines()))
    has_tumour = [row["slide_id"] in lesions for row in shares]
    aucs = [roc_auc_score(has_tumour, [float(row[name]) for row in shares]) for name in list(shares[0])[1:]]
    lines = [f"Best pattern's AUC: {max(aucs):.3f}", "| Other lesions found | Normal slides with regions |"]

    for seed in range(draws):
        marked = np.random.default_rng(seed).choice(list(lesions), MARKED, replace=False)
        with tempfile.TemporaryDirectory() as examples:
            for slide in marked:
                shutil.copy(cohort / f"lesions/{slide}.geojson", examples)
            (run,) = wsi_pipeline.select(out=out, examples=examples, name=f"tumour{seed}").runs
        regions = {path.stem: read_region_file(path) for path in run.glob("regions/*.geojson")}
        others = {slide: lesion for slide, lesion in lesions.items() if slide not in marked}
        found = [lesion.intersection(regions[slide]).area > lesion.area / 2 for slide, lesion in others.items()]
        false = [not area.is_empty for slide, area in regions.items() if slide not in lesions]
        lines.append(f"| {sum(found)} of {len(found)} | {sum(false)} of {len(false)} |")
    print("\n".join(lines))


def partial(folder: Path, slides: int = 40) -> None:
    """On real layouts of TCGA-BRCA slides, where a tile is tumour if its mean probability of cancer is over a half."""
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(data_folder() / "tcga/brca-maps.zip") as maps:
        for name in sorted(maps.namelist())[:slides]:
            write_bag(Path(scratch) / f"{Path(name).stem}.h5", maps.read(name))
        wsi_pipeline.import_features(scratch, "maps", out=folder)
    bags = dict(wsi_pipeline.open_features(folder).items())
    is_tumour = {slide: bag.features[:, 0::2].mean(1) > 0.5 for slide, bag in bags.items()}
    marked = [slide for slide in bags if is_tumour[slide].sum() >= 100][:MARKED]
    others = [slide for slide in bags if slide not in marked]
    truth = np.concatenate([is_tumour[slide] for slide in others])

    lines = ["| Tumour outlined | Sensitivity | Specificity |"]
    for share in (1, 0.3, 0.1):
        with tempfile.TemporaryDirectory() as examples:
            for slide in marked:
                tiles = bags[slide].coords[is_tumour[slide]]
                nearest = np.argsort(np.linalg.norm(tiles - np.median(tiles, axis=0), axis=1))
                outlines = tile_outlines(tiles[nearest[: round(share * len(tiles))]], FOOTPRINT)
                Path(examples, f"{slide}.geojson").write_text(json.dumps(tissue_geojson(outlines)))
            (run,) = wsi_pipeline.select(out=folder, examples=examples, name=f"tumour{share}").runs
        regions: dict[str, shapely.Geometry] = {s: read_region_file(run / f"regions/{s}.geojson") for s in others}
        selected = np.concatenate([shares_inside(bags[s].coords, FOOTPRINT, regions[s]) > 0.5 for s in others])
        lines.append(f"| {share:.0%} | {selected[truth].mean():.3f} | {(~selected[~truth]).mean():.3f} |")
    print("\n".join(lines))


def memory(folder: Path, slides: int = 1000, tiles: int = 10_000, different: int = 10) -> None:
    """The stores are hard links to a few, so that 20 GB of features need little disk. Each is read as any other."""
    random = np.random.default_rng(0)
    centres = random.normal(size=(20, 1024))
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(different):
            kinds = random.choice(len(centres), tiles, p=random.dirichlet(np.ones(len(centres))))
            with h5py.File(Path(scratch) / f"slide-{number}.h5", "w") as file:
                file["features"] = (centres[kinds] + 2 * random.normal(size=(tiles, 1024))).astype(np.float16)
                file["coords"] = np.argwhere(np.ones((tiles // 100, 100))) * FOOTPRINT
        (stores,) = wsi_pipeline.import_features(scratch, "many", out=folder).features
    (stores / "set.json").unlink()
    for number in range(different, slides):
        source = stores / f"slide-{number % different}.zarr"
        shutil.copytree(source, stores / f"slide-{number}.zarr", copy_function=os.link)
    before = os.times()
    measured = measure(*PIPELINE, "explore", "--out", folder)
    after = os.times()
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"{slides * tiles:,} tiles: {measured.gigabytes:.2f} GB, {seconds:.0f} CPU seconds")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = {part.__name__: part for part in (colon, partial, memory)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.folder)
