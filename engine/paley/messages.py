"""What passes between an engine and its caller. All of it pickles, and none of it needs PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from paley.errors import InvalidRequest, PaleyError
from paley.params import SamplingParams

FinishReason = Literal["stop", "length", "abort", "error"]
Task = Literal["generate", "embed", "score"]

USES = {
    "generate": "generates text (/v1/chat/completions, /v1/completions or LLM.generate)",
    "embed": "makes embeddings (/v1/embeddings or LLM.embed)",
    "score": "scores pairs of texts (/v1/rerank, /v1/score or LLM.score)",
}
TEXT_ONLY = "this model reads only text"


@dataclass(frozen=True)
class Image:
    """An image in a prompt. The engine decodes it only if no cached page covers it."""

    data: bytes = field(repr=False)  # its file
    digest: bytes  # stands for it in the names of pages
    positions: Sequence[int]  # of the tokens that its embeddings replace, in order
    grid: tuple[int, int] | None = None  # its height and width in tokens, where RoPE goes by them
    whole: bool = False  # its tokens see each other both ways, so they share a step

    @property
    def start(self) -> int:
        return self.positions[0]

    @property
    def stop(self) -> int:
        return self.positions[-1] + 1


@dataclass(frozen=True)
class ImageFormat:
    """All that a caller needs to write a model's images into a prompt: see `paley.text.images`."""

    config: Mapping[str, Any]
    settings: Mapping[str, Any]  # of transformers' image processor
    whole_rows: int  # the most rows of an image if they see each other both ways, or else 0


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
    token_types: Sequence[int] = ()  # for an encoder: one for each token, unless all are 0
    images: Sequence[Image] = ()
    adapter: str | None = None  # one of `EngineInfo.adapters`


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
    pooled: bytes | None = None  # float32, before `Pooling.activation`: an input's vector, or its score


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
class Pooling:
    """How a model that generates nothing reads texts, and makes one vector or score of each input."""

    modes: tuple[str, ...]  # as sentence-transformers names them; their vectors are joined
    scores: bool = False  # it is a cross-encoder
    activation: bool = False  # a vector is normalized, and a score passes a sigmoid
    width: int = 0  # of a whole vector
    cut_to: int | None = None  # the length of a vector whose request names none
    dimensions: tuple[int, ...] = ()  # the only lengths that a request may name, if there are any
    similarity: str = "cosine"
    max_length: int | None = None  # the length that it was trained for
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""


@dataclass(frozen=True)
class Matrices:
    """Those of a model's matrices that have one format and the same transforms, in the words of `paley inspect`."""

    format: str
    transforms: tuple[str, ...]
    expanded_because: str | None  # why they are held as floats, though stored quantized
    count: int
    weights: int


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
    pooling: Pooling | None = None  # None if it generates text
    images: ImageFormat | str = field(default=TEXT_ONLY, repr=False)  # or why it reads none
    cache_bytes: int = 0  # when every page and state is in use
    matrices: tuple[Matrices, ...] = ()
    attention_transforms: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()  # the names of its LoRA adapters

    @property
    def task(self) -> Task:
        return "generate" if self.pooling is None else "score" if self.pooling.scores else "embed"

    def can(self, task: Task) -> bool:
        """An embedder also scores, by the similarity of two vectors."""
        return task == self.task or (task, self.task) == ("score", "embed")

    def require(self, task: Task) -> None:
        if not self.can(task):
            raise InvalidRequest(f"This model {USES[self.task]}. This request needs one that {USES[task]}.", "model")

    def check_input(self, tokens: Sequence[int], param: str = "input") -> None:
        """Like `check`, for a model that embeds or scores."""
        if not tokens:
            raise InvalidRequest("an input has no tokens", param)
        if len(tokens) > self.max_model_len:
            raise InvalidRequest(
                f"This model's maximum context length is {self.max_model_len} tokens, and an input has {len(tokens)} "
                "tokens. Shorten it, or set truncate_prompt_tokens to -1.",
                param,
                "context_length_exceeded",
            )
        if not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            raise InvalidRequest(f"an input has a token id outside the vocabulary of {self.vocab_size}", param)

    def adapter_number(self, name: str | None) -> int:
        if name is not None and name not in self.adapters:
            raise InvalidRequest(f"the adapter {name!r} is not among those loaded: {list(self.adapters)}", "adapter")
        return (None, *self.adapters).index(name)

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
