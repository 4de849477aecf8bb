"""Turns a kernel and its arguments into machine code, once for each signature, with a cache on disk.

A kernel's arguments may be nested in dataclasses and tuples. Tensors reach it as `Pointer`s, floats as `Value`s and
tuples of floats as `Pointer`s, all read at run time. Everything else, with tensors' dtypes and all their dimensions
but the first, is the signature: constant in the code.
"""

import copy
import dataclasses
import functools
import hashlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import llvmlite
import numpy as np
import torch
from torch import Tensor

from paley_kernels.cpu.jit import ir
from paley_kernels.cpu.jit.ir import Index, Pointer, Value
from paley_kernels.cpu.jit.linker import link
from paley_kernels.cpu.jit.targets import Target

if TYPE_CHECKING:  # it is imported only for a kernel that is not cached
    from llvmlite.binding import ModuleRef, TargetMachine

Kernel = Callable[..., None]
Traced = Any  # a dataclass whose tensors and floats have become Pointers and Values

# Narrow floats travel as their bits.
ELEMENTS = {"float32": "float", "int32": "i32", "int16": "i16", "float16": "i16", "bfloat16": "i16"} | dict.fromkeys(
    ("uint8", "int8", "float8_e4m3fn"), "i8"
)
PLANNING = -1
SCRATCH_ALIGNMENT = 64

# A kernel is called once with task PLANNING and the number of threads, and answers how many tasks it has. Then it is
# called for each task, with that answer as `count`. If the answer also counts items, in units of ITEM, the pool cuts
# them into runs, and a task gets its run's first item as `task` and its end as `count`.
ITEM = 1 << 32
TASKS_PER_THREAD = 4
SIGNATURE = "i64 @kernel(ptr %arguments, i64 %task, i64 %count, ptr %scratch)"
TASK, COUNT = Value("%task", "i64"), Value("%count", "i64")


class Compiled(NamedTuple):
    address: int
    scratch_bytes: int
    library: object  # owns the code


def planning() -> Value:
    return TASK.equals(PLANNING)


def grid(tasks: Index) -> Value:
    """Declares how many tasks there are, and gives the number of this one."""
    with ir.when(planning()):
        ir.leave(tasks)
    return TASK


def share(items: Index, *, tasks_per_thread: int = TASKS_PER_THREAD) -> tuple[Value, Value]:
    """Cuts `items` into runs, one a task, and gives this task's first and end."""
    if tasks_per_thread == 1:  # even runs: the pool's shrink, which needs a second task for each thread
        task = grid(ir.minimum(items, COUNT))
        return task * items // COUNT, (task + 1) * items // COUNT
    return grid(ir.minimum(items, COUNT * tasks_per_thread) + items * ITEM), COUNT


def my_rows(rows: Pointer) -> Iterator[Value]:
    return ir.loop(*share(rows[0]))


