"""Tries a grammar in a process that may be lost, before an engine compiles it.

llguidance recurses without a bound and takes quadratic time in places, and native code cannot be interrupted. So what
a client sent meets it first here, with less stack than an engine gives it, and with limits on time and memory.
"""

import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import any_to_lark

from paley.hardware.processes import Child, attach

COMPILE_SECONDS = 2  # of CPU time
REQUEST_SECONDS = 4  # after which a request gets no further trial
MEMORY_BYTES = 2**31
STACK_BYTES = 6 * 2**20
PROCESSES = 2  # that are kept for the next trial
TRIALS_KEPT = 64
# A row of the parser takes time that is quadratic in its items. An optional property needs four of them.
NARROW = LLParserLimits(verbose_errors=False)
WIDE = LLParserLimits(max_items_in_row=30_000, step_max_items=500_000, verbose_errors=False)
MOST_NARROW_PARTS = 400
# A later directive wins over an earlier one, so this goes at the end of a grammar.
NO_FORCING = '\n%llguidance {"no_forcing": true}'


class Unenforceable(ValueError):
    """Says what is wrong with a grammar."""


class TooCostly(Unenforceable):
    """A grammar that is past the limits of its trial."""


def is_wide(lark: str) -> bool:
    """Whether a grammar has so many schemas, rules and branches that it may need the `WIDE` limits."""
    return sum(map(lark.count, ("{", "\n", " | "))) > MOST_NARROW_PARTS


def compile_lark(vocabulary: LLTokenizer, lark: str) -> LLMatcher:
    return LLMatcher(vocabulary, lark, log_level=0, limits=WIDE if is_wide(lark) else NARROW)


class Verdict(NamedTuple):
    lark: str
    fault: str | None
    seconds: float  # of CPU time


class Trials:
    """Those of one request, which may bring many grammars."""

    def __init__(self) -> None:
        self._seconds = 0.0

    def run(self, grammar: str, foreign: bool = False) -> str:
        """The Lark that an engine can enforce. A `foreign` grammar is a client's own, in Lark or GBNF."""
        if self._seconds > REQUEST_SECONDS:
            raise TooCostly(f"its parts take over {REQUEST_SECONDS} seconds to compile")
        if (verdict := _ask(grammar, foreign)) is None:
            raise TooCostly(f"it nests too deeply, or takes over {COMPILE_SECONDS} seconds or 2 GiB to compile")
        self._seconds += verdict.seconds
        if verdict.fault:
            raise Unenforceable(verdict.fault)
        return verdict.lark


_idle: SimpleQueue[tuple[Child, Connection]] = SimpleQueue()


@lru_cache(TRIALS_KEPT)
def _ask(grammar: str, foreign: bool) -> Verdict | None:
    """None if the grammar ended the process."""
    child, link = _take_process()
    try:
        link.send((grammar, foreign))
        verdict = Verdict(*link.recv())
    except (EOFError, ConnectionError):
        _end(child, link)
        return None
    if _idle.qsize() < PROCESSES:
        _idle.put((child, link))
    else:
        _end(child, link)
    return verdict


def _take_process() -> tuple[Child, Connection]:
    while True:
        try:
            child, link = _idle.get_nowait()
        except Empty:
            child = Child(__name__)
            return child, Connection(child.link.detach())
        if not link.poll():  # an idle link has something to read only if its process has gone
            return child, link
        _end(child, link)


def _end(child: Child, link: Connection) -> None:
    link.close()
    child.end()


def _try(vocabulary: LLTokenizer, grammar: str, foreign: bool) -> tuple[str, str | None]:
    try:
        lark = any_to_lark(grammar) + NO_FORCING if foreign else grammar
    except Exception as error:  # the converter raises the bare Exception
        return "", f"it has no Lark rule `start`, and is not GBNF: {error}"
    matcher = compile_lark(vocabulary, lark)
    if matcher.is_error():
        return "", matcher.get_error()
    matcher.compute_bitmask()
    if matcher.is_error():
        return "", "no text can satisfy it" if matcher.stop_reason() == "NoExtensionBias" else matcher.get_error()
    return lark, None


def _serve(link: Connection) -> None:
    vocabulary = LLTokenizer("byte")
    with suppress(EOFError):
        while True:
            grammar, foreign = link.recv()
            signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)  # its signal ends the process
            started = time.thread_time()
            link.send((*_try(vocabulary, grammar, foreign), time.thread_time() - started))


def main() -> None:
    link, _ = attach()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a crash here is an answer, not news for the log
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=_serve, args=[Connection(link.detach())])
    thread.start()
    thread.join()
