"""How the HTTP API behaves. Each field is a flag of `paley serve`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paley.option_types import integer, json_object, option, origins, switch, text, texts


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    served_model_name: Sequence[str] = option((), texts, "One or more names, the main one first", "`MODEL` as given")
    api_key: Sequence[str] = option((), texts, "One or more keys. `VLLM_API_KEY` works too")
    allowed_origins: Sequence[str] = option(("*",), origins, "One or more origins that CORS allows. `[]` allows none")
    allowed_media_domains: Sequence[str] = option(
        (), texts, "Hosts that [images](images.md) may be fetched from", "None"
    )
    root_path: str = option("", str, "A proxy's path prefix. Routes answer with or without it")
    max_logprobs: int = option(20, integer(-1), "The most alternatives that a request may ask for a token. -1 is all")
    chat_template: str | None = option(None, text, "A Jinja file, or the template itself", "The checkpoint's")
    default_chat_template_kwargs: Mapping[str, Any] = option({}, json_object, "JSON that a request's own are laid over")
    generation_config: str = option("auto", text, "Sampling defaults: the checkpoint's, `vllm` for none, or a folder's")
    override_generation_config: Mapping[str, Any] = option({}, json_object, "JSON laid over those defaults")
    tool_call_parser: str | None = option(None, text, "The format of tool calls", "From the template")
    reasoning_parser: str | None = option(None, text, "The format of reasoning", "From the template")
    strict_control_tokens: bool = option(False, switch, "Refuse a chat whose text spells a control token")
    enable_log_requests: bool = option(False, switch, "Log each request's prompt and sampling settings")
    enable_force_include_usage: bool = option(False, switch, "End every stream with its usage")
    enable_per_request_metrics: bool = option(False, switch, "Add timings to each answer")
    enable_tokenizer_info_endpoint: bool = option(False, switch, "Serve `/tokenizer_info`")
