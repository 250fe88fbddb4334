"""`embedgauge score`: its flags."""

import argparse
from collections.abc import Callable
from pathlib import Path

from embedgauge.cli import flags
from embedgauge.verdict.sensitivity import DEFAULT_SENSITIVITY
from embedgauge.wire.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE... [--url URL | --state DIR] [--json] [flags]"
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="npz, npy, safetensors, Parquet, Arrow, JSON(L), CSV, TSV, or a folder of parts",
    )
    flags.add_json_flag(parser)
    flags.add_report_flag(parser)
    parser.add_argument("--by", metavar="COLUMN", help="Score each value's rows as its own dataset")
    parser.add_argument(
        "--batch-size",
        type=_whole_number(2, 10**18),
        metavar="N",
        help="Score a file of any length in shuffled, equal batches of at most N rows, and sum up",
    )
    parser.add_argument(
        "--seed",
        type=_whole_number(0, 2**32 - 1),
        default=0,
        metavar="N",
        help="Of that shuffle (default: 0)",
    )
    flags.add_option_flags(parser, Options)
    flags.add_layout_flags(parser)
    flags.add_model_flags(parser)
    place = flags.add_place_flags(parser)
    place.add_argument(
        "--false-alarm-rate",
        metavar="X",
        help=f"Of the verdict, as for serve (default: {DEFAULT_SENSITIVITY.false_alarm_rate})",
    )
    place.add_argument(
        "--smallest-drop",
        metavar="X",
        help=f"Of the verdict, as for serve (default: {DEFAULT_SENSITIVITY.smallest_drop})",
    )


def run(arguments: argparse.Namespace) -> int:
    from embedgauge.cli.score_files import score_files

    return score_files(arguments, flags.options_of(arguments, Options))


def _whole_number(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"give a whole number of at least {least}")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"give at most {most}")
        return int(text)

    return read
