"""LoRA adapters on a native model. Each row of a step has an adapter's number, and 0 is the base model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from paley.checkpoint import Checkpoint
from paley.checkpoint.peft import CONFIG, MERGE, Adapter, read_adapter
from paley.errors import LoadError
from paley.formats.base import Loaded
from paley.formats.compressed.config import FUSED_LOCATIONS
from paley.formats.loader import Weights
from paley.hardware.transfer import Buffer
from paley.models import choose_spec, layout, load_as
from paley.models.interface import Model
from paley.models.modules import Modules, Operation
from paley.models.spec import DecoderSpec
from paley.options import EngineOptions
from paley.scheduling.sequence import Chunk
from paley_kernels.adapters import LowRank, Update, stack_updates
from paley_kernels.backend import Backend
from paley_kernels.operands import RowFunction
from paley_kernels.weights import Codes, Projection


class AdapterRows:
    """Each row's adapter, in a buffer that stays in place, as recorded steps need."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, max_rows: int) -> None:
        self.numbers = Buffer(max_rows, self._device)

    def load(self, chunks: list[Chunk]) -> None:
        self.numbers.fill([chunk.sequence.adapter for chunk in chunks for _ in range(chunk.count + len(chunk.draft))])


def load_adapted(checkpoint: Checkpoint, ops: Backend, options: EngineOptions, predictor: bool) -> Model:
    """The model with the adapters of `options`, numbered from 1 in their order."""
    spec = choose_spec(checkpoint, options)
    if spec is None:
        raise LoadError(f"--lora-modules needs a native model, and this one runs on transformers' code. {MERGE}")
    unused: dict[str, dict[str, Update]] = {}
    for name, source in options.adapters.items():
        with _blaming(name):
            adapter = read_adapter(source, options.download_dir)
            _check_basis(adapter, checkpoint)
            unused[name] = {_under_root(module, spec): update for module, update in adapter.updates.items()}
    rows = AdapterRows(ops.device)
    model = load_as(spec, checkpoint, ops, options, partial(_AdaptedModules, unused, rows), predictor)
    for name, updates in unused.items():
        if updates:
            more = f" and {len(updates) - 1} more" if len(updates) > 1 else ""
            raise LoadError(
                f"the adapter {name} changes {min(updates)}{more}. Either it is for another model, or that is the "
                f"output head, an expert, kv_b_proj or part of a vision tower, which cannot be adapted. {MERGE}"
            )
    model.adapters = rows
    return model


class _AdaptedModules(Modules):
    """Takes each module's updates out of `unused`, which has them by adapter."""

    def __init__(
        self,
        unused: dict[str, dict[str, Update]],
        rows: AdapterRows,
        spec: DecoderSpec,
        weights: Weights,
        ops: Backend,
        max_model_len: int | None,
    ) -> None:
        super().__init__(spec, weights, ops, max_model_len)
        self._unused = unused
        self._rows = rows

    def replicated(self, parts: Sequence[Projection]) -> Operation:
        base, ops, rows = super().replicated(parts), self.ops, self._rows
        modules = tuple(self._low_ranks(parts))
        if not modules:
            return base
        self.nbytes += sum(module.nbytes for module in modules)

        def adapted(
            x: Tensor, *, before: RowFunction | None = None, residual: Tensor | None = None, float32: bool = False
        ) -> Tensor:
            out = base(x, before=before, residual=residual, float32=float32)
            ops.adapt(out, x, modules, rows.numbers.tensor[: len(x)], before)
            return out

        return adapted

    def _low_ranks(self, parts: Sequence[Projection]) -> Iterator[LowRank]:
        column = 0
        for part in parts:
            if isinstance(part, Loaded) and any(updates := [self._take(name, part) for name in self._unused]):
                # Eight bits of an update lose far less than its module's own codes have, and decode reads half as much.
                narrow = torch.int8 if isinstance(part.weight, Codes) else torch.float16
                yield stack_updates(updates, column, torch.float32 if self.ops.exact else narrow, self.ops.keep)
            column += part.outputs

    def _take(self, adapter: str, part: Loaded) -> Update | None:
        update = self._unused[adapter].pop(_under_root(part.module.name, self.spec), None)
        if update is None:
            return None
        if (shape := (update.up.shape[1], update.down.shape[1])) != part.module.shape:
            raise LoadError(
                f"the adapter {adapter} is for another model: its {part.module.name} has shape {list(shape)}, "
                f"and this model's {list(part.module.shape)}"
            )
        # That scale is the model's own, which follows the module.
        return update if part.output_scale is None else Update(update.down, update.up * part.output_scale.cpu())


def _under_root(module: str, spec: DecoderSpec) -> str:
    """An adapter may have been trained inside a wrapper and be served without, or the other way round."""
    return min((module.removeprefix(root) for root in (spec.names.root, *layout.ROOTS)), key=len)


def _check_basis(adapter: Adapter, checkpoint: Checkpoint) -> None:
    """Balancing, or a transform with no online half such as SpinQuant's R1, changes the inputs of modules."""
    if checkpoint.config.get("balanced_channels"):
        raise LoadError(
            "the model has balanced_channels, which rescales its modules' inputs: merge the adapter before "
            "quantizing, or quantize with a --scheme"
        )
    transforms = (checkpoint.config.get("quantization_config") or {}).get("transform_config") or {}
    if adapter.base == checkpoint.options.model:
        return
    for group, scheme in transforms.get("config_groups", {}).items():
        if {entry.get("location") in FUSED_LOCATIONS for entry in scheme.get("apply", ())} == {True}:
            raise LoadError(
                f"the model's transform {group} is fused into its weights, so it takes only adapters that were trained "
                f"on this very checkpoint, and base_model_name_or_path in {CONFIG} names {adapter.base or 'none'}"
            )


@contextmanager
def _blaming(adapter: str) -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise LoadError(f"cannot load the adapter {adapter}: {error}") from None
