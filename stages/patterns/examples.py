"""The regions that someone drew for `select`, as examples and counter-examples among a slide's tiles."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np
import shapely

from wsi_pipeline.stages.common.errors import UsageError, listing
from wsi_pipeline.stages.tile.mask import shares_inside
from wsi_pipeline.stages.tile.regions.folder import RegionFolder
from wsi_pipeline.stages.tile.regions.reading import read_annotations

MOSTLY = 0.5  # of a tile's area
HARDLY = 0.02

Bounds = tuple[int, int, int, int] | None


class Mark(IntEnum):
    """What the regions of a marked slide say of a tile."""

    EXAMPLE = 0
    COUNTER_EXAMPLE = 1
    UNMARKED = 2
    UNKNOWN = 3  # neither learnt from nor scored


@dataclass(frozen=True)
class Examples:
    """A folder of regions.

    Attributes:
        folder: Its files. Its classes are those of the examples, or none if every region is one.
        others: The classes of the counter-examples.
    """

    folder: RegionFolder
    others: frozenset[str]

    @classmethod
    def of(cls, folder: RegionFolder, name: str) -> Self:
        """Decide which classes are wanted: the folder's own, its only one, or the one that is called `name`."""
        regions = (region for file in folder.files.values() for region in read_annotations(file))
        kinds = {region.classes for region in regions if region.areas and not region.is_hole}
        wanted = folder.classes or _evident_classes(kinds, name)
        if not wanted:
            return cls(folder, others=frozenset())
        of_examples = {name for kind in kinds if kind & wanted for name in kind}
        return cls(replace(folder, classes=wanted), others=frozenset().union(*kinds) - of_examples)

    def regions(self, slide: str, bounds: Bounds) -> tuple[shapely.Geometry, shapely.Geometry]:
        """Return a slide's examples and counter-examples. Where one lies inside the other, the inner one counts."""
        wanted = self.folder.read(slide, bounds)
        assert wanted is not None
        others = replace(self.folder, classes=self.others).read(slide, bounds) if self.others else None
        if others is None:
            return wanted, shapely.MultiPolygon()
        inner = [piece for piece in others.geoms if piece.intersection(wanted).area > MOSTLY * piece.area]
        around_inner = wanted.difference(shapely.MultiPolygon(inner))
        return around_inner, others.difference(around_inner)

    def marks(self, slide: str, coords: np.ndarray, footprint: int, bounds: Bounds) -> np.ndarray:
        """Return a `Mark` for each tile. A file with no region at all says that its slide has nothing to select."""
        if not read_annotations(self.folder.files[slide]):
            return np.full(len(coords), Mark.COUNTER_EXAMPLE)
        wanted, others = self.regions(slide, bounds)
        inside = shares_inside(coords, footprint, wanted)
        # A slide on which only other things were marked may be full of what is wanted.
        marks = np.full(len(coords), Mark.UNKNOWN if wanted.is_empty else Mark.UNMARKED)
        marks[shares_inside(coords, footprint, others) >= MOSTLY] = Mark.COUNTER_EXAMPLE
        marks[inside > HARDLY] = Mark.UNKNOWN
        marks[inside >= MOSTLY] = Mark.EXAMPLE
        return marks


def _evident_classes(kinds: Collection[frozenset[str]], name: str) -> frozenset[str]:
    """Return the classes of the examples, or none if all regions are alike. `kinds` are the regions' sets of names."""
    if len(kinds) <= 1:
        return frozenset()
    names = frozenset().union(*kinds)
    named = frozenset(other for other in names if _spelt_alike(other) == _spelt_alike(name))
    if not named:
        raise UsageError(
            f"--examples has regions of several classes: {listing(sorted(names), 30)}"
            f"{'' if all(kinds) else ', and none'}. Name those to select with --examples-classes A,B. "
            "The other classes are then counter-examples."
        )
    return named


def _spelt_alike(name: str) -> str:
    """QuPath's class is Tumor."""
    return name.casefold().replace("tumour", "tumor")
