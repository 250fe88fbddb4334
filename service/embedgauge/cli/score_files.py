"""`embedgauge score` at work: each file, slice and batch in turn, past any that is bad."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from embedgauge.cli import show_scores, terminal
from embedgauge.cli.backend import Backend, open_backend
from embedgauge.cli.progress import Advance, Bar, progress_bar, share_of
from embedgauge.cli.slicing import Slice, cut_batches, cut_slices, open_source
from embedgauge.cli.status import ERROR, FINE, STATUS_OF_OUTCOME, gravest, print_error
from embedgauge.cli.summary import Tally, show_overview, show_tally
from embedgauge.errors import (
    DeadlineError,
    InvalidInputError,
    NonFiniteError,
    NotFoundError,
    TooLargeError,
    UndecodableError,
    UnsupportedMediaTypeError,
    WorkerLostError,
)
from embedgauge.files.inputs import Inputs
from embedgauge.files.reading import VectorFile
from embedgauge.files.table import errors_naming
from embedgauge.wire.options import Options

# Any other error, such as a service that is not there, would only repeat for each file.
_FAULTS_OF_ONE_FILE = (
    DeadlineError,
    InvalidInputError,
    NotFoundError,
    TooLargeError,
    UndecodableError,
    UnsupportedMediaTypeError,
    WorkerLostError,
)


def score_files(arguments: argparse.Namespace, options: Options) -> int:
    with open_backend(arguments) as backend, progress_bar("Starting") as bar:
        if arguments.model is not None:
            backend.model_columns()  # an unknown model is no file's fault
        run = _Run(arguments, options, backend, bar)
        for index, path in enumerate(arguments.files):
            run.score_file(path, share_of(bar, index, len(arguments.files)))
    return run.finish()


class _Run:
    def __init__(
        self, arguments: argparse.Namespace, options: Options, backend: Backend, bar: Bar
    ) -> None:
        self._arguments, self._options, self._backend, self._bar = arguments, options, backend, bar
        self._tallies: list[Tally] = []
        self._failed: list[str] = []
        self._report = None
        if arguments.report:
            from embedgauge.report.page import ScoreReport

            self._report = ScoreReport(normalize=options.normalize)

    def score_file(self, path: Path, advance: Advance) -> None:
        self._bar.describe(f"Reading {path.name}")
        advance(0)
        with (
            self._carrying_on(str(path), reading=True),
            open_source(path, self._arguments, self._backend) as source,
        ):
            if source.notes:
                with self._bar.hidden():
                    terminal.print_notes(path, source.notes)
            slices = cut_slices(str(path), source.identities.slices, self._arguments.by)
            for index, piece in enumerate(slices):
                with self._carrying_on(piece.title):
                    self._score_slice(source, piece, share_of(advance, index, len(slices)))

    def finish(self) -> int:
        if (
            len(self._tallies) + len(self._failed) > 1
            and self._tallies
            and not self._arguments.json
        ):
            show_overview(self._tallies, self._failed)
        if self._report is not None:
            terminal.write_report(self._arguments.report, self._report.html())
        verdicts = {status for tally in self._tallies for status in tally.verdicts}
        return gravest(
            [ERROR if self._failed else FINE, *map(STATUS_OF_OUTCOME.__getitem__, verdicts)]
        )

    def _score_slice(self, source: VectorFile | Inputs, piece: Slice, advance: Advance) -> None:
        arguments, options = self._arguments, piece.options(self._options)
        asked = options.model_copy(update={"explain": True}) if self._report else options
        batches = cut_batches(piece.rows, len(source), arguments.batch_size, arguments.seed)
        tally = Tally(piece.title)
        for index, rows in enumerate(batches):
            counter = f", batch {index + 1:,} of {len(batches):,}" if len(batches) > 1 else ""
            title = piece.title + counter
            self._bar.describe(f"Scoring {title}")
            step = share_of(advance, index, len(batches))
            # Its errors count rows within the batch.
            with errors_naming(f"batch {index + 1:,}") if counter else nullcontext():
                scored = self._backend.score(source.take(rows), asked, step)
            step(1)
            if self._report is not None:
                self._report.add(title, scored.result, scored.batch)
            result = scored.result
            if not options.explain:
                result = result.model_copy(update={"explanation": None})
            tally.add(result)
            if arguments.json:
                with self._bar.hidden():
                    terminal.print_json(result)
            elif options.explain or not counter:
                with self._bar.hidden():
                    show_scores.show_result(
                        title, result, named="encoder" in options.model_fields_set
                    )
        self._tallies.append(tally)
        if len(batches) > 1 and not arguments.json:
            with self._bar.hidden():
                show_tally(tally, named="encoder" in options.model_fields_set)

    @contextmanager
    def _carrying_on(self, title: str, *, reading: bool = False) -> Iterator[None]:
        try:
            yield
        except _FAULTS_OF_ONE_FILE as error:
            self._failed.append(title)
            if self._report is not None:
                self._report.add_failure(title, error.detail)
            with self._bar.hidden():
                # The readers name the file themselves, as it may be the labels' own.
                print_error(error.detail if reading else f"{title}: {error.detail}")
            if reading and isinstance(error, NonFiniteError):
                self._backend.record_non_finite(self._options)
