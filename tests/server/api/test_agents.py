"""Real agents finish a turn with a tool call: Codex and Claude Code on a scripted model, and the SDK on a real one.

The two programs must be on the PATH: npm install -g @openai/codex @anthropic-ai/claude-code
"""

import json
import os
import shutil
import subprocess
from dataclasses import replace
from itertools import takewhile

import pytest
from openai import OpenAI

from benchmarks.serving import NAME, serve
from paley_server.api import reply
from tests.server import kit

pytestmark = pytest.mark.slow

TASK = "What does note.txt say?"
NOTE = "The key is under the blue flowerpot."
ANSWER = "Look under the flowerpot."
CONTEXT = 262_144  # the tests' tokenizer has a token for nearly every byte

# Those of docs/clients.md, and then what turns off telemetry, update checks and the download of plugins.
CODEX_SETTINGS = [
    "model_provider=paley",
    "model_providers.paley.name=Paley",
    f"model_context_window={CONTEXT}",
    "analytics.enabled=false",
    "feedback.enabled=false",
    "otel.metrics_exporter=none",
    "check_for_update_on_startup=false",
    "features.daemon_auto_start=false",
    "features.daemon_updates=false",
    "features.plugins=false",
    "features.apps=false",
]


@pytest.fixture
def agents_stage(tokenizer, tmp_path, monkeypatch):
    """Every prefill is long enough for keep-alives of every kind."""
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.02)
    (tmp_path / "note.txt").write_text(NOTE)
    with kit.staged(tokenizer) as stage:
        engine = stage.set().engine
        engine.info = replace(engine.info, max_model_len=CONTEXT)
        engine.prefill_seconds = 0.5
        yield stage


def script(stage, tool, **arguments):
    """The model calls the tool, and answers once the note has reached its prompt."""
    call = f"<tool_call>{json.dumps({'name': tool, 'arguments': arguments})}</tool_call>"

    def respond(request):
        prompt = stage.tokenizer.decode(request.prompt)
        text = call if "<|im_start|>tool" not in prompt else ANSWER if NOTE in prompt else f"No note: {prompt[-500:]}"
        thought = "" if prompt.endswith("</think>\n\n") else "<think>\nLet me see.\n</think>\n\n"
        return [*stage.tokenizer.encode(thought + text, add_special_tokens=False), kit.END]

    stage.engine.respond = respond


def run(stage, folder, program, *arguments, **variables):
    """With no account and no settings. The server is its proxy too, so that nothing it sends leaves the machine."""
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    home = folder / "home"
    home.mkdir(exist_ok=True)
    proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), stage.url) | {"NO_PROXY": "127.0.0.1"}
    env = {"PATH": os.environ["PATH"], "HOME": str(home)} | proxies | variables
    done = subprocess.run(
        [program, *arguments], cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=90
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def codex(stage, folder, *more_settings):
    settings = [*CODEX_SETTINGS, f"model_providers.paley.base_url={stage.url}/v1", *more_settings]
    flags = [f"--config={setting}" for setting in settings]
    return run(stage, folder, "codex", "exec", "--skip-git-repo-check", "--model", NAME, *flags, TASK)


def claude(stage, folder, task=TASK):
    variables = {
        "ANTHROPIC_BASE_URL": stage.url,
        "ANTHROPIC_API_KEY": "none",
        "ANTHROPIC_MODEL": NAME,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": NAME,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",  # telemetry, error reports and updates
    }
    return run(stage, folder, "claude", "--print", task, **variables)


def reusable(earlier, later):
    """The part of one prompt that the prefix cache can give another."""
    pairs = zip(earlier.prompt, later.prompt, strict=False)
    return [token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]


def test_codex_runs_a_command_and_outlasts_a_prefill_longer_than_its_idle_timer(agents_stage, tmp_path):
    agents_stage.engine.prefill_seconds = 3
    script(agents_stage, "exec_command", cmd="cat note.txt")
    impatient = ["model_providers.paley.stream_idle_timeout_ms=2000", "model_providers.paley.stream_max_retries=0"]
    assert codex(agents_stage, tmp_path, *impatient) == ANSWER
    first, second = agents_stage.engine.requests
    assert len(reusable(first, second)) >= 0.9 * len(first.prompt)


def test_claude_code_reads_a_file_and_its_next_conversation_finds_the_prompt_cached(agents_stage, tmp_path):
    script(agents_stage, "Read", file_path=str(tmp_path / "note.txt"))
    assert claude(agents_stage, tmp_path) == ANSWER
    first, second = agents_stage.engine.requests
    assert len(reusable(first, second)) >= 0.9 * len(first.prompt)
    assert claude(agents_stage, tmp_path, "Tell me of the note, please.") == ANSWER
    across_conversations = reusable(first, agents_stage.engine.requests[2])
    assert "<|im_start|>user" in agents_stage.tokenizer.decode(across_conversations)


def test_smollm2_calls_a_tool_and_answers_from_its_result():
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_temperature", "description": "The temperature in a city now", "parameters": parameters}
    messages = [{"role": "user", "content": "How warm is it in Lisbon right now?"}]
    with serve("HuggingFaceTB/SmolLM2-1.7B-Instruct", "--max-model-len", 1024, "--max-num-seqs", 1) as server:
        client = OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=server.http)
        ask = {"model": NAME, "tools": [{"type": "function", "function": function}], "temperature": 0, "max_tokens": 64}
        calling = client.chat.completions.create(messages=messages, **ask).choices[0]
        assert calling.finish_reason == "tool_calls", calling.message
        (call,) = calling.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("get_temperature", {"city": "Lisbon"})
        messages += [calling.message, {"role": "tool", "tool_call_id": call.id, "content": "23 degrees Celsius"}]
        answering = client.chat.completions.create(messages=messages, **ask).choices[0]
    assert answering.finish_reason == "stop", answering.message
    assert "23" in answering.message.content
