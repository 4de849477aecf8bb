"""A conversation in the terminal. Answers alone go to standard output."""

import asyncio
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, TextIO

import httpx

from paley_server.http.calling import Failed, chunks
from paley_server.telemetry.logs import ESCAPES

# What a model or a server says must not move the cursor, set the title or reach the clipboard.
SHOWN = ESCAPES | {ord("\n"): "\n", ord("\t"): "\t", ord("\r"): ""}
QUOTES = '"""'
HELP = f"Ctrl-C stops an answer, /clear starts anew, and /exit or Ctrl-D leaves. Put several lines between {QUOTES}."


def show(text: str, file: TextIO, faint: bool = False) -> None:
    text = text.translate(SHOWN)
    styled = faint and file.isatty() and not os.environ.get("NO_COLOR")
    print(f"\x1b[2m{text}\x1b[0m" if styled else text, end="", file=file, flush=True)


def note(text: str) -> None:
    show(text + "\n", sys.stderr, faint=True)


class Conversation:
    def __init__(self, http: httpx.AsyncClient, url: str, fields: dict[str, Any], system: str | None) -> None:
        self.model = fields["model"]
        self._http = http
        self._url = url
        self._fields = fields
        self._opening = [{"role": "system", "content": system}] if system else []
        self.turns: list[dict[str, str]] = []

    async def ask(self, text: str) -> None:
        """Shows the answer as it comes. What was shown is remembered, however it ends."""
        question = {"role": "user", "content": text}
        body = self._fields | {"messages": [*self._opening, *self.turns, question], "stream": True}
        answer = ""
        reasoning = False
        ending = None
        try:
            async with self._http.stream("POST", self._url, json=body) as reply:
                async for chunk in chunks(reply):
                    for choice in chunk.get("choices") or ():
                        if choice.get("index"):
                            continue
                        delta = choice.get("delta") or {}
                        if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                            reasoning = True
                            show(thought, sys.stderr, faint=True)
                        if words := delta.get("content"):
                            if reasoning:
                                reasoning = False
                                print(file=sys.stderr)
                            answer += words
                            show(words, sys.stdout)
                        ending = choice.get("finish_reason") or ending
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, AttributeError, TypeError) as error:
            raise Failed(f"{self._url}: {str(error) or type(error).__name__}") from error
        finally:
            if reasoning:
                print(file=sys.stderr)
            if answer or ending:
                self.turns += [question, {"role": "assistant", "content": answer}]
                print(flush=True)
        if ending == "length":
            note("The answer reached its limit of tokens.")


def converse(conversation: Conversation, runner: asyncio.Runner) -> int:
    """Until the input ends. Gives the exit status."""
    typed = sys.stdin.isatty()
    for stream, encoding in ((sys.stdin, None if typed else "utf-8-sig"), (sys.stdout, None)):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="replace")
    if typed:
        with suppress(ImportError):
            import_module("readline")  # It gives `input` editing, and the earlier lines.
        note(f"{conversation.model}. {HELP}")
    for message in _messages(typed):
        if message == "/exit":
            break
        if message == "/clear":
            conversation.turns.clear()
            continue
        try:
            runner.run(conversation.ask(message))
        except KeyboardInterrupt:
            note("Stopped.")
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 128 + signal.SIGPIPE
        except Failed as error:
            show(f"paley: {error}\n", sys.stderr)
            if not typed:  # The later messages would be answered as if this one had not been there.
                return 1
    return 0


def _messages(typed: bool) -> Iterator[str]:
    while (text := _read("> ", typed)) is not None:
        if text.startswith(QUOTES):
            text = text.removeprefix(QUOTES)
            while not text.rstrip().endswith(QUOTES) and (more := _read("  ", typed)) is not None:
                text += "\n" + more
            text = text.rstrip().removesuffix(QUOTES).strip("\n")
        if text.strip():
            yield text.rstrip()


def _read(prompt: str, typed: bool) -> str | None:
    # `input` would write the prompt into a file that the answers are sent to.
    in_line = typed and sys.stdout.isatty()
    if typed and not in_line:
        show(prompt, sys.stderr)
    try:
        return input(prompt if in_line else "").removesuffix("\r")
    except EOFError:
        if typed:
            print(file=sys.stderr)
        return None
