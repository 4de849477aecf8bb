"""vLLM's flags that set nothing in Paley."""

from paley.option_types import Option, count, number, switch, texts

# The help of these is the notice that the log gives when they are used.
NEEDLESS = {
    "enable_auto_tool_choice": Option(None, switch, "Tool calls are always on"),
    "enable_chunked_prefill": Option(None, switch, "Prefill is always chunked"),
    "enable_prompt_tokens_details": Option(None, switch, "Usage always counts cached tokens"),
    "enable_request_id_headers": Option(None, switch, "Every reply carries x-request-id"),
    "disable_log_requests": Option(None, switch, "Prompts are logged only with --enable-log-requests"),
    "swap_space": Option(None, number, "A preempted request is recomputed, not swapped"),
    "trust_remote_code": Option(None, switch, "No code from a checkpoint is ever run"),
}
# The default of these asks for nothing. The help is the reason given for refusing any other value.
UNSUPPORTED = {
    "pipeline_parallel_size": Option(1, count, "Use --tensor-parallel-size", short="-pp"),
    "data_parallel_size": Option(1, count, "Use --replicas for several engines", short="-dp"),
    "enable_lora": Option(False, switch, "Merge the LoRA adapter into the model first"),
    "lora_modules": Option(None, texts, "Merge the LoRA adapter into the model first"),
    "cpu_offload_gb": Option(0, number, "Weights are not offloaded: quantize the model, or split it over devices"),
}
