"""The sweep: one matrix product for each tile, shared by every fold.

Nothing in the tile loop reads from the device, so a GPU is never made to wait for the host.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.errors import TooLargeError
from embedgauge.scores.devices import upload
from embedgauge.scores.folds import Among, Fold, Patch, Stage
from embedgauge.scores.layout import Floats, Integers, Kin
from embedgauge.scores.space import Quantity, Space
from embedgauge.scores.tiles import Tile, TileShape, panels, triangle

Readings = dict[Fold, NDArray[Any]]
Progress = Callable[[float], None]


def sweep(
    space: Space,
    folds: Collection[Fold],
    dtype: torch.dtype,
    anchors: range | Integers,
    progress: Progress | None = None,
) -> Readings:
    """Reads the folds, retrying with smaller tiles if the device runs out of memory.

    A range of anchors takes their part of the upper triangle and answers for every vector. An
    array takes those anchors' whole rows and answers for them alone.
    """
    if not folds:
        return {}
    whole_rows = any(fold.whole_rows for fold in folds)
    coordinates = space.gallery.coordinates(dtype)
    shape = TileShape.for_device(coordinates.device, space.layout.size, whole_rows=whole_rows)
    while True:
        try:
            results = Sweep(space, folds, dtype, anchors).run(shape, progress)
            return {fold: result.numpy(force=True) for fold, result in results.items()}
        except torch.OutOfMemoryError:
            if shape == shape.halved():
                raise TooLargeError(f"the batch does not fit in {space.device}'s memory") from None
        shape = shape.halved()
        torch.cuda.empty_cache()


@dataclass(frozen=True, eq=False)
class _Sides:
    """One value for each anchor, as a column, and one for each vector of the gallery."""

    rows: torch.Tensor
    columns: torch.Tensor

    def of(self, tile: Tile) -> tuple[torch.Tensor, torch.Tensor]:
        return self.rows[tile.rows], self.columns[tile.columns]


class Sweep:
    def __init__(
        self, space: Space, folds: Collection[Fold], dtype: torch.dtype, anchors: range | Integers
    ) -> None:
        self._space, self._dtype, self._wanted = space, dtype, anchors
        everyone = np.arange(space.layout.size)
        self._anchors = everyone if isinstance(anchors, range) else anchors
        self._gallery = space.gallery.coordinates(dtype)
        self._queries = space.anchors.coordinates(dtype)
        if len(self._anchors) < len(everyone):
            self._queries = self._queries[upload(self._anchors, space.device)]
        stage = Stage(space, self._anchors, dtype)
        self._running = {fold: fold.start(stage) for fold in folds}
        self._forms = {fold.quantity: self._load_form(fold.quantity) for fold in folds}
        groups = {kin: space.layout.group(kin, everyone) for kin in Kin if kin < Kin.STRANGER}
        self._groups = {kin: self._load(group, group) for kin, group in groups.items()}

    def run(self, shape: TileShape, progress: Progress | None) -> dict[Fold, torch.Tensor]:
        layout = self._space.layout
        if isinstance(self._wanted, range):
            tiles = list(triangle(layout, shape, self._wanted))
        else:
            tiles = list(panels(layout, shape, self._wanted))
        areas = [tile.shape[0] * tile.shape[1] for tile in tiles]
        buffers = self._gallery.new_empty(3, max(areas, default=0))
        for done, (tile, area) in enumerate(zip(tiles, areas, strict=True), start=1):
            self._visit(tile, *buffers[:, :area].view(3, *tile.shape))
            if progress:
                progress(done / len(tiles))
        return {fold: running.finish() for fold, running in self._running.items()}

    def _visit(
        self, tile: Tile, product: torch.Tensor, values: torch.Tensor, scratch: torch.Tensor
    ) -> None:
        torch.mm(self._queries[tile.rows], self._gallery[tile.columns].T, out=product)
        masks: dict[Among, torch.Tensor | None] = {}
        for quantity, write in self._forms.items():
            folds = [
                fold
                for fold in self._running
                if fold.quantity == quantity
                and fold.among.closest <= tile.farthest
                and tile.closest <= fold.among.farthest
            ]
            if folds:
                write(tile, product, values)
            for fold in folds:
                if fold.among not in masks:
                    masks[fold.among] = self._excluded(tile, fold.among, product)
                self._running[fold].add(Patch(tile, values, masks[fold.among], scratch))

    def _excluded(self, tile: Tile, among: Among, like: torch.Tensor) -> torch.Tensor | None:
        # Masks are floats because torch's boolean kernels are ten times slower on the CPU.
        mask = None
        if tile.closest < among.closest:
            too_close = self._groups[Kin(among.closest - 1)].of(tile)
            mask = torch.eq(*too_close, out=torch.empty_like(like))
        if tile.farthest > among.farthest:
            too_far = torch.ne(*self._groups[among.farthest].of(tile), out=torch.empty_like(like))
            mask = too_far if mask is None else mask.add_(too_far)
        return mask

    def _load_form(self, quantity: Quantity) -> Callable[[Tile, torch.Tensor, torch.Tensor], None]:
        left, right = self._space.anchors.form(quantity), self._space.gallery.form(quantity)
        shift = gain = None
        if left.shift is not None and right.shift is not None:
            shift = self._load(left.shift, right.shift)
        if left.gain is not None and right.gain is not None:
            gain = self._load(left.gain * left.factor, right.gain)

        def write(tile: Tile, product: torch.Tensor, values: torch.Tensor) -> None:
            if shift:
                by_row, by_column = shift.of(tile)
                product = torch.add(product, by_column, out=values).add_(by_row)
            if gain:
                by_row, by_column = gain.of(tile)
                torch.mul(product, by_column, out=values).mul_(by_row)
            elif product is not values or left.factor != 1:
                torch.mul(product, left.factor, out=values)

        return write

    def _load(self, for_anchors: Floats, for_gallery: Floats) -> _Sides:
        rows, columns = (
            upload(side, self._space.device).to(self._dtype)
            for side in (for_anchors[self._anchors, None], for_gallery)
        )
        return _Sides(rows, columns)
