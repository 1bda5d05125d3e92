"""How well attention agrees with regions that someone marked."""

from dataclasses import dataclass

import shapely

from wsi_pipeline.stages.explain.attending import SlideAttention
from wsi_pipeline.stages.explain.attention import tiles_in


@dataclass(frozen=True)
class RegionScore:
    tiles_inside: int
    share_of_tiles: float
    mean_percentile: float
    top_tile_touches: int  # 1 or 0


def score_regions(attention: SlideAttention, regions: shapely.Geometry) -> RegionScore | None:
    """Return None if the regions lie on no tile. They must be in the units of the tiles' coordinates."""
    coords, side = attention.coords, attention.footprint
    if coords is None or not side or not (inside := tiles_in(regions, coords, side)).any():
        return None
    x, y = coords[attention.weights.argmax()]
    touches = regions.intersects(shapely.box(x, y, x + side, y + side))
    return RegionScore(int(inside.sum()), float(inside.mean()), float(attention.ranks[inside].mean()), int(touches))
