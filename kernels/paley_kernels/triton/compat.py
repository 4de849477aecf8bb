"""Every use of Triton's private parts. Tested with Triton 3.6.0 and 3.9. Of llvmlite, only the public API is used."""

import os
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler.code_generator import ASTFunction
from triton.language import core
from triton.runtime import interpreter

# NumPy has no such types, so the interpreter holds their bits in unsigned integers.
HELD_AS_BITS = {"bf16": (torch.bfloat16, torch.uint16), "fp8e4nv": (torch.float8_e4m3fn, torch.uint8)}


@cache
def overwrites_operands(capability: int) -> bool:
    """Whether the assembler reuses the registers of a product that is still running when a loop goes round.

    Only Hopper reads them late. It was mended in CUDA 13.3: https://github.com/triton-lang/triton/issues/9433
    """
    if capability != 90 or triton.knobs.runtime.interpret:
        return False
    return tuple(map(int, get_ptxas(capability).version.split("."))) < (13, 3)


@cache
def settle() -> None:
    """Makes the supported releases run the kernels alike."""
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # the default up to 3.9, which warns that it will change
    if triton.__version__.startswith("3.6."):
        # It fails at `operand is None` if the operand is a tuple with None or a string in it.
        core._type_for_tuple_values = _tuple_type
        # It fixes a tuple's type before it fills the tuples within, and so loses their constants.
        deserialize = ASTFunction.deserialize
        ASTFunction.deserialize = lambda *arguments: _retyped(deserialize(*arguments))
    if triton.knobs.runtime.interpret:
        _repair_interpreter()


def _tuple_type(values: Any, fields: Any = None) -> Any:
    types = [value.type if isinstance(value, core.base_value) else core.constexpr_type(value) for value in values]
    return core.tuple_type(types, fields)


def _retyped(value: Any) -> Any:
    if isinstance(value, core.tuple):
        value.type = _tuple_type([_retyped(member) for member in value.values], value.type.fields)
    return value


def _values(handle: Any) -> Any:
    if handle.dtype.name not in HELD_AS_BITS:
        return handle.data
    return torch.from_numpy(np.array(handle.data)).view(HELD_AS_BITS[handle.dtype.name][0]).float().numpy()


def _handle(values: Any, dtype: Any) -> Any:
    if dtype.name not in HELD_AS_BITS:
        return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
    narrow, bits = HELD_AS_BITS[dtype.name]
    return interpreter.TensorHandle(torch.from_numpy(np.array(values, np.float32)).to(narrow).view(bits).numpy(), dtype)


def _repair_interpreter() -> None:
    """Left alone, it computes on the raw bits of bfloat16, rounds narrow floats wrongly, gives a comparison the type of
    its operands, multiplies integer matrices without BLAS, patches the whole language again at each call of a device
    function, and in Triton 3.6 cannot loop to a bound that is known only at run time.
    """
    builder = interpreter.interpreter_builder
    plain_binary, plain_patch = builder.binary_op, interpreter._patch_lang_tensor
    plain_launch, plain_call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__

    def convert(source: Any, target: Any, rounding: Any = None) -> Any:
        return _handle(_values(source), target.scalar)

    def binary(left: Any, right: Any, operation: Any) -> Any:
        if left.dtype.name == "bf16":
            result = operation(_values(left), _values(right))
        elif (plain := plain_binary(left, right, operation)).data.dtype == bool:
            result = plain.data
        else:
            return plain
        return _handle(result, tl.int1 if result.dtype == bool else left.dtype)

    def dot(left: Any, right: Any, total: Any, *precision: Any) -> Any:
        # In float64, since BLAS orders a sum by the row's place in the tile, and tensor cores do not.
        return _handle(_values(left).astype(np.float64) @ _values(right).astype(np.float64) + total.data, total.dtype)

    def patch_tensor(tensor: Any, scope: Any) -> None:
        plain_patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    def launch(*arguments: Any, **options: Any) -> None:
        with np.errstate(all="ignore"):  # lanes that a mask discards may hold anything
            plain_launch(*arguments, **options)

    def call(function: Any, *arguments: Any, **options: Any) -> Any:
        if core.is_builtin(core.reshape):  # not patched yet in this launch
            return plain_call(function, *arguments, **options)
        return function.rewrite()(*arguments, **options)

    builder.cast_impl = builder.create_fp_to_fp = convert
    builder.get_bf16 = lambda value: _handle(np.array([value]), tl.bfloat16)
    builder.binary_op, builder.create_dot = binary, dot
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang_tensor = patch_tensor
    interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__ = launch, call
