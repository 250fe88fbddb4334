"""One batch's result in the terminal: scores, explanation, warnings, and last the verdict."""

import shlex

from embedgauge.batch.labels import Label
from embedgauge.cli.terminal import Cell, coloured, finding, heading, say, styled, table
from embedgauge.report import wording
from embedgauge.report.wording import count, number, short
from embedgauge.scores.table import SCORES
from embedgauge.wire.explanation import Explanation
from embedgauge.wire.result import ScoreResult
from embedgauge.wire.verdict import Verdict

MOST_LISTED = 10


def show_result(title: str, result: ScoreResult, *, named: bool) -> None:
    """`named` is whether the user named an encoder, and so expects a verdict."""
    heading(title, wording.shape(result.batch), provenance(result, result.seconds, named=named))
    table(
        ("Score", "Value:", "Std. error:", "Better", "Undefined because"),
        [
            (
                name,
                styled(number(score.value), "bold"),
                styled("" if score.standard_error is None else number(score.standard_error), "dim"),
                direction(name),
                score.reason or "",
            )
            for name, score in result.scores.items()
        ],
    )
    if result.explanation:
        _show_explanation(result.explanation)
    for notice in result.warnings:
        finding("warning", notice.message)
    if result.verdict:
        show_evidence(result.verdict)
        finding(result.verdict.status, verdict_in_words(result.verdict))
    elif named:
        say_no_baseline(result)


def direction(name: str) -> Cell:
    """A newer service may know more scores than this program."""
    return styled(wording.BETTER[SCORES[name].better] if name in SCORES else "", "dim")


def provenance(result: ScoreResult, seconds: float, *, named: bool) -> str:
    parts = [
        f"encoder {result.encoder}" * named,
        f"version {result.version}" * bool(result.version),
        f"dataset {result.dataset}" * (result.dataset != "default"),
        f"embedded by {result.provider}" * bool(result.provider),
        f"{seconds:.2f} s on {result.device}",
    ]
    return ", ".join(filter(None, parts))


def owner_flags(encoder: str, dataset: str) -> str:
    return shlex.join(["--encoder", encoder, *["--dataset", dataset] * (dataset != "default")])


def say_no_baseline(result: ScoreResult) -> None:
    flags = owner_flags(result.encoder, result.dataset)
    say(f"No verdict without a baseline: embedgauge baseline set FILE {flags}", "dim")


def show_evidence(verdict: Verdict) -> None:
    table(
        ("Against the baseline", "Observed:", "Expected:", "Usual range:", "z:"),
        [
            (
                item.score,
                coloured("worse" if item.observed < item.low else "", number(item.observed)),
                number(item.expected),
                styled(f"{number(item.low)} to {number(item.high)}", "dim"),
                f"{item.z:+,.1f}",
            )
            for item in verdict.evidence
        ],
    )
    if verdict.status == "degraded":
        table(
            ("Classes that fell most", "Rows:", "Observed:", "Expected:"),
            [
                (label(item.label), f"{item.rows:,}", number(item.observed), number(item.expected))
                for item in verdict.fallen_classes[:5]
            ],
        )


def verdict_in_words(verdict: Verdict) -> str:
    """The summary names the cause of an inconclusive verdict, and its reason adds the remedy."""
    remedy = (verdict.reason or "").partition(";")[2].strip()
    return f"{verdict.summary} {remedy[:1].upper()}{remedy[1:]}." if remedy else verdict.summary


def label(value: Label | None) -> str:
    return wording.NOTHING if value is None else short(value, 40)


def more(total: int, noun: str, plural: str = "s") -> str:
    left_out = total - MOST_LISTED
    return f"and {count(left_out, f'more {noun}', plural)}" if left_out > 0 else ""


def _show_explanation(explanation: Explanation) -> None:
    if explanation.reason:
        say(f"Nothing to explain: {explanation.reason}.", "dim")
    table(
        ("Worst classes", "Rows:", "Triplet loss:", "Precision@1:", "Confused with"),
        [
            (
                label(item.label),
                f"{item.rows:,}",
                number(item.triplet_loss),
                number(item.precision_at_1),
                label(item.confused_with),
            )
            for item in explanation.classes[:MOST_LISTED]
        ],
        more(len(explanation.classes) + explanation.classes_omitted, "class", "es"),
    )
    table(
        ("Hardest rows", "Label", "Gap:", "Nearest wrong row", "Its label"),
        [
            (
                label(row.id),
                label(row.label),
                number(row.gap),
                label(row.neighbour_id),
                label(row.neighbour_label),
            )
            for row in explanation.hardest_rows[:MOST_LISTED]
        ],
        "The gap is how much nearer that row is than any with the same label.",
    )
    duplicates = explanation.conflicting_duplicates
    table(
        ("Rows with one vector", "Count:", "Their labels"),
        [
            (_few(group.ids), f"{group.rows:,}", _few(list(dict.fromkeys(group.labels))))
            for group in duplicates[:MOST_LISTED]
        ],
        more(len(duplicates) + explanation.conflicting_duplicates_omitted, "group"),
    )
    table(
        ("Partition", "Triplet loss:", "Precision@1:"),
        [
            (str(item.partition), number(item.triplet_loss), number(item.precision_at_1))
            for item in explanation.partitions[:MOST_LISTED]
        ],
        more(len(explanation.partitions) + explanation.partitions_omitted, "partition"),
    )


def _few(values: list[Label]) -> str:
    return ", ".join([*map(label, values[:3]), *"…" * (len(values) > 3)])
