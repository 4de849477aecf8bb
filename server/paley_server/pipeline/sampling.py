"""A request's sampling fields, over the defaults that the checkpoint and the flags give."""

import logging
from pathlib import Path

from paley.checkpoint.files import read_json
from paley.errors import InvalidRequest, LoadError
from paley.params import SamplingParams
from paley.text.tokenizer import Tokenizer, end_tokens_of
from paley_server.options.settings import ApiSettings
from paley_server.protocol.bodies import validate
from paley_server.protocol.common import GenerationRequest

log = logging.getLogger("paley.api")

CONFIGURED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
OVERRIDABLE = (*CONFIGURED, "max_new_tokens", "eos_token_id")
COPIED = (
    *CONFIGURED,
    "n",
    "min_tokens",
    "logit_bias",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "include_stop_str_in_output",
    "skip_special_tokens",
)


class SamplingDefaults:
    def __init__(self, tokenizer: Tokenizer, settings: ApiSettings, vocab_size: int) -> None:
        if unused := sorted(settings.override_generation_config.keys() - set(OVERRIDABLE)):
            log.warning("--override-generation-config ignores %s: it takes %s", unused, ", ".join(OVERRIDABLE))
        source = settings.generation_config
        flagged = {} if source in ("auto", "vllm") else read_json(Path(source) / "generation_config.json")
        flagged |= settings.override_generation_config
        config = {**(tokenizer.generation_config if source == "auto" else {}), **flagged}
        fields = {name: config.get(name) for name in CONFIGURED}
        self.end_tokens = frozenset(id for id in tokenizer.end_tokens | end_tokens_of(flagged) if id < vocab_size)
        # A checkpoint's own max_new_tokens is a habit of its authors, not a limit that the operator chose.
        fields["max_tokens"] = flagged.get("max_new_tokens")
        self._vocab_size = vocab_size
        self._max_logprobs = vocab_size if settings.max_logprobs < 0 else settings.max_logprobs
        try:
            checked = validate(GenerationRequest, fields)
        except InvalidRequest as error:
            raise LoadError(
                f"the generation config cannot be used: {error}; correct it with "
                "--override-generation-config, or set it aside with --generation-config vllm"
            ) from error
        self._values = checked.model_dump(include=set(CONFIGURED), exclude_none=True)
        self._cap = checked.max_tokens

    def logprobs(self, count: int, param: str) -> int:
        if count > self._max_logprobs:
            raise InvalidRequest(f"{param} must be at most {self._max_logprobs} (--max-logprobs)", param)
        return min(count, self._vocab_size)

    def params(
        self, request: GenerationRequest, default_max_tokens: int | None, logprobs: int | None, echo: bool = False
    ) -> SamplingParams:
        if (request.best_of or 1) > (request.n or 1):
            raise InvalidRequest("best_of above n is not supported", "best_of")
        fields = self._values | {name: value for name in COPIED if (value := getattr(request, name)) is not None}
        if fields.get("top_k", 0) >= self._vocab_size:
            fields["top_k"] = 0
        name = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
        asked = getattr(request, name)
        if asked == 0 and not echo:
            raise InvalidRequest(f"{name} must be at least 1, unless `echo` asks for the prompt alone", name)
        caps = [cap for cap in (default_max_tokens if asked is None else asked, self._cap) if cap is not None]
        return SamplingParams(
            **fields,
            max_tokens=min(caps, default=None),
            seed=None if request.seed == -1 else request.seed,
            logprobs=logprobs,
            prompt_logprobs=logprobs if echo else None,
        )
