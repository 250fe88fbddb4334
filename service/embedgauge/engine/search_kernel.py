"""Search compiled for this CPU: an integer product, screened while it is still in registers.

Coordinates are rounded to 16 bits, which multiply at up to twice float32's rate and leave next to
nothing in doubt. With VNNI, 8 bits multiply at four times that rate. Without it, the one 8-bit
instruction saturates, and what is done to avoid that costs what it gains.
"""

import math
import threading
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from embedgauge.batch.search import NONE
from embedgauge.engine.backends.jit import INDEX, POINTER, REALS, VECTOR_BITS, Program
from embedgauge.engine.devices import address, upload
from embedgauge.engine.search import (
    GRADE_SHIFT,
    NEAR,
    PARALLEL,
    Metric,
    Piece,
    Points,
    Ranker,
    Rounded,
    Runs,
    Screen,
)
from embedgauge.engine.threads import available_threads, run_threads

_FEATURES = llvm.get_host_cpu_features()
HAS_VNNI = bool(_FEATURES.get("avx512vnni" if VECTOR_BITS == 512 else "avxvnni"))

_FLOAT, _DOUBLE, _WORD = REALS[32], REALS[64], ir.IntType(32)
# A tile's sums fill 12 vector registers.
_LANES = VECTOR_BITS // 32
_TILE_QUERIES, _TILE_DOCUMENTS = 6, 2 * _LANES
_TILE = {"query": _TILE_QUERIES, "document": _TILE_DOCUMENTS}
_UNROLLED = 2
_ROWS_AT_ONCE = 256
_WAITING_AT_ONCE = 1 << 18
_HALVINGS = 10
_VALUES_WORTH_A_THREAD = 1 << 18
# The product of two vectors this long fits in 32 bits, however their roundings fall.
_LENGTH_IN_16_BITS = 32_000
_POINTS = "queries", "query_squares", "documents", "document_squares"


def screen_bits(dimensions: int) -> int:
    """With more dimensions the values lie closer together, and 8 bits leave too many in doubt."""
    return 8 if HAS_VNNI and dimensions <= 768 else 16


