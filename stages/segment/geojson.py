"""Outlines to and from the GeoJSON that QuPath reads and writes.

QuPath counts pixels from the corner of a slide's scanned bounds. `origin` is that corner in level-0 pixels.
TRIDENT's contours, which each have a `tissue_id`, count from the corner of level 0.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely import MultiPolygon
from shapely.geometry import shape

from wsi_pipeline.stages.common.errors import SlideError
from wsi_pipeline.stages.segment.outlines import polygons_of
from wsi_pipeline.stages.segment.regions import Region, class_names, enclosed, merge_regions

FORMAT_VERSION = 1
REMEDY = "export the annotations from QuPath as GeoJSON"
TISSUE = {"name": "Tissue", "color": [0, 160, 60]}


def tissue_geojson(
    outlines: MultiPolygon, origin: tuple[float, float] = (0, 0), qupath_class: dict[str, Any] = TISSUE
) -> dict[str, Any]:
    """Describe each piece of tissue as one QuPath annotation."""
    shifted = shapely.transform(outlines, lambda points: points - origin)
    features = [
        {
            "type": "Feature",
            "geometry": json.loads(shapely.to_geojson(piece)),
            "properties": {"objectType": "annotation", "classification": qupath_class},
        }
        for piece in shifted.geoms
    ]
    return {
        "type": "FeatureCollection",
        "format_version": FORMAT_VERSION,
        "origin": [float(origin[0]), float(origin[1])],
        "features": features,
    }


def read_outlines(geojson: bytes, origin: tuple[float, float] = (0, 0)) -> MultiPolygon:
    """Read what `tissue_geojson` wrote, in level-0 pixels. `origin` is the corner of the slide's scanned area."""
    pieces = [shape(feature["geometry"]) for feature in json.loads(geojson)["features"]]
    placed = shapely.transform(np.array(pieces, object), lambda points: points + origin)
    return MultiPolygon(polygons_of([shapely.union_all(shapely.make_valid(placed, method="structure"))]))


def read_regions(path: Path, origin: tuple[float, float] = (0, 0)) -> MultiPolygon:
    """Read the union of all areas in a GeoJSON file, whatever their class, in level-0 pixels."""
    return merge_regions(geojson_regions(path, origin), path)


def geojson_regions(path: Path, origin: tuple[float, float]) -> list[Region]:
    try:
        return _regions(json.loads(path.read_bytes()), origin)
    except OSError as error:
        raise SlideError(f"cannot read the regions in {path}: {error.strerror}") from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, shapely.errors.ShapelyError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise SlideError(f"{path} is not valid GeoJSON ({cause}); {REMEDY}") from error


def _regions(node: Any, origin: tuple[float, float], classes: frozenset[str] = frozenset()) -> list[Region]:
    if isinstance(node, list):
        return [region for item in node for region in _regions(item, origin, classes)]
    if not isinstance(node, dict):
        raise ValueError(f"found {json.dumps(node)[:40]} in place of a feature or geometry")
    if node["type"] == "FeatureCollection":
        return _regions(node["features"], origin)
    if node["type"] != "Feature":
        with np.errstate(invalid="ignore"):
            return [Region(enclosed([shape(node)], origin), classes)]
    if node["geometry"] is None:
        return [Region([])]
    properties = node["properties"] if isinstance(node.get("properties"), dict) else {}
    from_trident = "tissue_id" in properties and "objectType" not in properties
    return _regions(node["geometry"], (0, 0) if from_trident else origin, _classes(properties))


def _classes(properties: dict[str, Any]) -> frozenset[str]:
    """A derived class such as "Tumor: Positive" also answers to its parts, and an unclassified region to its name."""
    name = properties.get("classification") or properties.get("name") or ""
    if isinstance(name, dict):
        name = name.get("name") or ": ".join(map(str, name.get("names") or ()))
    return class_names(str(name), *str(name).split(":"))
