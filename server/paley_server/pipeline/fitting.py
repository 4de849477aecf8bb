"""From a prompt's text to ids that fit the context, in bounded time."""

from paley.errors import InvalidRequest
from paley.params import SamplingParams
from paley.text.tokenizer import Tokenizer
from paley_server.engines.client import EngineClient
from paley_server.protocol.common import GenerationRequest
from paley_server.protocol.limits import MAX_PROMPT_SCORES, MAX_TEXT_LENGTH, TEXT_PER_TOKEN

SLICE = 65536  # characters


class Prompts:
    def __init__(self, client: EngineClient, tokenizer: Tokenizer) -> None:
        self._client = client
        self._tokenizer = tokenizer

    @property
    def context(self) -> int:
        return self._client.info.max_model_len

    def check_length(self, characters: int, param: str = "prompt") -> None:
        if characters > (limit := max(MAX_TEXT_LENGTH, TEXT_PER_TOKEN * self.context)):
            raise InvalidRequest(f"the prompt has {characters} characters; the limit is {limit}", param)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        self.check_length(len(text))
        return self._tokenizer.encode(text, add_special_tokens)

    def fits(self, text: str, add_special_tokens: bool, length: int) -> bool:
        return not self._estimate_if_vast(text) and len(self.encode(text, add_special_tokens)) <= length

    def truncated_length(self, params: SamplingParams) -> int:
        """What a prompt that does not fit is cut to, so that it leaves room for an answer."""
        return self.context - max(1, min(params.max_tokens or self.context // 4, self.context // 2))

    def tokens(
        self, prompt: str | list[int], special: bool, request: GenerationRequest, params: SamplingParams
    ) -> list[int]:
        """The ids to run, truncated as asked and checked."""
        keep = request.truncate_prompt_tokens
        if not prompt:
            raise InvalidRequest("the prompt is empty", "prompt")
        if isinstance(prompt, str):
            if keep is None and (estimate := self._estimate_if_vast(prompt)):
                raise InvalidRequest(
                    f"This model's maximum context length is {self.context} tokens, and the prompt has {len(prompt)} "
                    f"characters, about {estimate} tokens. Shorten it.",
                    "prompt",
                    "context_length_exceeded",
                )
            prompt = self.encode(prompt, special)
        if keep == -1:
            keep = len(prompt) if len(prompt) < self.context else self.truncated_length(params)
        if keep is not None:
            if keep < 1:
                raise InvalidRequest("truncate_prompt_tokens must be -1 or at least 1", "truncate_prompt_tokens")
            prompt = prompt[:keep] if request.truncation_side == "right" else prompt[-keep:]
        self._client.info.check(prompt, params)
        if (request.min_tokens or 0) > (room := self.context - len(prompt)):
            raise InvalidRequest(f"min_tokens is more than the {room} tokens that the prompt leaves", "min_tokens")
        if params.prompt_logprobs and (scores := len(prompt) * (1 + params.prompt_logprobs)) > MAX_PROMPT_SCORES:
            param = "logprobs" if request.prompt_logprobs is None else "prompt_logprobs"
            message = f"{param} asks for {scores} scores of one prompt; the limit is {MAX_PROMPT_SCORES}"
            raise InvalidRequest(message, param)
        return prompt

    def _estimate_if_vast(self, text: str) -> int | None:
        """Megabytes would take seconds to tokenize, so stop as soon as they plainly cannot fit."""
        if len(text) <= max(4 * SLICE, 8 * self.context):
            return None
        count = 0
        for start in range(0, len(text), SLICE):
            count += len(self._tokenizer.encode(text[start : start + SLICE], add_special_tokens=False))
            if count > 2 * self.context:
                return count * len(text) // min(start + SLICE, len(text))
        return None
