"""Constrained decoding: which tokens may come next under a grammar, and when reasoning must close."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import cache, lru_cache, partial
from typing import Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from paley.checkpoint import Checkpoint
from paley.errors import InvalidRequest, PaleyError
from paley.messages import Request
from paley.text.sources import saved_tokenizer
from paley.text.tokenizer import Tokenizer
from paley_kernels.arithmetic import ceil_div

# The default of 2,000 items is too few for an object with some hundreds of optional properties.
LIMITS = LLParserLimits(max_items_in_row=100_000, step_max_items=500_000, verbose_errors=False)
GRAMMARS_KEPT = 16
Mask = NDArray[np.uint32]  # token i is allowed if bit i % 32 of word i // 32 is set


@dataclass(frozen=True)
class Thinking:
    """Reasoning before the answer, which the answer's grammar leaves free."""

    start: str
    end: str
    start_tokens: list[int]
    end_tokens: list[int]
    opened: bool  # by the prompt; otherwise the model may open it, as the first thing it writes
    budget: int | None = None  # tokens


@dataclass(frozen=True)
class Grammar:
    """What `Request.grammar` holds."""

    lark: str | None  # the answer, in llguidance's dialect; None is free text
    thinking: Thinking | None = None

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(fields["lark"], fields["thinking"] and Thinking(**fields["thinking"]))


def find_fault(lark: str) -> str | None:
    """Why a grammar that names no tokens cannot be enforced, if it cannot. Releases the GIL."""
    matcher = LLMatcher(_byte_vocabulary(), lark, log_level=0, limits=LIMITS)
    if matcher.is_error():
        return matcher.get_error()
    matcher.compute_bitmask()
    return "no text can satisfy it" if matcher.is_error() else None


@cache
def _byte_vocabulary() -> LLTokenizer:
    return LLTokenizer("byte")


class Constraint:
    """One request's place in its grammar. A failure raises `PaleyError`."""

    def __init__(
        self, request: Request, grammar: Grammar, built: Future[tuple[LLTokenizer, LLMatcher | None]], vocab_size: int
    ) -> None:
        self.finished = False
        self._built = built
        self._words = ceil_div(vocab_size, 32)
        self._request = request
        self._enders = frozenset(request.params.stop_token_ids).union(
            () if request.params.ignore_eos else request.end_tokens
        )
        self._thinking = grammar.thinking  # None once the answer has begun
        self._inside = bool(grammar.thinking and grammar.thinking.opened)
        self._recent = b""  # enough of the text to find a tag in
        self._thought = 0

    @property
    def ready(self) -> bool:
        return self._built.done()

    def close(self) -> None:
        """Drop the work that has not begun."""
        self._built.cancel()

    def mask(self) -> Mask | None:
        vocabulary, matcher = self._built.result()
        thinking = self._thinking
        if thinking and self._inside:
            if thinking.budget is not None and self._thought >= thinking.budget:
                return self._only({thinking.end_tokens[self._thought - thinking.budget]})
            # An end inside the reasoning would leave no answer to satisfy the grammar.
            return None if matcher is None else ~self._only(self._enders)
        if matcher is None:
            return None
        words = np.frombuffer(matcher.compute_bitmask(), np.uint32)[: self._words]
        _check(matcher)
        others = set(thinking.start_tokens) if thinking and len(thinking.start_tokens) == 1 else set()
        if matcher.is_accepting():
            others |= self._request.end_tokens if matcher.is_stopped() else self._enders
        return words & ~self._only({vocabulary.eos_token}) | self._only(others)

    def advance(self, token: int) -> None:
        """Take any token that the mask allowed, except one that ends the request."""
        vocabulary, matcher = self._built.result()
        tokens = [token]
        if thinking := self._thinking:
            self._recent += vocabulary.decode_bytes(tokens)
            if self._inside:
                self._thought += 1
                _, closed, answer = self._recent.partition(thinking.end.encode())
                self._recent = self._recent[-len(thinking.end.encode()) :]
                if not closed:
                    return
                tokens = vocabulary.tokenize_bytes(answer.lstrip(b"\n"))
            elif self._recent.lstrip().startswith(thinking.start.encode()):
                self._inside = True
                return
            elif matcher is None and thinking.start.encode().startswith(self._recent.lstrip()):
                return
            self._thinking = None
        if matcher is None or not tokens:
            return
        matcher.consume_tokens(tokens)
        _check(matcher)
        self.finished = matcher.is_stopped()

    def _only(self, tokens: set[int] | frozenset[int]) -> Mask:
        mask = np.zeros(self._words, np.uint32)
        for token in tokens:
            if token >> 5 < self._words:
                mask[token >> 5] |= np.uint32(1 << (token & 31))
        return mask


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().splitlines()[0]
        raise InvalidRequest(f"the output could not be kept to its format: {cause}. Simplify the schema or pattern.")


class Grammars:
    """Compiles grammars beside the engine's loop, in a thread that releases the GIL while it does."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._checkpoint = checkpoint
        self._vocab_size = vocab_size
        self._worker = ThreadPoolExecutor(1, "paley-grammar")
        # Indexing the vocabulary does hold the GIL, so it is done now, while there is no request to stall.
        self._vocabulary = self._worker.submit(self._index_saved_tokenizer)
        self._converted: LLTokenizer | None = None
        self._compiled = lru_cache(GRAMMARS_KEPT)(partial(LLMatcher, log_level=0, limits=LIMITS))

    def start(self, request: Request) -> Constraint:
        assert request.grammar is not None
        grammar = Grammar.loads(request.grammar)
        return Constraint(request, grammar, self._worker.submit(self._compile, grammar.lark), self._vocab_size)

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)

    def _compile(self, lark: str | None) -> tuple[LLTokenizer, LLMatcher | None]:
        try:
            vocabulary = self._vocabulary.result() or self._index_converted_tokenizer()
        except ValueError as error:
            raise PaleyError(f"this model's tokenizer does not support constrained decoding: {error}") from error
        return vocabulary, self._compiled(vocabulary, lark).deep_copy() if lark else None

    def _index_saved_tokenizer(self) -> LLTokenizer | None:
        return self._index(saved) if (saved := saved_tokenizer(self._checkpoint)) else None

    def _index_converted_tokenizer(self) -> LLTokenizer:
        """Older tokenizer files need transformers, which is too slow to import unless a grammar is really used."""
        self._converted = self._converted or self._index(Tokenizer.of(self._checkpoint).backend.to_str())
        return self._converted

    def _index(self, tokenizer_json: str) -> LLTokenizer:
        # llguidance wants one end token, but each request has its own: it gets a stand-in that no mask lets through.
        saved = json.loads(tokenizer_json)
        end = max([len(saved["model"]["vocab"]), *(token["id"] + 1 for token in saved["added_tokens"])])
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        saved["added_tokens"].append({"id": end, "content": "<|end of grammar|>", "special": True} | flags)
        return LLTokenizer(json.dumps(saved), n_vocab=max(self._vocab_size, end + 1), eos_token=end)
