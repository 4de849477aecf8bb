"""The `paley chat` command."""

import asyncio
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import MISSING
from typing import TYPE_CHECKING, Any

from paley.errors import PaleyError
from paley.option_types import Option, count, fill, flag, json_object, number, text
from paley_server.options.config import LogOptions
from paley_server.options.flags import MODELS_OWN, setup_from, without_server
from paley_server.telemetry import logs

if TYPE_CHECKING:
    from paley_server.cli.terminal import Conversation

CONNECT_SECONDS = 30
CHAT = without_server(
    "chat",
    "Chat in the terminal with a model, or with any OpenAI-compatible server.",
    ["model"],
    {
        "model": Option(MISSING, text, "A Hub id, a folder, a GGUF file, or a URL such as `http://localhost:8000`"),
        "model_name": Option(None, text, "The model to ask for", "The first that is served"),
        "api_key": Option(None, text, "Sent to a URL as a bearer token. `PALEY_API_KEY` sets it too"),
        "system_prompt": Option(None, text, "A system message to begin with"),
        "temperature": Option(None, number, "0 always takes the likeliest token", "The model's"),
        "max_tokens": Option(None, count, "The longest answer", "What fits"),
        "extra_body": Option({}, json_object, "A JSON object of further request fields"),
    },
    variables=["api_key"],
)


def chat(arguments: Sequence[str]) -> int:
    given = CHAT.read(arguments, os.environ)
    remote = given["model"].lower().startswith(("http://", "https://"))
    # Variables that were set for a server are no mistake here, but flags are.
    if remote and (unusable := sorted(MODELS_OWN.keys() & CHAT.read(arguments, {}))):
        raise PaleyError(f"{flag(unusable[0])} has no meaning for a URL: the server has loaded its model.")
    given.setdefault("log_level", "warning")
    logs.configure(fill(LogOptions, given))
    from paley_server.cli.terminal import converse

    stack = AsyncExitStack()
    with asyncio.Runner() as runner:
        try:
            conversation = runner.run(_connect(given, remote, stack))
            # From here on the runner turns Ctrl-C into the cancelling of an answer.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            return converse(conversation, runner)
        except KeyboardInterrupt:
            print(file=sys.stderr)
            return 128 + signal.SIGINT
        finally:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            runner.run(stack.aclose())


async def _connect(given: Mapping[str, Any], remote: bool, stack: AsyncExitStack) -> "Conversation":
    import httpx

    from paley_server.cli.terminal import Conversation, note
    from paley_server.http import calling

    if remote:
        base = calling.base_url(given["model"])
        patience = httpx.Timeout(None, connect=CONNECT_SECONDS)
        client = httpx.AsyncClient(headers=calling.bearer(given.get("api_key")), timeout=patience)
        http = await stack.enter_async_context(client)
    else:
        from paley_server.http.local import local_client

        base = "/v1"
        setup, _ = setup_from({name: value for name, value in given.items() if name != "api_key"})
        if sys.stderr.isatty():
            note(f"Loading {setup.engine.model}")
        http = await stack.enter_async_context(local_client(setup))
    model = given.get("model_name") or await calling.first_model(http, base, CONNECT_SECONDS, "--model-name")
    fields = {name: given[name] for name in ("temperature", "max_tokens") if name in given}
    fields |= given.get("extra_body", {}) | {"model": model}
    return Conversation(http, f"{base}/chat/completions", fields, given.get("system_prompt"))
