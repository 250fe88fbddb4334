"""How readily a verdict raises an alarm. Imports no torch."""

from dataclasses import dataclass

from embedgauge.errors import InvalidOptionError

# Fewer rows cannot be relied on to show a move or a collapse, or that one has ended.
FEWEST_ROWS_FOR_GEOMETRY = 8


@dataclass(frozen=True)
class Sensitivity:
    # The largest share of an unchanged encoder's batches to call degraded, and to call moved.
    false_alarm_rate: float = 0.001
    # The smallest fall in triplet_accuracy worth reporting, however certain it is.
    smallest_drop: float = 0.01

    def __post_init__(self) -> None:
        if not 1e-9 <= self.false_alarm_rate <= 0.25:
            raise InvalidOptionError("false_alarm_rate: should be between 1e-9 and 0.25")
        if not 0 <= self.smallest_drop <= 0.5:
            raise InvalidOptionError("smallest_drop: should be between 0 and 0.5")


DEFAULT_SENSITIVITY = Sensitivity()
