"""The engine of a model that embeds or scores. It is used as `Engine` is, and gives each request one output."""

import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from paley.checkpoint import Checkpoint
from paley.core.assembly import cache_manager, describe_engine
from paley.errors import InvalidRequest, LoadError, PaleyError
from paley.execution.memory import Capacity, plan_capacity
from paley.execution.pooling import Input, PoolingRunner
from paley.hardware.device import choose_backend, choose_threads, set_torch_threads
from paley.hardware.neighbours import Neighbours
from paley.messages import FinishReason, Output, Request, Stats
from paley.models import choose_spec, load_as
from paley.models.encoder import Encoder
from paley.models.interface import Model
from paley.options import EngineOptions
from paley.scheduling.scheduler import Scheduler
from paley.scheduling.whole import WholeScheduler
from paley.speculation.config import SpeculativeConfig
from paley_kernels.arithmetic import ceil_div
from paley_kernels.backend import Backend, KernelFault

log = logging.getLogger(__name__)

ENCODER_BUDGETS = {"cpu": 512, "cuda": 8192}  # tokens in a step
NOT_NUMBERS = "the model's hidden states are not finite: the checkpoint is damaged, or it overflows this --dtype"


class PoolingEngine:
    lifelines: Sequence[int] = ()

    @torch.inference_mode()
    def __init__(self, checkpoint: Checkpoint, neighbours: Neighbours | None = None) -> None:
        options = checkpoint.options
        if options.tensor_parallel_size > 1:
            raise LoadError("--tensor-parallel-size is not implemented for a model that embeds or scores")
        if SpeculativeConfig.parse(options.speculative_config or "none"):
            raise LoadError("--speculative-config needs a model that generates text")
        if options.adapters:
            raise LoadError("--lora-modules needs a model that generates text")
        spec = choose_spec(checkpoint, options)
        assert spec and spec.pooling
        set_torch_threads(choose_threads(options))
        self._ops = ops = choose_backend(options, checkpoint.config)
        model = load_as(spec, checkpoint, ops, options)
        if ops.has_own_threads:
            torch.set_num_threads(1)  # PyTorch's idle threads would spin on the cores that the kernels need
        capacity, self._scheduler = _plan(model, ops, options, neighbours)
        model.set_context(capacity.max_length)
        self._token_types = model.spec.token_types if isinstance(model, Encoder) else None
        self._runner = PoolingRunner(model, ops, capacity, spec.pooling)
        try:
            with ops.checking():
                self._runner.warm()
        except KernelFault as error:
            raise LoadError(f"{error} on this GPU; serve with --kernels reference instead") from error
        self.info = replace(describe_engine([model], ops, options, capacity), pooling=spec.pooling)
        self._arrivals = itertools.count()
        self._live: dict[int, Input] = {}
        self._outputs: list[Output] = []
        self._step_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._live or self._outputs)

    def submit(self, request: Request) -> None:
        if request.id in self._live:
            raise ValueError(f"request {request.id} is already in the engine")
        tokens = list(request.prompt)
        try:
            self.info.check_input(tokens)
            if self._token_types and (highest := max(request.token_types, default=0)) >= self._token_types:
                raise InvalidRequest(f"the tokenizer gives the token type {highest}, past the model's type_vocab_size")
        except PaleyError as error:
            self._outputs.append(Output(request.id, finish_reason="error", error=error))
            return
        rank = request.priority, next(self._arrivals)
        state = Input(request.id, tokens, len(tokens), rank, group=request.group, submitted=time.monotonic())
        state.token_types = request.token_types
        self._live[request.id] = state
        self._scheduler.add(state)

    def abort(self, request_id: int) -> None:
        if request_id in self._live:
            self._end(Output(request_id), "abort")

    @torch.inference_mode()
    def step(self, planned: Callable[[], None] | None = None) -> list[Output]:
        try:
            self._advance(planned)
        except BaseException:  # such as Ctrl-C
            self._scheduler.reset()
            self._outputs += [Output(id, finish_reason="error", error="a step was interrupted") for id in self._live]
            self._live.clear()
            raise
        outputs, self._outputs = self._outputs, []
        return outputs

    def stats(self) -> Stats:
        scheduler = self._scheduler
        return Stats(
            running=len(scheduler.running),
            waiting=scheduler.waiting,
            used_pages=scheduler.cache.used_pages,
            step_tokens=self._step_tokens,
            total_preemptions=scheduler.preemptions,
        )

    def check(self) -> None:
        """It needs no other process."""

    def close(self) -> None:
        self._ops.close()

    def _advance(self, planned: Callable[[], None] | None) -> None:
        chunks = self._scheduler.plan()
        self._step_tokens = sum(chunk.count for chunk in chunks)
        if not chunks:
            return
        for chunk in chunks:
            if (state := chunk.sequence).queued_seconds is None:
                state.queued_seconds = time.monotonic() - state.submitted
        if planned:
            planned()
        for state, vector in self._runner.run(chunks):
            if np.isfinite(vector).all():
                self._end(Output(state.id, queued_seconds=state.queued_seconds or 0, pooled=vector.tobytes()), "stop")
            else:
                log.error("Request %d failed: %s", state.id, NOT_NUMBERS)
                self._end(Output(state.id, error=PaleyError(NOT_NUMBERS)), "error")

    def _end(self, output: Output, reason: FinishReason) -> None:
        output.finish_reason = reason
        self._scheduler.end(self._live.pop(output.id))
        self._outputs.append(output)


def _plan(
    model: Model, ops: Backend, options: EngineOptions, neighbours: Neighbours | None
) -> tuple[Capacity, Scheduler[Input]]:
    """No prefix is cached: most pooling reads every row, and an encoder's keys depend on what follows them."""
    if not isinstance(model, Encoder):
        capacity = plan_capacity([model], ops, options, neighbours=neighbours)
        cache = cache_manager(capacity, prefix_caching=False)
        return capacity, Scheduler(cache, slots=capacity.slots, budget=capacity.max_rows)
    if options.kv_cache_dtype != "auto":
        raise LoadError("--kv-cache-dtype has no use for an encoder, which keeps no keys between steps")
    length = options.max_model_len or model.max_length
    if length > model.max_length:
        raise LoadError(f"--max-model-len {length} is more than the {model.max_length} positions of this model")
    budget = options.max_num_batched_tokens or ENCODER_BUDGETS[ops.device.type]
    rows = max(budget, length)
    slots = min(options.max_num_seqs, budget)
    pages = ceil_div(rows, options.block_size) + slots  # each input may leave its last page all but empty
    capacity = Capacity(length, rows, 0, slots, pages, options.block_size, ops.cache_dtype)
    return capacity, WholeScheduler(cache_manager(capacity, prefix_caching=False), slots=slots, budget=budget)
