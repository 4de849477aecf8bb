"""Makes the releases of Triton that Paley supports compile its kernels alike."""

import os
from functools import cache
from typing import Any

import triton
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler.code_generator import ASTFunction
from triton.language import core


def _tuple_type(values: Any, fields: Any = None) -> Any:
    types = [value.type if isinstance(value, core.base_value) else core.constexpr_type(value) for value in values]
    return core.tuple_type(types, fields)


def _retyped(value: Any) -> Any:
    if isinstance(value, core.tuple):
        value.type = _tuple_type([_retyped(member) for member in value.values], value.type.fields)
    return value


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
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # the default up to 3.9, which warns that it will change
    if triton.__version__.startswith("3.6."):
        # It fails at `operand is None` if the operand is a tuple with None or a string in it.
        core._type_for_tuple_values = _tuple_type
        # It fixes a tuple's type before it fills the tuples within, and so loses their constants.
        deserialize = ASTFunction.deserialize
        ASTFunction.deserialize = lambda *arguments: _retyped(deserialize(*arguments))
