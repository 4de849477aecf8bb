"""Intel's AMX: 16 rows of signed bytes times 16 outputs' unsigned codes, into the same exact sums as VNNI gives."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from paley_kernels.cpu.jit.compiler import scratch
from paley_kernels.cpu.jit.ir import LANES, Pointer, Value, call, constant, constants, in_order

ROWS = 16
SMALLEST_BLOCK = 32  # with fewer inputs in a sum, storing it costs more than VNNI's products
ROW_BYTES = 4 * LANES
# Two sets of tile registers take turns, so that one's loads need not wait for the other's products.
INPUTS, CODES, SUMS = (0, 1), (2, 3), ((4, 5), (6, 7))


def instruction(name: str, *operands: int | Value | Pointer) -> None:
    """A bare number is a tile register."""
    call(f"llvm.x86.{name}", "void", 0, *(constant(x, "i8") if isinstance(x, int) else x for x in operands))


@contextmanager
def configured(block: int) -> Iterator[None]:
    """For sums of `block` inputs. The registers are released again, or every switch of threads would save them."""
    row_bytes, rows = zip(*[(block, ROWS)] * 2, *[(ROW_BYTES, block // 4)] * 2, *[(ROW_BYTES, ROWS)] * 4, strict=True)
    configuration = struct.pack("<B15x8H16x8B8x", 1, *row_bytes, *rows)  # the first byte chooses palette 1
    memory = scratch(len(configuration), "i8")
    memory.store(0, constants(configuration, "i8"))
    in_order()
    instruction("ldtilecfg", memory)
    yield
    instruction("tilerelease")


def multiply(turn: int, inputs: Pointer, codes: list[Pointer], sums: list[Pointer]) -> None:
    """A block of `ROWS` rows of `inputs`, by two sets of codes [quads, 16 outputs, 4], into int32 [ROWS, 16]."""
    in_order()
    instruction("tileloadd64", INPUTS[turn], inputs, constant(inputs.stride))
    for register, result, source in zip(CODES, SUMS[turn], codes, strict=True):
        instruction("tileloadd64", register, source, constant(ROW_BYTES))
        instruction("tilezero", result)
        instruction("tdpbsud", result, INPUTS[turn], register)
    for result, to in zip(SUMS[turn], sums, strict=True):
        instruction("tilestored64", result, to, constant(ROW_BYTES))
    in_order()
