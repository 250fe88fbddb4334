"""What `sorting` asks of a CPU, compiled so that a row is read once and never sorted."""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir

from embedgauge.engine.backends.jit import INDEX, POINTER, REALS, Program

_COUNT = ir.IntType(32)
FANOUT = 16
# Each step of a search waits for the one before, so several searches take turns.
_SEARCHES_AT_ONCE = 8


@cache
def compile_histogram(bits: int, depth: int) -> Callable[..., None]:
    """(keys, tree, bins, rows, columns): counts each key in the bin of the marks below it.

    A row's marks form a search tree whose nodes are compared in one instruction. `tree` lists
    the address and width of each level's matrix, the root's first. The last level holds the
    marks and is as wide as `bins`; any other holds the greatest mark of each node below it.
    """
    code, kind = Program(pointers=3, integers=2), ir.IntType(bits)
    all_keys, tree, all_bins, rows, columns = code.function.args
    sizes = [code.read(tree, INDEX(2 * level + 1), INDEX) for level in range(depth)]
    strips = code.strips(INDEX(0), columns, _SEARCHES_AT_ONCE)
    with code.loop(INDEX(0), rows) as row:
        keys = code.place(all_keys, code.mul(row, columns), kind)
        levels = [
            code.place(code.read(tree, INDEX(2 * level), POINTER), code.mul(row, size), kind)
            for level, size in enumerate(sizes)
        ]
        bins = code.place(all_bins, code.mul(row, sizes[-1]), _COUNT)
        for start, stop, group in strips:
            with code.loop(start, stop, group) as column:
                sought = [code.read(keys, code.add(column, INDEX(n)), kind) for n in range(group)]
                places = [INDEX(0)] * group
                for level in levels:
                    places = [
                        _descend(code, level, *pair) for pair in zip(places, sought, strict=True)
                    ]
                for place in places:
                    code.write(bins, place, code.add(code.read(bins, place, _COUNT), _COUNT(1)))
    return code.compile()


def _descend(code: Program, level: Any, node: Any, key: Any) -> Any:
    first, key = code.mul(node, INDEX(FANOUT)), code.spread(key, FANOUT)
    below = code.icmp_signed("<", code.read(level, first, key.type), key)
    return code.add(first, code.ctpop(code.zext(code.bitcast(below, ir.IntType(FANOUT)), INDEX)))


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
