"""`embedgauge compare`: the release gate."""

import argparse
from dataclasses import replace
from pathlib import Path

from embedgauge.cli import flags
from embedgauge.cli.status import STATUS_OF_OUTCOME
from embedgauge.files.layout import ColumnSpec
from embedgauge.wire.options import CompareOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s CURRENT CANDIDATE [--url URL] [--json | --markdown] [flags]"
    parser.add_argument(
        "current", type=Path, metavar="CURRENT", help="The current encoder's vectors"
    )
    parser.add_argument(
        "candidate", type=Path, metavar="CANDIDATE", help="The same rows from the new one"
    )
    output = parser.add_mutually_exclusive_group()
    flags.add_json_flag(output)
    output.add_argument(
        "--markdown", action="store_true", help="Print a summary for a pull request"
    )
    flags.add_report_flag(parser)
    flags.add_option_flags(parser, CompareOptions, CompareOptions.model_fields.keys() - {"record"})
    layout = flags.add_layout_flags(parser, inputs=False)
    layout.add_argument(
        "--candidate-vector-column", metavar="NAME", help="Where it is not --vector-column"
    )
    flags.add_place_flags(parser, state=False)


def run(arguments: argparse.Namespace) -> int:
    from embedgauge.cli import terminal
    from embedgauge.cli.backend import open_backend
    from embedgauge.cli.progress import progress_bar
    from embedgauge.files.reading import read_vector_file

    options = flags.options_of(arguments, CompareOptions)
    paths = (arguments.current, arguments.candidate)
    with open_backend(arguments) as backend, progress_bar("Reading") as bar:
        files = [
            read_vector_file(path, layout, backend.limits)
            for path, layout in zip(paths, _layouts(arguments), strict=True)
        ]
        current, candidate = (file.take() for file in files)
        with bar.hidden():
            for path, file in zip(paths, files, strict=True):
                terminal.print_notes(path, file.notes)
            if (current.ids is None) != (candidate.ids is None):
                lacking = paths[candidate.ids is None]
                terminal.print_notes(lacking, ["it has no ids, so rows are matched by position"])
        bar.describe("Comparing")
        comparison = backend.compare(current, candidate, options, bar)
    names = (str(arguments.current), str(arguments.candidate))
    if arguments.json:
        terminal.print_json(comparison)
    elif arguments.markdown:
        from embedgauge.cli.markdown import comparison_markdown

        terminal.print_utf8(comparison_markdown(comparison, names))
    else:
        from embedgauge.cli.show_comparison import show_comparison

        show_comparison(comparison, names, explain=options.explain)
    if arguments.report:
        from embedgauge.report.page import comparison_report

        page = comparison_report(
            comparison, current, candidate, names=names, normalize=options.normalize
        )
        terminal.write_report(arguments.report, page)
    return STATUS_OF_OUTCOME[comparison.outcome]


def _layouts(arguments: argparse.Namespace) -> tuple[ColumnSpec, ColumnSpec]:
    """The labels' file is in the current file's order. The candidate gets them by matching."""
    layout = flags.layout_of(arguments)
    vector_column = arguments.candidate_vector_column or layout.vector_column
    candidate = replace(layout, vector_column=vector_column, labels=None, lenient=True)
    return layout, candidate
