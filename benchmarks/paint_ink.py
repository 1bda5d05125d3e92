"""Training pictures for the ink network: real sections, restained and drawn on, so that the truth is known.

Colours are optical densities (natural logarithm) in red, green and blue. Lengths are pixels of 20 µm.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from pen_slides import PEN_MPP, PenSlide

from wsi_pipeline.stages.segment.filters import Filters, connected_to

SIDE = 192
GLASS = 243.0

# A colour is drawn at random between two ends.
Colours = tuple[tuple[float, float, float], tuple[float, float, float]]
HAEMATOXYLIN = ((0.55, 0.85, 0.15), (1.0, 1.0, 0.6))
EOSIN = ((0.05, 1, 0.1), (0.35, 1, 0.75))
COUNTERSTAIN = ((0.9, 0.55, 0.2), (1, 0.9, 0.55))
DAB = ((0.3, 0.65, 0.9), (0.75, 0.85, 1))
BLOOD = ((0.12, 1, 0.5), (0.4, 1, 0.85))
MELANIN = ((0.6, 0.8, 0.85), (0.9, 1, 1))
ANY_DYE = ((0.1, 0.25, 0.1), (1, 1, 1))


class Pen(NamedTuple):
    """A kind of pen, with its share of all strokes and the range of their densities."""

    share: float
    colours: Colours
    least_density: float
    most_density: float


PENS = {
    "black": Pen(0.16, ((0.9, 0.95, 0.9), (1, 1, 1)), 0.45, 4),
    "violet-black": Pen(0.17, ((0.68, 1, 0.7), (0.9, 1, 0.88)), 0.6, 3.5),
    "blue": Pen(0.1, ((1, 0.3, 0.03), (1, 0.85, 0.35)), 0.45, 3.5),
    "green": Pen(0.12, ((1, 0.15, 0.3), (1, 0.7, 0.95)), 0.45, 3),
    "red": Pen(0.16, ((0.02, 1, 0.55), (0.3, 1, 1)), 0.95, 3.8),
    "translucent red": Pen(0.2, ((0, 1, 0.5), (0.28, 1, 1)), 0.4, 1.2),
    "orange": Pen(0.03, ((0, 0.05, 1), (0.08, 0.5, 1)), 0.9, 2.8),
    "brown": Pen(0.02, ((0.3, 0.6, 1), (0.5, 0.75, 1)), 1.2, 2.6),
    "violet": Pen(0.04, ((0.03, 1, 0.1), (0.6, 1, 0.3)), 0.9, 3),
}
# A dot has no shape to go by, so in these colours it could be a clot or a follicle.
STAIN_LIKE = ("red", "translucent red", "brown", "violet")


@dataclass(frozen=True)
class Source:
    """A real picture. Near its strokes it is `unsure` which pixels have ink on them."""

    density: np.ndarray
    ink: np.ndarray
    unsure: np.ndarray

    @classmethod
    def of(cls, slide: PenSlide) -> "Source":
        filters = Filters(PEN_MPP)
        dark = filters.wider_than((slide.ink | (slide.pixels.max(axis=2) < 105)) & ~slide.circled, 100)
        ink = connected_to(dark, filters.wider_than(slide.ink, 140))
        # A stroke too faint to stand in for ink still runs along the outline of what was circled.
        near = filters.grow(dark, 440) | filters.grow(slide.circled, 1000)
        unsure = near & ~slide.circled | filters.grow(dark, 160)
        return cls(np.log(GLASS / slide.pixels.clip(1, GLASS), dtype=np.float32), ink, unsure)


class Painter:
    """`paint` returns an RGB picture, and for each pixel 1 (ink), 0 (none) or -1 (not to be learnt from)."""

    def __init__(self, sources: list[Source], rng: Generator) -> None:
        self.rng = rng
        self.real = [(np.dstack([s.density, s.ink * 2.0 - s.unsure]), np.argwhere(s.unsure)) for s in sources]
        self.real = [(layers.astype(np.float32), places) for layers, places in self.real]
        clean = [s.density * ~s.unsure[..., None] for s in sources]
        self.sections = [(section, np.argwhere(section[..., 1] > 0.35)) for section in clean]
        strokes = [cv2.GaussianBlur(s.density.max(axis=2) * s.ink, (0, 0), 1) for s in sources]
        self.strokes = [(ink / np.median(ink[ink > 0.5]), np.argwhere(ink > 0.5)) for ink in strokes]

    def paint(self) -> tuple[np.ndarray, np.ndarray]:
        rng = self.rng
        if self._chance(0.22):
            layers = self._crop(self.real)
            density = layers[..., :3] * self._between(0.7, 1.35) * rng.uniform(0.9, 1.1, 3).astype(np.float32)
            return self._scan(density), np.rint(layers[..., 3]).clip(-1, 1)
        density = self._section()
        truth = np.zeros((SIDE, SIDE), np.float32)
        beneath = cv2.blur(density[..., 1], (9, 9))
        for _ in range(rng.choice(4, p=[0.3, 0.45, 0.17, 0.08])):
            name = rng.choice(list(PENS), p=[pen.share for pen in PENS.values()])
            pen = PENS[name]
            amount = self._mark(dots=name not in STAIN_LIKE)
            strength = self._between(pen.least_density, pen.most_density)
            colour = self._colour(pen.colours) * strength
            if self._chance(0.15):  # Paint, which hides what is under it.
                cover = amount.clip(0, 1)[..., None] * self._between(0.7, 1)
                density = -np.log(np.exp(-density) * (1 - cover) + np.exp(-colour) * cover)
            else:
                density = density + amount[..., None] * colour
            added = amount * strength
            truth[(truth == 0) & (added > 0.05 + 0.15 * beneath)] = -1
            hidden_by_tissue = (0.7 if name in STAIN_LIKE else 0.3) * beneath
            truth[(amount > 0.3) & (added > 0.2 + hidden_by_tissue)] = 1
            # On bare glass, even a trace is ink and nothing else.
            truth[(beneath < 0.03) & (added > 0.1)] = 1
        return self._scan(density), truth

    def _section(self) -> np.ndarray:
        rng = self.rng
        density = self._crop(self.sections).clip(0)
        amount = density[..., 1] * self._between(0.5, 1.5)
        nuclear = (2.5 * cv2.blur(density[..., 0] / (density[..., 1] + 0.05), (3, 3)) - 0.8).clip(0, 1)
        kind = rng.choice(["as it is", "H&E", "even", "IHC", "special"], p=[0.38, 0.31, 0.06, 0.15, 0.1])
        if kind == "as it is":
            density = density * self._between(0.6, 1.6) * rng.uniform(0.85, 1.15, 3).astype(np.float32)
        elif kind == "even":
            even = np.exp(self._noise(self._between(1, 30)) * self._between(0.01, 0.2)) * self._between(0.3, 1.2)
            density = even[..., None] * (self._colour(HAEMATOXYLIN) + self._colour(EOSIN) * self._between(0.2, 4))
            density *= self._between(0.4, 1.2) / density[..., 1].mean()
        else:
            dyes = {"H&E": (HAEMATOXYLIN, EOSIN), "IHC": (COUNTERSTAIN, DAB), "special": (ANY_DYE, ANY_DYE)}[kind]
            if kind == "H&E" and self._chance(0.5):  # Hyaline stroma, muscle and necrosis are pink and even.
                solid = (1 + self._noise(self._between(25, 90))).clip(0, 1) * self.rng.uniform(0.6, 0.95)
                amount = amount + solid * (self._between(0.35, 0.7) - amount)
                nuclear = nuclear * (1 - solid)
            elif kind != "H&E":
                amount = amount * self._grain(0.08)
                nuclear = (0.5 + self._noise(self._between(2, 40)) + rng.normal()).clip(0, 1)
            colours = np.array([self._colour(dye) * self._between(0.6, 2) for dye in dyes])
            density = np.dstack([amount * nuclear, amount * (1 - nuclear)]) @ colours
        if self._chance(0.35):
            density *= self._between(1, 2.2) if kind == "as it is" else self._between(0.25, 1.3)
        if self._chance(0.33):
            density += self._deposit(amount)
        if self._chance(0.08):  # A fold.
            density *= 1 + self._ragged(self._line(self._between(3, 16)))[..., None] * self._between(0.6, 1.6)
        if self._chance(0.3) or kind == "even":  # A needle core, or a core of a microarray.
            shape = self._line(self._between(12, 70)) if self._chance(0.5) else self._discs(10, 70)
            density *= (shape if self._chance(0.3) else self._ragged(shape))[..., None]
        if kind in ("as it is", "H&E") and self._chance(0.15):
            density = cv2.GaussianBlur(density, (0, 0), self._between(0.7, 2))
        return np.zeros_like(density) if self._chance(0.08) else density

    def _deposit(self, amount: np.ndarray) -> np.ndarray:
        """Return blood, pigment, chromogen or crowded nuclei, in patches or in a band."""
        kinds = [(BLOOD, 1.4, 0.03), (MELANIN, 2.2, 0.17), (DAB, 2.2, 0.1), (HAEMATOXYLIN, 1.3, 0.06)]
        dye, most, grain = kinds[self.rng.choice(4, p=[0.42, 0.18, 0.18, 0.22])]
        if self._chance(0.2):
            where = self._ragged(self._line(self._between(5, 50)))
        else:
            field = self._noise(self._between(8, 60)) + 0.3 * self._noise(4) - self.rng.uniform(-0.5, 1.3)
            where = (field * self._between(1, 8)).clip(0, 1)
        texture = (amount / (cv2.blur(amount, (15, 15)) + 0.05)).clip(0, 2) ** self._between(0.4, 1)
        return (where * texture * self._grain(grain))[..., None] * self._colour(dye) * self._between(0.5, most)

    def _mark(self, dots: bool) -> np.ndarray:
        """Return how much ink lies on each pixel, about 1 in the middle of a stroke."""
        if self._chance(0.3):
            return self._crop(self.strokes).clip(0, 1.5)
        width = self._between(6 if dots else 12, 80)
        if self._chance(0.22):
            return self._dry_stroke(self._between(20, 80))
        if dots and self._chance(0.2):
            amount = self._discs(7, 40)
        else:
            amount = self._line(width, streaks=self._between(0.08, 0.8) if self._chance(0.65) else 0)
        if self._chance(0.25):  # Ink pools where the pen rests.
            amount = amount * (1 + self._discs(8, 30) * self._between(0.5, 2.5))
        if self._chance(0.75):
            amount = amount * np.exp(self._noise(self._between(10, 60)) * self._between(0.05, 0.4))
        if dots and self._chance(0.15):  # A dry pen skips.
            amount = amount * (1 - (self._noise(self._between(2, 6)) - 1).clip(0, 0.8))
        if self._chance(0.12):
            amount = self._wiped(amount)
        return cv2.GaussianBlur(amount, (0, 0), self._between(0.4, 1 + width / 10))

    def _dry_stroke(self, width: float) -> np.ndarray:
        """Return what a worn tip leaves: a few streaks side by side, over a faint veil."""
        path, heading = self._path()
        canvas = np.zeros((SIDE, SIDE), np.float32)
        _draw(canvas, path, width, self._between(0.03, 0.3))
        for amount in sorted(self._between(0.12, 1.3) for _ in range(self.rng.integers(3, 9))):
            drift = self.rng.uniform(-0.45, 0.45) + self.rng.normal(0, 0.015, len(path)).cumsum()
            _draw(canvas, path + 1j * heading * drift * width, width * self._between(0.04, 0.3), amount)
        canvas *= np.exp(self._noise(self._between(20, 60)) * self._between(0.1, 0.4))
        return cv2.GaussianBlur(canvas, (0, 0), self._between(0.5, 2))

    def _wiped(self, amount: np.ndarray) -> np.ndarray:
        """Return a mark that has been dragged sideways in streaks, as by a finger."""
        reach = round(self._between(30, 110))
        tail = np.linspace(1, 0, reach, dtype=np.float32)[None] ** 2
        dragged = cv2.filter2D(amount, -1, tail / tail.sum(), anchor=(0, 0), borderType=cv2.BORDER_CONSTANT)
        fibres = self.rng.standard_normal((round(SIDE / self._between(1.5, 5)), self.rng.integers(6, 40)), np.float32)
        streaks = np.exp(cv2.resize(fibres, (SIDE, SIDE)) * self._between(0.15, 0.6))
        wiped = (amount * self.rng.uniform(0.1, 0.7) + dragged * self.rng.uniform(0.3, 0.7)) * streaks
        turn = cv2.getRotationMatrix2D((SIDE / 2, SIDE / 2), self.rng.uniform(0, 360), 1)
        return cv2.warpAffine(wiped, turn, (SIDE, SIDE), borderMode=cv2.BORDER_REFLECT)

    def _path(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the points of a curve and its direction at each, as complex numbers."""
        rng = self.rng
        turns = rng.normal(0, self._between(0.01, 0.2)) + rng.normal(0, 0.04, 24)
        if self._chance(0.4):
            turns[rng.integers(24)] += rng.normal(0, 1.5)
        heading = np.exp(1j * (rng.uniform(0, 7) + turns.cumsum()))
        path = (heading * self._between(7, 20)).cumsum()
        path += complex(*rng.uniform(20, SIDE - 20, 2)) - path[rng.integers(6, 18)]
        return path, heading

    def _line(self, width: float, streaks: float = 0) -> np.ndarray:
        path, heading = self._path()
        canvas = np.zeros((SIDE, SIDE), np.float32)
        _draw(canvas, path, width, 1)
        if streaks:
            for offset in self.rng.uniform(-0.42, 0.42, 7):
                thickness = width * self.rng.uniform(0.04, 0.2)
                _draw(canvas, path + 1j * heading * offset * width, thickness, np.exp(self.rng.normal(0, streaks)))
        return canvas

    def _discs(self, least: float, most: float) -> np.ndarray:
        canvas = np.zeros((SIDE, SIDE), np.float32)
        radius = self._between(least, most)
        for centre in self.rng.integers(20, SIDE - 20, (self.rng.integers(1, 4), 2)).tolist():
            axes = np.rint(radius * self.rng.uniform(0.8, 1.2, 2)).astype(int).tolist()
            cv2.ellipse(canvas, centre, axes, self.rng.uniform(0, 180), 0, 360, 1, cv2.FILLED)
        return canvas

    def _ragged(self, shape: np.ndarray) -> np.ndarray:
        soft = cv2.blur(shape, (9, 9))
        return ((soft * (1 + self._noise(self._between(2, 10)) * self._between(0.1, 0.5)) - 0.5) * 6).clip(0, 1)

    def _scan(self, density: np.ndarray) -> np.ndarray:
        """Add what a scanner does: stray light, blur, noise and compression."""
        flare = self._between(0.003, 0.06)
        light = (np.exp(-density) * (1 - flare) + flare) * GLASS
        if self._chance(0.45):
            light = cv2.GaussianBlur(light, (0, 0), self._between(0.35, 1.1))
        light += self._noise(1)[..., None] * self._between(0.1, 2)
        picture = np.rint(light).clip(0, 255).astype(np.uint8)
        if self._chance(0.4):
            quality = [cv2.IMWRITE_JPEG_QUALITY, int(self.rng.integers(65, 96))]
            picture = cv2.imdecode(cv2.imencode(".jpg", picture[..., ::-1], quality)[1], cv2.IMREAD_COLOR)[..., ::-1]
        return np.ascontiguousarray(picture)

    def _crop(self, choices: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        picture, places = choices[self.rng.integers(len(choices))]
        centre = places[self.rng.integers(len(places))][::-1] + self.rng.uniform(-50, 50, 2)
        move = cv2.getRotationMatrix2D(centre.tolist(), self.rng.uniform(0, 360), self._between(0.6, 1.5))
        move[:, 2] += SIDE / 2 - centre
        return cv2.warpAffine(picture, move, (SIDE, SIDE), flags=int(self._chance(0.4)))  # nearest or linear

    def _noise(self, scale: float) -> np.ndarray:
        coarse = self.rng.standard_normal((round(SIDE / scale),) * 2, np.float32)
        return cv2.resize(coarse, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)

    def _grain(self, least: float) -> np.ndarray:
        return np.exp(self._noise(self._between(1, 2.5)) * self._between(least, 0.35))

    def _colour(self, ends: Colours) -> np.ndarray:
        return self.rng.uniform(*ends).astype(np.float32)

    def _between(self, least: float, most: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(least), np.log(most))))

    def _chance(self, share: float) -> bool:
        return bool(self.rng.random() < share)


def _draw(canvas: np.ndarray, points: np.ndarray, thickness: float, amount: float) -> None:
    corners = np.rint(np.c_[points.real, points.imag] * 16).astype(np.int32)
    cv2.polylines(canvas, [corners], False, amount, max(1, round(thickness)), shift=4)
