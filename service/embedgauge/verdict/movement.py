"""Whether vectors have left a baseline's space, or have collapsed.

All of it is in float64, whose range holds the square of any float32.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.engine.devices import row_chunks, upload
from embedgauge.engine.order import Floats
from embedgauge.verdict.baseline import Extent
from embedgauge.verdict.error_rate import critical_z
from embedgauge.verdict.strata import Strata, shuffled

Points = NDArray[np.float32]

# The least that counts as a move: of class centres, squared and as a share of the total variance or
# of the variance between them; and of the vectors' length, as a factor.
_SMALLEST_SHIFT = 0.1
_SMALLEST_SHIFT_BETWEEN = 0.3
_SMALLEST_RESCALE = 1.1
# Collapse is a gap between rows of less than this share of the baseline's.
_COLLAPSED_GAP = 0.1
# Where more of its own pairs are that close, a healthy batch could look collapsed by chance.
_MOST_REPEATS = 0.15
_LANDMARKS = 2048
_BASELINE_PROBES = 1024
_BATCH_PROBES = 64
_GAP_PAIRS = 256
# The most of an unchanged encoder's rows that may be strays, in any class mix.
_USUAL_STRAYS = 0.2


def measure_extent(baseline: Strata, device: torch.device) -> Extent:
    points = baseline.points
    kin = np.flatnonzero(np.diff(baseline.classes) == 0)
    gaps = _random_gaps(points)
    gap = float(np.median(gaps))
    class_gap = float(np.median(_distances(points[kin], points[kin + 1]))) if len(kin) else gap
    repeats_itself = np.mean(gaps <= _COLLAPSED_GAP * class_gap) > _MOST_REPEATS
    probes = points[shuffled(len(points))[:_BASELINE_PROBES]]
    nearest = _nearest_landmark(probes, points, device, skip_copies=True)
    shortest, length, longest = np.quantile(_lengths(points), [0.01, 0.5, 0.99]).tolist()
    return Extent(
        class_gap=0.0 if repeats_itself else class_gap,
        gap=gap,
        reach=float(np.quantile(np.nan_to_num(nearest, posinf=0), 0.99)),
        shortest=shortest,
        length=length,
        longest=longest,
    )


def has_collapsed(points: Points, extent: Extent) -> bool:
    """The gaps must shrink against the vectors' length too: scaling down is only a move."""
    scale = min(1.0, float(np.median(_lengths(points))) / extent.length) if extent.length else 1.0
    gap = float(np.median(_random_gaps(points)))
    return gap <= _COLLAPSED_GAP * extent.class_gap * scale and extent.class_gap > 0


def has_strayed(
    points: Points,
    baseline: Strata,
    extent: Extent,
    tail: float,
    device: torch.device,
    *,
    new_classes: bool,
) -> bool:
    """Whether most rows lie where the baseline has none, which needs no labels.

    Rows of classes that the baseline lacks are allowed to be as far away as another class is.
    """
    probes = points[shuffled(len(points))[:_BATCH_PROBES]]
    reach = max(extent.reach, extent.gap * (1 if new_classes else 0.5))
    lengths = _lengths(probes)
    strays = (
        (_nearest_landmark(probes, baseline.points, device) > reach)
        | (lengths > extent.longest * _SMALLEST_RESCALE)
        | (lengths < extent.shortest / _SMALLEST_RESCALE)
    )
    count, size = int(strays.sum()), len(strays)
    chance = sum(
        math.comb(size, more) * _USUAL_STRAYS**more * (1 - _USUAL_STRAYS) ** (size - more)
        for more in range(count, size + 1)
    )
    return count > 0.75 * size and chance < tail


def has_shifted(batch: Strata, baseline: Strata, tail: float, device: torch.device) -> bool:
    """Whether the same classes lie elsewhere. Every class of `baseline` has two rows or more."""
    reach = critical_z(tail / 2)
    return _is_rescaled(batch, baseline, reach) or _centres_differ(batch, baseline, reach, device)


