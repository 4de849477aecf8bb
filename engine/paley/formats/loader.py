"""What a model needs of a checkpoint. It asks by module name and never learns the format."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paley.errors import LoadError
from paley.formats.base import Format, Loaded, Module
from paley.formats.experts import expert_modules
from paley.formats.quantizers import HQQ_GROUP, half_quadratic, round_to_nearest
from paley.formats.summary import Tally
from paley.formats.table import Table
from paley.formats.transforms import rotation_of, sylvester
from paley.hardware import heap
from paley_kernels.backend import Backend, Linear
from paley_kernels.operands import Attention
from paley_kernels.reference.rows import quantize
from paley_kernels.weights import Codes, Projection, take_rows

logger = logging.getLogger(__name__)

HQQ_BITS = {"hqq8": 8, "hqq4": 4, "hqq3": 3, "hqq2": 2}
HEAD_HADAMARD = 64


@dataclass(frozen=True)
class Vocabulary:
    embedding: Table
    head: Linear  # the embedding's matrix itself where one copy serves both


class Weights:
    """Each method raises `LoadError`, with the name, if a tensor is missing or has another shape."""

    def __init__(self, source: Format, ops: Backend, quantization: str | None) -> None:
        self.source = source
        self.store = source.store
        self.ops = ops
        self.hqq_bits = _bits_to_quantize(quantization, source)
        self.tally = Tally()
        self._expanded: Counter[str] = Counter()

    def has(self, name: str) -> bool:
        """Whether the checkpoint has this tensor, or any tensor under this module."""
        return name in self.store or name in self.store.modules

    def tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """A tensor that is never quantized, such as a norm's weight: float32, contiguous, on the back end's device."""
        return self.source.tensor(name, tuple(shape)).to(self.ops.device, torch.float32)

    def projection(
        self, module: str, outputs: int, inputs: int, *, bias: bool = False, transposed: bool = False
    ) -> Projection:
        """A linear module, with its transforms and roundings. GPT-2's `Conv1D` is stored `transposed`."""
        return self._complete(
            self._matrix(Module(module, outputs, inputs, "transposed" if transposed else "linear")), bias
        )

    def experts(
        self,
        module: str,
        count: int,
        hidden: int,
        width: int,
        *,
        gated: bool = True,
        bias: bool = False,
        interleaved: bool = False,
    ) -> Iterator[tuple[list[Projection], Projection]]:
        """Each expert's way up, with the gate's rows first, and its way down. `module` is the parent of the experts.

        With `interleaved`, a module that is both gate and way up has them in its even and odd rows, as in gpt-oss.
        """
        for modules in expert_modules(self.store, module, count, hidden, width, gated, interleaved):
            *up, down = (self._complete(self._matrix(each), bias) for each in modules)
            yield (_even_and_odd(up[0]) if interleaved and len(up) == 1 else [*up]), down

    def table(self, module: str, rows: int, width: int) -> Table:
        """An embedding module."""
        return self._table(self._rows(self._matrix(Module(module, rows, width, "embedding"))))

    def vocabulary(
        self,
        embedding: str,
        head: str,
        size: int,
        width: int,
        *,
        tied: bool,
        bias: bool = False,
        logit_scale: Tensor | None = None,
    ) -> Vocabulary:
        """The token embedding and the output head, packed."""
        modules = [Module(embedding, size, width, "embedding"), Module(head, size, width, "head")]
        # A tied model stores its matrix under either name, or under both; if the two differ, each is believed.
        stored = [module for module in modules if not tied or self._has_matrix(module)] or modules[:1]
        matrices = [self._matrix(module) for module in stored]
        if tied and _equal(matrices[0], matrices[-1]):
            del matrices[1:]
        rows = self._rows(replace(matrices[0], module=modules[0]))
        output = replace(self._complete(replace(matrices[-1], module=modules[1]), bias), output_scale=logit_scale)
        if isinstance(output.weight, Tensor) and self.ops.wants_int8_head and (self.source.quantized or self.hqq_bits):
            output = self._in_int8(output, output.weight)
            self.tally.note(output)
        if output.weight is rows.weight:
            both = self.ops.pack([replace(output, module=rows.module, shared_with=output.module)])
            return Vocabulary(Table(self.ops, both, rows), both)
        return Vocabulary(self._table(rows), self.ops.pack([output]))

    def attention(self, module: str, class_name: str, layer: Attention) -> Attention:
        """`layer` with the rotations and roundings that the checkpoint puts on queries, keys and values."""
        return self.source.attention(module, class_name, layer)

    def ignore(self, name: str) -> None:
        """Account for a tensor or a whole module that, if stored, has no effect, such as a saved RoPE table."""
        self.store.ignore(name)

    def unread(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each stored tensor that has not been asked for yet."""
        return {name: self.store.entry(name).shape for name in self.store.unread}

    def finish(self) -> None:
        """Raise `LoadError` if a stored tensor was never asked for."""
        self.source.finish()
        heap.trim()
        for reason, count in self._expanded.items():
            logger.warning(
                "%d quantized matrices are held as floats, with no gain in memory or speed: %s", count, reason
            )

    def _in_int8(self, head: Loaded, weight: Tensor) -> Loaded:
        """A few columns of a head are large in every row. Rotating spreads them, which halves the loss by rounding."""
        untouched = head.input_rotation is head.input_rounding is head.input_order is None
        block = math.gcd(head.inputs, HEAD_HADAMARD) if untouched else 1
        if block > 1:
            head = replace(head, input_rotation=rotation_of(sylvester(block), self.ops.device, scale=block**-0.5))
        codes = round_to_nearest(weight, 8, head.inputs, torch.float32, hadamard=block)
        return replace(head, weight=codes, format=f"{head.format}, rounded to int8")

    def _has_matrix(self, module: Module) -> bool:
        return any(f"{module.name}.{part}" in self.store for part in ("weight", "weight_packed", "W_q", "qweight"))

    def _matrix(self, module: Module) -> Loaded:
        loaded = Format.matrix(self.source, module) if module.role == "stacked" else self.source.matrix(module)
        if isinstance(loaded.weight, Codes):
            return loaded
        if loaded.expanded_because:
            return self._expand(loaded, loaded.weight, loaded.expanded_because)
        if self.hqq_bits and module.worth_quantizing:
            scale_dtype = torch.float32 if self.ops.exact else torch.float16
            codes = half_quadratic(loaded.weight.to(self.ops.device), self.hqq_bits, HQQ_GROUP, scale_dtype)
            return replace(loaded, weight=codes, format=f"hqq{self.hqq_bits}, groups of {codes.group}, axis 1")
        return loaded

    def _expand(self, loaded: Loaded, values: Tensor, reason: str | None) -> Loaded:
        if reason:
            self._expanded[reason] += 1
        narrow = torch.bfloat16 if self.ops.dtype == torch.bfloat16 else torch.float16
        return replace(loaded, weight=values if self.ops.exact else values.to(narrow), expanded_because=reason)

    def _complete(self, loaded: Loaded, bias: bool) -> Loaded:
        vector = self.tensor(f"{loaded.module.name}.bias", (loaded.outputs,)) if bias else None
        loaded = replace(loaded if loaded.module.role == "stacked" else self.source.with_steps(loaded), bias=vector)
        self.tally.note(loaded)
        return loaded

    def _table(self, rows: Loaded) -> Table:
        self.tally.note(rows)
        return Table(self.ops, self.ops.pack([replace(rows, output_rotation=None)]), rows)

    def _rows(self, loaded: Loaded) -> Loaded:
        """An embedding. No look-up rounds its rows, so where the checkpoint asks for that, all are rounded now."""
        loaded = self.source.with_steps(loaded)
        if loaded.input_rotation or loaded.input_rounding:
            raise LoadError(f"{loaded.module.name} takes token ids, which cannot be transformed or quantized")
        if loaded.output_rounding is None:
            return loaded
        matrix = loaded.weight.decode() if isinstance(loaded.weight, Codes) else loaded.weight.float()
        rows = matrix if loaded.input_order is None else matrix[:, loaded.input_order.argsort()]
        rows = quantize(rows.to(self.ops.device), loaded.output_rounding)
        reason = "an embedding's outputs are quantized" if isinstance(loaded.weight, Codes) else None
        return self._expand(replace(loaded, input_order=None, output_rounding=None), rows, reason)


def _bits_to_quantize(quantization: str | None, source: Format) -> int | None:
    if quantization is None:
        return None
    if quantization in source.names:
        logger.info("--quantization %s is not needed: the checkpoint names its own format", quantization)
        return None
    if source.quantized:
        raise LoadError(f"--quantization {quantization} does not match the checkpoint, which is {source.names[-1]}")
    if quantization not in HQQ_BITS:
        raise LoadError(
            f"--quantization {quantization} is not one of {', '.join(HQQ_BITS)}, and the checkpoint is float"
        )
    return HQQ_BITS[quantization]


def _even_and_odd(fused: Loaded) -> list[Projection]:
    if fused.output_rotation or fused.output_rounding:
        raise LoadError(f"{fused.module.name} has interleaved rows, so its outputs cannot be transformed or quantized")
    module = replace(fused.module, outputs=fused.outputs // 2)
    return [replace(take_rows(fused, torch.arange(first, fused.outputs, 2)), module=module) for first in (0, 1)]


def _equal(first: object, second: object) -> bool:
    """Of two matrices as they were read, whatever their modules."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or torch.equal(first, second)
    if isinstance(first, Loaded) and isinstance(second, Loaded):
        return _equal(first.weight, second.weight) and _equal(first.input_order, second.input_order)
    if isinstance(first, Codes) and isinstance(second, Codes):
        return all(map(_equal, vars(first).values(), vars(second).values()))
    return type(first) is type(second) and first == second
