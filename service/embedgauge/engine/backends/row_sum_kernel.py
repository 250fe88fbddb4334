"""What `row_sums` asks of a CPU, compiled so that a row is read once and never copied."""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir

from embedgauge.engine.backends.jit import INDEX, REALS, VECTOR_BITS, Program
from embedgauge.engine.backends.steps import Summand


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
