"""The coordinates whose products the sweep takes, and what it reads from those products.

Vectors that share a large offset are centred first, which keeps their distances from cancelling.
Distances, dot products and cosines all follow from the one centred product, through a `Form`.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from embedgauge.engine.devices import allocate, upload
from embedgauge.engine.order import Floats, Integers, SweepOrder, Vectors
from embedgauge.engine.threads import over_rows
from embedgauge.scores.table import Similarity

_SAMPLE = 63


@dataclass(frozen=True)
class Logits:
    """Similarity over temperature, in bits: exp2 is twice as fast as exp."""

    similarity: Similarity
    temperature: float


@dataclass(frozen=True)
class Closeness:
    """Minus half the squared distance."""


Quantity = Logits | Closeness


@dataclass(frozen=True, eq=False)
class Form:
    """A quantity is gain[a] · gain[b] · (product[a, b] + shift[a] + shift[b])."""

    shift: Floats | None = None
    gain: Floats | None = None


class Cloud:
    """Vectors in sweep order, measured from `centre`, or from the origin without one."""

    def __init__(self, vectors: Vectors, order: Integers, centre: torch.Tensor | None) -> None:
        self._vectors, self._centre = vectors, centre
        self._order = upload(order, vectors.raw.device)
        self._coordinates: dict[torch.dtype, torch.Tensor] = {}
        self.lengths: Floats = vectors.lengths[order]
        self.radii: Floats = self.lengths
        if centre is not None:

            def measure(rows: slice) -> torch.Tensor:
                chunk = self._exact(rows)
                return torch.stack([chunk.norm(dim=1), (chunk * centre).sum(dim=1)])

            measured = over_rows(measure, vectors.raw)
            self.radii, self._along_centre = torch.cat(measured, dim=1).numpy(force=True)

    def coordinates(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in self._coordinates:
            self._coordinates.clear()
            self._coordinates[dtype] = self._gather(dtype)
        return self._coordinates[dtype]

    def form(self, quantity: Quantity) -> Form:
        if isinstance(quantity, Closeness):
            return Form(shift=-(self.radii**2) / 2)
        gain = np.full_like(self.lengths, 1 / math.sqrt(quantity.temperature * math.log(2)))
        if quantity.similarity == "dot":
            # The centre's own square is left out: no softmax sees a constant.
            return Form(None if self._centre is None else self._along_centre, gain)
        gain /= np.where(self.lengths > 0, self.lengths, np.inf)
        if self._centre is None:
            return Form(None, gain)
        return Form(self._along_centre + float(self._centre.square().sum()) / 2, gain)

    def magnitudes(self, quantity: Quantity) -> Floats:
        """For each anchor, a bound on the terms that make up the quantity, and so on its value."""
        form = self.form(quantity)
        gain = np.ones_like(self.radii) if form.gain is None else form.gain
        reach = self.radii * gain
        terms: Floats = reach * reach.max()
        if form.shift is not None:
            shift = np.abs(form.shift) * gain
            terms += shift * gain.max() + gain * shift.max()
        return terms

    def with_itself(self, quantity: Quantity) -> Floats:
        form = self.form(quantity)
        product = self.radii**2 + (0 if form.shift is None else 2 * form.shift)
        return product * (1 if form.gain is None else form.gain**2)

    def _exact(self, rows: slice) -> torch.Tensor:
        chunk = self._vectors.exact(self._order[rows])
        return chunk if self._centre is None else chunk.sub_(self._centre)

    def _gather(self, dtype: torch.dtype) -> torch.Tensor:
        raw = self._vectors.raw
        coordinates = allocate(raw.shape, dtype, raw.device)
        if dtype == raw.dtype and self._centre is None and not self._vectors.normalize:
            return torch.index_select(raw, 0, self._order, out=coordinates)
        over_rows(lambda rows: coordinates[rows].copy_(self._exact(rows)), raw)
        return coordinates


class Space:
    """The `gallery` holds the batch; the `anchors` are the same, unless others do the querying."""

    def __init__(
        self, layout: SweepOrder, vectors: Vectors, queries: Vectors | None = None
    ) -> None:
        self.layout = layout
        self.device = vectors.raw.device
        self.dimensions = vectors.raw.shape[1]
        spaced = np.linspace(0, layout.size - 1, min(_SAMPLE, layout.size)).astype(np.int64)
        sample = vectors.exact(upload(layout.order[spaced], self.device)).numpy(force=True)
        # A median is one of the values, so whole numbers stay whole and ties stay ties.
        median = np.sort(sample, axis=0)[len(sample) // 2]
        self.offset = float(np.linalg.norm(median))
        has_offset = np.median(np.linalg.norm(sample - median, axis=1)) < 0.7 * self.offset
        centre = upload(median, self.device) if has_offset else None
        self.gallery = Cloud(vectors, layout.order, centre)
        # Each vector's distance from the median, or its length where that is of the same size.
        self.spread = self.gallery.radii
        # Centring would drown the direction of a vector far shorter than the centre.
        if has_offset and ((vectors.lengths > 0) & (vectors.lengths < self.offset / 4)).any():
            centre = None
            self.gallery = Cloud(vectors, layout.order, centre)
        self.anchors = Cloud(queries, layout.order, centre) if queries else self.gallery
        self._sample = sample if centre is None else sample - median

    @cached_property
    def suits_float32(self) -> bool:
        """Whether float32 products stay in range, and their roundings can be expected to cancel."""
        sizes = np.concatenate([self.gallery.radii, self.gallery.lengths, self.anchors.radii])
        in_range = sizes.max() < 1e12 and sizes.min(where=sizes > 0, initial=1) > 1e-12
        return bool(in_range) and not _is_quantised(self._sample) and _sums_well(self._sample)


def product_error(dtype: torch.dtype, dimensions: int) -> float:
    """The error of a dot product relative to the lengths: D roundings add up as a random walk."""
    return (math.sqrt(dimensions) / 2 + 4) * torch.finfo(dtype).eps / 2


def _sums_well(sample: Floats) -> bool:
    """Whether that holds here. After one dominant dimension, the others all round down."""
    squares = sample**2
    exact, stepwise = squares.sum(axis=1), squares.astype(np.float32).cumsum(axis=1)[:, -1]
    within = np.abs(stepwise - exact) <= exact * product_error(torch.float32, sample.shape[1])
    return bool(within.mean() > 0.8)


def _is_quantised(sample: Floats) -> bool:
    """Whether vectors reuse a few magnitudes, so that roundings repeat and distances tie."""
    columns = sample[:, :: max(1, sample.shape[1] // 128)]
    # 11 bits of each magnitude.
    sizes = np.sort(np.abs(columns).view(np.int64) >> 41, axis=1)
    distinct = np.count_nonzero(np.diff(sizes, axis=1, prepend=0), axis=1)
    return bool((distinct < 0.6 * np.count_nonzero(sizes, axis=1)).any())
