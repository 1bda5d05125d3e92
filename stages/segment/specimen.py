"""Three ways to know a specimen from glass: a stain's colour, the grain of unstained tissue, and scattered cells.

Densities and grain are as `Absorbance` defines them, and lengths are in microns. `artefacts` marks ink and films of
dye, which count as glass. Thresholds were set on the pictures that docs/benchmarks.md names.
"""

import cv2
import numpy as np

from wsi_pipeline.stages.segment.absorbance import Absorbance
from wsi_pipeline.stages.segment.filters import Filters, Mask, Plane, connected_to

# A section of this density may have left a film of dye on the glass, with up to this share of its density.
HEAVY_STAIN = 0.75
FILM_DENSITY = 0.14

# Unstained tissue is at least this dense, this grainy and this wide.
UNSTAINED_DENSITY = 0.012
UNSTAINED_GRAIN = 0.0015
UNSTAINED_WIDTH = 400

# A cell is a speck that is narrower than this, and denser by this much than what is around it.
CELL_WIDTH = 60
CELL_DENSITY = 0.03
# Cells lie closer together than dust does. Somewhere, over at least this area, they are twice as close.
CELLS_PER_MM2 = 8
SMALLEST_SPREAD_MM2 = 3


def find_dye_film(light: Absorbance, ink: Mask, filters: Filters) -> Mask:
    """Mark the tint that a heavy stain leaves on the glass. It is far paler than the section, and has little grain."""
    section = (light.peak > 0.3) & ~ink
    section_density = np.median(light.peak[section]) if section.any() else 0
    if section_density < HEAVY_STAIN:
        return np.zeros_like(section)
    faint = light.peak < FILM_DENSITY * section_density
    share_faint = np.maximum(filters.mean(faint, 300), 0.01)

    def local_mean(values: Plane) -> Plane:
        return np.divide(filters.mean(values * faint, 300), share_faint, dtype=np.float32)

    colour = local_mean(light.peak - light.floor)
    grain = local_mean(np.minimum(light.grain, 0.02))
    # For its density, fat is several times as grainy as the section, however sharp or blurred the scan is.
    section_roughness = np.median(light.grain[section]) / section_density
    smoother_than_fat = grain < 2 * section_roughness * local_mean(light.peak)
    tinted = (colour > 0.008) & (grain < 0.25 * colour) & smoother_than_fat
    # A film fades out into clear glass, where a pale section ends at an edge.
    density = filters.mean(light.peak, 100)
    gradual = faint & (filters.relief(density, 150) < 0.012 + 0.2 * density)
    film = connected_to(gradual, density < 0.01) & tinted & (density >= 0.01)
    film = filters.larger_than(filters.wider_than(film, 150), 0.1)
    return filters.grow(film, 400) & faint & tinted


def find_stained(light: Absorbance, artefacts: Mask, filters: Filters) -> Mask:
    """Mark what has both a stain's colour and tissue's grain, or a great deal of either."""
    magenta = light.magenta * ~artefacts
    colour = filters.mean((light.peak - light.floor) * ~artefacts, 50)
    grainy = (light.peak > 0.03) & (light.grain > 0.004)

    strong_he = magenta > 0.05 + 0.1 * light.peak
    # Fat is empty cells, whose walls give a trace of colour and grain. The cap keeps a speck from tinting its window.
    trace_of_he = filters.mean(np.minimum(magenta - 0.04 * light.floor, 0.025), 100)
    pale_he = (trace_of_he > 0.005) & (magenta > 0.002) & (filters.mean(light.grain > 0.002, 100) > 0.3)
    # Blue beside brown averages to grey, so other stains are judged by their colour pixel by pixel.
    other_stain = grainy & (colour > 0.012 + 0.2 * filters.mean(light.peak, 50))
    # Silver, melanin and an even mixture of brown and blue are grey, but unlike a crack they are broad.
    mixture = grainy & (colour > 0.006 + 0.05 * light.peak)
    grey = (light.peak > 0.1) & (light.grain > 0.004 + 0.03 * light.peak)
    broad = filters.wider_than((mixture | grey | other_stain) & ~filters.grow(artefacts, 100), 300)
    stained = filters.bridge((pale_he | strong_he | other_stain | broad) & ~artefacts, 120)

    # Dust and dried mountant are as faint as fat, but come in specks.
    unmistakable = strong_he | (broad & (light.peak > 0.2)) | (other_stain & (colour > 0.04))
    return connected_to(stained, filters.larger_than(unmistakable & ~artefacts, 0.003)) | filters.larger_than(
        stained, 0.5
    )


