"""A comparison in the terminal, with its outcome last, where the eye lands."""

from embedgauge.cli.show_scores import MOST_LISTED, label, more
from embedgauge.cli.terminal import coloured, finding, heading, say, styled, table
from embedgauge.report import wording
from embedgauge.report.wording import number
from embedgauge.wire.comparison import Comparison, ScoreChange


def show_comparison(
    comparison: Comparison, names: tuple[str, str], *, explain: bool = False
) -> None:
    heading(
        " → ".join(names),
        wording.compared(comparison),
        f"{comparison.seconds:.2f} s on {comparison.device}",
    )
    level = f"{comparison.gate.confidence * 100:g}% interval:"
    table(
        ("Score", "Current:", "Candidate:", "Change:", level),
        [
            (
                styled(
                    f"{wording.BETTER[change.better][0]} {name}"
                    if change.better != "neither"
                    else f"  {name}",
                    "bold" * (name == comparison.gate.score),
                ),
                number(change.current),
                number(change.candidate),
                coloured(wording.trend(change), wording.signed(change.difference)),
                styled(_interval(change), "dim"),
            )
            for name, change in comparison.scores.items()
        ],
        "↑ higher is better, ↓ lower is better",
    )
    for name, change in comparison.scores.items():
        if change.difference is None:
            say(f"{name} is undefined: {change.reason}.", "dim")
    if explain or comparison.outcome != "pass":
        _show_worse(comparison)
    for notice in comparison.warnings:
        finding("warning", notice.message)
    say(wording.compatibility(comparison), "" if comparison.index_compatible else "yellow")
    finding(comparison.outcome, comparison.summary)


def _interval(change: ScoreChange) -> str:
    return wording.NOTHING if change.low is None else wording.interval(change)


def _show_worse(comparison: Comparison) -> None:
    classes, rows = comparison.worse_classes, comparison.worse_rows
    table(
        (f"Classes by fall in {comparison.breakdown_score}", "Rows:", "Current:", "Candidate:"),
        [
            (label(item.label), f"{item.rows:,}", number(item.current), number(item.candidate))
            for item in classes[:MOST_LISTED]
        ],
        more(len(classes) + comparison.worse_classes_omitted, "class", "es"),
    )
    table(
        (f"Rows by fall in {comparison.breakdown_score}", "Label", "Current:", "Candidate:"),
        [
            (label(row.id), label(row.label), number(row.current), number(row.candidate))
            for row in rows[:MOST_LISTED]
        ],
        more(len(rows) + comparison.worse_rows_omitted, "row"),
    )
