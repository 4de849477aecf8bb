"""The engine: requests go in, and each `step()` gives what they gained. Its steps are synchronous."""

import itertools
import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from paley.checkpoint import Checkpoint
from paley.core.assembly import assemble
from paley.errors import PaleyError
from paley.execution.images import ImageQueue
from paley.execution.runner import Launched, Result
from paley.execution.state import RequestState
from paley.hardware.neighbours import Neighbours
from paley.messages import FinishReason, Logprob, Output, Request, Stats
from paley.options import EngineOptions
from paley.sampling.sampler import NO_TOKEN, Sampling

log = logging.getLogger(__name__)

NOT_NUMBERS = "the model's logits are not finite: the checkpoint is damaged, or it overflows this --dtype"


class Engine:
    def __init__(
        self,
        options: EngineOptions,
        *,
        checkpoint: Checkpoint | None = None,
        overlap: bool | None = None,
        grammars: bool = True,
        neighbours: Neighbours | None = None,
    ) -> None:
        """With `overlap`, the default on a GPU, a step is launched before the last one is collected.

        Without `grammars` it needs neither llguidance nor a tokenizer. With `neighbours` it shares a memory plan.
        """
        checkpoint = checkpoint or Checkpoint.open(options)
        self._grammars = None
        self.info, self.scheduler, self.runner, self._speculator = assemble(checkpoint, options, overlap, neighbours)
        self.lifelines = self.runner.model.lifelines
        if grammars:
            from paley.sampling.grammar import Grammars

            self._grammars = Grammars(checkpoint, self.info.vocab_size)
        self._images = None
        if images := self.runner.model.images:
            self._images = ImageQueue(images, self.info.threads)
            self.scheduler.embedded = images.embeddings
        self._seeds = random.Random(options.seed)
        self._arrivals = itertools.count()
        self._live: dict[int, RequestState] = {}
        self._compiling: list[RequestState] = []  # they wait for their grammar
        self._in_flight: Launched | None = None
        self._outputs: list[Output] = []
        self._step_tokens = 0
        self._released = False

    @property
    def busy(self) -> bool:
        return bool(self._live or self._outputs or self._in_flight)

    def submit(self, request: Request) -> None:
        """Whatever becomes of it, a step will give its last output."""
        if request.id in self._live:
            raise ValueError(f"request {request.id} is already in the engine")
        params, prompt = request.params, list(request.prompt)
        try:
            self.info.check(prompt, params)
            adapter = self.info.adapter_number(request.adapter)
            if request.grammar and not self._grammars:
                raise PaleyError("this engine was started without grammars")
            if request.images and not self._images:
                raise PaleyError(f"images are refused, since {self.info.images}")
            constraint = self._grammars.start(request) if self._grammars and request.grammar else None
        except PaleyError as error:
            self._outputs.append(Output(request.id, finish_reason="error", error=error))
            return
        limit = self.info.max_model_len
        if params.max_tokens is not None:
            limit = min(limit, len(prompt) + params.max_tokens)
        seed = self._seeds.getrandbits(64) if params.seed in (None, -1) else params.seed
        rank = request.priority, next(self._arrivals)
        sampling = Sampling(request, seed or 0, constraint)
        state = RequestState(request.id, prompt, limit, rank, request.cache_salt, request.group, sampling=sampling)
        state.images = tuple(request.images)
        self._live[request.id] = state
        state.adapter = adapter
        # Chat templates close a message with a token that also ends an answer.
        state.first_turn = next((at for at, token in enumerate(prompt) if at and token in request.end_tokens), 0)
        if params.prompt_logprobs is not None:
            state.unscored, state.prompt_logprobs = range(len(prompt) - 1), []
        if constraint:
            self._compiling.append(state)
        else:
            self.scheduler.add(state)

    def abort(self, request_id: int) -> None:
        """Does nothing to a request that has ended."""
        if request_id in self._live:
            self._outputs.append(self._end(Output(request_id), "abort"))

    @torch.inference_mode()
    def step(self, planned: Callable[[], None] | None = None) -> list[Output]:
        """`planned` is called before the model runs, when `stats` already tells of this step."""
        try:
            self._advance(planned)
        except BaseException:
            # Such as Ctrl-C. Pages are published when planned, so the cache may now name some that were never written.
            self.scheduler.reset()
            self._outputs += [Output(id, finish_reason="error", error="a step was interrupted") for id in self._live]
            for state in self._live.values():
                _close_grammar(state)
            self._live.clear()
            self._compiling.clear()
            self._in_flight = None
            raise
        outputs, self._outputs = self._outputs, []
        return outputs

    def stats(self) -> Stats:
        scheduler, speculator = self.scheduler, self._speculator
        return Stats(
            running=len(scheduler.running),
            waiting=scheduler.waiting + len(self._compiling),
            used_pages=scheduler.cache.used_pages,
            step_tokens=self._step_tokens,
            total_preemptions=scheduler.preemptions,
            total_prefix_queries=scheduler.prefix_queries,
            total_prefix_hits=scheduler.prefix_hits,
            total_drafts=speculator.drafts if speculator else 0,
            total_draft_tokens=speculator.drafted_tokens if speculator else 0,
            total_accepted_tokens=speculator.accepted_tokens if speculator else 0,
        )

    def check(self) -> None:
        """Raise if another rank is lost. An idle caller should wait on `lifelines` and then call this."""
        self.runner.model.check()

    def close(self) -> None:
        if self._grammars:
            self._grammars.close()
        if self._images:
            self._images.close()
        self.runner.model.close()
        self.runner.ops.close()
        if self.info.device == "cuda":
            self._release()
            torch.cuda.empty_cache()

    def _release(self) -> None:
        self._released = True
        self._in_flight = None
        self.runner.close()
        if self._speculator and self._speculator.drafter.runner:
            self._speculator.drafter.runner.close()

    def _advance(self, planned: Callable[[], None] | None) -> None:
        if self._released:
            raise PaleyError("the engine is closed")
        self._wait_for_grammars()
        if self._images:
            for state, error in self._images.update(self.scheduler.running).items():
                self._outputs.append(self._end(Output(state.id, error=error), "error"))
        earlier, self._in_flight = self._in_flight, None
        launched = self._launch(planned, earlier)
        if earlier and not launched:
            self._collect(earlier)
        if launched and self._can_wait(launched):
            self._in_flight = launched
        elif launched:
            self._collect(launched)
        elif not earlier and not self._outputs and self._live:
            time.sleep(0.01 if self._images and self._images.busy else 0.001)  # all wait for their grammars or images

    def _wait_for_grammars(self) -> None:
        """A request sits out while its grammar works in another thread, so that a slow one delays nobody else."""
        for state in list(self.scheduler.running):
            if constraint := state.sampling.constraint:
                state.paused = not constraint.ready or bool(state.in_flight and constraint.slow)
                if not state.paused and constraint.finished:
                    self._outputs.append(self._end(_output_of(state), "stop"))
        for state in list(self._compiling):
            if (constraint := state.sampling.constraint) and constraint.ready:
                self._compiling.remove(state)
                self.scheduler.add(state)

    def _launch(self, planned: Callable[[], None] | None, earlier: Launched | None) -> Launched | None:
        chunks = self.scheduler.plan()
        self._step_tokens = sum(chunk.count for chunk in chunks)
        if not chunks:
            return None
        for chunk in chunks:
            if (state := chunk.sequence).queued_seconds is None:
                state.queued_seconds = time.monotonic() - state.submitted
        if planned:
            planned()
        catch_up = partial(self._collect, earlier) if earlier else None
        if not self._speculator:
            return self.runner.launch(chunks, catch_up)
        self._speculator.propose(chunks, overlapped=earlier is not None)
        launched = self.runner.launch(chunks, catch_up)
        self._speculator.drafter.follow(chunks)
        return launched

    def _can_wait(self, launched: Launched) -> bool:
        """Whether the next step can be planned without this one's tokens."""
        return self.runner.overlap and not (self._speculator and self._speculator.needs_tokens(launched.chunks))

    def _collect(self, launched: Launched) -> None:
        for result in launched.collect():
            if not result.chunk.sequence.ended and (output := self._commit(result)):
                self._outputs.append(output)
        if self._speculator:
            self._speculator.drafter.settle(launched.chunks)

    def _commit(self, result: Result) -> Output | None:
        chunk, state = result.chunk, result.chunk.sequence
        sampling = state.sampling
        output = _output_of(state)
        if state.prompt_logprobs is not None:
            state.prompt_logprobs += result.scores
        if any(math.isnan(score.value) for score in result.scores):
            sampling.error = sampling.error or PaleyError(NOT_NUMBERS)

        reason: FinishReason | None = None
        tokens, logprobs = output.tokens, []
        for token, logprob in self._sampled(result):
            if token == NO_TOKEN:
                sampling.error = sampling.error or PaleyError(NOT_NUMBERS)
            if sampling.error:
                break
            tokens.append(token)
            logprobs += [logprob] if logprob else []
            sampling.accept(token)
            if token in sampling.end_tokens or (sampling.constraint and sampling.constraint.finished):
                reason = "stop"
                break
        sampling.held.clear()
        if tokens:
            self.scheduler.commit(chunk, tokens)
        if chunk.draft and self._speculator:
            self._speculator.observe(chunk, tokens)
        if sampling.error:
            log.error("Request %d failed: %s", state.id, sampling.error)
            return self._end(Output(state.id, error=sampling.error), "error")
        if reason is None and chunk.end + len(tokens) >= state.limit:
            reason = "length"
        if not tokens and reason is None:
            return None
        if sampling.params.logprobs is not None:
            output.logprobs = logprobs
        output.prompt_logprobs, state.prompt_logprobs = state.prompt_logprobs, None
        return self._end(output, reason) if reason else output

    def _sampled(self, result: Result) -> Iterator[tuple[int, Logprob | None]]:
        """A chunk's tokens up to its first wrong guess. The caller accepts each before it asks for the next."""
        chunk, sampling = result.chunk, result.chunk.sequence.sampling
        for at, (token, logprob) in enumerate(itertools.zip_longest(result.tokens, result.logprobs)):
            if chunk.end + at in sampling.held:
                constraint = sampling.constraint
                if sampling.error or (constraint and (not constraint.ready or constraint.finished)):
                    return  # a grammar that has turned slow goes on between steps
                token, logprob = self.runner.draw_held(sampling, chunk.end + at)
            yield token, logprob
            if chunk.draft[at : at + 1] != [token]:
                return

    def _end(self, output: Output, reason: FinishReason) -> Output:
        output.finish_reason = reason
        state = self._live.pop(output.id)
        _close_grammar(state)
        if state in self._compiling:
            self._compiling.remove(state)
        else:
            self.scheduler.end(state)
        return output


def _output_of(state: RequestState) -> Output:
    return Output(state.id, cached_tokens=state.cached_tokens or 0, queued_seconds=state.queued_seconds or 0)


def _close_grammar(state: RequestState) -> None:
    if state.sampling.constraint:
        state.sampling.constraint.close()
