"""`--speculative-config`, with vLLM's keys."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paley.errors import LoadError

METHODS = ("ngram", "draft_model", "mtp")
MTP_TOKENS = 3  # by default: a head is trained to guess one token, and each further guess is worse


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str = "ngram"
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int = 7
    prompt_lookup_min: int = 3
    prompt_lookup_max: int = 5
    disable_by_batch_size: int | None = None

    @staticmethod
    def parse(given: Mapping[str, Any] | str) -> "SpeculativeConfig | None":
        if given == "none":
            return None
        if given == "ngram":
            return SpeculativeConfig()
        try:
            fields = json.loads(given) if isinstance(given, str) else dict(given)
        except ValueError:
            fields = None
        if not isinstance(fields, dict):
            raise LoadError(f"--speculative-config takes a JSON object, 'ngram' or 'none', not {given!r}")
        fields = {name: value for name, value in fields.items() if value is not None}
        for name, value in fields.items():
            if name not in SpeculativeConfig.__dataclass_fields__:
                raise LoadError(f"--speculative-config: {name!r} is not implemented")
            is_text = name in ("method", "model", "revision")
            if not (isinstance(value, str) if is_text else type(value) is int and value >= 1):
                raise LoadError(f"--speculative-config: {name} must be {'a string' if is_text else 'at least 1'}")
        if fields.get("model") in ("ngram", "[ngram]"):
            del fields["model"]
        method = fields.setdefault("method", "draft_model" if "model" in fields else "ngram")
        if method == "mtp" or method.endswith("_mtp"):  # vLLM has a name for each family's
            fields["method"] = method = "mtp"
            fields.setdefault("num_speculative_tokens", MTP_TOKENS)
        if method not in METHODS:
            raise LoadError(f"--speculative-config: method {method!r} is not implemented; use {', '.join(METHODS)}")
        if (method == "draft_model") != ("model" in fields):
            raise LoadError("--speculative-config: method draft_model needs a model, and the others take none")
        shortest = fields.setdefault("prompt_lookup_min", min(3, fields.get("prompt_lookup_max", 3)))
        if shortest > fields.setdefault("prompt_lookup_max", max(5, shortest)):
            raise LoadError("--speculative-config: prompt_lookup_min is above prompt_lookup_max")
        return SpeculativeConfig(**fields)
