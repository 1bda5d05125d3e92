"""From format 1 to format 2, in which every result lists its files as {name: [size, checksum]}.

Format 1 had checksums only for a model's weights. What it did not record is None.
"""

from pathlib import Path

from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.extract.store import Layout
from wsi_pipeline.upgrade.old_records import Json, Migration, read_old_record

UNKNOWN = [None, None]
CHARTS = ("retention", "annotations")


def read_as_format_2(kind: str, path: Path) -> Json | None:
    """Return a record of format 1 or 2 in format 2, or None. Its `format` still says which it was written in."""
    data = read_old_record(kind, path)
    if data and data["format"] == 1 and kind in RECORDS:
        return RECORDS[kind](data, path)
    return data


def is_whole_checkpoint(facts: Json, checksum: bytes) -> bool:
    """Tell whether a checkpoint is complete with no checksum at its end, as those of format 1 are."""
    return facts["format"] == 1 and not checksum


def notes(root: Path) -> dict[str, Json]:
    """Return records for the charts and maps that `explain` wrote into runs. Format 1 kept none."""
    records = {}
    for path in sorted(root.glob("runs/*/run.json")):
        run = read_old_record("run", path)
        if not run or run["format"] != 1:
            continue
        folder = path.parent
        results = {chart: [*folder.glob(f"{chart}.png"), *folder.glob(f"{chart}.csv")] for chart in CHARTS}
        results["earlier-maps"] = _maps(folder, set(run.get("stamps", ())))
        for name, files in results.items():
            if files:
                listed = {file.relative_to(folder).as_posix(): [file.stat().st_size, None] for file in files}
                records[f"runs/{folder.name}/.derived/{name}.json"] = {"key": "", "files": listed}
    return records


def _maps(run: Path, slides: set[str]) -> list[Path]:
    maps = [file for file in run.glob("attention/*") if file.suffix in (".csv", ".png", ".geojson")]
    top_tiles = run.glob("top-tiles/**/[0-9]*_x*_y*.jpg")
    return [file for file in maps if file.stem in slides] + [file for file in top_tiles if file.parent.name in slides]


def _tissue_or_tiles(data: Json, path: Path) -> Json:
    files = {suffix: [size, None] for suffix, size in data["files"].items()}
    return data | {"files": files, "empty": data["empty"] or None}


def _store(data: Json, path: Path) -> Json:
    layout = Layout(data["tiles"], data["width"], data["dtype"], data["has_coords"])
    return data | {"files": {name: [size, None] for name, size in layout.files().items()}}


def _roster(data: Json, path: Path) -> Json:
    """Format 1 listed each slide's plans. Format 2 lists each plan's slides, with their fingerprints and sources."""
    slides = data["slides"]
    enrolments = []
    for plan in data["plans"]:
        key = digest(plan["tiles_key"], sorted(plan["feature_sets"]))
        members = {
            name: [slide["fingerprint"], slide["plans"][key]] for name, slide in slides.items() if key in slide["plans"]
        }
        enrolments.append({"plan": plan | {"for_prediction": False}, "slides": members, "latest": list(members)})
    return {
        "format": 1,
        "enrolments": enrolments,
        "fingerprints": {name: slide["fingerprint"] for name, slide in slides.items() if slide["fingerprint"]},
        "paths": {slide["fingerprint"]: slide["path"] for slide in slides.values()},
        "imports": {},
    }


def _model(data: Json, path: Path) -> Json:
    return data | {"files": {name: [None, sha256[:16]] for name, sha256 in data["files"].items()}}


def _fold(data: Json, path: Path) -> Json:
    weights = f"model/{path.stem}.safetensors"
    files = {weights: _model_files(path.parents[1]).get(weights, [data["weights_bytes"], None])}
    if path.stem == "fold-0":
        files["folds/signatures.npy"] = UNKNOWN
    return data | {"files": files}


def _run(data: Json, path: Path) -> Json:
    known = _model_files(path.parent)
    files = {name: known.get(name, UNKNOWN) for name in data["files"] if name != "report.html"}
    return data | {"files": files, "table": data.get("table") or data.get("comparison", [])}


def _model_files(run: Path) -> Json:
    """Return the checksums of a run's weights, which only its model recorded."""
    model = read_as_format_2("model", run / "model" / "model.json")
    return {f"model/{name}": facts for name, facts in model["files"].items()} if model else {}


RECORDS: dict[str, Migration] = {
    "tissue": _tissue_or_tiles,
    "tiles": _tissue_or_tiles,
    "store": _store,
    "roster": _roster,
    "model": _model,
    "fold": _fold,
    "run": _run,
}
