"""Find pen strokes, printed marks and the dark edge of a coverslip.

Colour alone cannot do it: red ink absorbs like eosin, blue like haematoxylin and brown like DAB. But a pen
writes on the coverslip, above the plane of focus, so its marks are smooth where tissue is grainy.
"""

import numpy as np

from wsi_pipeline.stages.segment.absorbance import Absorbance
from wsi_pipeline.stages.segment.filters import Filters, Mask, Plane, connected_to

# Grain as a share of density. Ink on glass lies near 0.005, and tissue from 0.02 to 0.2.
GLASSY, SMOOTH, FAIRLY_SMOOTH, GRAINY = 0.005, 0.012, 0.03, 0.05
# Microns. A felt pen draws about 1 mm wide.
SHORTEST_STROKE, WIDEST_STROKE = 1000, 2000
SMALLEST_MARK_MM2 = 0.02
# Density in all three channels. The densest lymphoid tissue reaches about 1.6.
OPAQUE = 2.0


def find_ink(light: Absorbance, filters: Filters) -> Mask:
    """Mark ink wherever it lies, on glass or over tissue."""
    red, green, blue, peak = light.red, light.green, light.blue, light.peak
    roughness = np.divide(light.grain, np.maximum(peak, 0.01), dtype=np.float32)
    smooth = (roughness < SMOOTH) & (peak > 0.25)
    glassy = smooth & (roughness < GLASSY)

    def marks(mask: Mask) -> Mask:
        return filters.larger_than(filters.wider_than(mask, 40), SMALLEST_MARK_MM2)

    def strokes(mask: Mask) -> Mask:
        return filters.elongated(filters.bridge(marks(mask), 150), SHORTEST_STROKE, WIDEST_STROKE)

    # No mixture of haematoxylin, eosin and DAB lets green through so much better than red and blue.
    ink = marks((light.magenta < -0.03 - 0.17 * peak) & (blue > 0.8 * green))

    bluish = (red > 1.15 * green) & (red > blue)
    # Denser or purer than a haematoxylin counterstain.
    deep_blue = ((red > 1.5) | (red > 0.25) & (blue < 0.3 * red)) & (roughness < FAIRLY_SMOOTH)
    blue_over_eosin = (red > 0.9) & (red > 0.95 * green) & (blue < 0.65 * red)
    greyish = light.floor > 0.75 * peak
    reddish = (red < 0.22 * green) & (blue > 0.6 * green)
    brownish = (blue > 1.05 * green) & (blue > red)
    veiled = roughness < GRAINY
    # Print and the slide's dark border may be of any width.
    ink |= marks(greyish & glassy)
    # Violet and pink pens have the very colours of H&E, so they count only as glassy lines on bare glass.
    violet = glassy & (green > 0.4)
    violet = strokes(violet & (filters.mean(violet, WIDEST_STROKE) > 0.7 * filters.mean(green > 0.3, WIDEST_STROKE)))
    # Colloid, mucus and heavy DAB are smooth too, so in their colours a mark must be very dense or a line.
    for seeds, possible, density in (
        (marks(bluish & (smooth | ink | deep_blue)), bluish & veiled | blue_over_eosin, red),
        (marks(greyish & smooth), greyish & veiled, light.floor),
        (marks(reddish & smooth & (green > 1.2)) | strokes(reddish & smooth), reddish & veiled, green),
        (strokes(brownish & smooth), brownish & veiled, blue),
        (violet, smooth, green),
    ):
        ink |= _follow(seeds, possible, density, filters)
    ink |= _black_over_tissue(marks((light.floor > OPAQUE) & (roughness < FAIRLY_SMOOTH)), light, roughness, filters)
    # A stroke fades out over its blurred rim.
    return filters.grow(ink, 30)


def _follow(seeds: Mask, possible: Mask, density: Plane, filters: Filters) -> Mask:
    """Extend smooth marks along their stroke, to where tissue shows through or the ink is streaky."""
    if not seeds.any():
        return seeds
    share = filters.mean(seeds, WIDEST_STROKE)
    ink_density = filters.mean(density * seeds, WIDEST_STROKE) / np.maximum(share, 1e-6)
    # A smooth spot among much else that is as dense is part of the same tissue.
    stands_out = share > 0.25 * filters.mean(density > 0.8 * ink_density, WIDEST_STROKE)
    # Densities add, so a stroke rises above its surroundings by about the density of the ink nearby.
    raised = filters.ridges(density, WIDEST_STROKE) > np.minimum(0.4 * ink_density, 0.6)
    return connected_to(seeds | (possible & raised & (share > 1e-3)), seeds & stands_out & raised)


def _black_over_tissue(opaque: Mask, light: Absorbance, roughness: Plane, filters: Filters) -> Mask:
    """Follow translucent black, a grey layer on top of the stain, from the blots where the pen rested."""
    if not opaque.any():
        return opaque
    added = [filters.ridges(plane, WIDEST_STROKE) for plane in (light.red, light.green, light.blue)]
    least, most = np.minimum.reduce(added), np.maximum.reduce(added)
    grey_layer = (least > 0.4) & (least > 0.62 * most) & (roughness < GRAINY)
    return connected_to(filters.bridge(grey_layer, 100) | opaque, opaque)
