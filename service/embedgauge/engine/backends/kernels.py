"""The LLVM backend's kernels, each compiled into SIMD code for this CPU on first use.

Torch reads a tile once for every operation, some twenty times for the default panel, which costs
as much as the product. A kernel reads it once, and neither copies nor sorts it.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial

from embedgauge.engine.backends.jit import INDEX, POINTER, REALS, VECTOR_BITS, Program
from embedgauge.engine.backends.portable import Operand, Step

Summand = Literal["square", "root", "weighted_bits"]

_DOUBLE, _COUNT = REALS[64], ir.IntType(32)
_TRUE, _FALSE = ir.IntType(1)(1), ir.IntType(1)(0)
# How many marks a key is compared with at once.
WINDOW = 8
# Of 2^x from -1/2 to 1/2, within a twentieth of the type's rounding.
_EXP2_SERIES = {
    32: Chebyshev.interpolate(np.exp2, 6, (-0.5, 0.5)).convert(kind=Polynomial).coef.tolist(),
    64: [math.log(2) ** n / math.factorial(n) for n in range(14)],
}
_WIDE_STEP = 32


@cache
def compile_steps(steps: tuple[Step, ...], bits: int, mirrored: bool) -> Callable[..., None]:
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
        width, lanes = code.sub(right, left), VECTOR_BITS // bits
        strips = code.strips(left, right, lanes)
        # Several vectors at once hide the latency of exp2, but take longer to compile. That pays
        # for the tiles without a mask, which are nearly all of a large batch.
        if bits == 32 and not any(step.unless_same or step.unless_other for step in steps):
            wide, (rest, _, _) = code.strips(left, right, _WIDE_STEP)
            strips = [wide, *code.strips(rest, right, lanes)]
        with code.loop(top, bottom) as row:
            offset = code.sub(code.mul(code.sub(row, top), width), left)
            for strip in strips:
                self._reduce_row(offset, row, *strip)

    def _reduce_row(self, offset: Any, row: Any, start: Any, stop: Any, lanes: int) -> None:
        code = self._code
        reducing = [step for step in self._steps if step.operation != "store"]
        totals = {step: code.variable(self._neutral(step, lanes)) for step in reducing}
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
                for groupings, relation in ((step.unless_same, "=="), (step.unless_other, "!=")):
                    for codes in groupings:
                        skip = code.fcmp_ordered(relation, of_row[codes.rows], of_column(codes))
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
        mantissa_bits = 23 if self._bits == 32 else 52
        integers = ir.VectorType(ir.IntType(self._bits), lanes)
        # Adding this rounds x to a whole number, and leaves that in the lowest bits.
        rounder = x.type([1.5 * 2**mantissa_bits] * lanes)
        rounded = code.fadd(x, rounder)
        fraction = code.fsub(x, code.fsub(rounded, rounder))
        series = [x.type([factor] * lanes) for factor in _EXP2_SERIES[self._bits]]
        power = series.pop()
        while series:
            scaled = code.fmul(power, fraction, flags=["contract"])
            power = code.fadd(scaled, series.pop(), flags=["contract"])
        exponent = code.shl(code.bitcast(rounded, integers), integers([mantissa_bits] * lanes))
        return code.bitcast(code.add(code.bitcast(power, integers), exponent), x.type)


@cache
def compile_sums(summand: Summand, bits: int) -> Callable[..., None]:
    """(matrix, ends, weights, sums, columns, rows, runs): sums each row's runs of columns."""
    code, real = Program(pointers=4, integers=3), REALS[bits]
    matrix, ends, weights, sums, columns, rows, runs = code.function.args
    kind, add = (INDEX, code.add) if summand == "weighted_bits" else (REALS[64], code.fadd)

    def term(values: Any, column: Any) -> Any:
        lanes = values.type.count
        wide = ir.VectorType(kind, lanes)
        if summand == "root":
            values = code.intrinsic("maxnum", values, values.type(None), fastmath=["nnan", "nsz"])
            return code.fpext(code.intrinsic("sqrt", values), wide)
        if summand == "square":
            exact = code.fpext(values, wide)
            return code.fmul(exact, exact)
        # Adding zero turns -0.0 into 0.0.
        values = code.fadd(values, values.type(None))
        pattern = code.bitcast(values, ir.VectorType(ir.IntType(bits), lanes))
        return code.mul(code.sext(pattern, wide), code.read(weights, column, wide))

    with code.loop(INDEX(0), rows) as row:
        entries = code.place(matrix, code.mul(row, columns), real)
        start = code.variable(INDEX(0))
        with code.loop(INDEX(0), runs) as run:
            end, parts = code.read(ends, run, INDEX), []
            for first, stop, lanes in code.strips(code.load(start), end, VECTOR_BITS // bits):
                total = code.variable(ir.VectorType(kind, lanes)(None))
                with code.loop(first, stop, lanes) as column:
                    values = code.read(entries, column, ir.VectorType(real, lanes))
                    code.store(add(code.load(total), term(values, column)), total)
                parts.append(code.across_lanes(add, code.load(total)))
            code.write(sums, code.add(code.mul(row, runs), run), add(*parts))
            code.store(end, start)
    return code.compile()


@cache
def compile_counts(bits: int) -> Callable[..., None]:
    """(keys, marks, counts, room, rows, columns, width): how many keys are at most each mark.

    A row of `marks` ascends, and ends in WINDOW or more of the greatest integer. `counts` is shaped
    alike and starts as zeros. `room` takes `columns` + 2 · `width` counts.
    """
    code, kind = Program(pointers=4, integers=3), ir.IntType(bits)
    all_keys, all_marks, all_counts, places, rows, columns, width = code.function.args
    table = code.place(places, columns, _COUNT)
    with code.loop(INDEX(0), rows) as row:
        keys = code.place(all_keys, code.mul(row, columns), kind)
        counts = code.place(all_counts, code.mul(row, width), _COUNT)
        marks = _Marks(code, kind, code.place(all_marks, code.mul(row, width), kind), width, table)
        with code.if_then(code.icmp_signed(">", marks.count, INDEX(0))):
            marks.tabulate()
            found = code.variable(INDEX(0))
            # Most keys lie beyond every mark. A mask picks out the others, with no branch for each.
            for start, stop, lanes in code.strips(INDEX(0), columns, 64):
                with code.loop(start, stop, lanes) as column:
                    block = code.read(keys, column, ir.VectorType(kind, lanes))
                    within = code.icmp_signed("<=", block, code.spread(marks.last, lanes))
                    mask = code.variable(code.zext(code.bitcast(within, ir.IntType(lanes)), INDEX))
                    with code.repeat(partial(_is_not_zero, code, mask)):
                        left = code.load(mask)
                        code.store(code.and_(left, code.sub(left, INDEX(1))), mask)
                        key = code.read(keys, code.add(column, code.cttz(left, _TRUE)), kind)
                        code.write(places, code.load(found), code.trunc(marks.below(key), _COUNT))
                        code.store(code.add(code.load(found), INDEX(1)), found)
            # Apart from the searches, which would each wait to learn where the last one wrote.
            with code.loop(INDEX(0), code.load(found)) as index:
                _increment(code, counts, code.read(places, index, _COUNT))
            _accumulate(code, counts, marks.count)
        with code.loop(marks.count, width) as place:
            code.write(counts, place, code.trunc(columns, _COUNT))
    return code.compile()


class _Marks:
    """One row's marks, with a table from a key's leading bits to about its place among them."""

    def __init__(self, code: Program, kind: Any, marks: Any, width: Any, table: Any) -> None:
        self._code, self._kind, self._marks, self._table = code, kind, marks, table
        self.count = self._search(kind((1 << kind.width - 1) - 1), INDEX(0), width)

    def tabulate(self) -> None:
        code = self._code
        self.last = self._mark(code.sub(self.count, INDEX(1)))
        # A few marks at or near 0, as duplicates give, would stretch the table over empty space.
        zeros = self._search(self._kind(1), INDEX(0), code.sub(self.count, INDEX(1)))
        self._first = self._mark(code.add(zeros, code.lshr(code.sub(self.count, zeros), INDEX(7))))
        span = code.sext(code.sub(self.last, self._first), INDEX)
        # The least shift that leaves at most two buckets for each mark.
        self._shift = code.sub(
            INDEX(64), code.ctlz(code.udiv(span, code.shl(self.count, INDEX(1))), _FALSE)
        )
        buckets = code.add(self._bucket(self.last), INDEX(2))
        with code.loop(INDEX(0), buckets) as bucket:
            code.write(self._table, bucket, _COUNT(0))
        with code.loop(INDEX(0), self.count) as place:
            _increment(code, self._table, code.add(self._bucket(self._mark(place)), INDEX(1)))
        _accumulate(code, self._table, buckets)

    def below(self, key: Any) -> Any:
        """How many marks are less than a key that is at most the last."""
        code, bucket = self._code, self._bucket(key)
        start, window = self._entry(bucket), code.spread(key, WINDOW)
        less = code.icmp_signed("<", code.read(self._marks, start, window.type), window)
        passed = code.ctpop(code.zext(code.bitcast(less, ir.IntType(WINDOW)), INDEX))
        found = code.variable(code.add(start, passed))
        with code.if_then(code.icmp_signed("==", passed, INDEX(WINDOW)), likely=False):
            end = self._entry(code.add(bucket, INDEX(1)))
            code.store(self._search(key, code.load(found), end), found)
        return code.load(found)

    def _bucket(self, key: Any) -> Any:
        code = self._code
        above = code.sub(code.sext(key, INDEX), code.sext(self._first, INDEX))
        bucket = code.add(code.lshr(above, self._shift), INDEX(1))
        return code.select(code.icmp_signed("<", key, self._first), INDEX(0), bucket)

    def _entry(self, bucket: Any) -> Any:
        """How many marks lie in the buckets before this one."""
        return self._code.zext(self._code.read(self._table, bucket, _COUNT), INDEX)

    def _mark(self, place: Any) -> Any:
        return self._code.read(self._marks, place, self._kind)

    def _search(self, key: Any, start: Any, stop: Any) -> Any:
        """The first place in that range whose mark is not less than the key, or else `stop`."""
        code = self._code
        low, high = code.variable(start), code.variable(stop)
        with code.repeat(lambda: code.icmp_signed("<", code.load(low), code.load(high))):
            middle = code.lshr(code.add(code.load(low), code.load(high)), INDEX(1))
            less = code.icmp_signed("<", self._mark(middle), key)
            code.store(code.select(less, code.add(middle, INDEX(1)), code.load(low)), low)
            code.store(code.select(less, code.load(high), middle), high)
        return code.load(low)


def _is_not_zero(code: Program, variable: Any) -> Any:
    return code.icmp_signed("!=", code.load(variable), INDEX(0))


def _increment(code: Program, counts: Any, place: Any) -> None:
    code.write(counts, place, code.add(code.read(counts, place, _COUNT), _COUNT(1)))


def _accumulate(code: Program, counts: Any, size: Any) -> None:
    total = code.variable(_COUNT(0))
    with code.loop(INDEX(0), size) as place:
        code.store(code.add(code.load(total), code.read(counts, place, _COUNT)), total)
        code.write(counts, place, code.load(total))


@cache
def compile_selection(bits: int, axis: int) -> Callable[..., None]:
    """(values, heaps, rows, columns, count): keeps the largest values along that axis.

    Each heap holds `count` values with the least first, which most values fail to beat.
    """
    code = Program(pointers=2, integers=3)
    values, heaps, rows, columns, count = code.function.args
    real = REALS[bits]
    with code.loop(INDEX(0), rows) as row, code.loop(INDEX(0), columns) as column:
        value = code.read(values, code.add(code.mul(row, columns), column), real)
        heap = code.place(heaps, code.mul(row if axis else column, count), real)
        with code.if_then(code.fcmp_ordered(">", value, code.load(heap, typ=real)), likely=False):
            _replace_least(code, heap, count, value)
    return code.compile()


def _replace_least(code: Program, heap: Any, count: Any, value: Any) -> None:
    hole, child, last = code.variable(INDEX(0)), code.variable(INDEX(0)), code.sub(count, INDEX(1))

    def must_sink() -> Any:
        first = code.add(code.shl(code.load(hole), INDEX(1)), INDEX(1))
        left, right = (
            code.select(code.icmp_signed("<", at, last), at, last)
            for at in (first, code.add(first, INDEX(1)))
        )
        pair = [code.read(heap, at, value.type) for at in (left, right)]
        lesser = code.add(left, code.zext(code.fcmp_ordered(">", *pair), INDEX))
        code.store(lesser, child)
        is_below = code.fcmp_ordered("<", code.read(heap, lesser, value.type), value)
        return code.and_(code.icmp_signed("<=", first, last), is_below)

    with code.repeat(must_sink):
        code.write(heap, code.load(hole), code.read(heap, code.load(child), value.type))
        code.store(code.load(child), hole)
    code.write(heap, code.load(hole), value)
