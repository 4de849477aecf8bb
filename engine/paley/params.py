"""How one completion is sampled and when it ends."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from paley.errors import InvalidRequest

GREEDY_BELOW = 1e-5
MOST_STOP_TOKENS = 256  # they are walked at each step, while other requests wait


def whole(number: Any, name: str) -> int:
    """Python's own int for any integer, NumPy's too."""
    try:
        return operator.index(number)
    except TypeError:
        raise InvalidRequest(f"{name} takes integers, not {number!r}", name) from None


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The fields mean what they do in `/v1/completions`. A value out of range raises `InvalidRequest`."""

    n: int = 1
    max_tokens: int | None = 16  # None is the rest of the context; 0 only scores the prompt
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        integers = ("n", "max_tokens", "min_tokens", "top_k", "seed", "logprobs", "prompt_logprobs")
        vars(self).update(
            {name: whole(value, name) for name in integers if (value := getattr(self, name)) is not None},
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            stop_token_ids=tuple(whole(id, "stop_token_ids") for id in self.stop_token_ids or ()),
            logit_bias={whole(id, "logit_bias"): bias for id, bias in (self.logit_bias or {}).items()},
        )
        cap = math.inf if self.max_tokens is None else self.max_tokens
        # Each test is written so that NaN fails it.
        for name, holds, rule in (
            ("n", self.n >= 1, "at least 1"),
            ("max_tokens", cap >= 0, "0 or more"),
            ("min_tokens", 0 <= self.min_tokens <= cap, "from 0 to max_tokens"),
            ("temperature", 0 <= self.temperature <= 2, "from 0 to 2"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("top_k", self.top_k >= -1, "-1, 0 or more"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "from -2 to 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "from -2 to 2"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "a finite number above 0"),
            ("logit_bias", all(-100 <= bias <= 100 for bias in self.logit_bias.values()), "values from -100 to 100"),
            ("seed", self.seed is None or -(2**63) <= self.seed < 2**63, "a signed 64-bit integer"),
            ("logprobs", (self.logprobs or 0) >= 0, "0 or more"),
            ("prompt_logprobs", (self.prompt_logprobs or 0) >= 0, "0 or more"),
            ("stop", all(stop and isinstance(stop, str) for stop in self.stop), "strings that are not empty"),
            ("stop_token_ids", len(self.stop_token_ids) <= MOST_STOP_TOKENS, f"at most {MOST_STOP_TOKENS} ids"),
        ):
            if not holds:
                raise InvalidRequest(f"{name} must be {rule}", name)
