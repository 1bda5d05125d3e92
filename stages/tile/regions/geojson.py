"""Regions in GeoJSON, as QuPath, TRIDENT and wsi-pipeline write it.

QuPath counts pixels from the corner of a slide's scanned area. TRIDENT, whose contours each have a `tissue_id`, counts
from the corner of level 0.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.geometry import shape

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.tile.regions.region import Region, class_names, enclosed_areas

Feature = dict[str, Any]

# QuPath's kinds of object, each under its present name and its older one.
CELLS = class_names("cell", "PathCellObject", "detection", "PathDetectionObject")
GRIDS = class_names("tile", "PathTileObject", "tmaCore", "tma_core", "TMACoreObject")
ROOT = class_names("root", "PathRootObject")

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError, shapely.errors.ShapelyError)


def geojson_regions(path: Path, origin: tuple[float, float]) -> list[Region]:
    """Read the annotations in a GeoJSON file. `origin` is the corner of the slide's scanned area."""
    try:
        features = list(_features(json.loads(path.read_bytes())))
        return [_region(feature, origin) for feature in _drawn(features, path)]
    except MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        remedy = "export the annotations from QuPath as GeoJSON"
        raise SlideError(f"{path} is not valid GeoJSON ({cause}); {remedy}") from error


def _features(node: Any) -> Iterator[Feature]:
    """Flatten lists and collections. A bare geometry becomes a feature."""
    if isinstance(node, list):
        for item in node:
            yield from _features(item)
    elif not isinstance(node, dict):
        raise ValueError(f"found {json.dumps(node)[:40]} in place of a feature or geometry")
    elif node["type"] == "FeatureCollection":
        yield from _features(node["features"])
    elif node["type"] != "Feature":
        yield {"geometry": node, "properties": {}}
    elif isinstance(node.get("properties"), dict):
        yield node
    else:
        yield node | {"properties": {}}


def _drawn(features: list[Feature], path: Path) -> list[Feature]:
    """Choose the features that are regions. Cells never are, and tiles or TMA cores only where nothing was drawn."""
    annotations = [feature for feature in features if _kind(feature) not in CELLS | GRIDS | ROOT]
    if annotations:
        return annotations
    grid = [feature for feature in features if _kind(feature) in GRIDS]
    if not grid and any(_kind(feature) in CELLS for feature in features):
        raise SlideError(
            f"{path} holds only cells or other detections, which are not regions; export the annotations from QuPath"
        )
    return grid


def _kind(feature: Feature) -> str:
    """Return the kind of QuPath object. Older files name it in `object_type`, or in the feature's `id`."""
    properties = feature["properties"]
    return str(properties.get("objectType") or properties.get("object_type") or feature.get("id")).casefold()


def _region(feature: Feature, origin: tuple[float, float]) -> Region:
    if feature["geometry"] is None:
        return Region(areas=[])
    properties = feature["properties"]
    if "tissue_id" in properties and "objectType" not in properties:
        origin = (0, 0)
    with np.errstate(invalid="ignore"):
        return Region(enclosed_areas(shape(feature["geometry"]), origin), _classes(properties))


def _classes(properties: dict[str, Any]) -> frozenset[str]:
    """Return a region's class, or its name if it has none. "Tumor: Positive" also answers to each of its parts."""
    name = properties.get("classification") or properties.get("name") or ""
    if isinstance(name, dict):
        name = name.get("name") or ": ".join(map(str, name.get("names") or ()))
    return class_names(str(name), *str(name).split(":"))