def scratch(count: int, element: str = "float") -> Pointer:
    """Memory of this thread's own, with room to overrun by a vector."""
    function = ir.WRITING.get()
    start = function.scratch_bytes
    function.scratch_bytes += (count * ir.BITS[element] // 8 // SCRATCH_ALIGNMENT + 2) * SCRATCH_ALIGNMENT
    return Pointer((Pointer("%scratch", "i8") + start).name, element, "float32" if element == "float" else "")


class Alike:
    """Arguments of one signature. A kernel gets a function from a run-time index to that argument."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items
        slots: list[int] = []
        (self.signature,) = {flatten(item, slots, []) for item in items}
        self.table = torch.tensor(slots, dtype=torch.int64).view(len(items), -1)


class _Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    stride: int


def flatten(argument: Any, slots: list[int], tensors: list[Tensor]) -> Any:
    """The argument's signature. Its run-time parts go to `slots`, and the tensors among them also to `tensors`."""
    if isinstance(argument, Tensor):
        shape, strides = argument.shape[1:], argument.stride()
        if not (argument[:1] if shape else argument).is_contiguous():
            raise ValueError(f"a kernel needs contiguous rows, not strides {strides}")
        slots.append(argument.data_ptr())
        tensors.append(argument)
        return _Array(str(argument.dtype).removeprefix("torch."), tuple(shape), strides[0] if shape else 1)
    if isinstance(argument, Alike):
        slots.append(argument.table.data_ptr())
        tensors.append(argument.table)
        return Alike, argument.signature
    if isinstance(argument, float):
        slots.append(int(np.float32(argument).view(np.int32)))
        return float
    if isinstance(argument, tuple):
        if argument and all(isinstance(item, float) for item in argument):
            slots += np.array(argument + (0.0,) * (len(argument) % 2), np.float32).view(np.int64).tolist()
            return float, len(argument)
        return tuple, tuple(flatten(item, slots, tensors) for item in argument)
    if dataclasses.is_dataclass(argument):
        return type(argument), tuple(flatten(field, slots, tensors) for field in vars(argument).values())
    return argument


def _trace(argument: Any, slot: ir.Cell, slots: Pointer) -> Any:
    """What the kernel sees of an argument; it reads the slots in the order in which `flatten` wrote them."""

    def take(count: int = 1) -> Pointer:
        slot.value += count
        return slots + (slot.value - count)

    if isinstance(argument, Tensor):
        array = flatten(argument, [], [])
        pointer = ir.address(take()[0], ELEMENTS[array.dtype])
        return dataclasses.replace(pointer, **array._asdict())
    if isinstance(argument, Alike):
        table = ir.address(take()[0], "i64")
        return lambda index: _trace(argument.items[0], ir.Cell(0), table + index * argument.table.shape[1])
    if isinstance(argument, float):
        return take().view("float")[0]
    if isinstance(argument, tuple):
        if argument and all(isinstance(item, float) for item in argument):
            return Pointer(take((len(argument) + 1) // 2).name, "float", shape=(len(argument),))
        return tuple(_trace(item, slot, slots) for item in argument)
    if dataclasses.is_dataclass(argument):
        traced = copy.copy(argument)
        vars(traced).update({name: _trace(field, slot, slots) for name, field in vars(argument).items()})
        return traced
    return argument


def write(kernel: Kernel, arguments: tuple[Any, ...], target: Target) -> tuple[str, int]:
    """The kernel's IR, and the bytes of scratch that it needs."""
    function = ir.Function(target)
    token = ir.WRITING.set(function)
    try:
        kernel(*_trace(arguments, ir.Cell(0), Pointer("%arguments", "i64")))
    finally:
        ir.WRITING.reset(token)
    head = f'define {SIGNATURE} nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" {{'
    lines = [*sorted(function.declarations), head, *function.entry, *function.body, "ret i64 0", "}"]
    return "\n".join(lines), function.scratch_bytes


def machine_for(target: Target) -> "TargetMachine":
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        features=target.features, reloc="pic", codemodel="small"
    )


def optimize(source: str, machine: "TargetMachine") -> "ModuleRef":
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


_compiled: dict[Any, Compiled] = {}
_compiling = threading.Lock()  # engines in several threads share LLVM's context and the linker's names


def compile_kernel(kernel: Kernel, arguments: tuple[Any, ...], signature: Any, target: Target) -> Compiled:
    key = kernel.__module__, kernel.__qualname__, signature, target
    with _compiling:
        if key not in _compiled:
            name = hashlib.sha256(_version() + repr(key).encode()).hexdigest()
            stored = _read_cached(name)
            if stored is None:
                source, scratch_bytes = write(kernel, arguments, target)
                machine = machine_for(target)
                stored = scratch_bytes.to_bytes(8) + machine.emit_object(optimize(source, machine))
                _write_cached(name, stored)
            address, library = link(stored[8:], name)
            _compiled[key] = Compiled(address, int.from_bytes(stored[:8]), library)
    return _compiled[key]


@functools.cache
def _version() -> bytes:
    """Changes with anything that could change a kernel's code."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(llvmlite.__version__.encode() + b"".join(path.read_bytes() for path in sources)).digest()


PARTIAL = ".partial-"
ABANDONED_SECONDS = 60


def _cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "paley"
    return Path(os.environ.get("PALEY_CACHE_DIR") or usual) / "cpu"


def _read_cached(name: str) -> bytes | None:
    with suppress(OSError):
        stored = (_cache_folder() / name).read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:  # a damaged file would be run as code
            return stored[32:]
    return None


def _write_cached(name: str, contents: bytes) -> None:
    with suppress(OSError):  # with no cache, a start takes a few seconds longer
        folder = _cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as partial:
            file = Path(partial) / name
            file.write_bytes(hashlib.sha256(contents).digest() + contents)
            file.replace(folder / name)
        for left in folder.glob(f"{PARTIAL}*"):  # by a process that was killed as it wrote
            if left.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                shutil.rmtree(left)
