"""A request's sampling fields, over the defaults that the checkpoint and the flags give."""

import logging
from pathlib import Path
from typing import Any

from paley.checkpoint.files import read_json
from paley.errors import InvalidRequest, LoadError
from paley.params import SamplingParams
from paley.text import bans
from paley.text.tokenizer import BAN_KEYS, Tokenizer, end_tokens_of
from paley_server.options.settings import ApiSettings
from paley_server.protocol.bodies import validate
from paley_server.protocol.common import GenerationRequest

log = logging.getLogger("paley.api")

CONFIGURED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
OVERRIDABLE = (*CONFIGURED, *BAN_KEYS, "max_new_tokens", "min_new_tokens", "stop_strings", "eos_token_id")
# What else would change the output in transformers, each with the value that turns it off.
NOT_APPLIED = {
    "num_beams": 1,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}
CAPS = ("max_completion_tokens", "max_tokens", "n_predict")  # the first that is given wins
COPIED = (
    *CONFIGURED,
    "n",
    "min_tokens",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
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
        flagged.update(settings.override_generation_config)
        config = {**(tokenizer.generation_config if source == "auto" else {}), **flagged}
        if unused := [name for name, off in NOT_APPLIED.items() if config.get(name) not in (None, off)]:
            log.warning("The generation config sets %s, which Paley does not apply.", ", ".join(unused))
        self._bans = bans.Bans(tokenizer, config, vocab_size)
        fields = {name: config.get(name) for name in CONFIGURED}
        fields |= {"min_tokens": config.get("min_new_tokens"), "stop": config.get("stop_strings")}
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
        self._min_tokens = checked.min_tokens or 0
        self._stops = _listed(checked.stop)

    def stated(self) -> dict[str, float]:
        """What stands in for each of the `CONFIGURED` fields that a request leaves out."""
        return {name: self._values.get(name, getattr(SamplingParams, name)) for name in CONFIGURED}

    def logprobs(self, count: int, param: str) -> int:
        if count > self._max_logprobs:
            raise InvalidRequest(f"{param} must be at most {self._max_logprobs} (--max-logprobs)", param)
        return min(count, self._vocab_size)

    def params(
        self,
        request: GenerationRequest,
        default_max_tokens: int | None,
        logprobs: int | None,
        *,
        echo: bool = False,
        prompt_alone: bool = False,
    ) -> SamplingParams:
        """`prompt_alone` allows a request for no tokens, as `echo` and `prompt_logprobs` do."""
        if (request.best_of or 1) > (request.n or 1):
            raise InvalidRequest("best_of above n is not supported", "best_of")
        prompt_logprobs = logprobs if echo else None
        if request.prompt_logprobs is not None:
            # With the best token known, a rank of 1 can always be told.
            asked = self.logprobs(request.prompt_logprobs, "prompt_logprobs")
            prompt_logprobs = max(asked, prompt_logprobs or 0, 1)
        cap = self._max_tokens(request, default_max_tokens, echo or prompt_alone or prompt_logprobs is not None)

        fields: dict[str, Any] = dict(self._values)
        fields["min_tokens"] = self._min_tokens if cap is None else min(self._min_tokens, cap)
        if request.repeat_penalty is not None:
            fields["repetition_penalty"] = request.repeat_penalty
        fields |= {name: value for name in COPIED if (value := getattr(request, name)) is not None}
        if fields.get("top_k", 0) >= self._vocab_size:
            fields["top_k"] = 0
        params = SamplingParams(
            **fields,
            max_tokens=cap,
            stop=_listed(request.stop) + self._stops,
            seed=None if request.seed == -1 else request.seed,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        params = self._bans.apply(params)
        params.check_vocabulary(self._vocab_size)
        return params

    def _max_tokens(self, request: GenerationRequest, default: int | None, may_be_zero: bool) -> int | None:
        name = next((name for name in CAPS if getattr(request, name) is not None), None)
        asked = getattr(request, name) if name else default
        if asked == 0 and not may_be_zero:
            raise InvalidRequest(f"{name} must be at least 1, unless `echo` asks for the prompt alone", name)
        return min((cap for cap in (asked, self._cap) if cap not in (None, -1)), default=None)


def _listed(stop: str | list[str] | None) -> list[str]:
    return [stop] if isinstance(stop, str) else stop or []
