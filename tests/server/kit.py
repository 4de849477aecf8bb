"""What the API's tests share: a tokenizer with tags, chat templates, a scripted engine, and readers of streams."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn
from tokenizers import processors
from transformers import AutoTokenizer

from benchmarks.serving import NAME, wait_for
from paley.errors import PaleyError
from paley.messages import EngineInfo, Logprob, Output
from paley_server.engines.client import EngineClient
from paley_server.http.app import create_app
from paley_server.options.settings import ApiSettings
from paley_server.pipeline.service import Service
from tests import tiny

VOCAB_SIZE = 288  # the last few ids are padding
CONTEXT = 2048
END, SECOND_END = 0, 2
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]

TURNS = """{{- bos_token }}
{%- if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '\\nCALL_HINT<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\\n' }}
  {%- if message.reasoning_content %}{{ '(' + message.reasoning_content + ')' }}{% endif %}
  {{- message.content }}
  {%- if 'tool_calls' in message %}{{ 'calls:' }}{% endif %}
  {%- for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}THINK_HINT{% endif %}"""
MAY_THINK = (
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% elif opens %}{{ '<think>\\n' }}{% endif %}"
)


def template(call_hint="", thinks=False):
    return TURNS.replace("CALL_HINT", call_hint).replace("THINK_HINT", MAY_THINK if thinks else "")


PLAIN = template()
HERMES = template("Call between <tool_call> and </tool_call>.", thinks=True)
LLAMA3 = template('Call as {"name": name, "parameters": values}.')
MISTRAL = template("[TOOL_CALLS]")
MISTRAL_NAMED = template("[TOOL_CALLS]name[ARGS]")

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "hot": {"type": "boolean"}},
    "required": ["city", "hot"],
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "By city", "parameters": WEATHER_SCHEMA}}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def write_model(folder):
    """A random model whose tokenizer adds a BOS, and whose configs name two end tokens."""
    tiny.write(folder, vocab_size=VOCAB_SIZE, max_position_embeddings=CONTEXT)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["Hello", "<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_special_tokens(
        {"bos_token": "<s>", "extra_special_tokens": ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]}
    )
    bos = ("<s>", tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[bos])
    tokenizer.chat_template = HERMES
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [SECOND_END], "top_p": 0.99}))
    return folder


class ScriptedEngine(EngineClient):
    """Answers every request with `script`, `stride` tokens an output. None in it is a failure of the engine."""

    def __init__(self, name=NAME):
        super().__init__(name, max_queued=4096)
        self.info = EngineInfo("cpu", "script", "float32", "native", "auto", VOCAB_SIZE, CONTEXT, 128, 16, 0, 1)
        self.state = "ready"
        self.script, self.stride = [END], 1
        self.respond = None  # gives a request a script of its own
        self.prefill_seconds = 0
        self.gate = threading.Event()  # cleared, it holds back each request's last output
        self.gate.set()
        self.requests, self.aborted, self._tasks = [], [], {}

    async def start(self): ...

    async def close(self): ...

    def _send(self, requests):
        self.requests += requests
        for request in requests:
            self._tasks[request.id] = asyncio.ensure_future(self._play(request))

    def _abort(self, id):
        self.aborted.append(id)
        self._tasks[id].cancel()
        self._deliver([Output(id, finish_reason="abort")])

    async def _play(self, request):
        tokens = (self.respond(request) if self.respond else self.script)[: request.params.max_tokens]
        if self.prefill_seconds:
            await asyncio.sleep(self.prefill_seconds)
        for start in range(0, len(tokens), self.stride):
            some = tokens[start : start + self.stride]
            output = Output(request.id, some)
            if request.params.logprobs is not None:
                output.logprobs = [Logprob(-0.5, [(token, -0.5)][: request.params.logprobs]) for token in some]
            if None in some:
                output = Output(request.id, finish_reason="error", error=self.error)
            elif start + self.stride >= len(tokens):
                output.finish_reason = "stop" if some[-1] in request.end_tokens else "length"
            while output.finish_reason and not self.gate.is_set():
                await asyncio.sleep(0.005)
            self._deliver([output])
            for _ in range(5):  # long enough for the route to read it, so that outputs are not merged
                await asyncio.sleep(0)


class Stage:
    """The real application, over a scripted engine, on a loopback port."""

    def __init__(self, tokenizer, url, http):
        self.tokenizer, self.url, self.http = tokenizer, url, http
        self._apps = {}

    def set(self, **settings):
        key = repr(settings)
        if key not in self._apps:
            engine = ScriptedEngine()
            self._apps[key] = (
                engine,
                create_app(Service(engine, self.tokenizer, ApiSettings(**{"served_model_name": [NAME]} | settings))),
            )
        self.engine, self.app = self._apps[key]
        self.engine.requests.clear()
        self.engine.aborted.clear()
        self.engine.state = "ready"
        self.engine.respond = None
        self.engine.prefill_seconds = 0
        self.engine.error = PaleyError("the engine died")
        self.say("ok")
        return self

    def say(self, text, end=END, stride=1):
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        self.engine.script, self.engine.stride = [*tokens, end], stride
        return tokens

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.http.base_url.port))

    def prompt(self):
        return self.tokenizer.decode(self.engine.requests[-1].prompt)


@contextmanager
def staged(tokenizer):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
            stage = Stage(tokenizer, url, http)

            async def app(scope, receive, send):
                await stage.app(scope, receive, send)

            server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, timeout_keep_alive=600))
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            wait_for(lambda: server.started)
            yield stage
            server.should_exit = server.force_exit = True
            thread.join()


def events(reply):
    """The data of each server-sent event."""
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert reply.text.endswith("\n\n")
    data = [line.removeprefix("data: ") for line in reply.text.splitlines() if line.startswith("data: ")]
    return [text if text == "[DONE]" else json.loads(text) for text in data]


def chunks(http, path, **body):
    *found, done = events(http.post(path, json=body | {"stream": True}))
    assert done == "[DONE]"
    assert len({chunk["id"] for chunk in found}) == 1
    return found


def _add(total, delta):
    """As clients do: whatever comes twice is joined."""
    for key, value in delta.items():
        if key == "tool_calls":
            for call in value:
                calls = total.setdefault(key, [])
                if (index := call.pop("index")) == len(calls):
                    calls.append({})
                _add(calls[index], call)
        elif total.get(key) is None or key == "index":
            total[key] = value
        elif isinstance(value, dict):
            _add(total[key], value)
        else:
            total[key] += value


def ask(http, path, **body):
    """The whole answer, after checking that the streamed one adds up to the same."""
    reply = http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    *pieces, last = chunks(http, path, **body, stream_options={"include_usage": True})
    joined = {}
    for piece in pieces:
        (choice,) = piece["choices"]
        assert "usage" not in piece
        _add(joined.setdefault(choice["index"], {}), choice)
    whole = reply.json()
    for choice in whole["choices"]:
        streamed = joined.pop(choice["index"])
        if message := streamed.pop("delta", None):
            streamed["message"] = message
            for theirs, ours in zip(
                message.get("tool_calls", ()), choice["message"].get("tool_calls", ()), strict=True
            ):
                assert len(theirs["id"]) == len(ours["id"])
                theirs["id"] = ours["id"]
                message["content"] = message["content"] or None
        assert streamed == choice
    assert not joined
    assert last["choices"] == []
    uncached = {"prompt_tokens_details": None}
    assert last["usage"] | uncached == whole["usage"] | uncached
    return whole


def choice(http, path, **body):
    (only,) = ask(http, path, **body)["choices"]
    return only


def refusal(http, path, status=400, **body):
    reply = http.post(path, json=body)
    assert reply.status_code == status, reply.text
    assert reply.json().keys() == {"error"}
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == ("invalid_request_error" if status < 500 else "server_error")
    return error
