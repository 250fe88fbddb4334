"""Numbers and findings in words, the same in the HTML report and in Markdown."""

import re

from embedgauge.batch.labels import Label, as_text
from embedgauge.scores.table import find_score
from embedgauge.wire.comparison import Comparison, ScoreChange
from embedgauge.wire.reply import BatchShape
from embedgauge.wire.verdict import Verdict

BETTER = {"higher": "↑ higher", "lower": "↓ lower", "neither": "neither"}
NOTHING = "–"
BATCHED = (
    "Each row was ranked within its own batch, where it has fewer rivals and fewer positives, so "
    "these are not the whole file's scores. --anchors 10000 in place of --batch-size gives those."
)


def number(value: float | None) -> str:
    if value is None:
        return NOTHING
    return f"{value:,.4f}" if value == 0 or 5e-4 <= abs(value) < 1e6 else f"{value:.1e}"


def signed(value: float | None) -> str:
    return f"+{number(value)}" if value is not None and value > 0 else number(value)


def short(label: Label, longest: int = 80) -> str:
    """Cut in the middle, since paths and ids often differ only at the end."""
    text = as_text(label)
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"


def shape(batch: BatchShape) -> str:
    return f"{_rows(batch)}, {_vectors(batch)}"


def compared(comparison: Comparison) -> str:
    before, after = _vectors(comparison.current), _vectors(comparison.candidate)
    return f"{_rows(comparison.current)}, {before}" + (f" → {after}" if after != before else "")


def interval(change: ScoreChange) -> str:
    if change.low is None:
        return change.reason or NOTHING
    return f"{signed(change.low)} to {signed(change.high)}"


def trend(change: ScoreChange) -> str:
    """Only what the interval shows."""
    if change.low is None or change.high is None or change.low <= 0 <= change.high:
        return ""
    if change.better == "neither":
        return "changed"
    return "better" if (change.low > 0) == (change.better == "higher") else "worse"


def compatibility(comparison: Comparison) -> str:
    measured = comparison.compatibility
    evidence = measured.reason or (
        f"{measured.score} is {number(measured.candidate_queries)} with them "
        f"and {number(measured.current_queries)} with the current encoder's"
    )
    claim = {
        True: "The candidate's queries work against the current index",
        False: "The index needs rebuilding, as the candidate's queries do not work against it",
        None: "Whether the candidate's queries work against the current index is unknown",
    }[comparison.index_compatible]
    return f"{claim}: {evidence}."


def better(score: str) -> str:
    """A newer service may know more scores than this program."""
    try:
        return BETTER[find_score(score).better]
    except ValueError:
        return ""


def outcome(verdict: Verdict) -> str:
    """The one word for a verdict. Without labels, drift is all that could be told."""
    if verdict.labelled or verdict.status == "degraded" or verdict.drifted is None:
        return verdict.status
    return "drifted" if verdict.drifted else "steady"


def count(amount: int, noun: str) -> str:
    if amount != 1:
        noun = re.sub("y$", "ie", noun) + ("es" if noun.endswith(("s", "ch")) else "s")
    return f"{amount:,} {noun}"


def _rows(batch: BatchShape) -> str:
    if batch.documents is not None:
        return f"{count(batch.rows, 'query')} against {count(batch.documents, 'document')}"
    classes = f"in {count(batch.classes, 'class')}" if batch.classes else "without labels"
    return f"{count(batch.rows, 'row')} {classes}"


def _vectors(batch: BatchShape) -> str:
    partitions = f"{batch.partitions} partitions of " if batch.partitions > 1 else ""
    return partitions + count(batch.dimensions, "dimension")
