"""Exit statuses, and errors as a line on stderr."""

import sys
from collections.abc import Iterable

from embedgauge.errors import EmbedgaugeError
from embedgauge.report.wording import printable

FINE, WORSE, ERROR, INCONCLUSIVE = 0, 1, 2, 3
# As a shell reports SIGINT and SIGPIPE.
INTERRUPTED, CLOSED_PIPE = 130, 141

STATUS_OF_OUTCOME = {
    "ok": FINE,
    "pass": FINE,
    "degraded": WORSE,
    "fail": WORSE,
    "inconclusive": INCONCLUSIVE,
}


def gravest(statuses: Iterable[int]) -> int:
    """One status for many results. A run that skipped some of its input proves nothing."""
    return max(statuses, key=(FINE, INCONCLUSIVE, WORSE, ERROR).index, default=FINE)


def describe(error: Exception) -> str:
    if isinstance(error, EmbedgaugeError):
        return error.detail
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return "out of memory; score a sample, or use --batch-size"
    first_line = str(error).partition("\n")[0][:200]
    return f"unexpected {type(error).__name__}: {first_line} (EMBEDGAUGE_TRACEBACK=1 shows where)"


def print_error(message: str) -> None:
    print(f"embedgauge: {printable(message)}", file=sys.stderr)
