"""Constrained decoding: which tokens may come next under a grammar, and when reasoning must close."""

import json
import threading
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from itertools import takewhile
from typing import Self

import numpy as np
from llguidance import LLTokenizer

from paley.checkpoint import Checkpoint
from paley.errors import PaleyError
from paley.hardware import heap
from paley.messages import Request
from paley.sampling.matching import THREADS, Compiled, Cursor, Mask
from paley.sampling.trial import STACK_BYTES
from paley.text.sources import saved_tokenizer
from paley.text.tokenizer import Tokenizer
from paley_kernels.arithmetic import ceil_div

GRAMMARS_KEPT = 16
MOST_NEWLINES = 3  # that a template puts between the reasoning and the answer


@dataclass(frozen=True)
class Thinking:
    """Reasoning before the answer, which the answer's grammar leaves free."""

    start: str
    end: str
    start_tokens: list[int]
    end_tokens: list[int]
    opened: bool  # by the prompt; otherwise the model may open it, as the first thing it writes
    budget: int | None = None  # tokens
    call_tokens: list[int] = field(default_factory=list)  # the opener of a tool call, which also ends the reasoning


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


class Constraint:
    """What one request may write next. A failure raises `PaleyError`."""

    def __init__(
        self,
        request: Request,
        thinking: Thinking | None,
        cursor: Cursor | None,
        vocabulary: Future[LLTokenizer],
        vocab_size: int,
    ) -> None:
        self._cursor = cursor  # None leaves the answer free
        self._vocabulary = vocabulary
        self._vocab_size = vocab_size
        self._words = ceil_div(vocab_size, 32)
        self._request = request
        self._enders = frozenset(request.params.stop_token_ids).union(
            () if request.params.ignore_eos else request.end_tokens
        )
        self._thinking = thinking  # None once the answer has begun
        self._inside = bool(thinking and thinking.opened)
        self._recent = b""  # enough of the text to find a tag in
        self._begun: list[int] = []  # the first tokens, while they may be those that open the reasoning
        self._only_thinking = False  # those tokens cannot start an answer
        self._thought = 0
        self._newlines = 0  # how many more may come before the answer

    @property
    def ready(self) -> bool:
        """Whether the next mask can be had at once. A slow grammar makes a request wait between its tokens, too."""
        return self._vocabulary.done() and (self._cursor is None or self._cursor.ready)

    @property
    def slow(self) -> bool:
        """Whether it will not be `ready` just after a token."""
        return bool(self._cursor and self._cursor.slow)

    @property
    def finished(self) -> bool:
        return bool(self._cursor and self._cursor.finished)

    def close(self) -> None:
        if self._cursor:
            self._cursor.close()

    def mask(self) -> Mask | None:
        vocabulary = self._vocabulary.result()
        thinking = self._thinking
        if thinking and self._inside:
            if thinking.budget is not None and self._thought >= thinking.budget:
                return self._only([thinking.end_tokens[self._thought - thinking.budget]])
            # An end inside the reasoning would leave no answer to satisfy the grammar.
            return None if self._cursor is None else ~self._only(self._enders)
        if self._cursor is None:
            return None
        others = set(self._newline_tokens())
        if thinking:
            others.add(thinking.start_tokens[len(self._begun)])
        if self._only_thinking:
            return self._only(others)
        allowed = self._cursor.allowed()
        if allowed.may_end:
            others |= self._request.end_tokens if allowed.must_end else self._enders
        return allowed.tokens[: self._words] & ~self._only([vocabulary.eos_token]) | self._only(others)

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        if not self._cursor or self._thinking or self._newlines:
            return []
        return list(takewhile(lambda token: token < self._vocab_size, self._cursor.forced()))

    def advance(self, token: int) -> None:
        """Take any token that the mask allowed, except one that ends the request."""
        if self._thinking and self._inside:
            tokens = self._reason(self._thinking, token)
        elif self._thinking:
            tokens = self._choose(self._thinking, token)
        elif newlines := self._newline_tokens().get(token):
            self._newlines -= newlines
            return
        else:
            tokens = [token]
        if tokens and self._cursor:
            self._newlines = 0
            self._cursor.advance(tokens)

    def _choose(self, thinking: Thinking, token: int) -> list[int]:
        """A first token, which may open the reasoning or the answer. Gives those that belong to the answer."""
        self._recent += self._vocabulary.result().decode_bytes([token])
        start = thinking.start.encode()
        on_course = token == thinking.start_tokens[len(self._begun)]
        if self._recent.lstrip().startswith(start) or (on_course and [*self._begun, token] == thinking.start_tokens):
            self._inside = True
            self._only_thinking = False
            if self._cursor and self._begun:
                self._cursor.restart()
            return []
        if self._cursor is None:
            self._thinking = thinking if start.startswith(self._recent.lstrip()) else None
        elif on_course:
            self._begun.append(token)
            self._only_thinking |= not self._cursor.allowed().tokens[token >> 5] >> (token & 31) & 1
        else:
            self._thinking = None
        return [] if self._only_thinking else [token]

    def _reason(self, thinking: Thinking, token: int) -> list[int]:
        """A token inside the reasoning. Gives the start of the answer, if it came with this one."""
        vocabulary = self._vocabulary.result()
        self._thought += 1
        self._recent += vocabulary.decode_bytes([token])
        opener = vocabulary.decode_bytes(thinking.call_tokens)
        _, closed, answer = self._recent.partition(thinking.end.encode())
        if closed:
            self._thinking = None
            self._newlines = MOST_NEWLINES
            return vocabulary.tokenize_bytes(answer.lstrip(b"\n"))
        if opener and self._recent.endswith(opener):
            self._thinking = None
            return thinking.call_tokens
        self._recent = self._recent[-max(len(thinking.end.encode()), len(opener)) :]
        return []

    def _newline_tokens(self) -> dict[int, int]:
        """The tokens that may pad the answer now, each with its count of newlines."""
        spell = self._vocabulary.result().tokenize_bytes
        spellings = ((spell(b"\n" * count), count) for count in range(1, self._newlines + 1))
        return {tokens[0]: count for tokens, count in spellings if len(tokens) == 1}

    def _only(self, tokens: Collection[int]) -> Mask:
        mask = np.zeros(self._words, np.uint32)
        for token in tokens:
            if token >> 5 < self._words:
                mask[token >> 5] |= np.uint32(1 << (token & 31))
        return mask


