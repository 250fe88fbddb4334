"""Timing as ratios within one run, and a table that holds them against their targets."""

import statistics
import time
from collections.abc import Callable


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def best(work: Callable[[], object], rounds: int) -> float:
    """The least of several times, in seconds."""
    return min(seconds(work) for _ in range(rounds))


def ratio(work: Callable[[], object], unit: Callable[[], object], rounds: int = 9) -> float:
    """How many times as long `work` takes. The two take turns, so both meet the same machine."""
    work(), unit()
    return statistics.median(seconds(work) / seconds(unit) for _ in range(rounds))


class Table:
    """Prints each figure as it arrives."""

    def __init__(self, title: str) -> None:
        self.missed = 0
        print(title, flush=True)

    def add(
        self,
        name: str,
        figure: float,
        *,
        at_most: float | None = None,
        at_least: float | None = None,
    ) -> None:
        target = ""
        if at_most is not None or at_least is not None:
            met = (at_most is None or figure <= at_most) and (
                at_least is None or figure >= at_least
            )
            self.missed += not met
            bounds = [f"{s} {b:g}" for s, b in (("≥", at_least), ("≤", at_most)) if b is not None]
            target = f"{', '.join(bounds):<12}{'met' if met else 'MISSED'}"
        print(f"  {name:<64}{figure:>9.{2 if abs(figure) < 100 else 0}f}  {target}", flush=True)

    @property
    def exit_status(self) -> int:
        return int(self.missed > 0)
