"""Every command, from the shell and from Python, on a cohort and on one ten times its size.

    python benchmarks/commands.py FOLDER --slides 40

The slides are drawn, have a dozen tiles each, and go through an encoder that costs next to nothing. So this shows what
each command costs around the encoder, and how that grows with the cohort. Half of the slides are trained on, and
the others calibrate the model. From Python, the libraries are loaded already.
Times are the CPU seconds of all of a command's processes.
"""

import argparse
import json
import subprocess
import time
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

from fixtures import tiny_encoder_flags, write_small_cohort
from measuring import PIPELINE, children_seconds

import wsi_pipeline

MODEL = "wsi-out/runs/deltamil/model"
LABELS = {"labels": "../labels.csv", "target": "label"}
MARKED_SLIDES = 6


class Call(NamedTuple):
    """A command, with its arguments and its flags as Python takes them."""

    title: str
    command: str
    arguments: list[Any]
    flags: dict[str, Any]


def calls(encoder: dict[str, Any]) -> list[Call]:
    slides = [["../slides"]]
    tiling = {"tile_size": 256}
    return [
        Call("`segment`", "segment", slides, {}),
        Call("`tile`", "tile", slides, tiling),
        Call("`extract`", "extract", slides, tiling | encoder),
        Call("`run`, cached", "run", slides, tiling | encoder),
        Call("`qc`", "qc", [], {}),
        Call("`explore`", "explore", [], {}),
        Call("`select`", "select", [], {"examples": "../examples", "name": "marked"}),
        Call("`train`, `linear`", "train", [], LABELS | {"aggregator": "linear"}),
        Call("`train`, four epochs", "train", [], LABELS | {"epochs": 4}),
        Call("`train`, cached", "train", [], LABELS | {"epochs": 4}),
        Call("`compare`, of those two", "compare", [], LABELS | {"epochs": 4, "aggregators": "deltamil"}),
        Call("`predict`", "predict", [], {"model": MODEL}),
        Call("`calibrate`", "calibrate", [], {"model": MODEL, "labels": "../local.csv", "target": "label"}),
        Call("`embed`", "embed", [], {"model": MODEL}),
        Call("`explain`", "explain", [], {"name": "deltamil"}),
        Call("`report`", "report", [], {"name": "deltamil"}),
        Call("`runs`", "runs", [], {}),
        Call("`status`", "status", [], {}),
        Call("`export`", "export_features", ["exported"], {"format": "clam"}),
        Call("`import`", "import_features", ["exported"], {"name": "back", "out": "other"}),
        Call("`clean`", "clean", [], {}),
        Call("`forget`", "forget", [["s07"]], {"yes": True}),
    ]


def write_cohort(folder: Path, slides: int) -> None:
    write_small_cohort(folder, slides)
    header, *rows = (folder / "labels.csv").read_text().splitlines(keepends=True)
    (folder / "labels.csv").write_text("".join([header, *rows[: slides // 2]]))
    (folder / "local.csv").write_text("".join([header, *rows[slides // 2 :]]))
    ring = [[0, 0], [512, 0], [512, 512], [0, 512], [0, 0]]
    region = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": {}}
    (folder / "examples").mkdir()
    for index in range(MARKED_SLIDES):
        (folder / "examples" / f"s{index:02}.geojson").write_text(json.dumps(region))


def from_the_shell(call: Call) -> None:
    words = [call.command.removesuffix("_features")]
    for argument in call.arguments:
        words += argument if isinstance(argument, list) else [argument]
    for keyword, value in call.flags.items():
        flag = "--as" if (call.command, keyword) == ("import_features", "name") else f"--{keyword.replace('_', '-')}"
        words += [flag] if value is True else [flag, str(value)]
    subprocess.run([*PIPELINE, *words], check=True)


def from_python(call: Call) -> None:
    getattr(wsi_pipeline, call.command)(*call.arguments, **call.flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--slides", type=int, default=40)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    folder.mkdir()
    _, extractor, _, weights = tiny_encoder_flags(folder)
    timed = calls({"extractor": extractor, "weights": weights})
    sizes = (arguments.slides, 10 * arguments.slides)
    for size in sizes:
        write_cohort(folder / str(size), size)
    columns = [(route, size) for route in (from_the_shell, from_python) for size in sizes]
    print("| Command | Shell, {} slides | {} | Python, {} slides | {} |".format(*sizes, *sizes))
    print("|---|--:|--:|--:|--:|")
    for call in timed:
        cells = []
        for route, size in columns:
            own = folder / str(size) / route.__name__
            own.mkdir(exist_ok=True)
            before = time.process_time() + children_seconds()
            with chdir(own):
                route(call)
            cells.append(f"{time.process_time() + children_seconds() - before:.1f}")
        print(f"| {call.title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
