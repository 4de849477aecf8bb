"""What passes between an engine and its caller. All of it pickles, and none of it needs PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from paley.errors import InvalidRequest, PaleyError
from paley.params import SamplingParams

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Request:
    """One choice of one prompt. The engine knows only tokens: `n`, stop strings and text are the caller's work."""

    id: int  # unique among an engine's live requests
    prompt: Sequence[int]
    params: SamplingParams
    end_tokens: frozenset[int] = frozenset()  # the model's; `ignore_eos` and `stop_token_ids` are applied on top
    choice: int = 0  # each choice of a seed has its own random stream
    cache_salt: str | None = None
    priority: int = 0  # lower goes first
    grammar: str | None = None  # see paley.sampling.grammar
    group: int | None = None  # the same for the requests of one call, which then take turns with other calls


class Logprob(NamedTuple):
    """A token's log-probability under the raw logits, and the likeliest tokens as (id, value), best first."""

    value: float
    top: list[tuple[int, float]]


@dataclass(slots=True)
class Output:
    """What one step added to one request. Exactly one output of a request, its last, has a `finish_reason`."""

    id: int
    tokens: list[int] = field(default_factory=list)  # a generated end token is included
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob] | None = None  # in the first output only: one for each prompt token but the first
    cached_tokens: int = 0  # prompt tokens that came from the prefix cache
    queued_seconds: float = 0.0  # from submission to first being scheduled
    finish_reason: FinishReason | None = None
    error: PaleyError | str | None = None  # an `InvalidRequest` if the fault is the request's own


@dataclass(slots=True)
class Stats:
    """The engine's state after a step. Totals count from its start."""

    running: int = 0
    waiting: int = 0
    used_pages: int = 0  # held by requests; pages kept only for the prefix cache count as free
    step_tokens: int = 0
    total_preemptions: int = 0
    total_prefix_queries: int = 0  # in tokens
    total_prefix_hits: int = 0
    total_drafts: int = 0
    total_draft_tokens: int = 0
    total_accepted_tokens: int = 0


@dataclass(frozen=True)
class EngineInfo:
    """What really runs."""

    device: str
    kernels: str
    dtype: str
    model_impl: str
    kv_cache_dtype: str
    vocab_size: int
    max_model_len: int
    pages: int
    page_size: int
    weight_bytes: int
    threads: int
    tensor_parallel_size: int = 1

    def check(self, prompt: Sequence[int], params: SamplingParams) -> None:
        """Raise `InvalidRequest` unless the engine can run this."""
        if not prompt:
            raise InvalidRequest("the prompt is empty", "prompt")
        # A prompt that is only scored may fill the context.
        if len(prompt) + (params.max_tokens != 0) > self.max_model_len:
            raise InvalidRequest(
                f"This model's maximum context length is {self.max_model_len} tokens, and the prompt has "
                f"{len(prompt)} tokens, which leaves no room for an answer. Shorten it, or raise --max-model-len.",
                "prompt",
                "context_length_exceeded",
            )
        if not 0 <= min(prompt) <= max(prompt) < self.vocab_size:
            raise InvalidRequest(f"prompt has a token id outside the vocabulary of {self.vocab_size}", "prompt")
        params.check_vocabulary(self.vocab_size)
