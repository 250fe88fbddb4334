"""A tile's simple folds, compiled into one pass of SIMD code for this CPU.

Torch reads a tile once for every operation, some twenty times for the default panel, which costs
as much as the product. A kernel is compiled on first use.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llvmlite import ir

from embedgauge.engine.backends.jit import INDEX, POINTER, REALS, VECTOR_BITS, Program
from embedgauge.engine.backends.steps import Operand, Step

_DOUBLE = REALS[64]


@cache
def compile_kernel(steps: tuple[Step, ...], bits: int, mirrored: bool) -> Callable[..., None]:
    """(table of arrays, product, first row, end of rows, first column, end of columns)"""
    code = Program(pointers=2, integers=4)
    _Writer(code, steps, bits, mirrored)
    return code.compile()


class _Writer:
    """Writes the kernel: for each row, a loop over whole vectors of columns, then over the rest."""

    def __init__(self, code: Program, steps: tuple[Step, ...], bits: int, mirrored: bool) -> None:
        self._code, self._steps, self._bits, self._mirrored = code, steps, bits, mirrored
        self._real = REALS[bits]
        table, self._products, top, bottom, left, right = code.function.args
        self._arrays = {
            slot: code.read(table, INDEX(slot), POINTER) for step in steps for slot in step.slots
        }
        width, strips = code.sub(right, left), code.strips(left, right, VECTOR_BITS // bits)
        with code.loop(top, bottom) as row:
            offset = code.sub(code.mul(code.sub(row, top), width), left)
            for strip in strips:
                self._fold_row(offset, row, *strip)

    def _fold_row(self, offset: Any, row: Any, start: Any, stop: Any, lanes: int) -> None:
        code = self._code
        folds = [step for step in self._steps if step.operation != "store"]
        totals = {step: code.variable(self._neutral(step, lanes)) for step in folds}
        of_row = {
            operand.rows: code.spread(code.read(self._arrays[operand.rows], row, self._real), lanes)
            for step in self._steps
            for operand in step.operands
        }
        with code.loop(start, stop, lanes) as column:

            @cache
            def apply(value: Any, operation: Any, operand: Operand) -> Any:
                return operation(operation(value, of_column(operand)), of_row[operand.rows])

            @cache
            def of_column(operand: Operand) -> Any:
                return code.read(self._arrays[operand.columns], column, product.type)

            pair = code.add(offset, column)
            product = code.read(self._products, pair, ir.VectorType(self._real, lanes))
            for step in self._steps:
                value = apply(product, code.fadd, step.shift) if step.shift else product
                value = apply(value, code.fmul, step.gain) if step.gain else value
                if step.operation == "store":
                    code.write(self._arrays[step.state], pair, value)
                    continue
                value, total = self._prepare(step, value), totals[step]
                for groups, relation in ((step.unless_same, "=="), (step.unless_other, "!=")):
                    if groups:
                        skip = code.fcmp_ordered(relation, of_row[groups.rows], of_column(groups))
                        value = code.select(skip, self._neutral(step, lanes), value)
                code.store(self._combine(step, code.load(total), value), total)
                if self._mirrored:
                    self._update(step, column, value)
        for step, total in totals.items():
            found = code.across_lanes(partial(self._combine, step), code.load(total))
            self._update(step, row, found)

    def _prepare(self, step: Step, value: Any) -> Any:
        if step.operation in ("max", "max_negated"):
            return value if step.operation == "max" else self._code.fneg(value)
        value = self._exp2(value) if step.operation == "sum_exp2" else value
        # Sums are kept in float64: in float32, equal terms would round the same way every time.
        return self._code.fpext(value, ir.VectorType(_DOUBLE, value.type.count))

    def _combine(self, step: Step, these: Any, those: Any) -> Any:
        if step.is_sum:
            return self._code.fadd(these, those)
        # A comparison and a choice would become a masked store, which is slow on AMD's cores.
        return self._code.intrinsic("maxnum", these, those, fastmath=["nnan", "nsz"])

    def _neutral(self, step: Step, lanes: int) -> Any:
        kind, value = (_DOUBLE, 0.0) if step.is_sum else (self._real, -math.inf)
        return ir.VectorType(kind, lanes)([value] * lanes)

    def _update(self, step: Step, anchor: Any, value: Any) -> None:
        state = self._arrays[step.state]
        stored = self._code.read(state, anchor, value.type)
        self._code.write(state, anchor, self._combine(step, stored, value))

    def _exp2(self, x: Any) -> Any:
        """2^x as 2^whole · 2^fraction, for an x that keeps it a normal number."""
        code, lanes = self._code, x.type.count
        mantissa_bits, degree = (23, 7) if self._bits == 32 else (52, 13)
        integers = ir.VectorType(ir.IntType(self._bits), lanes)
        # Adding this rounds x to a whole number, and leaves that in the lowest bits.
        rounder = x.type([1.5 * 2**mantissa_bits] * lanes)
        rounded = code.fadd(x, rounder)
        fraction = code.fsub(x, code.fsub(rounded, rounder))
        series = [x.type([math.log(2) ** n / math.factorial(n)] * lanes) for n in range(degree + 1)]
        power = series.pop()
        while series:
            scaled = code.fmul(power, fraction, flags=["contract"])
            power = code.fadd(scaled, series.pop(), flags=["contract"])
        exponent = code.shl(code.bitcast(rounded, integers), integers([mantissa_bits] * lanes))
        return code.bitcast(code.add(code.bitcast(power, integers), exponent), x.type)
