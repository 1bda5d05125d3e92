"""Training pictures for the ink network: real sections, restained and drawn on, so that the truth is known.

Colours are optical densities (natural logarithm) in red, green and blue. Lengths are pixels of 20 µm.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from pen_slides import PEN_MPP, PenSlide

from wsi_pipeline.stages.segment.filters import Filters, connected_to

SIDE, GLASS = 192, 243.0
# A colour is drawn between the two ends given. A pen also has its share of strokes, and its least and most density.
HAEMATOXYLIN, EOSIN = ((0.55, 0.85, 0.15), (1.0, 1.0, 0.6)), ((0.05, 1, 0.1), (0.35, 1, 0.75))
COUNTERSTAIN, DAB = ((0.9, 0.55, 0.2), (1, 0.9, 0.55)), ((0.3, 0.65, 0.9), (0.75, 0.85, 1))
BLOOD, MELANIN = ((0.12, 1, 0.5), (0.4, 1, 0.85)), ((0.6, 0.8, 0.85), (0.9, 1, 1))
ANY_DYE = ((0.1, 0.25, 0.1), (1, 1, 1))
PENS = {
    "black": (0.2, (0.9, 0.95, 0.9), (1, 1, 1), 0.45, 4),
    "violet-black": (0.22, (0.68, 1, 0.7), (0.9, 1, 0.88), 0.6, 3.5),
    "blue": (0.12, (1, 0.3, 0.03), (1, 0.85, 0.35), 0.45, 3.5),
    "green": (0.15, (1, 0.15, 0.3), (1, 0.7, 0.95), 0.45, 3),
    "red": (0.22, (0.02, 1, 0.55), (0.2, 1, 1), 0.95, 3.8),
    "orange": (0.03, (0, 0.05, 1), (0.08, 0.5, 1), 0.9, 2.8),
    "brown": (0.02, (0.3, 0.6, 1), (0.5, 0.75, 1), 1.2, 2.6),
    "violet": (0.04, (0.03, 1, 0.1), (0.6, 1, 0.3), 1.2, 3),
}
# A dot has no shape to go by, so in these colours it could be a clot or a follicle.
STAIN_LIKE = ("red", "brown", "violet")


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
        self.sections = [(each, np.argwhere(each[..., 1] > 0.35)) for each in clean]
        strokes = [cv2.GaussianBlur(s.density.max(axis=2) * s.ink, (0, 0), 1) for s in sources]
        self.strokes = [(each / np.median(each[each > 0.5]), np.argwhere(each > 0.5)) for each in strokes]

    def paint(self) -> tuple[np.ndarray, np.ndarray]:
        rng = self.rng
        if self._chance(0.22):
            layers = self._crop(self.real)
            density = layers[..., :3] * self._between(0.7, 1.35) * rng.uniform(0.9, 1.1, 3).astype(np.float32)
            return self._scan(density), np.rint(layers[..., 3]).clip(-1, 1)
        density, truth = self._section(), np.zeros((SIDE, SIDE), np.float32)
        beneath = cv2.blur(density[..., 1], (9, 9))
        for _ in range(rng.choice(4, p=[0.3, 0.45, 0.17, 0.08])):
            name = rng.choice(list(PENS), p=[pen[0] for pen in PENS.values()])
            *ends, least, most = PENS[name][1:]
            amount, strength = self._mark(dots=name not in STAIN_LIKE), self._between(least, most)
            colour = self._colour(ends) * strength
            if self._chance(0.15):  # Paint, which hides what is under it.
                cover = amount.clip(0, 1)[..., None] * self._between(0.7, 1)
                density = -np.log(np.exp(-density) * (1 - cover) + np.exp(-colour) * cover)
            else:
                density = density + amount[..., None] * colour
            truth[(truth == 0) & (amount * strength > 0.12)] = -1
            truth[(amount > 0.3) & (amount * strength > 0.25 + (0.7 if name in STAIN_LIKE else 0.3) * beneath)] = 1
        return self._scan(density), truth

    def _section(self) -> np.ndarray:
        rng, density = self.rng, self._crop(self.sections).clip(0)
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
                amount, nuclear = amount + solid * (self._between(0.35, 0.7) - amount), nuclear * (1 - solid)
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
        return density * (not self._chance(0.05))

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
        if dots and self._chance(0.2):
            amount = self._discs(7, 40)
        else:
            amount = self._line(width, streaks=self._between(0.08, 0.8) * self._chance(0.65))
        if self._chance(0.75):
            amount = amount * np.exp(self._noise(self._between(10, 60)) * self._between(0.05, 0.4))
        if dots and self._chance(0.15):  # A dry pen skips.
            amount = amount * (1 - (self._noise(self._between(2, 6)) - 1).clip(0, 0.8))
        return cv2.GaussianBlur(amount, (0, 0), self._between(0.4, 1 + width / 10))

    def _line(self, width: float, streaks: float = 0) -> np.ndarray:
        rng, canvas = self.rng, np.zeros((SIDE, SIDE), np.float32)
        turns = rng.normal(0, self._between(0.01, 0.2)) + rng.normal(0, 0.04, 24)
        turns[rng.integers(24)] += rng.normal(0, 1.5) * self._chance(0.4)
        heading = np.exp(1j * (rng.uniform(0, 7) + turns.cumsum()))
        path = (heading * self._between(7, 20)).cumsum()
        path += complex(*rng.uniform(20, SIDE - 20, 2)) - path[rng.integers(6, 18)]

        def draw(points: np.ndarray, thickness: float, amount: float) -> None:
            corners = np.rint(np.c_[points.real, points.imag] * 16).astype(np.int32)
            cv2.polylines(canvas, [corners], False, amount, max(1, round(thickness)), shift=4)

        draw(path, width, 1)
        for offset in rng.uniform(-0.42, 0.42, 7) if streaks else ():
            draw(path + 1j * heading * offset * width, width * rng.uniform(0.04, 0.2), np.exp(rng.normal(0, streaks)))
        return canvas

    def _discs(self, least: float, most: float) -> np.ndarray:
        canvas, radius = np.zeros((SIDE, SIDE), np.float32), self._between(least, most)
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

    def _colour(self, ends: tuple | list) -> np.ndarray:
        return self.rng.uniform(*ends).astype(np.float32)

    def _between(self, least: float, most: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(least), np.log(most))))

    def _chance(self, share: float) -> bool:
        return bool(self.rng.random() < share)
