"""Where an unchanged encoder's error rate should fall, given the rate seen in its baseline.

Errors come in lumps: one odd row spoils many triplets. So each sample's rate is taken as a Poisson
count of lumps, of the size that gives it its variance, and the two counts are compared. That keeps
the long tail of a small batch, and lets the variance grow with the rate, as a normal test does not.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

_BISECTIONS = 40


@dataclass(frozen=True)
class ErrorRate:
    expected: float
    # Variance over mean, of the batch's rate and of the baseline's.
    batch_lump: float
    baseline_lump: float

    def z(self, observed: float) -> float:
        """On a standard normal scale; negative where there are more errors than expected."""
        batch, batch_variance = _cube_root(observed, self.batch_lump)
        baseline, baseline_variance = _cube_root(self.expected, self.baseline_lump)
        return (baseline - batch) / math.sqrt(batch_variance + baseline_variance)

    def band(self, tail: float) -> tuple[float, float]:
        """The lowest and highest rates to expect, each passed with the probability `tail`."""
        reach = critical_z(tail)
        return self._rate_at(reach), self._rate_at(-reach)

    def _rate_at(self, z: float) -> float:
        low, high = 0.0, 1.0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if self.z(middle) > z else (low, middle)
        return round(low, 9)


def critical_z(tail: float) -> float:
    return -NormalDist().inv_cdf(tail)


def _cube_root(rate: float, lump: float) -> tuple[float, float]:
    """The mean and variance of the true rate's cube root, which is close to normal.

    After k lumps the true rate is a gamma variable of shape k + 1/2 (Jeffreys), and the moments
    of its cube root are Wilson and Hilferty's.
    """
    shape = rate / lump + 0.5
    root = math.cbrt(shape * lump)
    return root * (1 - 1 / (9 * shape)), root**2 / (9 * shape)
