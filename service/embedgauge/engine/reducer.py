"""The work on one tile: its product, then every fold that has pairs in it.

Nothing here reads from the device, so a GPU never waits for the host.
"""

import ctypes
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from embedgauge.engine.backends.steps import Operand, Step
from embedgauge.engine.devices import address, runs_compiled, upload
from embedgauge.engine.order import Floats, Kin
from embedgauge.engine.reductions import Among, Fold, Patch, Stage
from embedgauge.engine.space import Quantity
from embedgauge.engine.tiles import Tile, TileShape


class Operands:
    """What every tile of a sweep reads, on the device."""

    def __init__(self, stage: Stage, folds: Collection[Fold]) -> None:
        self.stage, space = stage, stage.space
        self.gallery = space.gallery.coordinates(stage.dtype)
        self.queries = space.anchors.coordinates(stage.dtype)
        if len(stage.anchors) < space.layout.size:
            self.queries = self.queries[upload(stage.anchors, space.device)]
        self.arrays: list[torch.Tensor] = []
        everyone = np.arange(space.layout.size)
        groups = {kin: space.layout.group(kin, everyone) for kin in Kin if kin < Kin.STRANGER}
        self.groups = {kin: self._load(group, group) for kin, group in groups.items()}
        self.shifts: dict[Quantity, Operand | None] = {}
        self.gains: dict[Quantity, Operand | None] = {}
        for quantity in dict.fromkeys(fold.quantity for fold in folds):
            left, right = space.anchors.form(quantity), space.gallery.form(quantity)
            self.shifts[quantity] = self._load(left.shift, right.shift)
            self.gains[quantity] = self._load(left.gain, right.gain)

    def within(self, tile: Tile, operand: Operand) -> tuple[torch.Tensor, torch.Tensor]:
        by_row, by_column = self.arrays[operand.rows], self.arrays[operand.columns]
        return by_row[tile.rows, None], by_column[tile.columns]

    def exclusions(self, tile: Tile, among: Among) -> tuple[Operand | None, Operand | None]:
        """Groupings that rule out the tile's pairs that are too close, and those too far."""
        too_close = self.groups[Kin(among.closest - 1)] if tile.closest < among.closest else None
        return too_close, self.groups[among.farthest] if tile.farthest > among.farthest else None

    def _load(self, for_anchors: Floats | None, for_gallery: Floats | None) -> Operand | None:
        if for_anchors is None or for_gallery is None:
            return None
        for side in (for_anchors[self.stage.anchors], for_gallery):
            self.arrays.append(upload(side, self.stage.space.device).to(self.stage.dtype))
        return Operand(len(self.arrays) - 2, len(self.arrays) - 1)


class _Recipe(NamedTuple):
    """What to do with one kind of tile."""

    kernel: Callable[..., None] | None
    in_torch: dict[Quantity, list[Fold]]
    # The first of those quantities, where the kernel leaves its values behind.
    stored: Quantity | None = None


class Reducer:
    def __init__(self, operands: Operands, folds: Collection[Fold], shape: TileShape) -> None:
        self._operands, stage = operands, operands.stage
        self._running = {fold: fold.start(stage) for fold in folds}
        self._recipes: dict[tuple[Kin, Kin, bool], _Recipe] = {}
        height = min(shape.rows, len(stage.anchors))
        width = min(max(shape.rows, shape.columns), stage.space.layout.size)
        self._buffers = operands.gallery.new_empty(3, height * width)

    def visit(self, tile: Tile) -> None:
        operands, (height, width) = self._operands, tile.shape
        kind = tile.closest, tile.farthest, tile.mirrored
        if kind not in self._recipes:
            self._recipes[kind] = self._recipe(tile)
        kernel, in_torch, stored = self._recipes[kind]
        product, values, scratch = self._buffers[:, : height * width].view(3, height, width)
        torch.mm(operands.queries[tile.rows], operands.gallery[tile.columns].T, out=product)
        if kernel:
            rows, columns = tile.rows, tile.columns
            kernel(address(product), rows.start, rows.stop, columns.start, columns.stop)
        masks: dict[Among, torch.Tensor | None] = {}
        for quantity, folds in in_torch.items():
            found = (
                values if quantity == stored else self._evaluate(tile, quantity, product, values)
            )
            for fold in folds:
                if fold.among not in masks:
                    masks[fold.among] = self._mask(tile, fold.among, product)
                self._running[fold].add(Patch(tile, found, masks[fold.among], scratch))

    def finish(self) -> dict[Fold, torch.Tensor]:
        return {fold: running.finish() for fold, running in self._running.items()}

    def _recipe(self, tile: Tile) -> _Recipe:
        operands = self._operands
        arrays, steps = [*operands.arrays], []
        in_torch: dict[Quantity, list[Fold]] = {}
        for fold, running in self._running.items():
            if fold.among.closest > tile.farthest or fold.among.farthest < tile.closest:
                continue
            if running.simple and runs_compiled(operands.gallery):
                operation, state = running.simple
                form = operands.shifts[fold.quantity], operands.gains[fold.quantity]
                exclusions = operands.exclusions(tile, fold.among)
                steps.append(Step(operation, len(arrays), *form, *exclusions))
                arrays.append(state)
            else:
                in_torch.setdefault(fold.quantity, []).append(fold)
        if not steps:
            return _Recipe(None, in_torch)
        from embedgauge.engine.backends.kernel import compile_kernel

        if stored := next(iter(in_torch), None):
            form = operands.shifts[stored], operands.gains[stored]
            steps.append(Step("store", len(arrays), *form, None, None))
            arrays.append(self._buffers[1])
        kernel = compile_kernel(tuple(steps), 8 * operands.gallery.element_size(), tile.mirrored)
        table = (ctypes.c_void_p * len(arrays))(*map(address, arrays))
        return _Recipe(partial(kernel, table), in_torch, stored)

    def _evaluate(
        self, tile: Tile, quantity: Quantity, product: torch.Tensor, out: torch.Tensor
    ) -> torch.Tensor:
        if shift := self._operands.shifts[quantity]:
            by_row, by_column = self._operands.within(tile, shift)
            product = torch.add(product, by_column, out=out).add_(by_row)
        if gain := self._operands.gains[quantity]:
            by_row, by_column = self._operands.within(tile, gain)
            product = torch.mul(product, by_column, out=out).mul_(by_row)
        return product

    def _mask(self, tile: Tile, among: Among, like: torch.Tensor) -> torch.Tensor | None:
        # Masks are floats because torch's boolean kernels are ten times slower on the CPU.
        comparisons = zip((torch.eq, torch.ne), self._operands.exclusions(tile, among), strict=True)
        masks = [
            compare(*self._operands.within(tile, groups), out=torch.empty_like(like))
            for compare, groups in comparisons
            if groups
        ]
        return masks[0].add_(masks[1]) if len(masks) == 2 else next(iter(masks), None)
