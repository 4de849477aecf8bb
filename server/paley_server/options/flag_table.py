"""Every flag of `paley serve`. A flag sets the field of its name in one of the parts of `lifecycle.Setup`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paley.options import CHOICES
from paley_server.options.flag_values import (
    choice,
    integer,
    json_object,
    length,
    number,
    origins,
    positive,
    size,
    switch,
    text,
    texts,
)


@dataclass(frozen=True)
class Flag:
    name: str
    parse: Callable[[str], Any]
    help: str
    short: str | None = None

    @property
    def field(self) -> str:
        return self.name.replace("-", "_")

    @property
    def takes_several(self) -> bool:
        return self.parse in (texts, origins)


def _one_of(name: str, meaning: str) -> Flag:
    allowed = CHOICES[name.replace("-", "_")]
    return Flag(name, choice(*allowed), f"{meaning}: {', '.join(allowed)}")


count = integer(1)

MODEL = (
    Flag("model", text, "a Hub id or a folder; the same as the positional MODEL"),
    Flag("revision", text, "the Hub branch, tag or commit"),
    Flag("tokenizer", text, "take the tokenizer from this Hub id or folder"),
    Flag("download-dir", text, "the Hub cache to use, in place of the one under HF_HOME"),
    _one_of("dtype", "float32 is the exact mode, and the rest are fast"),
    Flag("quantization", text, "hqq8, hqq4, hqq3 or hqq2 quantize a float checkpoint while loading", "-q"),
    _one_of("model-impl", "which implementation runs the model"),
    _one_of("load-format", "dummy makes random weights from the config"),
    Flag("max-model-len", length, "the longest prompt plus answer: 8192, 8K, 8k, or auto for the longest that fits"),
    Flag("seed", integer(-(2**63), 2**63 - 1), "seeds the requests that bring no seed"),
)
ENGINE = (
    _one_of("device", "where the model runs"),
    _one_of("kernels", "which back end computes"),
    Flag("threads", count, "CPU threads; by default the cores that the process may use"),
    Flag("max-num-seqs", count, "the most requests in one step"),
    Flag("max-num-batched-tokens", size, "the most tokens in one step; the default suits the device"),
    Flag("gpu-memory-utilization", positive, "the share of the GPU's memory to use"),
    Flag("kv-cache-memory-bytes", size, "the KV cache's size, such as 4G; by default what memory allows"),
    _one_of("kv-cache-dtype", "how keys and values are stored"),
    Flag("block-size", count, "tokens in a KV cache page, a multiple of 16"),
    Flag("num-gpu-blocks-override", count, "the KV cache's size in pages, on any device"),
    Flag("enable-prefix-caching", switch, "reuse the pages of prompts that start alike"),
    Flag("enforce-eager", switch, "use no CUDA graphs"),
    Flag("speculative-config", text, "speculative decoding: a JSON object, ngram or none"),
    Flag("tensor-parallel-size", count, "the number of devices that share one model", "-tp"),
    Flag("replicas", count, "the number of engines behind this server, on Ray Serve"),
    Flag("ray-address", text, "an existing Ray cluster for the replicas; by default a local one is started"),
)
API = (
    Flag("served-model-name", texts, "the model's names in the API; by default MODEL as given"),
    Flag("api-key", texts, "keys, one of which each request must bring; VLLM_API_KEY works too"),
    Flag("allowed-origins", origins, "the origins that CORS allows"),
    Flag("max-logprobs", integer(-1), "the most alternatives that a request may ask for a token; -1 is no limit"),
    Flag("chat-template", text, "a Jinja file, or the template itself"),
    Flag("default-chat-template-kwargs", json_object, "JSON passed to the template unless a request overrides it"),
    Flag("generation-config", text, "the source of sampling defaults: auto (the checkpoint), vllm (none) or a folder"),
    Flag("override-generation-config", json_object, "JSON laid over those defaults"),
    Flag("tool-call-parser", text, "the tool-call format; by default it is read from the chat template"),
    Flag("reasoning-parser", text, "the reasoning format; by default it is read from the chat template"),
    Flag("strict-control-tokens", switch, "refuse a chat whose text spells one of the template's control tokens"),
    Flag("enable-force-include-usage", switch, "end every stream with its usage"),
    Flag("enable-per-request-metrics", switch, "add timings to each answer"),
    Flag("enable-tokenizer-info-endpoint", switch, "serve /tokenizer_info"),
)
SERVER = (
    Flag("config", text, "a YAML file of flags"),
    Flag("host", text, "the address to listen on; 0.0.0.0 is every interface"),
    Flag("port", integer(0, 65535), "the port to listen on; 0 is any free one"),
    Flag("root-path", str, "the prefix that a proxy strips from paths"),
    Flag("ssl-keyfile", text, "the private key for HTTPS"),
    Flag("ssl-certfile", text, "the certificate chain for HTTPS"),
    Flag("max-num-queued-reqs", count, "the most requests waiting or running; more get a 503"),
    Flag("max-request-bytes", size, "the largest request body; a larger one gets a 413"),
    Flag("send-timeout", positive, "seconds that a client may go without reading its answer"),
    Flag("stall-timeout", positive, "seconds without a step, with work pending, before the server gives up"),
    Flag("shutdown-timeout", number, "seconds that open requests get to end after SIGTERM"),
)
LOGS = (
    Flag("log-level", choice("debug", "info", "warning", "error"), "debug, info, warning or error"),
    Flag("log-format", choice("text", "json"), "text or json"),
    Flag("enable-log-requests", switch, "log each request's prompt and sampling settings"),
    Flag("disable-log-stats", switch, "drop the periodic status line"),
    Flag("disable-uvicorn-access-log", switch, "drop the line for each request"),
)
# The help of these is the notice that the log gives when they are used.
NEEDLESS = (
    Flag("enable-auto-tool-choice", switch, "tool calls are always on"),
    Flag("enable-chunked-prefill", switch, "prefill is always chunked"),
    Flag("enable-prompt-tokens-details", switch, "usage always counts cached tokens"),
    Flag("enable-request-id-headers", switch, "every reply carries x-request-id"),
    Flag("disable-log-requests", switch, "prompts are logged only with --enable-log-requests"),
    Flag("swap-space", number, "a preempted request is recomputed, not swapped"),
    Flag("trust-remote-code", switch, "no code from a checkpoint is ever run"),
)
# Each with the one value that asks for nothing. The help is the reason given for refusing any other.
UNSUPPORTED: dict[Flag, object] = {
    Flag("pipeline-parallel-size", count, "there is no pipeline parallelism", "-pp"): 1,
    Flag("data-parallel-size", count, "use --replicas for several engines", "-dp"): 1,
    Flag("enable-lora", switch, "LoRA adapters are not served; merge them into the model first"): False,
    Flag("lora-modules", texts, "LoRA adapters are not served; merge them into the model first"): None,
    Flag("cpu-offload-gb", number, "weights are not offloaded; they must fit on the device"): 0,
}

GROUPS = {
    "Model": MODEL,
    "Engine": ENGINE,
    "API": API,
    "Server": SERVER,
    "Logs": LOGS,
    "Accepted from vLLM, and not needed": NEEDLESS,
    "Refused": tuple(UNSUPPORTED),
}
FLAGS = {flag.name: flag for group in GROUPS.values() for flag in group}
