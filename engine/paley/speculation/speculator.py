"""Speculative decoding: guess the next tokens, and check them all in one step.

Each position is sampled just as it would be with no guesses, from its own random number, and a guess counts only
if it equals that sample. So guesses change the speed and never the text.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from paley.errors import LoadError
from paley.execution.runner import Runner
from paley.execution.state import DraftRecord, RequestState
from paley.sampling.sampler import NO_TOKEN
from paley.scheduling.scheduler import Scheduler
from paley.scheduling.sequence import Chunk

# Guesses pay while a step waits for memory. Past this many rows it waits for arithmetic instead.
CHEAP_ROWS = {"cpu": 12, "cuda": 64}
LONGEST_PAUSE = 32
CATCH_UP_ROWS = 64  # a draft model reads a prompt this much at a step, so that other streams do not wait for it


@dataclass(frozen=True)
class SpeculativeConfig:
    """`--speculative-config`, with vLLM's keys."""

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
        if method not in ("ngram", "draft_model"):
            raise LoadError(f"--speculative-config: method {method!r} is not implemented; use ngram or draft_model")
        if (method == "draft_model") != ("model" in fields):
            raise LoadError("--speculative-config: method draft_model needs a model, and ngram takes none")
        shortest = fields.setdefault("prompt_lookup_min", min(3, fields.get("prompt_lookup_max", 3)))
        if shortest > fields.setdefault("prompt_lookup_max", max(5, shortest)):
            raise LoadError("--speculative-config: prompt_lookup_min is above prompt_lookup_max")
        return SpeculativeConfig(**fields)


class Drafter(Protocol):
    def draft(self, sequence: RequestState, count: int) -> list[int]: ...


class PromptLookup:
    """Guesses that the last few tokens go on as they did when last seen."""

    def __init__(self, config: SpeculativeConfig) -> None:
        self._lengths = range(config.prompt_lookup_max, config.prompt_lookup_min - 1, -1)

    def draft(self, sequence: RequestState, count: int) -> list[int]:
        text = sequence.drafts.text
        sequence.drafts.text = text = text + "".join(map(chr, sequence.tokens[len(text) :]))
        for length in self._lengths:
            if (found := text.rfind(text[-length:], 0, -1)) >= 0:
                # What reaches the end of the text is a loop, so it may go round again.
                return (sequence.tokens[found + length : found + length + count] * count)[:count]
        return []


class DraftModel:
    """Guesses with a smaller model, whose cache uses the same page numbers as the served one's."""

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        self._runner = runner
        self._vocab_size = vocab_size

    def draft(self, sequence: RequestState, count: int) -> list[int]:
        if len(sequence.tokens) + count > self._runner.model.max_length:
            return []
        record = sequence.drafts
        mirror = record.mirror
        if mirror is None or mirror.pages is not sequence.pages:  # new, or preempted since
            mirror = replace(sequence, tokens=[], computed=0, drafts=DraftRecord())
            record.mirror, record.certain = mirror, 0
        # It keeps what it computed of its last guesses, as far as they were right.
        kept = len(mirror.tokens)
        while mirror.tokens[record.certain : kept] != sequence.tokens[record.certain : kept]:
            kept -= 1
        mirror.tokens[kept:] = sequence.tokens[kept:]
        record.certain = known = len(sequence.tokens)
        mirror.computed = min(mirror.computed, kept, known - 1)

        while len(mirror.tokens) < known + count:
            take = min(len(mirror.tokens) - mirror.computed, self._runner.capacity.max_rows, CATCH_UP_ROWS)
            chunk = Chunk(mirror, mirror.computed, take, samples=mirror.computed + take == len(mirror.tokens))
            (result,) = self._runner.launch([chunk]).collect()
            mirror.computed += take
            if not chunk.samples or any(token == NO_TOKEN or token >= self._vocab_size for token in result.tokens):
                break
            mirror.tokens += result.tokens
        return mirror.tokens[known:]


class Speculator:
    """Guesses further while guesses are right, and less often while they are wrong."""

    def __init__(self, config: SpeculativeConfig, drafter: Drafter, scheduler: Scheduler, device: str) -> None:
        self._config, self._drafter, self._scheduler = config, drafter, scheduler
        self._cheap_rows = min(max(CHEAP_ROWS[device], config.num_speculative_tokens + 1), scheduler.budget)

    def propose(self, chunks: list[Chunk[RequestState]]) -> None:
        spare = self._cheap_rows - sum(chunk.count for chunk in chunks)
        share = min(spare // len(chunks), self._config.num_speculative_tokens)
        if share < 1 or len(chunks) > (self._config.disable_by_batch_size or len(chunks)):
            return
        for chunk in chunks:
            sequence, record = chunk.sequence, chunk.sequence.drafts
            if not chunk.samples or sequence.sampling.needs_history:
                continue
            if record.pause:
                record.pause -= 1
            elif count := self._scheduler.reserve_draft(sequence, min(share, record.length)):
                chunk.draft = self._drafter.draft(sequence, count)

    def observe(self, chunk: Chunk[RequestState], right: int) -> None:
        record, guessed = chunk.sequence.drafts, len(chunk.draft)
        record.length = 2 * guessed + 1 if right == guessed else max(right + 1, guessed // 2)
        record.misses = 0 if right else record.misses + 1
        record.pause = min(2**record.misses // 4, LONGEST_PAUSE)
