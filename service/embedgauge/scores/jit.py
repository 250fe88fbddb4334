"""Writing a function in LLVM's IR, and compiling it for this CPU in hundredths of a second."""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

INDEX, POINTER = ir.IntType(64), ir.PointerType()
REALS = {32: ir.FloatType(), 64: ir.DoubleType()}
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
                llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), jit=True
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
