"""The soak's faults, each against a running service with two workers."""

import select
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.soak_client import scoring
from tests.support.faults import is_alive, workers_of
from tests.support.server import wait_until

QUEUE_JOBS = 16
UPLOAD_SECONDS = 2
DRAIN_SECONDS = 3
DEADLINE_SECONDS = 2


class Trials:
    def __init__(self, table, faults):
        self.table, self.faults = table, faults
        self.small, self.medium = scoring(256, 64), scoring(12_000, 384)
        self.huge = scoring(100_000, 384, checked=False)

    def lost_workers(self, ledger, rounds):
        for harm, name in (("kill", "killed"), ("suspend", "frozen")):
            restarts = _gauge(ledger, "worker_restarts_total")
            outcomes = [self._lose_a_worker(ledger, harm) for _ in range(rounds)]
            _at_rest(ledger)
            replaced = _gauge(ledger, "worker_restarts_total") - restarts
            self.table.add(f"workers {name} mid-job, and replaced", replaced, **_exactly(rounds))
            only_own = outcomes.count(("worker_lost", "ok"))
            self.table.add("  failed their own job and not the other", only_own, at_least=rounds)

    def _lose_a_worker(self, ledger, harm):
        workers = _at_rest(ledger)
        held = self.small.asking("version=hold")
        spared = ledger.begin(held)
        (victim,) = workers - set(wait_until(self.faults.held))
        idle = _cpu_seconds([victim])
        doomed = ledger.begin(self.medium)
        while _cpu_seconds([victim]) < idle + 0.1:
            time.sleep(0.002)
        getattr(victim, harm)()
        outcome = ledger.finish(self.medium, doomed)
        self.faults.let_go()
        return outcome, ledger.finish(held, spared)

    def broken_context(self, ledger):
        workers = _at_rest(ledger)
        ledger.send(self.small.asking("version=break-context"))
        replaced = len(workers - _at_rest(ledger))
        with ThreadPoolExecutor(4) as clients:
            outcomes = list(clients.map(ledger.send, [self.small] * 20))
        self.table.add("workers replaced for a broken context (simulated)", replaced, **_exactly(1))
        self.table.add("  right answers to the next 20 batches", outcomes.count("ok"), at_least=20)

    def failing_starts(self, ledger):
        workers, restarts = _at_rest(ledger), _gauge(ledger, "worker_restarts_total")
        self.faults.switch("cannot-start", True)
        for worker in workers:
            worker.kill()
        wait_until(lambda: not ledger.server.answers("/readyz"))
        end, lies = time.monotonic() + 10, 0
        while time.monotonic() < end:
            lies += ledger.server.answers("/readyz") or ledger.send(self.small) != "no_worker"
            time.sleep(0.1)
        tries = (_gauge(ledger, "worker_restarts_total") - restarts) / len(workers)
        self.faults.switch("cannot-start", False)
        _at_rest(ledger)
        self.table.add("tries in 10 s of a worker that cannot start", tries, at_least=2, at_most=6)
        self.table.add("  times ready, or a batch not refused, meanwhile", lies, at_most=0)

    def leaving_clients(self, ledger):
        _at_rest(ledger)
        held, queued = self.small.asking("version=hold"), self.small.asking("encoder=left")
        running = [ledger.begin(held) for _ in range(2)]
        wait_until(lambda: len(self.faults.held()) == 2)
        lines = [ledger.begin(queued) for _ in range(8)]
        wait_until(lambda: _gauge(ledger, "waiting_jobs") == 8)
        for line in lines:
            ledger.leave(queued, line)
        time.sleep(1)
        self.faults.let_go()
        for line in running:
            ledger.finish(held, line)
        _at_rest(ledger)
        ran = self.faults.take_trace("jobs").count("left")
        self.table.add("queued jobs run after their 8 clients left", ran, at_most=0)

    def slow_uploads(self, ledger):
        """They fill the queue. Half of them stall, and half send a byte now and then."""
        started = time.monotonic()
        lines = [ledger.begin(self.small, sent_bytes=100) for _ in range(QUEUE_JOBS)]
        while len(answered := select.select(lines, [], [], 0)[0]) < len(lines):
            for line in set(lines[::2]) - set(answered):
                line.send(b"\0")
            time.sleep(0.1)
        timeouts = [ledger.finish(self.small, line) for line in lines].count("upload_timeout")
        wait_until(lambda: ledger.send(self.small) == "ok")
        held = (time.monotonic() - started) / UPLOAD_SECONDS
        self.table.add("stalled or dripping uploads timed out", timeouts, at_least=QUEUE_JOBS)
        self.table.add("  time they held the queue, in upload timeouts", held, at_most=1.5)

    def small_beside_huge(self, ledger):
        _at_rest(ledger)
        waits, started = [], time.monotonic()
        line = ledger.begin(self.huge)
        time.sleep(3)  # by which time it has spread over both workers
        while not select.select([line], [], [], 0.1)[0]:
            sent = time.monotonic()
            ledger.send(self.small)
            waits.append(time.monotonic() - sent)
        done = ledger.finish(self.huge, line) == "ok"
        share = 100 * max(waits) / (time.monotonic() - started)
        self.table.add("small batches beside a 100,000-row job", done * len(waits), at_least=20)
        self.table.add("  the slowest, as a percentage of that job's time", share, at_most=5)

    def deadline(self, ledger):
        workers, started = _at_rest(ledger), time.monotonic()
        outcome = ledger.send(self.huge)
        late = time.monotonic() - started - DEADLINE_SECONDS
        time.sleep(3)
        workers = [worker for worker in workers if is_alive(worker)]
        before = _cpu_seconds(workers)
        time.sleep(1)
        self.table.add(
            "504s for a job past its deadline", outcome == "deadline_exceeded", at_least=1
        )
        self.table.add("  seconds late", late, at_most=1)
        self.table.add("  cores it still uses 3 s on", _cpu_seconds(workers) - before, at_most=0.05)

    def sigterm(self, ledger):
        workers = _at_rest(ledger)
        endless = self.small.asking("version=hold-deaf")
        stuck = ledger.begin(endless)
        wait_until(self.faults.held)
        running = ledger.begin(self.medium)
        wait_until(lambda: _gauge(ledger, "workers", state="busy") == 2)
        started = time.monotonic()
        status = ledger.server.stop()
        seconds = time.monotonic() - started
        outcomes = ledger.finish(self.medium, running), ledger.finish(endless, stuck)
        self.table.add("exit status after SIGTERM", status, **_exactly(0))
        self.table.add("  seconds past the drain timeout", seconds - DRAIN_SECONDS, at_most=2)
        drained = outcomes == ("ok", "shutting_down")
        self.table.add("  finished a running job, refused an endless one", drained, at_least=1)
        self.table.add("  workers left", sum(map(is_alive, workers)), at_most=0)

    def sigkill(self, ledger):
        """Returns the encoders whose baseline, and those whose batch, was acknowledged."""
        workers = _at_rest(ledger)
        line = ledger.begin(self.small.asking("version=hold-deaf"))
        wait_until(self.faults.held)
        baselines, batches = [], []

        def write():
            for name in map(str, range(999)):
                for method, route, told in (
                    ("PUT", "baselines", baselines),
                    ("POST", "score", batches),
                ):
                    ledger.server.http.request(
                        method,
                        f"/{route}?encoder=kept-{name}",
                        content=self.small.body,
                        headers=self.small.headers,
                    ).raise_for_status()
                    told.append(f"kept-{name}")

        with ThreadPoolExecutor() as client, line:
            writing = client.submit(write)
            wait_until(lambda: len(batches) >= 20 or writing.done())
            ledger.server.process.kill()
        _, lingering = psutil.wait_procs(workers, timeout=2)
        self.table.add("workers left 2 s after kill -9", sum(map(is_alive, lingering)), at_most=0)
        return baselines, batches

    def reopened(self, server, baselines, batches):
        stored = {each["encoder"] for each in server.http.get("/baselines").json()["baselines"]}
        lost = len(set(baselines) - stored) + sum(
            server.metric("embedgauge_batches_total", encoder=name) != 1 for name in batches
        )
        self.table.add(
            "  baselines and batches acknowledged", len(baselines + batches), at_least=40
        )
        self.table.add("  of which lost", lost, at_most=0)


def _exactly(figure):
    return {"at_least": figure, "at_most": figure}


def _gauge(ledger, name, **labels):
    return ledger.server.metric(f"embedgauge_{name}", **labels)


def _at_rest(ledger):
    wait_until(lambda: _gauge(ledger, "workers", state="idle") == 2, "two idle workers")
    return workers_of(ledger.server.process.pid)


def _cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)
