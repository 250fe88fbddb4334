"""The sweep: one matrix product for each tile, shared by every fold."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from embedgauge.engine.order import Integers
from embedgauge.engine.reducer import Operands, Reducer
from embedgauge.engine.reductions import Fold, Stage
from embedgauge.engine.space import Space
from embedgauge.engine.threads import available_lanes, run_lanes
from embedgauge.engine.tiles import TileShape, panels, share_of, triangle

Readings = dict[Fold, NDArray[Any]]
Progress = Callable[[float], None]

_PAIRS_WORTH_A_LANE = 1 << 18
_STATE_OF_ALL_LANES = 1 << 25


def sweep(
    space: Space,
    folds: Collection[Fold],
    dtype: torch.dtype,
    *,
    anchors: Integers | None = None,
    share: tuple[int, int] = (0, 1),
    progress: Progress | None = None,
) -> Readings:
    """Reads the folds for `anchors`, or for all, with smaller tiles if memory runs out.

    `share` is (index, count): that part of the pairs alone, for `merge` to join with the others.
    """
    if not folds:
        return {}
    size, whole_rows = space.layout.size, any(fold.whole_rows for fold in folds)
    symmetric = anchors is None and space.anchors is space.gallery and not whole_rows
    stage = Stage(space, np.arange(size) if anchors is None else anchors, dtype)
    state = len(stage.anchors) * sum(fold.width for fold in folds)
    pairs = len(stage.anchors) * size // share[1]
    lanes = min(available_lanes(space.device), pairs // _PAIRS_WORTH_A_LANE)
    lanes = lanes if 0 < lanes * state <= _STATE_OF_ALL_LANES else 1
    fractions, caller = [0.0] * lanes, threading.get_ident()

    def read(lane: int, stop: threading.Event) -> Readings:
        part = share_of(len(stage.anchors), share[0] * lanes + lane, share[1] * lanes, symmetric)
        layout, reducer = space.layout, Reducer(operands, folds, shape)
        tiles = list(
            triangle(layout, shape, part)
            if symmetric
            else panels(layout, shape, stage.anchors, part)
        )
        for done, tile in enumerate(tiles, start=1):
            if stop.is_set():
                break
            reducer.visit(tile)
            fractions[lane] = done / len(tiles)
            if progress and threading.get_ident() == caller:
                progress(sum(fractions) / lanes)
        return {fold: found.numpy(force=True) for fold, found in reducer.finish().items()}

    operands = Operands(stage, folds)
    shape = TileShape.for_device(space.device, size, lanes, whole_rows=whole_rows)
    while True:
        try:
            readings = merge(run_lanes(read, lanes))
            break
        except torch.OutOfMemoryError:
            if shape == shape.halved():
                raise
        shape = shape.halved()
        torch.cuda.empty_cache()
    if progress:
        progress(1)
    return readings


def merge(parts: Sequence[Readings]) -> Readings:
    if len(parts) == 1:
        return parts[0]
    return {fold: fold.merge([part[fold] for part in parts]) for fold in parts[0]}
