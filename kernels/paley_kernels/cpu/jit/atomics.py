"""Words of 64 bits that threads or processes share. Whatever was written before one is, is seen after it is read."""

from paley_kernels.cpu.jit import simd
from paley_kernels.cpu.jit.ir import Cell, Index, Pointer, Value, assign, call, constant, line, when

LINE = 8  # words in a cache line; words that different threads fight over get a line each
SPINS_PER_YIELD = 128


def read(at: Pointer) -> Value:
    return Value(assign(f"load atomic i64, {at} seq_cst, align 8"), "i64")


def publish(at: Pointer, value: Index) -> None:
    line(f"store atomic {constant(value)}, {at} seq_cst, align 8")


def update(how: str, at: Pointer, value: Index) -> Value:
    """Gives the old value."""
    return Value(assign(f"atomicrmw {how} {at}, {constant(value)} seq_cst"), "i64")


def spin(spins: Cell) -> None:
    spins.value += 1
    simd.spin_hint()
    with when((spins.value % SPINS_PER_YIELD).equals(0)):
        call("sched_yield", "i32", 0)
