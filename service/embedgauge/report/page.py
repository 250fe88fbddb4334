"""The two pages. Their size is bounded, however many rows, classes or results go in."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from embedgauge.batch import Batch
from embedgauge.batch.labels import Label
from embedgauge.gate.pairing import pair_rows
from embedgauge.report import charts, printable, wording
from embedgauge.report.sketch import Sketch, sketch
from embedgauge.scores.table import SCORES
from embedgauge.wire.comparison import Comparison
from embedgauge.wire.result import ScoreResult

MOST_LISTED = 200
MOST_DETAILED = 4
_GRAVEST_FIRST = ("collapsed", "degraded", "inconclusive", "scored", "ok")


@dataclass(frozen=True)
class _Picture:
    sketch: Sketch
    histogram: charts.Histogram
    clouds: list[charts.Cloud]


@dataclass
class _Entry:
    title: str
    result: ScoreResult
    sketch: Sketch | None = None

    @property
    def status(self) -> str:
        if any(notice.code == "collapsed" for notice in self.result.warnings):
            return "collapsed"
        return self.result.verdict.status if self.result.verdict else "scored"

    @property
    def notable(self) -> list[Label]:
        verdict, explanation = self.result.verdict, self.result.explanation
        fallen = [fell.label for fell in verdict.fallen_classes] if verdict else []
        return fallen + ([worst.label for worst in explanation.classes] if explanation else [])


class ScoreReport:
    """Takes results as they come, and keeps the gravest."""

    def __init__(self, *, normalize: bool = False) -> None:
        self._normalize = normalize
        self._entries: list[_Entry] = []
        self._failures: list[tuple[str, str]] = []
        self._counts: Counter[str] = Counter()

    def add(self, title: str, result: ScoreResult, batch: object = None) -> None:
        entry = _Entry(title, result)
        self._counts[entry.status] += 1
        self._entries.append(entry)
        self._entries.sort(key=lambda kept: _GRAVEST_FIRST.index(kept.status))
        del self._entries[MOST_LISTED:]
        if isinstance(batch, Batch) and any(
            kept is entry for kept in self._entries[:MOST_DETAILED]
        ):
            entry.sketch = sketch(batch, entry.notable, normalize=self._normalize)
        for kept in self._entries[MOST_DETAILED:]:
            kept.sketch = None

    def add_failure(self, title: str, detail: str) -> None:
        self._counts["failed"] += 1
        if len(self._failures) < MOST_LISTED:
            self._failures.append((title, detail))

    def html(self) -> str:
        return _render(
            "scores.html",
            counts={s: self._counts[s] for s in ("failed", *_GRAVEST_FIRST) if self._counts[s]},
            entries=self._entries,
            failures=self._failures,
            names=[n for n in SCORES if any(n in entry.result.scores for entry in self._entries)],
            details=[
                (entry, _pictures([entry.sketch], entry.notable) if entry.sketch else [])
                for entry in self._entries[:MOST_DETAILED]
            ],
        )


def comparison_report(
    comparison: Comparison,
    current: Batch | None,
    candidate: Batch | None,
    *,
    names: tuple[str, str],
    normalize: bool = False,
) -> str:
    if current is None or candidate is None:
        return _render("comparison.html", comparison=comparison, names=names, pictures=[])
    pair = pair_rows(current, candidate)
    notable = [worse.label for worse in comparison.worse_classes]
    sketches = [sketch(b, notable, normalize=normalize) for b in (pair.current, pair.candidate)]
    return _render(
        "comparison.html", comparison=comparison, names=names, pictures=_pictures(sketches, notable)
    )


def _pictures(sketches: Sequence[Sketch], notable: Sequence[Label]) -> list[_Picture]:
    pictures, points = [], None
    for drawn, histogram in zip(sketches, charts.histograms(sketches), strict=True):
        points = drawn.graph.layout(like=points)
        pictures.append(_Picture(drawn, histogram, charts.clouds(drawn, points, notable)))
    return pictures


def _render(template: str, **values: Any) -> str:
    environment = Environment(
        loader=PackageLoader("embedgauge.report"),
        autoescape=True,
        finalize=_without_controls,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(charts=charts, wording=wording, SCORES=SCORES)
    environment.filters.update(number=wording.number, signed=wording.signed, short=wording.short)
    return environment.get_template(template).render(values)


def _without_controls(value: Any) -> Any:
    """Escaping leaves control characters, which can hide or reverse the text around them."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
