"""`embedgauge baseline set|list|delete`."""

import argparse
from datetime import UTC, datetime
from pathlib import Path

from embedgauge.cli import flags
from embedgauge.cli.status import ERROR, FINE, print_error
from embedgauge.errors import InvalidInputError
from embedgauge.wire.options import BaselineOptions, Options

_OWNER = ("encoder", "dataset")
_SHOWN = (
    *_OWNER,
    "version",
    "normalize",
    "metric",
    "ignore_labels",
    "vector_encoding",
    "false_alarm_rate",
    "smallest_drop",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="set|list|delete", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return actions.add_parser(name, help=summary, description=f"{summary}.")

    setting = add("set", "Make a file the baseline of its encoder and dataset")
    setting.usage = "%(prog)s FILE --encoder NAME [--url URL | --state DIR] [flags]"
    setting.set_defaults(action=_set)
    setting.add_argument("file", type=Path, metavar="FILE", help="A healthy batch, with labels")
    setting.add_argument("--by", metavar="COLUMN", help="Set one baseline for each value's rows")
    flags.add_json_flag(setting)
    flags.add_option_flags(setting, BaselineOptions, _SHOWN)
    flags.add_layout_flags(setting)
    flags.add_model_flags(setting)
    flags.add_place_flags(setting)

    listing = add("list", "List the stored baselines")
    listing.set_defaults(action=_list)
    flags.add_json_flag(listing)
    flags.add_place_flags(listing, device=False)

    deleting = add("delete", "Delete the baseline of an encoder and dataset")
    deleting.set_defaults(action=_delete)
    for name in _OWNER:
        deleting.add_argument(flags.flag_of(name), metavar="NAME", help="(default: default)")
    flags.add_place_flags(deleting, device=False)


def run(arguments: argparse.Namespace) -> int:
    return arguments.action(arguments) or FINE


def _set(arguments: argparse.Namespace) -> int:
    from embedgauge.cli import terminal
    from embedgauge.cli.backend import open_backend
    from embedgauge.cli.progress import progress_bar, share_of
    from embedgauge.cli.show_scores import owner_flags
    from embedgauge.cli.slicing import cut_slices, open_source
    from embedgauge.report import wording

    options, status = flags.options_of(arguments, BaselineOptions), FINE
    with (
        open_backend(arguments, admin=True) as backend,
        progress_bar("Setting the baseline") as bar,
        open_source(arguments.file, arguments, backend) as source,
    ):
        with bar.hidden():
            terminal.print_notes(arguments.file, source.notes)
        slices = cut_slices(str(arguments.file), source.identities.slices, arguments.by)
        for index, piece in enumerate(slices):
            step = share_of(bar, index, len(slices))
            try:
                info = backend.set_baseline(source.take(piece.rows), piece.options(options), step)
            except InvalidInputError as error:
                with bar.hidden():
                    print_error(f"{piece.title}: {error.detail}")
                status = ERROR
                continue
            with bar.hidden():
                if arguments.json:
                    terminal.print_json(info)
                else:
                    owner = owner_flags(info.encoder, info.dataset)
                    terminal.say(f"Set the baseline of {owner}: {wording.shape(info.batch)}.")
                    for notice in info.warnings:
                        terminal.finding("warning", notice.message)
    return status


def _list(arguments: argparse.Namespace) -> None:
    from embedgauge.cli import terminal
    from embedgauge.cli.backend import open_backend
    from embedgauge.wire.service import BaselineList

    with open_backend(arguments) as backend:
        baselines = backend.baselines()
    if arguments.json:
        terminal.print_json(BaselineList(baselines=baselines))
    elif not baselines:
        terminal.say("No baselines yet: embedgauge baseline set FILE --encoder NAME")
    else:
        terminal.table(
            ("Encoder", "Dataset", "Version", "Rows:", "Classes:", "Dimensions:", "Set (UTC)"),
            [
                (
                    info.encoder,
                    info.dataset,
                    info.version,
                    f"{info.batch.rows:,}",
                    f"{info.batch.classes or 0:,}",
                    f"{info.batch.dimensions:,}",
                    f"{datetime.fromtimestamp(info.created, UTC):%Y-%m-%d %H:%M}",
                )
                for info in baselines
            ],
        )


def _delete(arguments: argparse.Namespace) -> None:
    from embedgauge.cli import terminal
    from embedgauge.cli.backend import open_backend
    from embedgauge.cli.show_scores import owner_flags

    options = flags.options_of(arguments, Options)
    with open_backend(arguments, admin=True) as backend:
        backend.delete_baseline(options.encoder, options.dataset)
    terminal.say(f"Deleted the baseline of {owner_flags(options.encoder, options.dataset)}.")
