"""Reductions that run over the tiles and leave a few numbers for each anchor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.engine.backends.steps import Operation
from embedgauge.engine.order import Integers, Kin
from embedgauge.engine.sorting import keep_largest
from embedgauge.engine.space import Quantity, Space
from embedgauge.engine.tiles import Tile

# Stands for "no such pair". Unlike infinity it can be multiplied by a mask's zeros.
NOTHING = {torch.float32: -1e37, torch.float64: -1e300}


class Among(NamedTuple):
    closest: Kin
    farthest: Kin


OTHERS = Among(Kin.SIBLING, Kin.STRANGER)
POSITIVES = Among(Kin.SIBLING, Kin.PEER)
NEGATIVES = Among(Kin.STRANGER, Kin.STRANGER)
SIBLINGS = Among(Kin.SIBLING, Kin.SIBLING)
PEERS = Among(Kin.PEER, Kin.PEER)


@dataclass(frozen=True, eq=False)
class Stage:
    """What a fold may know of the sweep that it is part of."""

    space: Space
    anchors: Integers
    dtype: torch.dtype

    def full(self, value: float, *width: int, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        return torch.full((len(self.anchors), *width), value, dtype=dtype, device=self.space.device)


class Patch(NamedTuple):
    """A tile's values, which folds share and must not change."""

    tile: Tile
    values: torch.Tensor
    # Not 0 for the pairs that are not among the fold's; None if there are no such pairs.
    excluded: torch.Tensor | None
    scratch: torch.Tensor

    def sides(self) -> Iterator[tuple[slice, int]]:
        """The anchors that this tile serves, each with the axis to reduce."""
        yield self.tile.rows, 1
        if self.tile.mirrored:
            yield self.tile.columns, 0

    def masked(self, sign: int = 1) -> torch.Tensor:
        """The values, with excluded pairs below (or, for sign -1, above) all others."""
        if self.excluded is None:
            return self.values
        push = sign * NOTHING[self.values.dtype]
        return torch.add(self.values, self.excluded, alpha=push, out=self.scratch)


class Running(NamedTuple):
    add: Callable[[Patch], None]
    finish: Callable[[], torch.Tensor]
    # Where a compiled kernel can stand in for `add`: what it is to do, and to which array.
    simple: tuple[Operation, torch.Tensor] | None = None


@dataclass(frozen=True)
class Fold(ABC):
    """Names a reduction, so that scores that need the same one share it."""

    quantity: Quantity
    among: Among
    whole_rows: ClassVar[bool] = False

    @property
    def width(self) -> int:
        """About how many numbers it keeps for each anchor."""
        return 1

    @abstractmethod
    def start(self, stage: Stage) -> Running: ...

    @abstractmethod
    def merge(self, shares: list[NDArray[Any]]) -> NDArray[Any]:
        """Joins results for the same anchors over different pairs."""


@dataclass(frozen=True)
class Extremes(Fold):
    """The `count` largest values of sign · quantity, descending."""

    count: int = 1
    sign: int = 1

    @property
    def width(self) -> int:
        return self.count

    def start(self, stage: Stage) -> Running:
        best = stage.full(NOTHING[stage.dtype], self.count, dtype=stage.dtype)

        def add_one(patch: Patch) -> None:
            values = patch.masked(self.sign)
            for anchors, axis in patch.sides():
                found = values.amax(axis) if self.sign > 0 else values.amin(axis).neg_()
                best[anchors, 0].clamp_(min=found)

        def add_many(patch: Patch) -> None:
            values = patch.masked(self.sign)
            values = values if self.sign > 0 else -values
            for anchors, axis in patch.sides():
                keep_largest(best[anchors], values, axis)

        if self.count == 1:
            return Running(add_one, lambda: best, ("max" if self.sign > 0 else "max_negated", best))
        return Running(add_many, lambda: best.sort(dim=1, descending=True).values)

    def merge(self, shares: list[NDArray[Any]]) -> NDArray[Any]:
        if self.count == 1:
            return np.asarray(np.max(shares, axis=0))
        return np.sort(np.hstack(shares), axis=1)[:, : -self.count - 1 : -1]


@dataclass(frozen=True)
class Argmax(Fold):
    """The largest value, and the position of the vector that gives it."""

    def start(self, stage: Stage) -> Running:
        best = stage.full(NOTHING[torch.float64], 2)

        def add(patch: Patch) -> None:
            values = patch.masked()
            for anchors, axis in patch.sides():
                value, index = values.max(axis)
                index += (patch.tile.columns if axis else patch.tile.rows).start
                found = torch.stack([value.double(), index.double()], dim=1)
                best[anchors] = found.where(found[:, :1] > best[anchors, :1], best[anchors])

        return Running(add, lambda: best)

    def merge(self, shares: list[NDArray[Any]]) -> NDArray[Any]:
        stacked = np.stack(shares)
        return np.take_along_axis(stacked, stacked[..., :1].argmax(axis=0)[None], axis=0)[0]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Sum(Fold):
    def start(self, stage: Stage) -> Running:
        total = stage.full(0)

        def add(patch: Patch) -> None:
            values = patch.values
            if patch.excluded is not None:
                values = torch.addcmul(values, values, patch.excluded, value=-1, out=patch.scratch)
            for anchors, axis in patch.sides():
                total[anchors].add_(values.sum(axis))

        return Running(add, lambda: total, ("sum", total))

    def merge(self, shares: list[NDArray[Any]]) -> NDArray[Any]:
        return np.asarray(np.sum(shares, axis=0))


@dataclass(frozen=True)
class LogSumExp(Fold):
    """In bits, as the logits are."""

    def start(self, stage: Stage) -> Running:
        # Powers that can neither overflow nor vanish need no shift, so one serves both axes.
        safe_bits = 100 if stage.dtype == torch.float32 else 900
        if stage.space.gallery.magnitudes(self.quantity).max() < safe_bits:
            return self._unshifted(stage)
        total = stage.full(NOTHING[torch.float64])

        def add(patch: Patch) -> None:
            for anchors, axis in patch.sides():
                values = patch.masked()
                peak = values.amax(axis, keepdim=True)
                # The floor keeps clear of subnormal numbers, which are slow.
                powers = torch.sub(values, peak, out=patch.scratch).clamp_(min=-safe_bits).exp2_()
                found = powers.sum(axis).double().log2_().add_(peak.squeeze(axis))
                torch.logaddexp2(total[anchors], found, out=total[anchors])

        return Running(add, lambda: total)

    def _unshifted(self, stage: Stage) -> Running:
        total = stage.full(0)

        def add(patch: Patch) -> None:
            powers = torch.exp2(patch.masked(), out=patch.scratch)
            for anchors, axis in patch.sides():
                total[anchors].add_(powers.sum(axis))

        return Running(add, total.log2, ("sum_exp2", total))

    def merge(self, shares: list[NDArray[Any]]) -> NDArray[Any]:
        return np.asarray(np.logaddexp2.reduce(shares, axis=0))
