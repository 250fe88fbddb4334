"""The fold that needs all of an anchor's distances at once: ranks, and means by class."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.engine.devices import allocate, row_chunks, upload
from embedgauge.engine.order import Integers, Kin
from embedgauge.engine.reductions import Among, Fold, Patch, Running, Stage
from embedgauge.engine.row_sums import root_sums
from embedgauge.engine.sorting import count_at_most, sort_rows
from embedgauge.engine.space import Closeness

# A chunk costs some forty small torch calls, which outweigh the cache misses of a large one.
_PAIRS_AT_ONCE = 1 << 20


@dataclass(frozen=True, eq=False)
class Ranks:
    """Where some anchors' positives (a query's relevant documents) stand. All float64."""

    # (anchors, any): from 1, ascending. Infinite for a positive that was not found, and as padding.
    ranks: torch.Tensor
    # (anchors,): how many positives each has, found or not, and how many vectors it ranks.
    positives: torch.Tensor
    candidates: torch.Tensor
    # Shaped like `ranks`, with 0 as padding. None where every positive has grade 1.
    grades: torch.Tensor | None = None

    @property
    def first(self) -> torch.Tensor:
        return self.ranks[:, 0]

    @property
    def places(self) -> torch.Tensor:
        """1, 2, 3…: the ranks that the positives would have with no negative ahead."""
        count = self.ranks.shape[1]
        return torch.arange(1, count + 1, dtype=torch.float64, device=self.ranks.device)


class Column(IntEnum):
    """The result's columns. Positives are peers here: an anchor's own row is left out."""

    FIRST_RANK = 0
    NEGATIVES_AHEAD = 1  # summed over the positives
    HITS_WITHIN_R = 2
    PRECISION_SUM = 3
    OWN_CLASS_DISTANCE_SUM = 4
    NEAREST_CLASS_DISTANCE = 5


@dataclass(frozen=True)
class WholeRows(Fold):
    ranks: bool
    class_means: bool
    whole_rows: ClassVar[bool] = True

    @classmethod
    def of(cls, *, ranks: bool, class_means: bool) -> "WholeRows":
        return cls(Closeness(), Among(Kin.SELF, Kin.STRANGER), ranks, class_means)

    def start(self, stage: Stage) -> Running:
        panel = _Panel(self, stage)
        return Running(panel.add, lambda: panel.result)

    def merge(self, shares: list[NDArray[Any]]) -> NDArray[Any]:
        # Each anchor belongs to one share, and is 0 in the others.
        return np.asarray(np.sum(shares, axis=0))


class _Panel:
    def __init__(self, fold: WholeRows, stage: Stage) -> None:
        layout, device = stage.space.layout, stage.space.device
        self._fold, self._stage, self._layout = fold, stage, layout
        self.result = stage.full(0, len(Column))
        self._buffer = stage.full(0, 0, dtype=stage.dtype)
        self._anchors = upload(stage.anchors, device)
        self._classes = upload(layout.classes.astype(np.int32), device)
        self._class_sizes = upload(layout.class_sizes, device)
        self._class_ends = upload(layout.class_ends, device)
        self._partitions = torch.arange(layout.partitions, device=device)
        has_twins = (layout.twin != np.arange(layout.size)).any()
        self._twin = upload(layout.twin, device) if has_twins else None

    def add(self, patch: Patch) -> None:
        height, size = patch.tile.shape[0], self._layout.size
        if self._buffer.numel() < height * size:
            self._buffer = allocate((height, size), self._stage.dtype, patch.values.device)
        squares = self._buffer[:height]
        torch.mul(patch.values, -2, out=squares[:, patch.tile.columns])
        if patch.tile.columns.stop == size:
            anchors = range(patch.tile.rows.start, patch.tile.rows.stop)
            for chunk in row_chunks(squares, at_least=8, on_cpu=_PAIRS_AT_ONCE):
                self._reduce(slice(anchors[chunk].start, anchors[chunk].stop), squares[chunk])

    def _reduce(self, rows: slice, squares: torch.Tensor) -> None:
        anchors = self._anchors[rows, None]
        # Clamping the bits, unlike the value, also turns -0.0 into 0.0.
        _bits(squares).clamp_(min=0)
        if self._twin is not None:
            # A product's rounding depends on its place in the tile, but duplicates must tie.
            if self._stage.space.anchors is self._stage.space.gallery:
                squares.scatter_(1, self._twin[anchors], 0)
            squares = squares.gather(1, self._twin.expand_as(squares))
        own_row = anchors - anchors % self._layout.partitions + self._partitions
        squares.scatter_(1, own_row, 0)
        if self._fold.class_means:
            self._measure_classes(rows, squares)
        if self._fold.ranks:
            self._rank(rows, squares, own_row)

    def _measure_classes(self, rows: slice, squares: torch.Tensor) -> None:
        own_class = self._classes[self._anchors[rows], None].long()
        sums = root_sums(squares, self._class_ends)
        self.result[rows, Column.OWN_CLASS_DISTANCE_SUM] = sums.gather(1, own_class)[:, 0]
        means = sums.div_(self._class_sizes).scatter_(1, own_class, torch.inf)
        self.result[rows, Column.NEAREST_CLASS_DISTANCE] = means.amin(dim=1)

    def _rank(self, rows: slice, squares: torch.Tensor, own_row: torch.Tensor) -> None:
        layout, anchors = self._layout, self._stage.anchors[rows]
        most_peers = int(layout.class_size[anchors].max()) - layout.partitions
        if not most_peers:
            return
        own_class = self._classes[self._anchors[rows], None]
        negatives, positives = self._part(anchors, own_class, squares, own_row)
        # A negative that ties with a positive counts as ahead of it.
        ahead = count_at_most(negatives, positives[:, :most_peers])

        hit = torch.arange(1, most_peers + 1, dtype=torch.float64, device=ahead.device)
        peers = self._class_sizes[own_class.long()] - layout.partitions
        rank = ahead + hit
        early = rank <= peers
        self.result[rows, Column.FIRST_RANK] = rank[:, 0]
        self.result[rows, Column.NEGATIVES_AHEAD] = ahead.mul_(hit <= peers).sum(dim=1)
        self.result[rows, Column.HITS_WITHIN_R] = early.sum(dim=1)
        self.result[rows, Column.PRECISION_SUM] = (hit / rank).mul_(early).sum(dim=1)

    def _part(
        self,
        anchors: Integers,
        own_class: torch.Tensor,
        squares: torch.Tensor,
        own_row: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The negatives' distances, and the positives' in order, as padded rows of integers."""
        keys = _bits(squares)
        if keys.dtype == torch.int64:
            # Rounding to float32's 24 bits lets equal distances tie despite float64's noise.
            keys.add_(1 << 28).bitwise_right_shift_(29)
        beyond = torch.iinfo(keys.dtype).max
        keys.scatter_(1, own_row, beyond)
        first, last = (self._layout.span(Kin.PEER, int(anchors[end])) for end in (0, -1))
        kindred = keys[:, first.start : last.stop]
        is_kin = own_class == self._classes[first.start : last.stop]
        positives = sort_rows(kindred.masked_fill(~is_kin, beyond))
        kindred.masked_fill_(is_kin, beyond)
        return keys, positives


def _bits(squares: torch.Tensor) -> torch.Tensor:
    """Non-negative floats and their bit patterns sort alike."""
    return squares.view(torch.int32 if squares.dtype == torch.float32 else torch.int64)
