"""Headings, tables and findings on stdout, and progress on stderr. No text is read as markup."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel
from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from embedgauge.cli.status import print_error
from embedgauge.report import printable
from embedgauge.report.wording import short

Cell = str | Text

_COLOURS = {
    **dict.fromkeys(("ok", "steady", "pass", "better"), "green"),
    **dict.fromkeys(("degraded", "fail", "worse", "alarm", "error"), "red"),
    **dict.fromkeys(("inconclusive", "moved", "drifted", "warning", "changed"), "yellow"),
}
# In a pipe or a log nothing is wrapped, so that grep finds whole sentences.
_UNWRAPPED = 10_000
_PROSE_WIDTH = 100

# Called with the fraction of some work that is done.
Advance = Callable[[float], None]


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means degraded


def _console() -> Console:
    return _Console(highlight=False, width=None if sys.stdout.isatty() else _UNWRAPPED)


def styled(value: Cell, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(printable(value), style)


def coloured(word: str, text: str | None = None) -> Text:
    return styled(text or word, _COLOURS.get(word, ""))


def heading(title: str, *details: str) -> None:
    console = _console()
    console.print(styled(title, "bold"))
    for detail in details:
        console.print(styled(detail, "dim"))
    console.print()


def say(sentence: str, style: str = "") -> None:
    console = _console()
    width = _PROSE_WIDTH if sys.stdout.isatty() else None
    console.print(styled(sentence, style), end="\n\n", width=width)


def finding(word: str, sentence: str) -> None:
    """A word such as DEGRADED in its colour, and beside it the sentence that says why."""
    console = _console()
    style = f"bold {_COLOURS.get(word, '')}"
    badge = (
        Text(f" {word.upper()} ", f"{style} reverse")
        if console.color_system
        else Text(word.upper())
    )
    width = min(console.width, _PROSE_WIDTH) if sys.stdout.isatty() else _UNWRAPPED
    lines = styled(sentence).wrap(console, max(width - len(badge) - 2, 20))
    for position, line in enumerate(lines):
        line.rstrip()
        console.print(Text.assemble(" " * len(badge) if position else badge, "  ", line))
    console.print()


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], caption: str = "") -> None:
    """A heading that ends in a colon is that of a column of numbers. Empty columns are left out."""
    cells = [[styled(cell) for cell in row] for row in rows]
    if not cells:
        return
    kept = [column for column in range(len(headings)) if any(row[column] for row in cells)]
    grid = Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        border_style="dim",
    )
    for title in (headings[column] for column in kept):
        is_number = title.endswith(":")
        grid.add_column(
            styled(title.rstrip(":")),
            justify="right" if is_number else "left",
            no_wrap=is_number,
            overflow="fold",
        )
    for row in cells:
        grid.add_row(*(row[column] for column in kept))
    console = _console()
    console.print(Padding(grid, (0, 0, 0, 2), expand=False))
    if caption:
        console.print(styled(f"  {caption}", "dim"))
    console.print()


def print_json(reply: BaseModel) -> None:
    print_utf8(reply.model_dump_json() + "\n")


def print_utf8(text: str) -> None:
    """For programs, which expect UTF-8 whatever the locale."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def print_notes(path: Path | None, notes: Iterable[str]) -> None:
    """Without a path, each note names its own file."""
    for note in notes:
        print_error(f"note: {path}: {note}" if path else f"note: {note}")


def write_report(path: Path, html: str) -> None:
    path.write_text(html, encoding="utf-8")
    print_error(f"wrote {path}")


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
