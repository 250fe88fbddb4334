"""The soak's clients: what they send, what the right answer is, and a ledger of what they saw."""

import http.client
import json
import math
import socket
import threading
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace

import embedgauge
from benchmarks.batches import unit_vectors
from tests.support.bodies import JSON, NPZ, as_json, as_npz

# A request with no answer by then has hung.
PATIENCE = 120


@dataclass(frozen=True)
class Call:
    """`fate` is "ok" or the code of the error that this call deserves."""

    body: bytes
    headers: dict
    fate: str = "ok"
    scores: dict = field(default_factory=dict)
    method: str = "POST"
    route: str = "/score"
    query: str = ""

    def asking(self, query):
        return replace(self, query=query)


def scoring(rows, dimensions, encode=as_npz, *, checked=True):
    """A call that carries, if `checked`, the values that this process gets for its batch."""
    vectors, labels = unit_vectors(rows, 8, dimensions)
    scores = embedgauge.score(vectors, labels, device="cpu").scores if checked else {}
    return Call(
        encode(embeddings=vectors, labels=labels),
        JSON if encode is as_json else NPZ,
        scores={name: score.value for name, score in scores.items()},
    )


class Ledger:
    def __init__(self, server):
        self.server = server
        self.statuses, self.refusals, self.outcomes = Counter(), Counter(), Counter()
        self._lock = threading.Lock()

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=PATIENCE)

    def send(self, call, connection=None):
        """The outcome: "ok", an error's code, "wrong" or "unanswered"."""
        if connection is None:
            with closing(self.connect()) as connection:
                return self.send(call, connection)
        try:
            connection.request(call.method, f"{call.route}?{call.query}", call.body, call.headers)
            return self.note(call, connection.getresponse())
        except (OSError, http.client.HTTPException):
            connection.close()
            return self._enter("unanswered")

    def begin(self, call, sent_bytes=None):
        """Sends the call, or only the start of its body, and leaves the socket to the caller."""
        line = socket.create_connection(("127.0.0.1", self.server.port), PATIENCE)
        head = (
            f"{call.method} {call.route}?{call.query} HTTP/1.1\r\nHost: soak\r\n"
            f"Content-Type: {call.headers['Content-Type']}\r\n"
            f"Content-Length: {len(call.body)}\r\n\r\n"
        )
        line.sendall(head.encode() + call.body[:sent_bytes])
        return line

    def finish(self, call, line):
        with closing(line), http.client.HTTPResponse(line) as response:
            try:
                response.begin()
                return self.note(call, response)
            except (OSError, http.client.HTTPException):
                return self._enter("unanswered")

    def leave(self, call, line):
        line.close()
        with self._lock:
            self.statuses[call.route, 499] += 1

    def note(self, call, response):
        reply = json.loads(response.read())
        with self._lock:
            self.statuses[call.route, response.status] += 1
            if "code" in reply:
                self.refusals[reply["code"]] += 1
        return self._enter(_judge(call, response, reply))

    def miscounted(self):
        """How far the service's counters are from what the clients saw, in all."""

        def metric(name, **labels):
            return self.server.metric(f"embedgauge_{name}_total", **labels) or 0

        routes = {route for route, _ in self.statuses}
        gaps = [
            sum(metric("http_requests", route=route) for route in routes) - self.statuses.total(),
            metric("batches") - self.statuses["/score", 200],
            metric("refused_batches") - self.refusals.total(),
        ]
        for (route, status), seen in self.statuses.items():
            gaps.append(metric("http_requests", route=route, status=str(status)) - seen)
        gaps += [metric("refused_batches", code=code) - n for code, n in self.refusals.items()]
        return sum(map(abs, gaps))

    def _enter(self, outcome):
        with self._lock:
            self.outcomes[outcome] += 1
        return outcome


def _judge(call, response, reply):
    if response.status == 200:
        right = call.fate == "ok" and all(
            math.isclose(reply["scores"][name]["value"], value, rel_tol=1e-6, abs_tol=1e-9)
            for name, value in call.scores.items()
        )
        return "ok" if right else "wrong"
    well_formed = (
        response.getheader("Content-Type") == "application/problem+json"
        and reply["status"] == response.status
        and (response.status != 429 or response.getheader("Retry-After"))
    )
    # The service may be at fault with any request, but must not blame a sound one.
    deserved = reply["code"] == call.fate or response.status in (408, 429) or response.status >= 500
    return reply["code"] if well_formed and deserved else "wrong"