class CompiledRanker(Ranker):
    """Its lists are heaps, with the worst entry first."""

    # The longer a piece, the fewer documents get an exact value only to be displaced later.
    piece_values = 1 << 25

    def _round(
        self,
        vectors: Tensor,
        rows: Tensor,
        scales: Tensor,
        weights: Tensor,
        centre: Tensor,
        side: str,
    ) -> Rounded:
        """Its coordinates are panels, each of a tile's vectors with their words side by side."""
        bits, width = screen_bits(len(centre)), _TILE[side]
        shape = (
            -(-len(rows) // width),
            _UNROLLED * -(-len(centre) * bits // (32 * _UNROLLED)),
            width,
        )
        # numpy's memory has huge pages, but does not begin on a cache line.
        memory = np.zeros(math.prod(shape) + 16, np.int32)
        panels = torch.from_numpy(memory[-memory.ctypes.data % 64 // 4 :][: math.prod(shape)])
        found = centre.new_empty(4, len(rows))
        arrays = {"vectors": vectors, "rows": rows, "scales": scales, "weights": weights}
        arrays |= {"centre": centre, "panels": panels}
        arrays |= dict(zip(Rounded._fields[1:], found, strict=True))
        _rounding_kernel(bits).run(
            arrays,
            len(rows),
            len(centre),
            *shape[1:],
            scratch={"words": shape[1]},
            most=_ROWS_AT_ONCE,
        )
        return Rounded(panels.view(shape), *found)

    def _exact(
        self, metric: Metric, queries: Points, documents: Points, these: Tensor, those: Tensor
    ) -> Tensor:
        values = queries.squares.new_empty(len(these))
        arrays = dict(zip(_POINTS, (*queries, *documents), strict=True))
        arrays |= {"these": these, "those": those, "values": values}
        _pair_kernel(metric).run(arrays, len(these), queries.vectors.shape[1])
        return values

    def _admit(
        self,
        piece: Piece,
        documents: Points,
        runs: Runs,
        a: Screen,
        b: Screen,
        progress: Callable[[float], None],
    ) -> None:
        batch, judged = self._batch, self._batch.judgements
        bits, (order, edges) = screen_bits(batch.dimensions), runs
        arrays = dict(zip(_POINTS, (*self._queries, *documents), strict=True))
        arrays |= _padded("query", a) | _padded("document", b)
        arrays |= {"values": self._values, "entries": self._entries}
        if bits == 8:
            # The 8-bit product takes one side without a sign, so the documents are raised by 128.
            b.coordinates.view(torch.uint8).bitwise_xor_(128)
            signed = a.coordinates[..., None].view(torch.int8)
            arrays["excess"] = 128 * signed.sum(dim=(1, 3), dtype=torch.int32)
        columns = {"order": order, "edges": edges, "topics": judged.topics, "starts": judged.starts}
        columns |= {"judged": judged.documents, "grades": judged.grades}
        if batch.query_groups is not None and batch.corpus_groups is not None:
            columns |= {"query_groups": batch.query_groups, "groups": batch.corpus_groups}
        arrays |= {name: upload(column, self._device) for name, column in columns.items()}
        distinct, depth = len(edges) - 1, self._values.shape[1]
        room = min((12 if bits == 8 else 3) * depth + 32, distinct) + _TILE_DOCUMENTS + 1
        _search_kernel(self._metric, bits, "groups" in arrays).run(
            arrays,
            batch.rows,
            *(batch.dimensions, a.coordinates.shape[1], distinct, piece.start, depth, room),
            cost=distinct // 64 + depth,
            most=min(_ROWS_AT_ONCE, _WAITING_AT_ONCE // room + 1),
            scratch={"bars": 1, "counts": 1, "lowers": room, "uppers": room, "runs": room},
            progress=progress,
        )


def _padded(side: str, screen: Screen) -> dict[str, Tensor]:
    """One side's arrays by the kernel's names, each long enough for the last panel."""
    panels, *terms = screen._replace(shift=screen.shift + screen.slack)
    return {f"{side}_panels": panels} | {
        f"{side}_{name}": torch.nn.functional.pad(term, (0, _TILE[side]))
        for name, term in zip(Screen._fields[1:], terms, strict=True)
    }


class _Kernel(Program):
    """A loop over the rows from `first` to `last`, which finds its arrays by name."""

    def __init__(self, integers: int = 0) -> None:
        super().__init__(pointers=1, integers=3 + integers)
        self._table, self.first, self.last, self.dimensions, *self.integers = self.function.args
        self._arrays: dict[str, Any] = {}
        body = self.append_basic_block()
        self.branch(body)
        self.position_at_end(body)

    def done(self) -> "_Kernel":
        self._compiled = self.compile()
        return self

    def run(
        self,
        arrays: dict[str, Tensor],
        rows: int,
        dimensions: int,
        *integers: int,
        cost: int = 1,
        most: int | None = None,
        scratch: dict[str, int] | None = None,
        progress: Callable[[float], None] | None = None,
    ) -> None:
        """On all threads, about `most` rows at a time. A row takes as long as `cost` vectors.

        Each thread has the `scratch` arrays to itself, with that many numbers for each row.
        """
        worth = rows * dimensions * cost // _VALUES_WORTH_A_THREAD
        threads = max(1, min(available_threads(torch.device("cpu")), worth))
        turns = threads * (-(-rows // (threads * most)) if most else 1)
        step = _TILE_QUERIES * max(1, -(-rows // (turns * _TILE_QUERIES)))
        starts, caller = iter(range(0, rows, step)), threading.get_ident()

        def work(_: int, stop: threading.Event) -> None:
            own = {
                name: torch.empty(step, size, dtype=torch.long)
                for name, size in (scratch or {}).items()
            }
            named = arrays | own
            table = np.array([address(named[name]) for name in self._arrays], np.uint64)
            for first in starts:
                if stop.is_set():
                    break
                last = min(first + step, rows)
                self._compiled(table.ctypes.data, first, last, dimensions, *integers)
                if progress and threading.get_ident() == caller:
                    progress(last / rows)

        run_threads(work, threads)

    def array(self, name: str) -> Any:
        if name not in self._arrays:
            with self.goto_entry_block():
                self._arrays[name] = self.read(self._table, INDEX(len(self._arrays)), POINTER)
        return self._arrays[name]

    def get(self, name: str, index: Any, kind: Any = INDEX) -> Any:
        return self.read(self.array(name), index, kind)

    def row(self, name: str, index: Any, width: Any, kind: Any) -> Any:
        return self.place(self.array(name), self.mul(index, width), kind)

    def scalar(self, name: str, *values: Any) -> Any:
        """`intrinsic`, for numbers."""
        found = self.intrinsic(name, *(self.spread(value, 1) for value in values))
        return self.bitcast(found, values[0].type)

    def least(self, this: Any, that: Any) -> Any:
        return self.select(self.icmp_signed("<", this, that), this, that)

    def external(self, name: str, result: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, arguments)

    def prefetch(self, name: str, row: Any) -> None:
        vector = self.row(name, row, self.dimensions, _FLOAT)
        with self.loop(INDEX(0), self.dimensions, 16) as index:
            place = self.place(vector, index, _FLOAT)
            self.external("llvm.prefetch.p0", ir.VoidType(), place, _WORD(0), _WORD(3), _WORD(1))

    def doubles(self, vector: Any, index: Any, lanes: int) -> Any:
        narrow = self.read(vector, index, ir.VectorType(_FLOAT, lanes))
        return self.fpext(narrow, ir.VectorType(_DOUBLE, lanes))

    def over_dimensions(
        self,
        step: Callable[[Any, int, list[Any]], list[Any]],
        initial: list[Any],
        finish: Callable[[list[Any]], list[Any]] = list,
        joins: list[Callable[[Any, Any], Any]] | None = None,
    ) -> list[Any]:
        """Running totals, `step(index, lanes, totals)`, finished and then joined across lanes."""
        found = []
        for start, stop, lanes in self.strips(INDEX(0), self.dimensions, _LANES):
            totals = [self.variable(self.spread(value, lanes)) for value in initial]
            with self.loop(start, stop, lanes) as index:
                new = step(index, lanes, [self.load(total) for total in totals])
                for value, total in zip(new, totals, strict=True):
                    self.store(value, total)
            found.append(finish([self.load(total) for total in totals]))
        return [
            self.bitcast(join(*(self.across_lanes(join, part) for part in parts)), _DOUBLE)
            for join, *parts in zip(joins or [self.fadd] * len(initial), *found, strict=True)
        ]

    def exact_sum(self, factors: Callable[[Any, int], tuple[Any, Any]], bound: Any = None) -> Any:
        """Of products. A total that starts large stays on one grid; what it drops adds up apart."""

        def plain(index: Any, lanes: int, totals: list[Any]) -> list[Any]:
            return [self.intrinsic("fmuladd", *factors(index, lanes), totals[0])]

        def split(index: Any, lanes: int, totals: list[Any]) -> list[Any]:
            pair = factors(index, lanes)
            coarse = self.intrinsic("fmuladd", *pair, totals[0])
            dropped = self.intrinsic("fmuladd", *pair, self.fsub(totals[0], coarse))
            return [coarse, self.fadd(totals[1], dropped)]

        def finish(totals: list[Any]) -> list[Any]:
            return [self.fsub(totals[0], self.spread(large, totals[0].type.count)), totals[1]]

        bound = self.over_dimensions(plain, [_DOUBLE(0)])[0] if bound is None else bound
        large = self.fmul(bound, _DOUBLE(4))
        return self.fadd(*self.over_dimensions(split, [large, _DOUBLE(0)], finish))

    def value(self, metric: Metric, query: Any, document: Any) -> Any:
        """As `Ranker._exact` defines it."""
        pair = ("queries", query), ("documents", document)
        vectors = [self.row(name, index, self.dimensions, _FLOAT) for name, index in pair]

        def both(index: Any, lanes: int) -> tuple[Any, Any]:
            return self.doubles(vectors[0], index, lanes), self.doubles(vectors[1], index, lanes)

        def half_distance(*scales: Any) -> Any:
            def gap(index: Any, lanes: int) -> tuple[Any, Any]:
                ends = list(both(index, lanes))
                for side, scale in enumerate(scales):
                    ends[side] = self.fmul(ends[side], self.spread(scale, lanes))
                difference = self.fsub(*ends)
                return difference, difference

            return self.fmul(self.exact_sum(gap), _DOUBLE(0.5))

        if metric == "euclidean":
            return self.fneg(half_distance())
        own = self.get("query_squares", query, _DOUBLE)
        other = self.get("document_squares", document, _DOUBLE)
        longest = self.scalar("sqrt", self.fmul(own, other))
        dot = self.exact_sum(both, longest)
        if metric == "dot":
            return dot
        size = self.scalar("sqrt", self.fdiv(self.fdiv(self.fmul(dot, dot), other), own))
        defined = self.fcmp_ordered(">", longest, _DOUBLE(0))
        cosine = self.select(defined, self.scalar("copysign", size, dot), _DOUBLE(0))
        value = self.variable(self.fsub(cosine, _DOUBLE(1)))
        with self.if_then(self.fcmp_ordered(">", cosine, _DOUBLE(1 - NEAR)), likely=False):
            gap = half_distance(
                *(self.fdiv(_DOUBLE(1), self.scalar("sqrt", x)) for x in (own, other))
            )
            apart = self.fcmp_ordered(">", gap, _DOUBLE(PARALLEL))
            self.store(self.select(apart, self.fneg(gap), _DOUBLE(0)), value)
        return self.load(value)


@cache
def _pair_kernel(metric: Metric) -> _Kernel:
    code = _Kernel()
    with code.loop(code.first, code.last) as pair:
        value = code.value(metric, code.get("these", pair), code.get("those", pair))
        code.write(code.array("values"), pair, value)
    return code.done()


@cache
def _rounding_kernel(bits: int) -> _Kernel:
    """(words in a row, rows in a panel): what `Ranker._round` does, to integers."""
    code, zero = _Kernel(integers=2), _DOUBLE(0)
    (size, width), target = code.integers, code.array("words")
    code.write(target, code.sub(size, INDEX(_UNROLLED)), ir.VectorType(_WORD, _UNROLLED)(None))

    def larger(these: Any, those: Any) -> Any:
        return code.intrinsic("maxnum", these, those, fastmath=["nnan", "nsz"])

    with code.loop(code.first, code.last) as row:
        vector = code.row("vectors", code.get("rows", row), code.dimensions, _FLOAT)
        following = code.least(code.add(row, INDEX(1)), code.sub(code.last, INDEX(1)))
        code.prefetch("vectors", code.get("rows", following))
        scale, weight = (code.get(name, row, _DOUBLE) for name in ("scales", "weights"))

        def offsets(index: Any, lanes: int) -> tuple[Any, Any]:
            centre = code.get("centre", index, ir.VectorType(_DOUBLE, lanes))
            scaled = code.fmul(code.doubles(vector, index, lanes), code.spread(scale, lanes))
            return code.fsub(scaled, code.fmul(centre, code.spread(weight, lanes))), centre

        def survey(index: Any, lanes: int, totals: list[Any]) -> list[Any]:
            offset, centre = offsets(index, lanes)
            return [
                code.intrinsic("fmuladd", offset, offset, totals[0]),
                code.intrinsic("fmuladd", offset, centre, totals[1]),
                larger(code.intrinsic("fabs", offset), totals[2]),
            ]

        def convert(index: Any, lanes: int, totals: list[Any]) -> list[Any]:
            steps = code.fmul(offsets(index, lanes)[0], code.spread(gain, lanes))
            whole = code.intrinsic("rint", steps)
            words = code.fptosi(whole, ir.VectorType(_WORD, lanes))
            code.write(target, index, code.trunc(words, ir.VectorType(ir.IntType(bits), lanes)))
            rest = code.fsub(steps, whole)
            return [code.intrinsic("fmuladd", rest, rest, totals[0])]

        joins = [code.fadd, code.fadd, larger]
        square, along, peak = code.over_dimensions(survey, [zero] * 3, joins=joins)
        length = code.scalar("sqrt", square)
        span, most = (peak, 127) if bits == 8 else (length, _LENGTH_IN_16_BITS)
        step = code.fdiv(span, _DOUBLE(most))
        gain = code.select(code.fcmp_ordered(">", step, zero), code.fdiv(_DOUBLE(1), step), zero)
        error = code.fmul(step, code.scalar("sqrt", *code.over_dimensions(convert, [zero])))
        for name, value in zip(Rounded._fields[1:], (step, length, error, along), strict=True):
            code.write(code.array(name), row, value)
        lane = code.urem(row, width)
        panel = code.place(code.row("panels", code.sub(row, lane), size, _WORD), lane, _WORD)
        with code.loop(INDEX(0), size) as word:
            code.write(panel, code.mul(word, width), code.read(target, word, _WORD))
    return code.done()


@cache
def _search_kernel(metric: Metric, bits: int, grouped: bool) -> _Kernel:
    """(words in a row, distinct documents, the piece's first row, depth, room to wait)"""
    return _SearchKernel(metric, bits, grouped, HAS_VNNI).done()


class _SearchKernel(_Kernel):
    """A panel of documents stays in the nearest cache while the queries go by.

    A document whose upper bound passes a query's bar waits. The lower bounds of those that wait
    raise the bar, so most are gone before the end, when the rest get their exact values.
    """

    def __init__(self, metric: Metric, bits: int, grouped: bool, vnni: bool) -> None:
        super().__init__(integers=5)
        self._metric, self._bits, self._grouped, self._vnni = metric, bits, grouped, vnni
        self._words, self._distinct, self._start, self._depth, self._room = self.integers
        with self.goto_entry_block():
            sums = self.alloca(_WORD, _TILE_QUERIES * _TILE_DOCUMENTS)
            sums.type = POINTER
        with self.loop(self.first, self.last) as query:
            self._put("counts", query, INDEX(0))
            self._put("bars", query, self._list_bar(query))
        # One more tile must fit, and `_decide` reads one place past the last.
        full = self.sub(self._room, INDEX(_TILE_DOCUMENTS + 1))
        crowded = self.sub(full, self.lshr(full, INDEX(2)))
        with (
            self.loop(INDEX(0), self._distinct, _TILE_DOCUMENTS) as left,
            self.loop(self.first, self.last, _TILE_QUERIES) as top,
        ):
            self._multiply(top, left, sums)
            at_end = self.icmp_signed(">=", self.add(left, INDEX(_TILE_DOCUMENTS)), self._distinct)

            def more_wait(than: Any) -> Any:
                more = self.icmp_signed(">", self._own("counts", query, INDEX), than)
                return self.if_then(self.or_(more, at_end), likely=False)

            bottom = self.least(self.add(top, INDEX(_TILE_QUERIES)), self.last)
            with self.loop(top, bottom) as query:
                place = self.mul(self.sub(query, top), INDEX(_TILE_DOCUMENTS))
                self._screen(query, left, self.place(sums, place, _WORD))
                with more_wait(full):
                    self._raise_bar(query)
                    with more_wait(crowded):
                        self._decide(query)

    def _multiply(self, top: Any, left: Any, sums: Any) -> None:
        kind = ir.VectorType(_WORD, _LANES)
        queries = self.row("query_panels", top, self._words, _WORD)
        documents = self.row("document_panels", left, self._words, _WORD)
        totals = [self.variable(kind(None)) for _ in range(2 * _TILE_QUERIES)]
        with self.loop(INDEX(0), self._words, _UNROLLED) as word:
            rows = self.place(queries, self.mul(word, INDEX(_TILE_QUERIES)), _WORD)
            columns = self.place(documents, self.mul(word, INDEX(_TILE_DOCUMENTS)), _WORD)
            for step in range(_UNROLLED):
                halves = [self.read(columns, INDEX((2 * step + n) * _LANES), kind) for n in (0, 1)]
                for row in range(_TILE_QUERIES):
                    query = self.read(rows, INDEX(step * _TILE_QUERIES + row), _WORD)
                    query = self.spread(query, _LANES)
                    for half, total in zip(halves, totals[2 * row :], strict=False):
                        self.store(self._accumulate(self.load(total), half, query), total)
        for number, total in enumerate(totals):
            self.write(sums, INDEX(number * _LANES), self.load(total))

    def _accumulate(self, total: Any, documents: Any, query: Any) -> Any:
        """Adds to each lane the products of the 2 or 4 integers in it."""
        if self._bits == 8 and self._vnni:
            name = f"llvm.x86.avx512.vpdpbusd.{VECTOR_BITS}"
            return self.external(name, total.type, total, documents, query)
        # For 16 bits, LLVM knows all of this as one instruction.
        each, count = 32 // self._bits, _LANES * 32 // self._bits
        narrow, wide = ir.VectorType(ir.IntType(self._bits), count), ir.VectorType(_WORD, count)
        widen = self.zext if self._bits == 8 else self.sext
        products = self.mul(
            widen(self.bitcast(documents, narrow), wide),
            self.sext(self.bitcast(query, narrow), wide),
        )
        parts = [self.shuffle(products, range(start, count, each)) for start in range(each)]
        return self.add(total, reduce(self.add, parts))

    def _screen(self, query: Any, left: Any, sums: Any) -> None:
        """Lets the tile's documents wait that pass the query's bar."""

        def bound(start: Any, lanes: int, lower: bool) -> Any:
            kind = ir.VectorType(_DOUBLE, lanes)

            def ours(name: str) -> Any:
                return self.spread(self.get(f"query_{name}", query, _DOUBLE), lanes)

            def theirs(name: str) -> Any:
                return self.get(f"document_{name}", self.add(left, start), kind)

            def plus(total: Any, *pairs: tuple[Any, Any]) -> Any:
                return reduce(
                    lambda so_far, pair: self.intrinsic("fmuladd", *pair, so_far), pairs, total
                )

            whole = self.read(sums, start, ir.VectorType(_WORD, lanes))
            if self._bits == 8:
                whole = self.sub(whole, self.spread(self.get("excess", query, _WORD), lanes))
            errors = (ours("error"), theirs("length")), (ours("length"), theirs("error"))
            rough = ours("step"), self.fmul(self.sitofp(whole, kind), theirs("step"))
            # The shifts hold the slack already.
            upper = plus(ours("shift"), (ours("weight"), theirs("shift")), *errors, rough)
            if not lower:
                return upper
            doubt = plus(ours("slack"), (ours("weight"), theirs("slack")), *errors)
            return upper, self.fsub(upper, self.fadd(doubt, doubt))

        bar = self.spread(self._own("bars", query), _TILE_DOCUMENTS)
        above = self.fcmp_ordered(">", bound(INDEX(0), _TILE_DOCUMENTS, False), bar)
        passed = self.variable(self.zext(self.bitcast(above, ir.IntType(_TILE_DOCUMENTS)), INDEX))
        with self.repeat(lambda: self.icmp_signed("!=", self.load(passed), INDEX(0))):
            flags = self.load(passed)
            self.store(self.and_(flags, self.sub(flags, INDEX(1))), passed)
            column = self.cttz(flags, ir.IntType(1)(1))
            run = self.add(left, column)
            with self.if_then(self.icmp_signed("<", run, self._distinct)):
                upper, lower = (self.bitcast(each, _DOUBLE) for each in bound(column, 1, True))
                if self._grouped:
                    row = self.add(self._start, self._first_row(run))
                    lower = self.select(self._counts(query, row), lower, _DOUBLE(-math.inf))
                count = self._own("counts", query, INDEX)
                for array, value in zip(self._waiting(query), (lower, upper, run), strict=True):
                    self.write(array, count, value)
                self._put("counts", query, self.add(count, INDEX(1)))

    def _raise_bar(self, query: Any) -> None:
        """To a value that a list's worth of documents are sure to reach. Those below it leave."""
        (lowers, uppers, _), count = self._waiting(query), self._own("counts", query, INDEX)
        listed = self.row("values", query, self._depth, _DOUBLE)
        low, high = self.variable(_DOUBLE(math.inf)), self.variable(_DOUBLE(-math.inf))
        with self.loop(INDEX(0), count) as place:
            upper = self.read(uppers, place, _DOUBLE)
            for end, name in ((low, "minnum"), (high, "maxnum")):
                self.store(self.scalar(name, self.load(end), upper), end)
        bar = self.variable(self._own("bars", query))
        with self.loop(
            INDEX(0), self.select(self.icmp_signed(">", count, INDEX(0)), INDEX(_HALVINGS), count)
        ):
            middle = self.fmul(self.fadd(self.load(low), self.load(high)), _DOUBLE(0.5))
            above = self.add(
                self._count_above(lowers, count, middle),
                self._count_above(listed, self._depth, middle),
            )
            enough = self.icmp_signed(">=", above, self._depth)
            self.store(self.select(enough, middle, self.load(low)), low)
            self.store(self.select(enough, self.load(high), middle), high)
            self.store(self.select(enough, middle, self.load(bar)), bar)
        self._put("bars", query, self.load(bar))
        kept = self.variable(INDEX(0))
        with self.loop(INDEX(0), count) as place:
            stays = self.fcmp_ordered(">", self.read(uppers, place, _DOUBLE), self.load(bar))
            for array in self._waiting(query):
                self.write(array, self.load(kept), self.read(array, place, INDEX))
            self.store(self.add(self.load(kept), self.zext(stays, INDEX)), kept)
        self._put("counts", query, self.load(kept))

    def _count_above(self, values: Any, count: Any, least: Any) -> Any:
        parts = []
        for start, stop, lanes in self.strips(INDEX(0), count, _LANES):
            total = self.variable(ir.VectorType(INDEX, lanes)(None))
            with self.loop(start, stop, lanes) as place:
                found = self.read(values, place, ir.VectorType(_DOUBLE, lanes))
                above = self.fcmp_ordered(">", found, self.spread(least, lanes))
                self.store(
                    self.add(self.load(total), self.zext(above, ir.VectorType(INDEX, lanes))), total
                )
            parts.append(self.across_lanes(self.add, self.load(total)))
        return self.bitcast(self.add(*parts), INDEX)

    def _decide(self, query: Any) -> None:
        """Offers all that wait: first those sure to pass the bar, which may spare the others."""
        (lowers, uppers, runs), bar = self._waiting(query), self._own("bars", query)
        count, fetched = self._own("counts", query, INDEX), self.variable(INDEX(NONE))
        # Each is offered while the next is fetched, so a turn takes one step more than there are.
        with (
            self.loop(INDEX(0), INDEX(2)) as turn,
            self.loop(INDEX(0), self.add(count, INDEX(1))) as place,
        ):
            ended = self.icmp_signed("==", place, count)
            sure = self.fcmp_ordered(">", self.read(lowers, place, _DOUBLE), bar)
            due = self.icmp_signed("!=", self.zext(sure, INDEX), turn)
            passes = self.fcmp_ordered(
                ">", self.read(uppers, place, _DOUBLE), self._list_bar(query)
            )
            with self.if_then(self.select(ended, ended, self.and_(due, passes))):
                ready = self.load(fetched)
                self.store(self.select(ended, INDEX(NONE), self.read(runs, place, INDEX)), fetched)
                with self.if_then(self.not_(ended)):
                    self.prefetch("documents", self._first_row(self.load(fetched)))
                with self.if_then(self.icmp_signed("!=", ready, INDEX(NONE))):
                    self._offer(query, ready)
        self._put("counts", query, INDEX(0))
        self._put("bars", query, self.scalar("maxnum", bar, self._list_bar(query)))

    def _list_bar(self, query: Any) -> Any:
        """What a value must pass to enter the list. A tie displaces only a relevant document."""
        value, entry = self._entry(self.mul(query, self._depth))
        hair = self.fadd(self.fmul(self.scalar("fabs", value), _DOUBLE(2.0**-50)), _DOUBLE(1e-300))
        relevant = self.icmp_signed(">=", entry, INDEX(1 << GRADE_SHIFT))
        return self.select(relevant, self.fsub(value, hair), value)

    def _own(self, name: str, query: Any, kind: Any = _DOUBLE) -> Any:
        return self.get(name, self.sub(query, self.first), kind)

    def _put(self, name: str, query: Any, value: Any) -> None:
        self.write(self.array(name), self.sub(query, self.first), value)

    def _waiting(self, query: Any) -> list[Any]:
        place = self.sub(query, self.first)
        return [self.row(name, place, self._room, INDEX) for name in ("lowers", "uppers", "runs")]

    def _offer(self, query: Any, run: Any) -> None:
        """Puts a run of equal documents into the query's list, as far as they belong there."""
        first, stop = self.get("edges", run), self.get("edges", self.add(run, INDEX(1)))
        value = self.value(self._metric, query, self.get("order", first))
        heap, at = self.mul(query, self._depth), self.variable(first)
        topic = self.get("topics", query)
        judged = self.variable(self.get("starts", topic))
        last_judged = self.get("starts", self.add(topic, INDEX(1)))

        def may_enter() -> Any:
            reaches = self.fcmp_ordered(">=", value, self._entry(heap)[0])
            return self.and_(reaches, self.icmp_signed("<", self.load(at), stop))

        with self.repeat(may_enter):
            row = self.add(self._start, self.get("order", self.load(at)))
            self.store(self.add(self.load(at), INDEX(1)), at)
            with self.if_then(self._counts(query, row)):
                entry = self.or_(
                    self.shl(self._grade(row, judged, last_judged), INDEX(GRADE_SHIFT)), row
                )
                with self.if_else(self._is_worse(self._entry(heap), (value, entry))) as branches:
                    with branches[0]:
                        self._replace_worst(heap, (value, entry))
                    # Where a copy that is not relevant fails, so does every later one.
                    with branches[1], self.if_then(self.icmp_signed("==", entry, row)):
                        self.store(stop, at)

    def _counts(self, query: Any, row: Any) -> Any:
        if not self._grouped:
            return ir.IntType(1)(1)
        return self.icmp_signed("!=", self.get("query_groups", query), self.get("groups", row))

    def _grade(self, row: Any, low: Any, stop: Any) -> Any:
        """Searches from `low` on, and moves it up. The next copy is often the next judged row."""
        high, probe = self.variable(stop), self.variable(self.load(low))
        grade = self.variable(INDEX(0))
        with self.repeat(lambda: self.icmp_signed("<", self.load(low), self.load(high))):
            place = self.load(probe)
            judged = self.get("judged", place)
            up, down = (self.icmp_signed(sign, judged, row) for sign in ("<=", ">="))
            self.store(self.select(up, self.add(place, INDEX(1)), self.load(low)), low)
            self.store(self.select(down, place, self.load(high)), high)
            with self.if_then(self.and_(up, down), likely=False):
                self.store(self.get("grades", place), grade)
            self.store(self.lshr(self.add(self.load(low), self.load(high)), INDEX(1)), probe)
        return self.load(grade)

    def _replace_worst(self, heap: Any, new: tuple[Any, Any]) -> None:
        hole, child = self.variable(INDEX(0)), self.variable(INDEX(0))
        last = self.sub(self._depth, INDEX(1))

        def at(place: Any) -> tuple[Any, Any]:
            return self._entry(self.add(heap, place))

        def fill(value: Any, entry: Any) -> None:
            self.write(self.array("values"), self.add(heap, self.load(hole)), value)
            self.write(self.array("entries"), self.add(heap, self.load(hole)), entry)

        def must_sink() -> Any:
            first = self.add(self.shl(self.load(hole), INDEX(1)), INDEX(1))
            left, right = self.least(first, last), self.least(self.add(first, INDEX(1)), last)
            worse = self.add(left, self.zext(self._is_worse(at(right), at(left)), INDEX))
            self.store(worse, child)
            return self.and_(self.icmp_signed("<=", first, last), self._is_worse(at(worse), new))

        with self.repeat(must_sink):
            fill(*at(self.load(child)))
            self.store(self.load(child), hole)
        fill(*new)

    def _entry(self, place: Any) -> tuple[Any, Any]:
        return self.get("values", place, _DOUBLE), self.get("entries", place)

    def _is_worse(self, this: tuple[Any, Any], that: tuple[Any, Any]) -> Any:
        tied = self.fcmp_ordered("==", this[0], that[0])
        later = self.and_(tied, self.icmp_signed(">", this[1], that[1]))
        return self.or_(self.fcmp_ordered("<", this[0], that[0]), later)

    def _first_row(self, run: Any) -> Any:
        return self.get("order", self.get("edges", run))
