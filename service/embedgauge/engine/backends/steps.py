"""What the sweep asks of a compiled kernel. Arrays are named by their slot in a table."""

from typing import Literal, NamedTuple

Operation = Literal["max", "max_negated", "sum", "sum_exp2", "store"]
Summand = Literal["square", "root", "weighted_bits"]


class Operand(NamedTuple):
    """One number for each anchor, and one for each vector of the gallery."""

    rows: int
    columns: int


class Step(NamedTuple):
    """Folds (product + shift) · gain into `state`, but for pairs that two groupings rule out.

    A "store" folds nothing: its `state` is shaped like the tile, and takes the values as they are.
    """

    operation: Operation
    state: int
    shift: Operand | None
    gain: Operand | None
    unless_same: Operand | None
    unless_other: Operand | None

    @property
    def is_sum(self) -> bool:
        return self.operation in ("sum", "sum_exp2")

    @property
    def operands(self) -> list[Operand]:
        return list(filter(None, (self.shift, self.gain, self.unless_same, self.unless_other)))

    @property
    def slots(self) -> list[int]:
        return [self.state, *(slot for operand in self.operands for slot in operand)]
