"""An embedding endpoint on loopback that speaks OpenAI's API and text-embeddings-inference's."""

import base64
import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

PATHS = {"openai": "/v1/embeddings", "tei": "/embed"}


@dataclass
class Canned:
    """A reply to give in place of the real one. A status of None hangs up."""

    status: int | None
    body: object = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    body: dict
    headers: Message

    @property
    def authorization(self):
        return self.headers["Authorization"]

    @property
    def texts(self):
        return self.body.get("input") or self.body["inputs"]


class FakeEndpoint(ThreadingHTTPServer):
    def __init__(self, encode):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.encode = encode
        self.max_batch = 32
        self.script = []
        self.requests = []
        self._passes = None

    def hold(self):
        """From now on each request waits for a `let_through`."""
        self._passes = threading.Semaphore(0)

    def let_through(self, requests=1):
        if self._passes:
            self._passes.release(requests)

    def url(self, api):
        return f"http://127.0.0.1:{self.server_port}{PATHS[api]}"

    def answer(self, path, request):
        self.requests.append(request)
        if self._passes:
            self._passes.acquire()
        if self.script:
            return self.script.pop(0)
        if len(request.texts) > self.max_batch:
            message = f"batch size {len(request.texts)} is too large"
            return Canned(413, {"error": message, "error_type": "Validation"})
        vectors = np.asarray(self.encode(request.texts), "<f4")
        if path == PATHS["tei"]:
            return Canned(200, vectors.tolist())
        packed = request.body.get("encoding_format") == "base64"
        data = [
            {
                "index": index,
                "embedding": base64.b64encode(row).decode() if packed else row.tolist(),
            }
            for index, row in enumerate(vectors)
        ]
        # Only `index` says which input an item answers.
        return Canned(200, {"object": "list", "data": data[::-1]})


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.answer(self.path, Request(body, self.headers))
        if reply.status is None:
            return
        content = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        with suppress(ConnectionError):
            self.send_response(reply.status)
            for name, value in {"Content-Length": len(content), **reply.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def fake_endpoint(encode):
    """`encode` turns a list of texts into their vectors."""
    with FakeEndpoint(encode) as endpoint:
        threading.Thread(target=endpoint.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield endpoint
        finally:
            endpoint.let_through(len(endpoint.requests) + 1)
            endpoint.shutdown()
