"""Mutates sound bodies and decodes them under a cap on memory and time.

    python -m tests.support.fuzz_bodies SEED ROUNDS

A body must give a batch or a refusal. JSON that gives a batch must mean to Python's own parser
what it meant to ours.
"""

import base64
import gzip
import json
import random
import resource
import signal
import sys
import warnings
import zipfile
from collections import Counter
from io import BytesIO

import numpy as np
import psutil

from embedgauge.batch import make_batch
from embedgauge.batch.limits import MIB, Limits
from embedgauge.errors import EmbedgaugeError
from embedgauge.wire.body import open_body, read_options
from embedgauge.wire.fields import COMPARE_FIELDS, JSON_TYPE
from embedgauge.wire.npz import NPZ_TYPE
from embedgauge.wire.options import CompareOptions
from tests.support.bodies import as_json, as_npz, zipped

LIMITS = Limits(max_body_bytes=8 * MIB, max_json_bytes=8 * MIB)
SPARE_MEMORY = 256 * MIB
CPU_SECONDS = 5

VECTORS = np.arange(12, dtype="f4").reshape(3, 2, 2)
BATCHES = [
    {"embeddings": VECTORS[:, 0], "labels": [1, 2, 1], "k": 2, "scores": ["mean_norm"]},
    {"features": VECTORS, "ids": ["a", "é", '"['], "candidate": VECTORS[:, 1], "encoder": "e"},
]
TEXTS = [as_json(**batch) for batch in BATCHES] + [b'{"embeddings":["AACAPw==",[2]],"margin":1}']
ARCHIVES = [as_npz(save, **batch) for batch in BATCHES for save in (np.savez, np.savez_compressed)]
PIECES = [
    *b'[ ] { } , : " \\ - . e 0 [] {} [1] [[1,2]] "" null true NaN -Infinity 1e999 1e-999'.split(),
    *b"\\u0000 \\ud800 \xff \xff\xff\xff\xff \0\0\0\0 ( ) () ' True O U S V M8 c8 f16 > L".split(),
    *(str(number).encode() for number in (2**31, 2**53 + 1, 2**63, 2**64, -1, 10**400)),
]


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        start, piece = rng.randrange(len(data) + 1), rng.choice(PIECES)
        other = rng.randrange(len(data) + 1)
        length, new = rng.choice(
            [
                (1, bytes([rng.randrange(256)])),
                (0, piece),
                (rng.randrange(5), piece),
                (len(piece), piece),
                (0, piece * rng.choice((2, 40, 3000))),
                (rng.randrange(16), b""),
                (0, data[other : other + rng.randrange(24)]),
            ]
        )
        data[start : start + length] = new
    return bytes(data)


def mutate_value(value, rng):
    """Still JSON, so that the mutation reaches past the parser."""
    if isinstance(value, list | dict) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate_value(value[key], rng)
        return value
    odd = [None, True, "", "AACAPw==", [], {}, 2**64, 1e300, 0.5, float("nan"), "\ud800"]
    return rng.choice([*odd, [value], [value, value], [[], value], {"a": value}])


def mutate_member(archive, rng):
    """Zipped afresh, so that the mutation reaches past the checksum."""
    with zipfile.ZipFile(BytesIO(archive)) as source:
        members = {name.removesuffix(".npy"): source.read(name) for name in source.namelist()}
    name, other = rng.choice(list(members)), rng.choice(list(members))
    member = members[other if rng.random() < 0.2 else name]
    end = member.index(b"}") + 1
    header = mutate(member[10:end], rng)[:60_000] if rng.random() < 0.7 else member[10:end]
    data = member[128:] if header != member[10:end] else rng.randbytes(len(member) - 128)
    members[name] = member[:8] + len(header).to_bytes(2, "little") + header + data
    return zipped(members)


def make_body(rng):
    text, archive = rng.choice(TEXTS), rng.choice(ARCHIVES)
    return rng.choice(
        [
            lambda: (JSON_TYPE, mutate(text, rng), False),
            lambda: (JSON_TYPE, json.dumps(mutate_value(json.loads(text), rng)).encode(), False),
            lambda: (JSON_TYPE, mutate(gzip.compress(text, mtime=0), rng), True),
            lambda: (NPZ_TYPE, mutate(archive, rng), False),
            lambda: (NPZ_TYPE, mutate_member(archive, rng), False),
        ]
    )()


def plainly(value):
    if isinstance(value, str):
        return np.frombuffer(base64.b64decode(value), "<f4")
    return np.array([plainly(part) for part in value]) if isinstance(value, list) else float(value)


def decode(media_type, data, gzipped):
    body = open_body(media_type, data, LIMITS, gzipped=gzipped)
    read_options(CompareOptions(), body, COMPARE_FIELDS)
    for name in {"embeddings", "features", "candidate"} & body.keys():
        batch = make_batch(body[name], body.get("labels"), body.get("ids"), field=name)
        json.dumps([batch.ids, batch.labels and batch.labels.classes], ensure_ascii=False).encode()
        if media_type == JSON_TYPE and not gzipped:
            expected = plainly(json.loads(data)[name]).astype("f4")
            np.testing.assert_array_equal(batch.vectors.reshape(expected.shape), expected)


def main(seed, rounds):
    cap = psutil.Process().memory_info().vms + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    warnings.simplefilter("error")
    rng, outcomes = random.Random(seed), Counter()
    for _ in range(rounds):
        body = make_body(rng)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # Its signal ends the process.
        try:
            decode(*body)
            outcomes["accepted"] += 1
        except EmbedgaugeError as error:
            if error.status >= 500 or len(error.detail.encode()) > 400:
                raise
            outcomes[error.code] += 1
        except Exception as error:
            error.add_note(f"the body: {body!r:.3000}")
            raise
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