def _is_rescaled(batch: Strata, baseline: Strata, reach: float) -> bool:
    now, before = _lengths(batch.points), _lengths(baseline.points)
    weights = (batch.counts / baseline.counts)[baseline.classes] / batch.rows
    usual, found = weights @ before, now.mean()
    variance = max(weights @ (before - usual) ** 2, now.var())
    error = math.sqrt(variance * (1 / batch.rows + weights @ weights))
    far = max(found, usual) > _SMALLEST_RESCALE * min(found, usual)
    return bool(far and abs(found - usual) > reach * error)


def _centres_differ(batch: Strata, baseline: Strata, reach: float, device: torch.device) -> bool:
    n, m, weights = batch.counts, baseline.counts, batch.counts / batch.rows
    origin = baseline.points[0]
    now, now_scatter = _centres(batch, origin, device)
    before, scatter = _centres(baseline, origin, device)
    middle = weights @ before
    now, before, within = now - middle, before - middle, scatter / (m - 1)
    between = weights @ (before**2).sum(axis=1)
    # Vectors on the wrong rows pull each centre towards the middle, which is no move.
    kept = np.clip(weights @ (now * before).sum(axis=1) / between, 0, 1) if between else 1.0
    shift = weights @ ((now - kept * before) ** 2).sum(axis=1)

    # What sampling alone adds to that, from each class; the batch may scatter more.
    growth = now_scatter.sum() / expected if (expected := (n - 1) @ within) else 1.0
    noises = weights * within * (max(growth, 1) / n + 1 / m)
    noise = noises.sum()
    total = between + weights @ within
    if shift - noise <= min(_SMALLEST_SHIFT * total, _SMALLEST_SHIFT_BETWEEN * between):
        return False
    if not noise:
        return True
    # Paulson's form of the F test, as if each class varied along one direction: the widest case.
    squares = (noises / noise) ** 2
    above, below, root = (
        2 / 9 * squares.sum(),
        2 / 9 * squares @ (1 / (m - 1)),
        np.cbrt(shift / noise),
    )
    return bool((1 - below) * root - (1 - above) > reach * math.sqrt(above + below * root**2))


def _centres(strata: Strata, origin: Points, device: torch.device) -> tuple[Floats, Floats]:
    """Each class's mean, from `origin`, and its rows' summed squared distances from that mean."""
    points, classes = upload(strata.points, device), upload(strata.classes, device)
    start = upload(origin, device).double()
    sums = start.new_zeros(len(strata.counts), len(start))
    squares = start.new_empty(strata.rows)
    for rows in row_chunks(points):
        chunk = points[rows].double().sub_(start)
        sums.index_add_(0, classes[rows], chunk)
        squares[rows] = chunk.norm(dim=1).square_()
    means = sums.numpy(force=True) / strata.counts[:, None]
    scatter = strata.class_sums(squares.numpy(force=True)) - strata.counts * (means**2).sum(axis=1)
    return means, np.maximum(scatter, 0)


def _nearest_landmark(
    probes: Points, points: Points, device: torch.device, *, skip_copies: bool = False
) -> Floats:
    """Landmarks are rows evenly spaced through the baseline, and so through its classes."""
    landmarks = upload(points[:: -(-len(points) // _LANDMARKS)], device)
    origin = landmarks[0].double()
    asked = upload(probes, device).double() - origin
    parts = [
        torch.cdist(asked, landmarks[rows].double() - origin) for rows in row_chunks(landmarks)
    ]
    distances = torch.cat(parts, dim=1)
    if skip_copies:
        distances.masked_fill_(distances <= 1e-6 * asked.norm(dim=1, keepdim=True), torch.inf)
    return distances.amin(dim=1).numpy(force=True)


def _random_gaps(points: Points) -> Floats:
    rows = shuffled(len(points))[: _GAP_PAIRS + 1]
    return _distances(points[rows[:-1]], points[rows[1:]])


def _distances(these: Points, those: Points) -> Floats:
    return _lengths(np.subtract(these, those, dtype=np.float64))


def _lengths(points: Points | Floats) -> Floats:
    lengths: Floats = np.sqrt(np.einsum("rd,rd->r", points, points, dtype=np.float64))
    return lengths
