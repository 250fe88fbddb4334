"""Sums up the batches of one file or slice, and then all the files and slices of a run."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from embedgauge.cli.show_scores import (
    direction,
    provenance,
    say_no_baseline,
    show_evidence,
    verdict_in_words,
)
from embedgauge.cli.status import STATUS_OF_OUTCOME, gravest
from embedgauge.cli.terminal import Cell, coloured, finding, heading, styled, table
from embedgauge.report.wording import count, number, short
from embedgauge.wire.result import ScoreResult

_HEADLINE_SCORES = ("precision_at_1", "supervised_vpcl_gain")


@dataclass
class Tally:
    title: str
    results: list[ScoreResult] = field(default_factory=list)

    def add(self, result: ScoreResult) -> None:
        self.results.append(result.model_copy(update={"explanation": None}))

    @property
    def rows(self) -> int:
        return sum(result.batch.rows for result in self.results)

    @property
    def verdicts(self) -> Counter[str]:
        return Counter(result.verdict.status for result in self.results if result.verdict)

    @property
    def status(self) -> str:
        worst = gravest(STATUS_OF_OUTCOME[status] for status in self.verdicts)
        return next((status for status in self.verdicts if STATUS_OF_OUTCOME[status] == worst), "")

    def values(self, name: str) -> list[float]:
        scores = (result.scores[name] for result in self.results if name in result.scores)
        return [score.value for score in scores if score.value is not None]

    def mean(self, name: str) -> float | None:
        """Over the batches in which the score is defined, which are all of one size."""
        values = self.values(name)
        return math.fsum(values) / len(values) if values else None


def show_tally(tally: Tally, *, named: bool) -> None:
    results, first = tally.results, tally.results[0]
    sizes = " or ".join(f"{size:,}" for size in sorted({result.batch.rows for result in results}))
    heading(
        tally.title,
        f"{tally.rows:,} rows in {len(results):,} batches of {sizes}, "
        + count(first.batch.dimensions, "dimension"),
        provenance(first, sum(result.seconds for result in results), named=named),
    )
    table(
        ("Score", "Mean:", "Lowest:", "Highest:", "Better", "Undefined in"),
        [_spread(tally, name) for name in first.scores],
    )
    messages = defaultdict(list)
    for notice in (notice for result in results for notice in result.warnings):
        messages[notice.code].append(notice.message)
    for said in messages.values():
        finding("warning", f"In {len(said):,} of {len(results):,} batches. The first: {said[0]}")
    if tally.verdicts:
        _show_verdicts(tally)
    elif named:
        say_no_baseline(first)


def _spread(tally: Tally, name: str) -> Sequence[Cell]:
    values = tally.values(name)
    reasons = [reason for result in tally.results if (reason := result.scores[name].reason)]
    return (
        name,
        styled(number(tally.mean(name)), "bold"),
        styled(number(min(values, default=None)), "dim"),
        styled(number(max(values, default=None)), "dim"),
        direction(name),
        f"{count(len(reasons), 'batch', 'es')}: {reasons[0]}" if reasons else "",
    )


def _show_verdicts(tally: Tally) -> None:
    verdicts = {n: result.verdict for n, result in enumerate(tally.results, 1) if result.verdict}
    worst = min(
        (n for n, verdict in verdicts.items() if verdict.status == tally.status),
        key=lambda n: min((item.z for item in verdicts[n].evidence), default=0),
    )
    show_evidence(verdicts[worst])
    counts = [f"{amount:,} {status}" for status, amount in tally.verdicts.most_common()]
    if moved := sum(verdict.moved for verdict in verdicts.values()):
        counts.append(f"{moved:,} moved")
    finding(
        tally.status,
        f"{len(tally.results):,} batches: {', '.join(counts)}. "
        f"The worst is batch {worst:,}. {verdict_in_words(verdicts[worst])}",
    )


def show_overview(tallies: Sequence[Tally], failed: Sequence[str]) -> None:
    scored = dict.fromkeys(name for tally in tallies for name in tally.results[0].scores)
    names = [name for name in _HEADLINE_SCORES if name in scored] or list(scored)[:2]
    heading(f"Scored {len(tallies):,} of {len(tallies) + len(failed):,}")
    rows: list[Sequence[Cell]] = [
        (
            short(tally.title, 60),
            f"{tally.rows:,}",
            *(number(tally.mean(name)) for name in names),
            coloured(tally.status),
        )
        for tally in tallies
    ]
    rows += [(short(title, 60), "", *[""] * len(names), coloured("error")) for title in failed]
    table(("", "Rows:", *(f"{name}:" for name in names), "Status"), rows)
