"""Load and faults against a real `embedgauge serve` on loopback: python -m benchmarks.soak."""

import argparse
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks import soak_faults, soak_load
from benchmarks.soak_client import Ledger
from benchmarks.timing import Table
from tests.support.faults import Faults
from tests.support.server import serve, wait_until

SETTINGS = {
    "workers": 2,
    "max-queue-jobs": soak_faults.QUEUE_JOBS,
    "upload-timeout": soak_faults.UPLOAD_SECONDS,
    "drain-timeout": soak_faults.DRAIN_SECONDS,
    "worker-timeout": 3,
}


def soak(folder, requests, rounds):
    table, faults, scratch, ledgers = Table("Soak"), Faults(folder), folder / "tmp", []
    scratch.mkdir()

    @contextmanager
    def service(**settings):
        flags = [f"--{name}={value}" for name, value in (SETTINGS | settings).items()]
        with serve(folder, *flags, env=faults.environment | {"TMPDIR": str(scratch)}) as server:
            wait_until(lambda: server.metric("embedgauge_ready_workers") == 2)
            ledgers.append(Ledger(server))
            yield ledgers[-1]

    trials = soak_faults.Trials(table, faults)
    with service() as ledger:
        soak_load.overload(ledger, table, scratch, requests)
        soak_load.largest_body(ledger, table, scratch)
        trials.lost_workers(ledger, rounds)
        trials.broken_context(ledger)
        trials.failing_starts(ledger)
        trials.leaving_clients(ledger)
        trials.slow_uploads(ledger)
        trials.small_beside_huge(ledger)
        table.add("gap between the counters and what clients saw", ledger.miscounted(), at_most=0)
        trials.sigterm(ledger)
    with service() as ledger:
        acknowledged = trials.sigkill(ledger)
    with service(deadline=soak_faults.DEADLINE_SECONDS) as ledger:
        trials.reopened(ledger.server, *acknowledged)
        trials.deadline(ledger)
    for outcome in ("wrong", "unanswered"):
        count = sum(ledger.outcomes[outcome] for ledger in ledgers)
        table.add(f"{outcome}, of all the requests above", count, at_most=0)
    return table.exit_status


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000, help="in the overload")
    parser.add_argument("--rounds", type=int, default=20, help="of killing, and of freezing")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return soak(Path(folder), arguments.requests, arguments.rounds)


if __name__ == "__main__":
    raise SystemExit(main())
