"""A progress bar on stderr, drawn only where that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from embedgauge.report import printable
from embedgauge.report.wording import short

# Called with the fraction of some work that is done.
Advance = Callable[[float], None]


class Bar:
    def __init__(self, display: Progress, description: str) -> None:
        self._display = display
        self._task = display.add_task(description, total=1)

    def __call__(self, fraction: float) -> None:
        self._display.update(self._task, completed=fraction)

    def describe(self, description: str) -> None:
        self._display.update(self._task, description=printable(short(description, 48)))

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Makes room to print."""
        self._display.stop()
        yield
        self._display.start()


@contextmanager
def progress_bar(description: str) -> Iterator[Bar]:
    console = Console(stderr=True)
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=console,
        disable=not (sys.stderr.isatty() and console.is_interactive),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar = Bar(display, description)
    try:
        with display:
            yield bar
    finally:
        if not display.disable:
            # Ctrl-C can leave the cursor hidden, and that console holding back its output.
            Console(stderr=True).show_cursor()


def share_of(advance: Advance, index: int, count: int) -> Advance:
    """Progress through one of `count` equal steps."""
    return lambda fraction: advance((index + min(fraction, 1)) / count)
