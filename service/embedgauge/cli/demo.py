"""`embedgauge demo`: a healthy encoder, then a broken one being caught, on generated data."""

import argparse
import tempfile

import numpy as np

from embedgauge.batch import Batch, make_batch
from embedgauge.cli import flags
from embedgauge.cli.status import FINE
from embedgauge.wire.options import BaselineOptions, Options

_ENCODER = "embedgauge-demo"
_DIMENSIONS = 64
# fmt: off
_INTENTS = ("balance", "card_lost", "card_payment", "cash", "close_account", "exchange_rate",
            "fees", "new_card", "pin_blocked", "refund", "top_up", "transfer")
# fmt: on


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        f"With --url, the service keeps a baseline and metrics for the encoder {_ENCODER}, "
        "and its alerts fire. Otherwise nothing is kept."
    )
    flags.add_place_flags(parser, state=False)


def run(arguments: argparse.Namespace) -> int:
    from embedgauge.cli.backend import open_backend
    from embedgauge.cli.show import show_result
    from embedgauge.cli.terminal import heading, say
    from embedgauge.report.wording import number, shape

    with tempfile.TemporaryDirectory(prefix="embedgauge-") as state:
        arguments.state = None if arguments.url else state
        with open_backend(arguments, admin=True) as backend:
            options = BaselineOptions(encoder=_ENCODER, version="v1")
            info = backend.set_baseline(_encode(1500, seed=0), options, lambda _: None)
            heading("1. The baseline: generated vectors of a healthy encoder", shape(info.batch))
            healthy = backend.score(_encode(512, seed=1), _options("v1"), lambda _: None).result
            show_result("2. New rows from the same encoder", healthy, named=True)
            rows = _encode(512, seed=2, broken=True)
            broken = backend.score(rows, _options("v2"), lambda _: None).result
            show_result("3. New rows from a release with a pooling bug", broken, named=True)
    before, after = (number(r.scores["batch_hard_triplet_loss"].value) for r in (healthy, broken))
    say(
        f"The bug took the triplet loss from {before} to {after}, which looks like progress. "
        "That is why the verdict tests ranking against a baseline, and not the losses."
    )
    heading(
        "Now with your own files",
        "embedgauge baseline set healthy.npz --encoder search",
        "embedgauge score today.npz --encoder search",
        "embedgauge compare current.npz candidate.npz",
    )
    return FINE


def _options(version: str) -> Options:
    return Options.parse({"encoder": _ENCODER, "version": version})


def _encode(rows: int, seed: int, *, broken: bool = False) -> Batch:
    """Unit vectors around one direction for each intent."""
    world, noise = np.random.RandomState(0), np.random.RandomState(seed + 1)
    centres = world.normal(size=(len(_INTENTS), _DIMENSIONS))
    classes = noise.randint(len(_INTENTS), size=rows)
    vectors = centres[classes] + noise.normal(scale=1.5, size=(rows, _DIMENSIONS))
    if broken:
        # As pooling the wrong token does: more noise, and a large part that every row shares.
        vectors += noise.normal(scale=1.2, size=vectors.shape)
        vectors += world.normal(scale=4, size=_DIMENSIONS)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return make_batch(vectors, [_INTENTS[code] for code in classes])
