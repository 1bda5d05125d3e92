"""Score tissue segmentation on twelve H&E overviews and eight other stains, beside an Otsu threshold on saturation.

python benchmarks/segmentation.py DATA_FOLDER
"""

import argparse
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wsi_pipeline.stages.segment.settings import SegmentSettings
from wsi_pipeline.stages.segment.tissue import find_tissue

LABEL_FOLDER = Path(__file__).parents[1] / "tests/segment"
LABELS = tomllib.loads((LABEL_FOLDER / "overview_labels.toml").read_text())
STAINS = tomllib.loads((LABEL_FOLDER / "stain_labels.toml").read_text())
# The outlines are coarse, so glass is scored only beyond this share of the picture's long side from them.
GLASS_MARGIN = 0.015


@dataclass(frozen=True)
class LabelledOverview:
    pixels: NDArray[np.uint8]
    mpp: float
    tissue: NDArray[np.bool_]
    artefact: NDArray[np.bool_]
    glass: NDArray[np.bool_]


def load_overview(data: Path, name: str) -> LabelledOverview:
    return _labelled(data / "overviews" / name, LABELS[name])


def load_stain(data: Path, name: str) -> LabelledOverview:
    return _labelled(data / "stains" / name, STAINS[name])


def _labelled(path: Path, label: dict[str, Any]) -> LabelledOverview:
    """Read one picture and paint its labels."""
    pixels = np.array(Image.open(path).convert("RGB"))
    zoom = pixels.shape[1] / label["canvas"]

    def points(text: str) -> NDArray[np.int32]:
        return np.rint(np.array([pair.split(",") for pair in text.split()], float) * zoom).astype(np.int32)

    tissue, artefact = np.zeros((2, *pixels.shape[:2]), np.uint8)
    for key, value in (("tissue", 1), ("gaps", 0)):
        for polygon in label.get(key, []):
            cv2.fillPoly(tissue, [points(polygon)], value)
    for centre in points(label.get("cores", "")):
        cv2.circle(tissue, centre.tolist(), round(label["core_radius"] * zoom), 1, cv2.FILLED)
    for stroke in label.get("strokes", []):
        width, course = stroke.split(maxsplit=1)
        cv2.polylines(artefact, [points(course)], False, 1, round(float(width) * zoom))
    if "mask" in label:
        artefact |= np.array(Image.open(path.with_name(label["mask"])).convert("L")) > 127
    glass = cv2.distanceTransform(1 - (tissue | artefact), cv2.DIST_L2, 3) > GLASS_MARGIN * max(pixels.shape)
    return LabelledOverview(pixels, label["mpp"], tissue > artefact, artefact > 0, glass)


def saturation_otsu(pixels: NDArray[np.uint8]) -> NDArray[np.bool_]:
    saturation = cv2.medianBlur(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)[..., 1], 7)
    return cv2.threshold(saturation, 0, 1, cv2.THRESH_OTSU)[1] > 0


def kept(mask: NDArray[np.bool_], overview: LabelledOverview) -> str:
    """Give the percentages of tissue, artefact and glass that are in the mask."""
    regions = (overview.tissue, overview.artefact, overview.glass)
    return " / ".join(f"{100 * mask[region].mean():.1f}" if region.any() else "–" for region in regions)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds overviews/ and stains/")
    data = parser.parse_args().data
    print("Percentages kept of tissue / artefact / glass\n")
    print("| Overview | µm/px | wsi-pipeline | Otsu |")
    print("|---|" + "--:|" * 3)
    for name in [*LABELS, *STAINS]:
        overview = load_overview(data, name) if name in LABELS else load_stain(data, name)
        found = find_tissue(overview.pixels, overview.mpp, SegmentSettings())
        cells = [kept(mask, overview) for mask in (found.mask, saturation_otsu(overview.pixels))]
        print(f"| {Path(name).stem} | {overview.mpp} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
