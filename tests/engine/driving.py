"""Drives an engine with whole requests."""

from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from paley.core.engine import Engine
from paley.options import EngineOptions

FIXTURES = Path(__file__).parent.parent / "fixtures"


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    cached_tokens: int = field(default=0, compare=False)
    finish_reason: str | None = None
    error: str | None = None


def engine(model, overlap=None, **options):
    return closing(
        Engine(EngineOptions(model, **{"speculative_config": "none", **options}), overlap=overlap, grammars=False)
    )


def answers(running, requests, arrivals_per_step=None):
    """Submit the requests, all at once or a few each step, and run until the engine is idle."""
    found, queue = {request.id: Answer() for request in requests}, list(requests)
    while queue or running.busy:
        for _ in range(min(arrivals_per_step or len(queue), len(queue))):
            running.submit(queue.pop(0))
        for output in running.step():
            answer = found[output.id]
            assert answer.finish_reason is None, "an output came after the last"
            answer.tokens += output.tokens
            answer.cached_tokens = output.cached_tokens
            answer.logprobs += output.logprobs or []
            answer.prompt_logprobs = answer.prompt_logprobs or output.prompt_logprobs
            answer.finish_reason, answer.error = output.finish_reason, output.error and str(output.error)
    assert all(answer.finish_reason for answer in found.values())
    assert running.stats().used_pages == 0
    return list(found.values())
