"""The shapes of replies, for the OpenAPI document. Replies are built as plain dicts, which is much faster."""

from typing import Any, Literal, NotRequired

from pydantic import ConfigDict, with_config
from typing_extensions import TypedDict

FinishReason = Literal["stop", "length", "tool_calls"]


@with_config(ConfigDict(extra="forbid"))
class Shape(TypedDict):
    pass


class Problem(Shape):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(Shape):
    error: Problem


class AnthropicProblem(Shape):
    type: str
    message: str


class AnthropicErrorReply(Shape):
    type: Literal["error"]
    error: AnthropicProblem


class Usage(Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: NotRequired[dict[Literal["reasoning_tokens"], int]]


class Generated(Shape):
    id: str
    created: int
    model: str
    usage: Usage
    metrics: NotRequired[dict[str, float | None]]


class Choice(Shape):
    index: int
    finish_reason: FinishReason
    token_ids: NotRequired[list[int]]


class PromptLogprob(Shape):
    logprob: float
    rank: int | None
    decoded_token: str


PromptLogprobs = list[dict[str, PromptLogprob] | None]


class CompletionLogprobs(Shape):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice):
    text: str
    logprobs: CompletionLogprobs | None
    prompt_logprobs: NotRequired[PromptLogprobs]
    prompt_token_ids: NotRequired[list[int]]


class Completion(Generated):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Infill(Shape):
    index: int
    model: str
    content: str
    tokens: list[int]
    stop: bool
    stop_type: Literal["eos", "limit", "word"]
    stopping_word: str
    tokens_predicted: int
    tokens_evaluated: int
    tokens_cached: int
    truncated: bool


class TopLogprob(Shape):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class FunctionCall(Shape):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class AssistantMessage(Shape):
    role: Literal["assistant"]
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[FunctionCall]]


class ChatChoice(Choice):
    message: AssistantMessage
    logprobs: dict[Literal["content"], list[TokenLogprob]] | None


class ChatCompletion(Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_logprobs: NotRequired[PromptLogprobs]
    prompt_text: NotRequired[str]
    prompt_token_ids: NotRequired[list[int]]


class OutputItem(Shape):
    id: str
    type: Literal["message", "reasoning", "function_call", "custom_tool_call", "tool_search_call"]
    status: Literal["in_progress", "completed", "incomplete"]
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[list[dict[str, Any]]]
    summary: NotRequired[list[Any]]
    call_id: NotRequired[str]
    name: NotRequired[str]
    namespace: NotRequired[str]
    arguments: NotRequired[str | dict[str, Any]]
    input: NotRequired[str]
    execution: NotRequired[Literal["client"]]


class ResponseUsage(Shape):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens_details: dict[Literal["reasoning_tokens"], int]


class ModelResponse(Shape):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    error: None
    incomplete_details: dict[Literal["reason"], str] | None
    output: list[OutputItem]
    usage: ResponseUsage
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, Any]
    parallel_tool_calls: bool
    store: Literal[False]
    temperature: float
    top_p: float
    text: dict[str, Any]
    tool_choice: str | dict[str, Any]
    tools: list[dict[str, Any]]


class ContentBlock(Shape):
    type: Literal["text", "thinking", "tool_use"]
    text: NotRequired[str]
    thinking: NotRequired[str]
    signature: NotRequired[str]
    id: NotRequired[str]
    name: NotRequired[str]
    input: NotRequired[dict[str, Any]]


class AnthropicMessage(Shape):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[Literal["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens"], int]


class TokenCount(Shape):
    input_tokens: int


class ModelCard(Shape):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    max_model_len: int


class ModelList(Shape):
    object: Literal["list"]
    data: list[ModelCard]


class RunningEngine(Shape):
    device: str
    kernels: str
    dtype: str
    model_impl: str
    tensor_parallel_size: int
    replicas: int


class Version(Shape):
    version: str
    engine: RunningEngine


class MatrixGroup(Shape):
    format: str
    transforms: list[str]
    expanded_because: str | None
    count: int
    weights: int


class Load(Shape):
    running: int
    waiting: int
    used_cache_tokens: int
    total_prompt_tokens: int
    total_generated_tokens: int
    total_prefix_queries: int
    total_prefix_hits: int
    total_preemptions: int


class ModelStatus(Shape):
    names: list[str]
    state: str
    abilities: list[Literal["generate", "embed", "score", "chat", "reasoning", "images"]]
    defaults: dict[str, float]
    max_logprobs: int
    max_model_len: int
    engine: RunningEngine
    threads: int
    matrices: list[MatrixGroup]
    attention_transforms: list[str]
    weight_bytes: int
    cache_bytes: int
    cache_tokens: int
    kv_cache_dtype: str
    load: Load


class Status(Shape):
    version: str
    models: list[ModelStatus]


class Tokens(Shape):
    tokens: list[int]
    count: int
    max_model_len: int
    token_strs: NotRequired[list[str]]


class Text(Shape):
    prompt: str


class TokenizerInfo(Shape):
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    chat_template: str | None
    tokenizer_class: str
