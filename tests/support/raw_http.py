"""Requests written byte by byte, for clients that stall, trickle or leave."""

import json
import socket
from contextlib import contextmanager
from http.client import HTTPResponse

from tests.support.server import PATIENCE


@contextmanager
def begin(server, headers, line="POST /score", body=b""):
    """A connection on which these headers, and as much of a body as is given, have been sent."""
    headers = {"Host": "localhost", "Content-Type": "application/json"} | headers
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        connection.sendall(f"{line} HTTP/1.1\r\n{head}\r\n".encode() + body)
        yield connection


def answer(connection):
    """The status, the JSON and the headers of the reply."""
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.load(response), response.headers


def code_of(connection):
    status, problem, _ = answer(connection)
    return status, problem["code"]


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)
