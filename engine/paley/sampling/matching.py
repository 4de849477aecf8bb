"""Following a grammar token by token. Quick work is done in the engine's loop, and slow work in threads beside it."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import NamedTuple
from weakref import WeakSet

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from numpy.typing import NDArray

from paley.errors import InvalidRequest, PaleyError
from paley.sampling.trial import compile_lark, is_wide

Mask = NDArray[np.uint32]  # token i is allowed if bit i % 32 of word i // 32 is set
THREADS = 4
# The CPU time that one grammar may take in the loop: for one request's token, and for all of its requests' tokens.
TOKEN_SECONDS = 0.01
STEP_SECONDS = 0.1
FEW_REQUESTS = 2
FORGETTING = 0.9  # of a grammar's cost, at each measurement


class Allowed(NamedTuple):
    tokens: Mask
    may_end: bool
    must_end: bool


class Compiled:
    """A grammar, and what the requests that follow it share."""

    def __init__(self, lark: str, vocabulary: Callable[[], LLTokenizer], threads: Executor) -> None:
        self.cursors: WeakSet[Cursor] = WeakSet()
        self._lark = lark
        self._wide = is_wide(lark)
        self._vocabulary = vocabulary
        self._threads = threads
        self._start: tuple[LLMatcher, Allowed] | None = None
        self._seconds = 0.0  # the most that a token has cost of late
        self._last_turn: Future[None] = Future()
        self._last_turn.set_result(None)

    @property
    def slow(self) -> bool:
        """A wide grammar always counts as slow, since a single mask of it can take seconds without warning."""
        return self._wide or self._seconds > TOKEN_SECONDS or self._seconds * len(self.cursors) > STEP_SECONDS

    def start(self) -> tuple[LLMatcher, Allowed]:
        if self._start is None:
            matcher = compile_lark(self._vocabulary(), self._lark)
            self._start = matcher, _allowed(matcher)
        return self._start[0].deep_copy(), self._start[1]

    @contextmanager
    def timed(self, elsewhere: float = 0) -> Iterator[None]:
        """Counts this thread's time, on top of the seconds that the same token took `elsewhere`."""
        started = time.thread_time() - elsewhere
        yield
        self._seconds = max(time.thread_time() - started, self._seconds * FORGETTING)

    def submit(self, work: Callable[[], Allowed]) -> Future[Allowed]:
        """A grammar's jobs run one at a time, so that it can never take the threads that other grammars need."""
        result: Future[Allowed] = Future()
        earlier = self._last_turn
        turn = self._last_turn = Future()

        def run() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(work())
                except Exception as error:
                    result.set_exception(error)
            turn.set_result(None)

        def enqueue(_: Future[None]) -> None:
            with suppress(RuntimeError):  # the engine has closed
                self._threads.submit(run)

        earlier.add_done_callback(enqueue)
        return result


class Cursor:
    """One request's place in a grammar. A failure raises `PaleyError`."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled = compiled
        compiled.cursors.add(self)
        self.restart()

    @property
    def ready(self) -> bool:
        """Whether the other methods would return without waiting for a thread."""
        return self._job is None or self._job.done()

    @property
    def slow(self) -> bool:
        return self._compiled.slow

    def restart(self) -> None:
        self.finished = False
        self._allowed: Allowed | None = None
        self._job: Future[Allowed] | None = self._compiled.submit(self._begin)

    def allowed(self) -> Allowed:
        self._wait()
        if self._allowed is None:
            with self._compiled.timed():
                self._allowed = _allowed(self._matcher)
        return self._allowed

    def forced(self) -> list[int]:
        """The tokens that must come next, if they can be had at once."""
        if not self.ready or self.slow:
            return []
        with suppress(PaleyError):  # the next mask raises it again
            self._wait()
            with self._compiled.timed():
                return self._matcher.compute_ff_tokens()
        return []

    def advance(self, tokens: list[int]) -> None:
        self._wait()
        self._allowed = None
        if self._compiled.slow:
            self._job = self._compiled.submit(partial(self._advance_in_thread, tokens))
            return
        with self._compiled.timed():
            self._matcher.consume_tokens(tokens)
        _check(self._matcher)
        self.finished = self._matcher.is_stopped()
        # A mask that waits for the step costs nothing there, but can no longer be put off. Many requests may come to
        # a slow place at once: made now, the first one's mask sends the others to a thread.
        if len(self._compiled.cursors) > FEW_REQUESTS:
            self.allowed()

    def close(self) -> None:
        """Drop the work that has not begun."""
        self._compiled.cursors.discard(self)
        if self._job:
            self._job.cancel()

    def _wait(self) -> None:
        if self._job:
            self._allowed = self._job.result()
            self._job = None

    def _begin(self) -> Allowed:
        self._matcher, allowed = self._compiled.start()
        return allowed

    def _advance_in_thread(self, tokens: list[int]) -> Allowed:
        started = time.monotonic()
        for token in tokens:
            # llguidance releases the GIL for this only if it is given several matchers.
            _executor().consume_token_par([(self._matcher, token), (_idle_matcher().deep_copy(), 0)])
        _check(self._matcher)
        self.finished = self._matcher.is_stopped()
        with self._compiled.timed(time.monotonic() - started):
            return _allowed(self._matcher)


def _allowed(matcher: LLMatcher) -> Allowed:
    tokens = np.frombuffer(matcher.compute_bitmask(), np.uint32)
    _check(matcher)
    return Allowed(tokens, matcher.is_accepting(), matcher.is_stopped())


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        cause = matcher.get_error().splitlines()[0]
        raise InvalidRequest(f"the output could not be kept to its format: {cause}. Simplify the schema or pattern.")


@cache
def _executor() -> LLExecutor:
    return LLExecutor(THREADS)


@cache
def _idle_matcher() -> LLMatcher:
    return compile_lark(LLTokenizer("byte"), "start: /(?s:.*)/")