def has_eosin(light: Absorbance, stained: Mask) -> bool:
    """Say whether much of the stained tissue is pink. Eosin leaves no tissue unstained."""
    pink = (light.green > 1.15 * light.red) & (light.green > 1.1 * light.blue)
    dense = stained & (light.peak > 0.15)
    return bool((pink & dense).sum() > 0.5 * dense.sum())


def find_unstained(light: Absorbance, artefacts: Mask, stained: Mask, filters: Filters) -> Mask:
    """Mark tissue that has taken up next to no stain, such as stroma and fat in IHC.

    It is grey like a shadow or a smudge, but these are out of focus, and it is grainy throughout.
    """
    density = filters.mean(light.peak, 100)
    # Fat absorbs even less than stroma does, but makes up for that in grain.
    darker = (density > UNSTAINED_DENSITY) | ((density > UNSTAINED_DENSITY / 3) & (light.grain > 2 * UNSTAINED_GRAIN))
    grainy = filters.mean(light.grain > UNSTAINED_GRAIN + 0.02 * light.peak, 300) > 0.5
    faint = darker & grainy & ~filters.grow(artefacts, 200)
    faint = filters.fill_holes(filters.bridge(faint, 120), 0.1)
    # A section's rim and the glass between cracks are faint and grainy too, but they are narrow.
    broad = filters.wider_than(faint & ~stained & (light.peak < 0.2), UNSTAINED_WIDTH)
    # Dirt gathers in strips along the coverslip's edge. Tissue adjoins a stained section, or is much broader.
    sections = filters.grow(filters.larger_than(filters.wider_than(stained, 150), 0.1), 100)
    seeds = sections | filters.wider_than(broad, 3 * UNSTAINED_WIDTH)
    return faint & filters.grow(connected_to(broad, seeds), UNSTAINED_WIDTH)


def find_scattered_cells(light: Absorbance, artefacts: Mask, stained: Mask, filters: Filters) -> Mask:
    """Mark one pixel for each cell of a cytospin or a smear, whose cells lie apart on the glass."""
    sections = filters.wider_than(stained, 500)
    free = ~filters.grow(artefacts | sections, 100)
    cells = filters.centres(_specks(light, filters) & free)

    per_pixel = filters.mean(cells, 1000) / np.maximum(filters.mean(free, 1000), 0.5)
    per_mm2 = per_pixel * 1e6 / filters.mpp**2
    crowded = filters.larger_than(filters.wider_than(per_mm2 > 2 * CELLS_PER_MM2, 1000), SMALLEST_SPREAD_MM2)
    spread = connected_to(per_mm2 > CELLS_PER_MM2, crowded)
    # Specks beside a section are dirt. The thick middle of a cytospin is no section: glass shows between its clumps.
    without_gaps = filters.wider_than(sections & (light.peak > 0.1), 300)
    if spread.sum() < max(0.25 * sections.sum(), 2 * without_gaps.sum()):
        return np.zeros_like(spread)
    return cells & filters.grow(spread, 200)


def _specks(light: Absorbance, filters: Filters) -> Mask:
    """Mark the darkest pixels of small, dark spots on bare glass."""
    # However coarse the overview, a speck is blurred over a few pixels.
    width = max(CELL_WIDTH, 6 * filters.mpp)
    least_contrast = CELL_DENSITY + 8 * light.glass.noise
    spots = filters.spots(light.sharp, width)
    spots_and_lines = filters.ridges(light.sharp, width)
    on_glass = light.sharp - spots_and_lines < 0.1
    # Cracks and scratches are beaded with specks too, but most of their darkness lies in lines.
    plain = spots_and_lines > least_contrast
    mostly_spots = 3 * filters.mean(spots * plain, 400) > filters.mean(spots_and_lines * plain, 400)
    summits = light.sharp >= cv2.dilate(light.sharp, np.ones((3, 3), np.uint8))
    return summits & (spots > least_contrast) & on_glass & mostly_spots
