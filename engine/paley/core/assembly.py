"""Builds an engine's parts from its options: back end, model, memory plan, scheduler, runner and speculator."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from paley.checkpoint import Checkpoint
from paley.errors import LoadError
from paley.execution.layout import Costs
from paley.execution.memory import Capacity, plan_capacity
from paley.execution.runner import Runner
from paley.execution.state import RequestState
from paley.execution.warmup import rehearse, warm
from paley.formats.summary import attention_steps
from paley.hardware.device import choose_backend, choose_threads, set_torch_threads
from paley.hardware.neighbours import Neighbours
from paley.messages import EngineInfo
from paley.models import load_model
from paley.models.adapters import load_adapted
from paley.models.interface import Model, Predictor
from paley.models.vision import add_vision
from paley.options import EngineOptions
from paley.scheduling.cache import CacheManager
from paley.scheduling.pages import PagePool
from paley.scheduling.scheduler import Scheduler
from paley.scheduling.states import States
from paley.scheduling.windows import Windows
from paley.speculation.config import SpeculativeConfig
from paley.speculation.draft_model import DraftModel
from paley.speculation.drafters import Drafter, MultiTokenPrediction, PromptLookup
from paley.speculation.speculator import Speculator
from paley_kernels.backend import Backend
from paley_kernels.operands import State

# On a CPU a prompt token costs about as much as a stream's, so this bounds how long a new prompt delays the streams.
CPU_PROMPT_SHARE = 4


class Parts(NamedTuple):
    info: EngineInfo
    scheduler: Scheduler[RequestState]
    runner: Runner
    speculator: Speculator | None


@torch.inference_mode()
def assemble(
    checkpoint: Checkpoint, options: EngineOptions, overlap: bool | None, neighbours: Neighbours | None
) -> Parts:
    speculation = SpeculativeConfig.parse(options.speculative_config or "none")
    model: Model
    if options.tensor_parallel_size > 1:
        if speculation and speculation.method != "ngram":
            drafter = "a draft model" if speculation.model else "mtp"
            raise LoadError(f"--speculative-config with {drafter} cannot be combined with --tensor-parallel-size")
        from paley.parallel import load_parallel

        ops, model = load_parallel(checkpoint, options)
    else:
        set_torch_threads(choose_threads(options))
        ops = choose_backend(options, checkpoint.config)
        load = load_adapted if options.adapters else load_model
        model = load(checkpoint, ops, options, predictor=bool(speculation and speculation.method == "mtp"))
    try:
        images = add_vision(model, checkpoint, options)
        parts = _around(model, ops, options, speculation, overlap, neighbours)
        return parts._replace(info=replace(parts.info, images=images))
    except BaseException:
        model.close()
        raise


def _around(
    model: Model,
    ops: Backend,
    options: EngineOptions,
    speculation: SpeculativeConfig | None,
    overlap: bool | None,
    neighbours: Neighbours | None,
) -> Parts:
    on_cpu = ops.device.type == "cpu"
    # Guesses pay only where a step with them is replayed as cheaply as one without.
    replays = not options.enforce_eager if ops.records_graphs else ops.batch_invariant
    if options.speculative_config is None and replays and model.recordable:
        speculation = SpeculativeConfig()
    if options.batch_invariant and model.implementation != "native":
        raise LoadError("--batch-invariant needs a native model, and this one runs on transformers' code")
    if speculation and not model.paged:
        raise LoadError("--speculative-config needs a model that runs on the paged cache")
    draft = _load_draft(speculation, model, ops, options) if speculation and speculation.model else model.predictor
    models = [model, draft] if draft else [model]
    if ops.has_own_threads:
        torch.set_num_threads(1)  # PyTorch's idle threads would spin on the cores that the kernels need
    capacity = plan_capacity(models, ops, options, rehearse, neighbours)
    model.set_context(capacity.max_length)
    if draft and not model.predictor:
        draft.set_context(min(capacity.max_length, draft.max_length))
    overlap = (not on_cpu if overlap is None else overlap) and model.paged and not draft
    runner = warm(Runner(model, ops, capacity, overlap=overlap), options)
    scheduler = Scheduler[RequestState](
        cache_manager(capacity, prefix_caching=options.enable_prefix_caching and model.paged),
        slots=capacity.slots,
        budget=capacity.max_rows,
        prompt_share=CPU_PROMPT_SHARE if on_cpu and not options.max_num_batched_tokens else None,
        on_vacate=model.release,
    )
    speculator = None
    if speculation:
        drafter = _model_drafter(draft, runner, options) if draft else PromptLookup(speculation)
        speculator = Speculator(speculation, drafter, scheduler, ops.device.type)

    return Parts(describe_engine(models, ops, options, capacity), scheduler, runner, speculator)


def describe_engine(models: list[Model], ops: Backend, options: EngineOptions, capacity: Capacity) -> EngineInfo:
    model = models[0]
    return EngineInfo(
        device=ops.device.type,
        kernels=ops.name,
        dtype=options.dtype if ops.mixes_dtypes else str(ops.dtype).removeprefix("torch."),
        model_impl=model.implementation,
        kv_cache_dtype=str(capacity.cache_dtype).removeprefix("torch."),
        vocab_size=model.vocab_size,
        max_model_len=capacity.max_length,
        pages=capacity.pages,
        page_size=capacity.page_size,
        weight_bytes=sum(loaded.weight_bytes for loaded in models),
        adapters=tuple(options.adapters),
        threads=choose_threads(options),
        tensor_parallel_size=options.tensor_parallel_size,
        cache_bytes=Costs.of(models, ops, capacity.page_size, capacity.cache_dtype).nbytes(capacity.pools),
        matrices=model.matrices,
        attention_transforms=attention_steps(model.cache_specs),
    )


def cache_manager(capacity: Capacity, *, prefix_caching: bool) -> CacheManager:
    size = capacity.page_size
    return CacheManager(
        PagePool(capacity.pages, size),
        Windows(PagePool(capacity.window_pages, size), capacity.window) if capacity.window_pages else None,
        States(capacity.states, size, capacity.snapshot_stride, snapshots=prefix_caching) if capacity.states else None,
        prefix_caching=prefix_caching,
    )


def _model_drafter(draft: Model, served: Runner, options: EngineOptions) -> Drafter:
    capacity = replace(served.capacity, window_pages=0)  # it may lag behind the served model's window
    if isinstance(draft, Predictor):
        drafter = MultiTokenPrediction(draft, served, capacity)
        warm(drafter.runner, options)
        return drafter
    return DraftModel(warm(Runner(draft, served.ops, capacity), options), served.model.sampled_vocab_size)


def _load_draft(config: SpeculativeConfig, served: Model, ops: Backend, options: EngineOptions) -> Model:
    not_for_drafts: dict[str, Any] = {
        "quantization": None,
        "max_model_len": None,
        "tokenizer": None,
        "hf_overrides": {},
    }
    options = replace(options, model=str(config.model), revision=config.revision, **not_for_drafts)
    draft = load_model(Checkpoint.open(options), ops, options)
    if draft.vocab_size != served.vocab_size:
        raise LoadError(
            f"--speculative-config: the draft has {draft.vocab_size} tokens and the served model {served.vocab_size}"
        )
    if not draft.paged:
        raise LoadError("--speculative-config needs a draft model that runs on the paged cache")
    if any(isinstance(spec, State) for spec in draft.cache_specs):
        raise LoadError("--speculative-config: a draft model with recurrent layers is not implemented")
    return draft
