"""Outlines to and from the GeoJSON that QuPath reads and writes.

QuPath counts pixels from the corner of a slide's scanned bounds. `origin` is that corner in level-0 pixels.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely import MultiPolygon
from shapely.geometry import shape

from wsi_pipeline.stages.errors import SlideError
from wsi_pipeline.stages.segment.outlines import polygons_of

FORMAT_VERSION = 1
REMEDY = "export the annotations from QuPath as GeoJSON"


def tissue_geojson(outlines: MultiPolygon, origin: tuple[float, float] = (0, 0)) -> dict[str, Any]:
    """Describe each piece of tissue as one QuPath annotation."""
    shifted = shapely.transform(outlines, lambda points: points - origin)
    features = [
        {
            "type": "Feature",
            "geometry": json.loads(shapely.to_geojson(piece)),
            "properties": {"objectType": "annotation", "classification": {"name": "Tissue", "color": [0, 160, 60]}},
        }
        for piece in shifted.geoms
    ]
    return {
        "type": "FeatureCollection",
        "format_version": FORMAT_VERSION,
        "origin": [float(origin[0]), float(origin[1])],
        "features": features,
    }


def read_regions(path: Path, origin: tuple[float, float] = (0, 0)) -> MultiPolygon:
    """Read the union of all areas in a GeoJSON file, whatever their class, in level-0 pixels."""
    try:
        geometries = _geometries(json.loads(path.read_bytes()))
    except OSError as error:
        raise SlideError(f"cannot read the regions in {path}: {error.strerror}") from error
    except (ValueError, TypeError, LookupError, AttributeError, shapely.errors.ShapelyError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise SlideError(f"{path} is not valid GeoJSON ({cause}); {REMEDY}") from error
    if not geometries:
        return MultiPolygon()
    if not np.isfinite(shapely.get_coordinates(geometries)).all():
        raise SlideError(f"{path} has coordinates that are not finite numbers; {REMEDY}")
    drawn = shapely.transform(np.array(polygons_of(geometries), object), lambda points: points + origin)
    areas = polygons_of(shapely.make_valid(drawn, method="structure"))
    if not areas:
        raise SlideError(f"{path} holds only points or lines, which enclose nothing; draw the regions as closed shapes")
    return MultiPolygon(polygons_of([shapely.union_all(areas)]))


def _geometries(node: Any) -> list[shapely.Geometry]:
    if isinstance(node, list):
        return [geometry for item in node for geometry in _geometries(item)]
    if not isinstance(node, dict):
        raise ValueError(f"found {json.dumps(node)[:40]} in place of a feature or geometry")
    if node["type"] == "FeatureCollection":
        return _geometries(node["features"])
    if node["type"] == "Feature":
        return [shapely.Point()] if node["geometry"] is None else _geometries(node["geometry"])
    with np.errstate(invalid="ignore"):
        return [shape(node)]
