"""Samples and intervals, turned into the coordinates that the templates draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embedgauge.batch.labels import Label
from embedgauge.report import wording
from embedgauge.report.projection import Points
from embedgauge.report.sketch import Distances, Sketch
from embedgauge.wire.comparison import ScoreChange

WIDTH = 480
MAP_HEIGHT = 380
PLOT_HEIGHT = 150
_MARGIN = 16
_BINS = 60
_MOST_TAGS = 10

Tick = tuple[float, str]


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    def x(self, value: float) -> float:
        share = (value - self.low) / (self.high - self.low)
        return round(_MARGIN + share * (WIDTH - 2 * _MARGIN), 1)

    @property
    def ticks(self) -> list[Tick]:
        rough = (self.high - self.low) / 7
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough)
        steps = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [(self.x(index * step), f"{index * step:g}") for index in steps]


@dataclass(frozen=True)
class Histogram:
    axis: Axis
    # By "positive" or "negative": the outline as a path, and the median.
    curves: dict[str, tuple[str, float]]


@dataclass(frozen=True)
class Cloud:
    name: str
    colour: str
    path: str
    # Where its name is written, if it is.
    tag: tuple[float, float] | None


def histograms(sketches: Sequence[Sketch]) -> list[Histogram]:
    """On one axis of distance, so that they can be compared."""
    everything = np.concatenate([part for s in sketches for part in (s.positive, s.negative)])
    # A few very long vectors would otherwise squeeze the rest into one bin.
    reach = float(np.quantile(everything, 0.999)) if len(everything) else 0.0
    axis = Axis(0, 1.08 * reach or 1.0)
    return [_histogram(sketch, axis) for sketch in sketches]


def _histogram(sketch: Sketch, axis: Axis) -> Histogram:
    given: dict[str, Distances] = {"negative": sketch.negative, "positive": sketch.positive}
    edges = np.linspace(axis.low, axis.high, _BINS + 1)
    counts = {kind: np.histogram(values, edges)[0] for kind, values in given.items() if len(values)}
    tallest = max([1, *(bins.max() for bins in counts.values())])
    curves = {}
    for kind, bins in counts.items():
        tops = PLOT_HEIGHT * (1 - 0.96 * bins / tallest)
        steps = "".join(f"V{y:.1f}H{axis.x(x)}" for y, x in zip(tops, edges[1:], strict=True))
        path = f"M{_MARGIN} {PLOT_HEIGHT}{steps}V{PLOT_HEIGHT}"
        curves[kind] = (path, float(np.median(given[kind])))
    return Histogram(axis, curves)


def clouds(sketch: Sketch, points: Points, notable: Sequence[Label]) -> list[Cloud]:
    """One for each class. A few classes are all named; of many, the notable ones that fit."""
    placed = _fit(points)
    if not sketch.labels:
        return [Cloud("", _colour(0), _dots(placed), None)]
    classes = sketch.labels.classes
    members = [placed[sketch.labels.codes == code] for code in range(len(classes))]
    named = [classes.index(label) for label in notable if label in classes]
    if len(classes) <= 2 * _MOST_TAGS:
        named = [*dict.fromkeys([*named, *range(len(classes))])]
    else:
        named = named[:_MOST_TAGS]
    tags = _place_tags({code: (tag_text(classes[code]), members[code]) for code in named})
    return [
        Cloud(name, _colour(code), _dots(members[code]), tags.get(code))
        for code, name in enumerate(sketch.labels.names)
    ]


def tag_text(label: Label) -> str:
    return wording.short(label, 28)


def interval_axis(change: ScoreChange, tolerance: float) -> Axis:
    """Holds zero, the interval and the tolerance on each side where there is harm."""
    marks = [0.0, change.low or 0.0, change.high or 0.0]
    marks += {"higher": [-tolerance], "lower": [tolerance]}.get(
        change.better, [-tolerance, tolerance]
    )
    low, high = max(min(marks), -1e300), min(max(marks), 1e300)
    room = max((high - low) / 4, 1e-6)
    return Axis(low - room, high + room)


def _fit(points: Points) -> Points:
    size = np.array([WIDTH, MAP_HEIGHT])
    low, high = points.min(axis=0), points.max(axis=0)
    shrink = float(((high - low) / (size - 2 * _MARGIN)).max()) or 1.0
    return np.asarray(size / 2 + (points - (low + high) / 2) / shrink, np.float32)


def _dots(points: Points) -> str:
    """Lines of no length, which round caps turn into dots."""
    return "".join(f"M{x:.1f} {y:.1f}h0" for x, y in points)


def _colour(code: int) -> str:
    """Steps of the golden angle keep any number of hues apart."""
    return f"oklch({(62, 72, 54)[code % 3]}% 0.15 {(255 + 137.5 * code) % 360:.0f})"


def _place_tags(wanted: dict[int, tuple[str, Points]]) -> dict[int, tuple[float, float]]:
    """Each at its class's densest row, unless an earlier tag is in the way."""
    tags: dict[int, tuple[float, float]] = {}
    taken: list[tuple[float, float, float]] = []
    for code, (text, points) in wanted.items():
        crowding = (np.abs(points[:, None] - points).max(axis=2) < 20).sum(axis=1)
        x, y = points[crowding.argmax()].tolist()
        half = 3.4 * len(text) + 3
        x, y = min(max(x, half), WIDTH - half), max(y - 8, 12)
        if not any(abs(x - u) < half + reach and abs(y - v) < 13 for u, v, reach in taken):
            taken.append((x, y, half))
            tags[code] = (round(x, 1), round(y, 1))
    return tags
