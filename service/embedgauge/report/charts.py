"""Samples, intervals and histories as coordinates.

All are percentages of a chart's width and height, so a chart stretches and its text does not.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from embedgauge.batch.labels import MISSING, Label, as_text
from embedgauge.report import wording
from embedgauge.report.sketch import Points, Sketch
from embedgauge.wire.comparison import ScoreChange
from embedgauge.wire.verdict import Evidence

_MAP_SHAPE = np.array([4, 3])
# In pixels: the least widths at which a map shows its first tags, and all of them.
_NARROW_MAP, _WIDE_MAP = 320, 480
_MOST_TAGS = 12
_TAG_LENGTH = 24


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float], margin: float = 0.12) -> "Axis":
        held = [min(max(value, -1e300), 1e300) for value in values] or [0.0]
        low, high = min(held), max(held)
        room = max((high - low) * margin, 1e-4 * max(abs(low), abs(high)), 1e-6)
        return cls(low - room, high + room)

    def x(self, value: float) -> float:
        return round(100 * min(max((value - self.low) / (self.high - self.low), 0), 1), 2)

    def y(self, value: float) -> float:
        return round(100 - self.x(value), 2)

    @property
    def ticks(self) -> list[float]:
        rough = (self.high - self.low) / 5.5
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * size for size in (1, 2, 5, 10) if unit * size >= rough)
        steps = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [index * step for index in steps]


@dataclass(frozen=True)
class Cloud:
    # None for the rows without a label.
    name: str | None
    colour: str
    path: str


@dataclass(frozen=True)
class Tag:
    text: str
    x: float
    y: float
    # Whether it fits only on a wide map.
    roomy: bool


@dataclass(frozen=True)
class Picture:
    sketch: Sketch
    axis: Axis
    # By the names of the sketch's curves.
    outlines: dict[str, str]
    clouds: list[Cloud]
    tags: list[Tag]


def pictures(sketches: Sequence[Sketch], notable: Sequence[Label]) -> list[Picture]:
    drawn, points = [], None
    for sketch in sketches:
        points = sketch.graph.layout(like=points)
        placed, codes = _fit(points), np.array(sketch.codes)
        members = {name: placed[codes == code] for code, name in enumerate(sketch.classes)}
        clouds = [
            Cloud(name, _colour(code), _dots(rows))
            for code, (name, rows) in enumerate(members.items())
        ]
        if MISSING in codes:
            colour = "gray" if clouds else _colour(0)
            clouds.insert(0, Cloud(None, colour, _dots(placed[codes == MISSING])))
        tags = _tags(members, [*map(as_text, notable)])
        drawn.append(Picture(sketch, Axis(0, sketch.reach), _outlines(sketch), clouds, tags))
    return drawn


def _outlines(sketch: Sketch) -> dict[str, str]:
    tallest = max([1, *(max(curve.counts) for curve in sketch.curves.values())])

    def outline(counts: list[int]) -> str:
        steps = (
            f"V{100 - 96 * count / tallest:.1f}H{100 * end / len(counts):.2f}"
            for end, count in enumerate(counts, 1)
        )
        return f"M0 100{''.join(steps)}V100"

    return {kind: outline(curve.counts) for kind, curve in sketch.curves.items()}


def _fit(points: Points) -> Points:
    low, high = points.min(axis=0), points.max(axis=0)
    shrink = float(((high - low) / _MAP_SHAPE).max()) or 1.0
    return np.asarray(50 + 92 * (points - (low + high) / 2) / shrink / _MAP_SHAPE, np.float32)


def _dots(points: Points) -> str:
    """Lines of no length, which round caps turn into dots."""
    return "".join(f"M{x:.1f} {y:.1f}h0" for x, y in points)


def _colour(code: int) -> str:
    """Steps of the golden angle keep any number of hues apart."""
    return f"oklch({(62, 72, 56)[code % 3]}% 0.15 {(255 + 137.5 * code) % 360:.0f})"


def _tags(members: dict[str, Points], notable: list[str]) -> list[Tag]:
    """A few classes are all named; of many, the notable ones. Each at its densest row, if free."""
    named = [*dict.fromkeys(name for name in notable if name in members)][:_MOST_TAGS]
    if len(members) <= 2 * _MOST_TAGS:
        named = [*dict.fromkeys([*named, *members])]
    texts, tags = wording.apart(members, _TAG_LENGTH), list[Tag]()

    def half(text: str, width: int) -> float:
        return (3.6 * wording.columns(text) + 3) * 100 / width

    def is_free(text: str, x: float, y: float, width: int) -> bool:
        return not any(
            abs(x - tag.x) < half(text, width) + half(tag.text, width)
            and abs(y - tag.y) < 15 * 100 / (0.75 * width)
            for tag in tags
            if width == _WIDE_MAP or not tag.roomy
        )

    for name in named:
        points, text = members[name], texts[name]
        crowding = (np.abs(points[:, None] - points).max(axis=2) < 4).sum(axis=1)
        x, y = points[crowding.argmax()].tolist()
        edge = min(half(text, _NARROW_MAP), 50)
        x, y = min(max(x, edge), 100 - edge), max(y - 2.5, 4)
        if is_free(text, x, y, _WIDE_MAP):
            tags.append(Tag(text, round(x, 1), round(y, 1), not is_free(text, x, y, _NARROW_MAP)))
    return tags


def interval_axis(change: ScoreChange, tolerance: float) -> Axis:
    """Holds zero, the interval and the tolerance on each side where there is harm."""
    harm = {"higher": [-tolerance], "lower": [tolerance]}.get(
        change.better, [-tolerance, tolerance]
    )
    return Axis.around([0.0, change.low or 0.0, change.high or 0.0, *harm], 0.25)


def band_marks(evidence: Evidence, *, drift: bool) -> list[float]:
    """What an axis must hold of this evidence. Drift's band has no lower edge that matters."""
    return [evidence.observed, evidence.high, evidence.expected if drift else evidence.low]


def is_outside(evidence: Evidence, *, drift: bool) -> bool:
    return evidence.observed > evidence.high if drift else evidence.observed < evidence.low
