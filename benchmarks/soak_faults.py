"""The soak's faults, against one server with two workers, and against two replicas."""

import random
import select
import socket
import socketserver
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import psutil

import embedgauge
from benchmarks.batches import unit_vectors
from benchmarks.soak_client import scoring
from embedgauge.errors import EmbedgaugeError
from tests.support.faults import is_alive, workers_of
from tests.support.server import serve, wait_until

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


class Fleet:
    """Two replicas on PostgreSQL, each with a spool of its own."""

    def __init__(self, folder, postgres):
        self.servers, self._stacks = [None, None], [ExitStack(), ExitStack()]
        self._folder, self._postgres, self._url = folder, postgres, postgres.new_database()

    def __enter__(self):
        with ThreadPoolExecutor() as together:
            list(together.map(self._start, (0, 1)))
        return self

    def __exit__(self, *_):
        for stack in self._stacks:
            stack.close()

    def kills(self, rounds):
        """Each returns once what it killed is back."""
        kills = (self._kill_worker, self._kill_replica, self._kill_postgres)
        return [partial(kill, turn % 2) for turn in range(rounds) for kill in kills]

    def runs(self, encoder):
        query = {"encoder": encoder, "limit": 1000}
        while query.get("cursor", "") is not None:
            page = self.servers[1].http.get("/runs", params=query).raise_for_status().json()
            yield from page["runs"]
            query["cursor"] = page["next"]

    def run(self, run_id):
        return self.servers[0].http.get(f"/runs/{run_id}").json()

    def gap(self, expected, metric, **labels):
        """How far the worse replica's metric is from that."""
        found = (server.metric(f"embedgauge_{metric}", **labels) or 0 for server in self.servers)
        return round(max(abs(each - expected) for each in found))

    def rolling_restart(self, table):
        """As Kubernetes does it: a new replica, with an empty spool, before an old one stops."""
        over, (vectors, labels) = threading.Event(), unit_vectors(48, 4, 8)

        def keep_scoring(url):
            outcomes = Counter()
            with embedgauge.Client(url) as client:
                while not over.wait(0.05):
                    try:
                        saved = client.score(vectors, labels, encoder="rolling").run_id
                    except EmbedgaugeError:
                        saved = None
                    outcomes["saved" if saved else "failed"] += 1
            return outcomes

        with _balancer(self.servers) as url, ThreadPoolExecutor(4) as threads:
            clients = [threads.submit(keep_scoring, url) for _ in range(4)]
            try:
                for index in (0, 1):
                    with self._stacks[index].pop_all():
                        self._start(index, spool="new")
                    time.sleep(2)
            finally:
                over.set()
            seen = sum((client.result() for client in clients), Counter())
        miscounted = self.gap(seen["saved"], "batches_total", encoder="rolling")
        table.add("batches from the client through a rolling restart", seen["saved"], at_least=20)
        table.add("  failed, or not saved", seen["failed"], at_most=0)
        table.add("  lost, or counted twice", miscounted, at_most=0)

    def _start(self, index, spool="spool"):
        flags = ["--state", self._url, "--spool", self._folder / f"{spool}-{index}"]
        server = serve(self._folder, *flags, "--log-level=warning")
        self.servers[index] = self._stacks[index].enter_context(server)

    def _kill_worker(self, index):
        server = self.servers[index]
        (worker,) = wait_until(lambda: workers_of(server.process.pid))
        worker.kill()
        wait_until(lambda: workers_of(server.process.pid) - {worker} and server.answers("/readyz"))

    def _kill_replica(self, index):
        self.servers[index].process.kill()
        self._stacks[index].close()
        self._start(index)

    def _kill_postgres(self, _):
        self._postgres.kill()
        time.sleep(2)
        self._postgres.start()


@contextmanager
def _balancer(servers):
    """Gives each new connection to one of `servers`, as a Kubernetes Service does."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            address = "127.0.0.1", random.choice(servers).port
            with suppress(OSError), socket.create_connection(address) as replica:
                other = {replica: self.request, self.request: replica}
                while data := (end := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                    other[end].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def _exactly(figure):
    return {"at_least": figure, "at_most": figure}


def _gauge(ledger, name, **labels):
    return ledger.server.metric(f"embedgauge_{name}", **labels)


def _at_rest(ledger):
    wait_until(lambda: _gauge(ledger, "workers", state="idle") == 2, "two idle workers")
    return workers_of(ledger.server.process.pid)


def _cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)
