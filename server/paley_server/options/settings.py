"""How the HTTP API behaves. Each field is a flag of `paley serve`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ApiSettings:
    served_model_name: Sequence[str]  # the first is the main one
    api_key: Sequence[str] = ()
    allowed_origins: Sequence[str] = ("*",)
    root_path: str = ""
    max_logprobs: int = 20  # -1 is the whole vocabulary
    chat_template: str | None = None  # a file, or the template itself
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    generation_config: str = "auto"  # "auto" is the checkpoint's, "vllm" is none, anything else a folder
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    tool_call_parser: str | None = None  # None picks it from the chat template
    reasoning_parser: str | None = None  # likewise
    strict_control_tokens: bool = False  # refuse a chat whose text spells a control token
    enable_log_requests: bool = False
    enable_force_include_usage: bool = False
    enable_per_request_metrics: bool = False
    enable_tokenizer_info_endpoint: bool = False
