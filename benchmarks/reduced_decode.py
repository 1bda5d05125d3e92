"""The reduced decode of `--read exact` against a full decode: tiles per CPU second, and the features' cosines.

python benchmarks/reduced_decode.py SLIDE... [--recode jpeg2000 lossless] [--footprints 1024] [--extractors resnet50]

`plain` is the route that serves other codecs: at least 448 pixels a tile, and the ordinary resize.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tifffile
import torch

from wsi_pipeline.stages.extract.encoder import Encoder, resize_tiles
from wsi_pipeline.stages.extract.encoders.backbones import load_backbone
from wsi_pipeline.stages.extract.encoders.catalogue import Preprocessing, find_encoder
from wsi_pipeline.stages.extract.encoders.weights import locate_weights
from wsi_pipeline.stages.extract.matched_resize import ReducedTiles
from wsi_pipeline.stages.slides.formats.opening import open_slide
from wsi_pipeline.stages.slides.reading.direct import open_plane
from wsi_pipeline.stages.slides.reading.tiles import TileReader, open_reduced_tiles, open_tiles
from wsi_pipeline.stages.slides.slide import Slide

CODINGS: dict[str, dict] = {
    "jpeg2000": {"compression": 33005, "compressionargs": {"level": 38, "reversible": False, "codecformat": "j2k"}},
    "lossless": {"compression": 33005, "compressionargs": {"reversible": True, "codecformat": "j2k"}},
}


def recoded(path: Path, codec: str, folder: Path) -> Path:
    """Write a slide's finest level again in stored tiles of 240 pixels, as Aperio's scanners do."""
    target = folder / f"{path.stem} as {codec}.tif"
    pixels = tifffile.imread(path, key=0)
    tifffile.imwrite(target, pixels, tile=(240, 240), **CODINGS[codec])
    return target


def tissue_corners(slide: Slide, footprint: int, count: int) -> list[tuple[int, int]]:
    """Return the darkest tiles of the grid, in row order."""
    level = slide.levels[0]
    grid = np.ndindex(level.height // footprint, level.width // footprint)
    coarse = open_tiles(slide, footprint, 512, "fast")
    darkest = sorted(grid, key=lambda cell: coarse.read(cell[1] * footprint, cell[0] * footprint).mean())[:count]
    return [(column * footprint, row * footprint) for row, column in sorted(darkest)]


def read(
    route: str, slide: Slide, footprint: int, corners: list[tuple[int, int]], form: Preprocessing
) -> tuple[torch.Tensor, float]:
    """Return the encoder's input, and the CPU seconds that reading and resizing took."""
    resize: Callable[[torch.Tensor, Preprocessing], torch.Tensor] = resize_tiles
    reduced = open_reduced_tiles(slide, footprint, 512, None, form.resize) if route == "reduced" else None
    if reduced:
        tiles, decode = reduced
        resize = ReducedTiles(decode, corners).resize
    elif route == "full":
        tiles = TileReader(open_plane(slide, 0, 1), footprint)
    else:
        tiles = open_tiles(slide, footprint, 512, "exact")
    began = time.process_time()
    images = resize(torch.from_numpy(np.stack([tiles.read(x, y) for x, y in corners])), form)
    return images, time.process_time() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("slides", type=Path, nargs="+")
    parser.add_argument("--recode", nargs="*", choices=CODINGS, default=[], help="measure copies in these codecs")
    parser.add_argument("--footprints", type=int, nargs="+", default=[1024])
    parser.add_argument("--extractors", nargs="*", default=["resnet50"])
    parser.add_argument("--tiles", type=int, default=6)
    asked = parser.parse_args()
    torch.set_num_threads(1)
    weights = [locate_weights(find_encoder(name), None) for name in asked.extractors]
    encoders = [Encoder(lambda file=file: load_backbone(file), "cpu", "float32") for file in weights]
    print("Slide | Footprint | Route | Tiles per CPU second | Grey levels from full | Mean and least cosines")
    with tempfile.TemporaryDirectory() as folder:
        copies = [recoded(path, codec, Path(folder)) for path in asked.slides for codec in asked.recode]
        for path in copies or asked.slides:
            with open_slide(path) as slide:
                for footprint in asked.footprints:
                    measure(slide, footprint, tissue_corners(slide, footprint, asked.tiles), encoders)


def measure(slide: Slide, footprint: int, corners: list[tuple[int, int]], encoders: list[Encoder]) -> None:
    def features(route: str) -> list[torch.Tensor]:
        inputs = [read(route, slide, footprint, corners, encoder.preprocessing)[0] for encoder in encoders]
        return [torch.from_numpy(encoder(images)) for encoder, images in zip(encoders, inputs, strict=True)]

    full, _ = read("full", slide, footprint, corners, Preprocessing())
    expected = features("full")
    for route in ("plain", "reduced"):
        runs = [read(route, slide, footprint, corners, Preprocessing()) for _ in range(3)]
        rate = len(corners) / min(seconds for _, seconds in runs)
        apart = (runs[0][0].float() - full).abs().mean()
        cosines = map(torch.cosine_similarity, features(route), expected)
        told = ", ".join(f"{cosine.mean():.5f} {cosine.min():.5f}" for cosine in cosines)
        print(f"{slide.path.name} | {footprint} | {route} | {rate:.0f} | {apart:.2f} | {told}", flush=True)


if __name__ == "__main__":
    main()
