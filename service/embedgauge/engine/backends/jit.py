"""Writing a function in LLVM's IR, and compiling it for this CPU in hundredths of a second."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

INDEX, POINTER = ir.IntType(64), ir.PointerType()
REALS = {32: ir.FloatType(), 64: ir.DoubleType()}
_FEATURES = llvm.get_host_cpu_features()
HAS_AVX2 = bool(_FEATURES.get("avx2") and _FEATURES.get("fma"))
VECTOR_BITS = 512 if _FEATURES.get("avx512f") else 256
_LLVM_LOCK = threading.Lock()


class Program(ir.IRBuilder):  # type: ignore[misc]
    """A function that takes some pointers, then some integers, and returns nothing."""

    def __init__(self, pointers: int, integers: int) -> None:
        kinds = [ctypes.c_void_p] * pointers + [ctypes.c_int64] * integers
        self._prototype = ctypes.CFUNCTYPE(None, *kinds)
        signature = ir.FunctionType(ir.VoidType(), [POINTER] * pointers + [INDEX] * integers)
        super().__init__(ir.Function(ir.Module(), signature, "run").append_basic_block())

    def read(self, array: Any, index: Any, kind: Any) -> Any:
        """One element or, where `kind` is a vector, several from that index on."""
        return self.load(self.place(array, index, kind), typ=kind, align=1)

    def write(self, array: Any, index: Any, value: Any) -> None:
        self.store(value, self.place(array, index, value.type), align=1)

    def place(self, array: Any, index: Any, kind: Any) -> Any:
        return self.gep(array, [index], source_etype=getattr(kind, "element", kind))

    def variable(self, initial: Any) -> Any:
        with self.goto_entry_block():
            variable = self.alloca(initial.type)
        self.store(initial, variable)
        return variable

    def intrinsic(self, name: str, *vectors: Any, fastmath: Sequence[str] = ()) -> Any:
        """One of LLVM's functions that take and give vectors of one type."""
        kind = vectors[0].type
        name = f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}"
        signature = ir.FunctionType(kind, [kind] * len(vectors))
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, vectors, fastmath=fastmath)

    def least(self, this: Any, that: Any) -> Any:
        return self.select(self.icmp_signed("<", this, that), this, that)

    def transposed(self, rows: list[Any]) -> list[Any]:
        """Of a square. Each round swaps the corners of blocks of one size, as x86 likes."""
        rows, count = list(rows), len(rows)
        for size in (1 << power for power in range(count.bit_length() - 1)):
            low = [lane - size + count if lane & size else lane for lane in range(count)]
            for top in (row for row in range(count) if not row & size):
                pair = rows[top], rows[top + size]
                rows[top], rows[top + size] = (
                    self.shuffle_vector(*pair, _lane_numbers([lane + shift for lane in low]))
                    for shift in (0, size)
                )
        return rows

    def spread(self, scalar: Any, lanes: int) -> Any:
        return self.shuffle(self.bitcast(scalar, ir.VectorType(scalar.type, 1)), [0] * lanes)

    def across_lanes(self, combine: Callable[[Any, Any], Any], vector: Any) -> Any:
        """Combines the vector's halves until one lane is left."""
        while half := vector.type.count // 2:
            vector = combine(*(self.shuffle(vector, range(at, at + half)) for at in (0, half)))
        return vector

    def strips(self, start: Any, stop: Any, step: int) -> list[tuple[Any, Any, int]]:
        """(start, stop, step) of the elements that fill whole steps, then of the rest."""
        rest = self.sub(stop, self.urem(self.sub(stop, start), INDEX(step)))
        return [(start, rest, step), (rest, stop, 1)]

    @contextmanager
    def repeat(self, condition: Callable[[], Any]) -> Iterator[None]:
        test, body, after = (self.append_basic_block() for _ in range(3))
        self.branch(test)
        self.position_at_end(test)
        self.cbranch(condition(), body, after)
        self.position_at_end(body)
        yield
        self.branch(test)
        self.position_at_end(after)

    @contextmanager
    def loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        counter = self.variable(start)
        with self.repeat(lambda: self.icmp_signed("<", self.load(counter), stop)):
            index = self.load(counter)
            yield index
            self.store(self.add(index, INDEX(step)), counter)

    def compile(self) -> Callable[..., None]:
        self.ret_void()
        with _LLVM_LOCK:
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            machine = llvm.Target.from_default_triple().create_target_machine(
                llvm.get_host_cpu_name(), _FEATURES.flatten(), jit=True
            )
            module = llvm.parse_assembly(str(self.module))
            passes = llvm.create_new_module_pass_manager()
            passes.add_sroa_pass()
            passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
            engine = llvm.create_mcjit_compiler(module, machine)
            engine.finalize_object()
            compiled: Any = self._prototype(engine.get_function_address("run"))
        compiled.engine = engine  # which owns the machine code
        return compiled  # type: ignore[no-any-return]

    def shuffle(self, vector: Any, lanes: Sequence[int]) -> Any:
        return self.shuffle_vector(vector, vector, _lane_numbers(lanes))


def _lane_numbers(lanes: Sequence[int]) -> Any:
    return ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
