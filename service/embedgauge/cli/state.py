"""`embedgauge state copy`."""

import argparse

from embedgauge.cli.status import FINE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="copy", required=True)
    summary = "Copy all of a state into an empty one, such as a folder into PostgreSQL"
    copying = actions.add_parser("copy", help=summary, description=f"{summary}.")
    copying.epilog = "Stop the servers of both first. PGPASSWORD keeps a password out of the URL."
    copying.add_argument("source", metavar="FROM", help="A state folder, or a postgresql:// URL")
    copying.add_argument("target", metavar="TO", help="Likewise")


def run(arguments: argparse.Namespace) -> int:
    from embedgauge.storage.store import Store

    source, target = Store(arguments.source), Store(arguments.target)
    copied = source.copy_to(target)
    print(f"Copied {source.name} to {target.name}:")
    for table, rows in copied.items():
        print(f"{rows:>12,}  {table.replace('_', ' ')}")
    return FINE
