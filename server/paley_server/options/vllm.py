"""vLLM's flags that set nothing of their own in Paley."""

from paley.option_types import Option, count, json_object, number, positive, switch, text, texts


def _because(reason: str, switches: str = "", values: str = "", lists: str = "") -> dict[str, Option]:
    """Flags that share a reason. A name may be followed by its short form, as in `name,-n`."""
    return {
        name: Option(False if parse is switch else None, parse, reason, short=short or None)
        for parse, names in ((switch, switches), (text, values), (texts, lists))
        for name, _, short in (spellings.partition(",") for spellings in names.split())
    }


# Older spellings of keys in --hf-overrides.
OVERRIDES = {
    "rope_scaling": Option(None, json_object, "The same as that key in `--hf-overrides`"),
    "rope_theta": Option(None, positive, "The same as that key in `--hf-overrides`"),
}

# These change only how vLLM computes, or ask for what Paley does anyway. The help is the notice that the log gives.
NEEDLESS = {
    **_because("Tool calls are always on", "enable_auto_tool_choice"),
    **_because("Reasoning is split off whenever the chat template has it", "enable_reasoning"),
    **_because(
        "Formats are built in and picked from the chat template, and no plug-in is run",
        values="tool_parser_plugin reasoning_parser_plugin chat_template_content_format",
    ),
    **_because("Prefill is always chunked", "enable_chunked_prefill"),
    **_because("Usage always counts cached tokens", "enable_prompt_tokens_details"),
    **_because("Every reply carries x-request-id", "enable_request_id_headers"),
    **_because("Prompts are logged only with --enable-log-requests", "disable_log_requests", "max_log_len"),
    **_because("Probes are never logged, and other routes always", lists="disable_access_log_for_endpoints"),
    "swap_space": Option(None, number, "A preempted request is recomputed, not swapped"),
    **_because("No code from a checkpoint is ever run", "trust_remote_code", "code_revision"),
    **_because(
        "The tokenizer, config and weights are read from whichever files the checkpoint has",
        values="tokenizer_mode config_format safetensors_load_strategy model_loader_extra_config",
        lists="ignore_patterns",
    ),
    **_because(
        "Requests are always served by priority, and a GPU's steps always overlap their planning",
        "async_scheduling",
        "scheduling_policy num_scheduler_steps long_prefill_token_threshold max_num_partial_prefills stream_interval",
    ),
    **_because(
        "Kernels are compiled for each layer, and CUDA graphs sized by --max-num-seqs (--enforce-eager uses none)",
        values="compilation_config,-cc optimization_level,-O performance_mode max_cudagraph_capture_size "
        "max_seq_len_to_capture",
        lists="cudagraph_capture_sizes cuda_graph_sizes",
    ),
    **_because(
        "Paley runs its own kernels, which --kernels picks",
        "enable_flashinfer_autotune disable_cascade_attn",
        "attention_backend attention_config,-ac moe_backend linear_backend mamba_backend gdn_prefill_backend "
        "kernel_config",
    ),
    **_because(
        "Paley lays out the cache for each kind of layer itself",
        "disable_hybrid_kv_cache_manager",
        "mamba_cache_mode mamba_cache_dtype mamba_ssm_cache_dtype mamba_block_size prefix_caching_hash_algo",
    ),
    **_because(
        "--tensor-parallel-size splits every layer, experts too, over local processes",
        "enable_expert_parallel,-ep enable_eplb disable_custom_all_reduce",
        "distributed_executor_backend all2all_backend eplb_config",
    ),
    **_because("One front end serves all engines", values="api_server_count,-asc"),
    **_because(
        "Paley has its own limits and caches for images, and reads no local files. --language-model-only refuses them",
        "skip_mm_profiling disable_chunked_mm_input disable_mm_preprocessor_cache",
        "mm_encoder_tp_mode mm_encoder_attn_backend mm_processor_cache_gb mm_processor_cache_type "
        "media_io_kwargs allowed_local_media_path",
        "limit_mm_per_prompt",
    ),
    **_because(
        "Every adapter stays loaded at its own rank, in the precision that --dtype gives it",
        "fully_sharded_loras",
        "max_loras max_cpu_loras max_lora_rank lora_dtype",
    ),
    **_because("Structured output always uses llguidance", values="structured_outputs_config guided_decoding_backend"),
}

# Ignoring these would change answers, or who may have them. The default asks for nothing, and the help says why any
# other value is refused.
UNSUPPORTED = {
    "pipeline_parallel_size": Option(1, count, "Use --tensor-parallel-size", short="-pp"),
    "decode_context_parallel_size": Option(1, count, "Use --tensor-parallel-size", short="-dcp"),
    "data_parallel_size": Option(1, count, "Use --replicas for several engines", short="-dp"),
    "nnodes": Option(1, count, "A model runs on one machine, and --replicas on several"),
    "cpu_offload_gb": Option(0, number, "Weights are not offloaded: quantize the model, or split it over devices"),
    "task": Option("auto", text, "A model's files say what it does, or else --runner and --pooler-config"),
    "convert": Option("auto", text, "A model's files say what it does, or else --runner and --pooler-config"),
    "logprobs_mode": Option("raw_logprobs", text, "Log-probabilities always come from the raw logits"),
    **_because("The KV cache stays in one engine's memory", values="kv_transfer_config kv_offloading_size"),
    **_because("Scales of an 8-bit KV cache are not measured at run time", "calculate_kv_scales"),
    **_because("A model's windows are part of what it computes", "disable_sliding_window"),
    **_because("No plug-in is run", lists="logits_processors middleware"),
    **_because("Set HF_TOKEN in the environment", values="hf_token"),
    **_because("Download that revision, and name its folder in --tokenizer", values="tokenizer_revision"),
    **_because("Use --host and --port", values="uds"),
    **_because("Use --api-key, or a proxy that checks clients' certificates", values="ssl_ca_certs ssl_cert_reqs"),
    **_because("CORS is set by --allowed-origins alone", "allow_credentials", lists="allowed_methods allowed_headers"),
}
# Other values of those that also ask for nothing.
HARMLESS = {("task", "generate"), ("convert", "none"), ("ssl_cert_reqs", "0")}