class Grammars:
    """Compiles grammars beside the engine's loop, in threads that release the GIL while they do."""

    def __init__(self, checkpoint: Checkpoint, vocab_size: int) -> None:
        self._checkpoint = checkpoint
        self._vocab_size = vocab_size
        threading.stack_size(2 * STACK_BYTES)  # the default is only 2 MiB where `ulimit -s` is unlimited
        self._threads = ThreadPoolExecutor(THREADS, "paley-grammar")
        # Indexing the vocabulary does hold the GIL, so it is done now, while there is no request to stall.
        self._saved = self._threads.submit(self._index_saved_tokenizer)
        self._vocabulary: Future[LLTokenizer] | None = None
        self._load = lru_cache(GRAMMARS_KEPT)(self._prepare)

    def start(self, request: Request) -> Constraint:
        assert request.grammar is not None
        self._vocabulary = self._vocabulary or self._threads.submit(self._index_any_tokenizer)
        thinking, compiled = self._load(request.grammar)
        cursor = Cursor(compiled) if compiled else None
        return Constraint(request, thinking, cursor, self._vocabulary, self._vocab_size)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _prepare(self, text: str) -> tuple[Thinking | None, Compiled | None]:
        assert self._vocabulary
        grammar = Grammar.loads(text)
        compiled = Compiled(grammar.lark, self._vocabulary.result, self._threads) if grammar.lark else None
        return grammar.thinking, compiled

    def _index_saved_tokenizer(self) -> LLTokenizer | None:
        vocabulary = self._index(saved) if (saved := saved_tokenizer(self._checkpoint)) else None
        del saved
        heap.trim()
        return vocabulary

    def _index_any_tokenizer(self) -> LLTokenizer:
        """Older tokenizer files need transformers, which is too slow to import unless a grammar is really used."""
        try:
            return self._saved.result() or self._index(Tokenizer.of(self._checkpoint).backend.to_str())
        except ValueError as error:
            raise PaleyError(f"this model's tokenizer does not support constrained decoding: {error}") from error

    def _index(self, tokenizer_json: str) -> LLTokenizer:
        saved = json.loads(tokenizer_json)
        # llguidance wants one end token, but each request has its own: it gets a stand-in that no mask lets through.
        end = max([len(saved["model"]["vocab"]), *(token["id"] + 1 for token in saved["added_tokens"])])
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        saved["added_tokens"].append(flags | {"id": end, "content": "<|end of grammar|>", "special": True})
        return LLTokenizer(json.dumps(saved), n_vocab=max(self._vocab_size, end + 1), eos_token=end)
