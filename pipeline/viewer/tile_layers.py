"""The layers that colour a slide's tiles by something stored, with no model. The page draws all of them alike."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field

import numpy as np

from wsi_pipeline.features.focus import LEAST_FOCUS, find_focus, focus_values
from wsi_pipeline.features.masking.tile_rules import EXPLORE, PATTERNS_FILE, SELECTION_FILE
from wsi_pipeline.features.records import ClassifierRecord
from wsi_pipeline.models.runs import REGIONS
from wsi_pipeline.runner.files import read_record
from wsi_pipeline.runner.records import Json
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.stages.patterns.clustering import pattern_colours, pattern_title
from wsi_pipeline.viewer.slide import SlideResults


@dataclass(frozen=True)
class Scale:
    """Colours for the numbers from `low` to `high`.

    Attributes:
        stops: Shares of the way, from 0 to 1, each with its red, green, blue and opacity.
        labels: For the left end, the middle and the right end of the legend.
    """

    low: float
    high: float
    stops: list[tuple[float, tuple[int, int, int, float]]]
    labels: tuple[str, str, str]


@dataclass(frozen=True)
class TileLayer:
    """A value for each tile of a slide's bag: a number on a `scale`, or else the index of one of the `categories`.

    Attributes:
        name: Stands for it in the page's address.
        key: The letter that turns it on and off, if it has one.
        categories: The label and the CSS colour of each.
    """

    name: str
    title: str
    key: str
    values: list[float]
    scale: Scale | None = None
    categories: list[tuple[str, str]] = field(default_factory=list)


FOCUS_SCALE = Scale(
    low=0,
    high=2 * LEAST_FOCUS,
    stops=[(0, (200, 0, 0, 1)), (0.499, (255, 150, 0, 1)), (0.501, (150, 220, 240, 0.6)), (1, (0, 120, 220, 0.6))],
    labels=("blurred", f"{LEAST_FOCUS:g}", "sharp"),
)


MOST_RUNS = 3  # of `explore`, and of `select`, that are offered
SELECTION_COLOURS = ("transparent", "rgb(0 210 90)")


def focus_layers(slide: SlideResults) -> list[TileLayer]:
    store = slide.store
    stored = find_focus(store.place.root.parent, slide.id, store.record) if store else None
    if not stored:
        return []
    focus = np.nan_to_num(focus_values(stored), nan=LEAST_FOCUS)  # A tile may have been damaged since it was encoded.
    in_bag = focus if slide.mask is None else focus[slide.mask]
    return [TileLayer("focus", "Focus", key="f", values=(np.floor(100 * in_bag) / 100).tolist(), scale=FOCUS_SCALE)]


def classified_layers(slide: SlideResults) -> list[TileLayer]:
    """Return the latest patterns and selections. They hold for any slide with their kind of features."""
    explored = _latest_classifiers(slide, PATTERNS_FILE)
    selections = _latest_classifiers(slide, f"{REGIONS}/{SELECTION_FILE}")
    if not explored and not selections:
        return []
    features = slide.load_features()

    def layer(learnt: ClassifierRecord, key: str, labels: Iterable[str], colours: Iterable[str]) -> TileLayer:
        title = "Patterns" if learnt.name == EXPLORE else learnt.name
        classes = learnt.classifier.classify(features).tolist()
        return TileLayer(f"run:{learnt.name}", title, key, classes, categories=list(zip(labels, colours, strict=True)))

    layers = []
    for learnt in explored:
        count = learnt.classifier.classes
        key = "c" if learnt is explored[0] else ""
        layers.append(layer(learnt, key, map(pattern_title, range(count)), pattern_colours(count)))
    for learnt in selections:
        key = "s" if learnt is selections[0] else ""
        layers.append(layer(learnt, key, ("Not selected", "Selected"), SELECTION_COLOURS))
    return layers


def _latest_classifiers(slide: SlideResults, file: str) -> list[ClassifierRecord]:
    """Return those that fit the slide's features, the latest first. A run that has lost its name is not offered."""
    fitting = []
    for path in slide.folder.runs.glob(f"*/{file}") if slide.store else ():
        learnt = read_record(path, ClassifierRecord)
        is_current = learnt and path == slide.folder.runs / learnt.name / file
        if learnt and is_current and slide.store and learnt.identity == slide.store.record.identity:
            fitting.append((path.stat().st_mtime_ns, learnt))
    fitting.sort(key=lambda found: -found[0])
    return [learnt for _, learnt in fitting[:MOST_RUNS]]


TILE_LAYERS: tuple[Callable[[SlideResults], list[TileLayer]], ...] = (focus_layers, classified_layers)


def tile_layers(slide: SlideResults) -> list[Json]:
    """Return the layers that there are for a slide. One that is damaged does not keep the slide from being shown."""
    layers = []
    for layers_of in TILE_LAYERS if slide.tiles else ():
        with suppress(Damaged):
            layers += layers_of(slide)
    return [asdict(layer) for layer in layers]
