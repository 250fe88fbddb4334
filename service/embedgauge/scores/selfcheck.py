"""A known batch, which a device must score correctly before it is trusted with others."""

import numpy as np

from embedgauge.batch import make_batch
from embedgauge.engine.compute import Compute
from embedgauge.engine.precision import SMALL_BATCH
from embedgauge.errors import DeviceError
from embedgauge.scores.measure import measure
from embedgauge.scores.measurement import Request
from embedgauge.scores.table import SCORES


def self_check(device: str) -> None:
    """Also warms the device up. Compares anchor by anchor, as a mean would hide TF32's noise."""
    size = SMALL_BATCH + 64
    vectors = np.random.default_rng(0).standard_normal((size, 64), np.float32) / 8
    labels = np.arange(size) % 9
    scores = measure(make_batch(vectors, labels), Request(tuple(SCORES)), Compute(device)).scores

    exact = vectors.astype(np.float64)
    products = exact @ exact.T
    squared = products.diagonal() + products.diagonal()[:, None] - 2 * products
    same = labels[:, None] == labels
    excess = squared.max(axis=1, where=same, initial=0) - squared.min(
        axis=1, where=~same, initial=9
    )
    found = scores["batch_hard_triplet_loss"].terms
    if found is None or not np.allclose(found[:, 0], np.logaddexp(0, excess), rtol=0, atol=2e-5):
        raise DeviceError(
            f"{device} scores a known batch wrongly; check its driver, and that nothing forces TF32"
        )
