"""How an engine is set up. Each field is a flag of `paley serve` and a keyword of `paley.LLM`."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass
from typing import Any

from paley.errors import LoadError
from paley.option_types import (
    Choice,
    count,
    declared,
    flag,
    integer,
    json_object,
    length,
    named_path,
    option,
    positive,
    size,
    switch,
    text,
    texts,
)

OTHER_LOADERS = ("hf", "gguf", "mistral", "fastsafetensors", "runai_streamer", "instanttensor")


@dataclass(frozen=True)
class EngineOptions:
    model: str = option(MISSING, text, "A Hub id, a folder or a GGUF file. Add `:Q4_K_M` to pick one of several")
    _: KW_ONLY
    revision: str | None = option(None, text, "The Hub branch, tag or commit", "`main`")
    tokenizer: str | None = option(None, text, "Take the tokenizer from this Hub id or folder", "The model's")
    download_dir: str | None = option(None, text, "The Hub cache", "Under `HF_HOME`")
    hf_overrides: Mapping[str, Any] = option({}, json_object, "JSON laid over the checkpoint's config.json")
    dtype: str = option(
        "auto",
        Choice("auto", "bfloat16", "float16", "float32", half="float16", float="float32"),
        "`float32` (or `float`) is the exact mode, and the rest are the fast mode",
    )
    quantization: str | None = option(
        None,
        text,
        "`hqq8`, `hqq4`, `hqq3` or `hqq2` quantize a float checkpoint while loading. Other names must match its format",
        short="-q",
    )
    model_impl: str = option(
        "auto", Choice("auto", "native", "transformers", vllm="native"), "Which [code](models.md) runs the model"
    )
    runner: str = option(
        "auto",
        Choice("auto", "generate", "pooling"),
        "`pooling` [embeds or scores](embeddings.md), and `generate` writes",
    )
    pooler_config: Mapping[str, Any] = option(
        {}, json_object, "JSON with `pooling_type` and `use_activation`, in place of what the model's files say"
    )
    language_model_only: bool = option(False, switch, "Load no vision tower, and refuse [images](images.md)")
    mm_processor_kwargs: Mapping[str, Any] = option({}, json_object, "JSON laid over the image processor's settings")
    load_format: str = option(
        "auto",
        Choice("auto", "safetensors", "dummy", **dict.fromkeys(OTHER_LOADERS, "auto")),
        "`dummy` makes random weights from the config alone. vLLM's other loaders mean `auto`",
    )
    max_model_len: int | None = option(None, length, "The longest prompt plus answer", "`auto`: the longest that fits")
    seed: int | None = option(None, integer(-(2**63), 2**63 - 1), "Seeds the requests that bring no seed", "Random")
    device: str = option("auto", Choice("auto", "cpu", "cuda"), "Where the model runs")
    kernels: str = option("auto", Choice("auto", "cpu", "triton", "reference"), "Which back end computes")
    threads: int | None = option(None, count, "CPU threads", "The usable cores")
    tensor_parallel_size: int = option(1, count, "Devices that [share one model](tensor-parallel.md)", short="-tp")
    max_num_seqs: int = option(256, count, "The most requests in one step")
    max_num_batched_tokens: int | None = option(
        None, size, "The most tokens in one step: fewer give steadier streams, more faster prompts", "Suits the device"
    )
    gpu_memory_utilization: float = option(0.9, positive, "The share of the GPU's memory to use")
    kv_cache_memory_bytes: int | None = option(None, size, "The KV cache's size, such as `4G`", "What memory allows")
    kv_cache_dtype: str = option(
        "auto",
        Choice("auto", "int8", "fp8", "fp8_e4m3"),
        "Keys and values in 8 bits: `int8` is finer, and only for a CPU",
    )
    block_size: int = option(16, count, "Tokens in a KV cache page, a multiple of 16")
    num_gpu_blocks_override: int | None = option(None, count, "The KV cache's size in pages, on any device")
    enable_prefix_caching: bool = option(True, switch, "Reuse the pages of prompts that start alike")
    enforce_eager: bool = option(False, switch, "Use no CUDA graphs")
    batch_invariant: bool = option(
        False, switch, "[The same bits under any load](gpu.md#what-is-repeatable) on a GPU, as on the CPU. It is slower"
    )
    speculative_config: Mapping[str, Any] | str | None = option(
        None,
        text,
        "[Speculative decoding](performance.md#speculative-decoding): JSON with vLLM's keys, `ngram` or `none`",
        "`ngram` for a native model on the CPU kernels or in CUDA graphs, else `none`",
    )
    enable_lora: bool = option(False, switch, "Serve the adapters of `--lora-modules`")
    lora_modules: Sequence[str] | Mapping[str, Any] = option(
        (), texts, "[LoRA adapters](lora.md), each as `NAME=PATH` with a PEFT folder or a Hub id"
    )

    def __post_init__(self) -> None:
        """Keywords of `LLM` arrive as values, so no parser has seen them."""
        for name, declaration in declared(EngineOptions).items():
            value, parse = getattr(self, name), declaration.parse
            if isinstance(parse, Choice):
                if value not in parse.meanings:
                    raise LoadError(f"{flag(name)} {value} is not one of {', '.join(parse.meanings)}")
                object.__setattr__(self, name, parse(value))
            elif parse in (count, size, length) and value is not None and value < 1:
                raise LoadError(f"{flag(name)} must be at least 1, not {value}")
        if self.block_size % 16:
            raise LoadError(f"--block-size must be a multiple of 16, not {self.block_size}")
        if not 0 < (share := self.gpu_memory_utilization) <= 1:
            raise LoadError(f"--gpu-memory-utilization must be above 0 and at most 1, not {share}")
        object.__setattr__(self, "model", str(self.model))
        if self.adapters and not self.enable_lora:
            raise LoadError("--lora-modules needs --enable-lora")
        if self.adapters and self.tensor_parallel_size > 1:
            raise LoadError("--lora-modules cannot be combined with --tensor-parallel-size")

    @property
    def adapters(self) -> dict[str, str]:
        """Each one's folder or Hub id, by its name."""
        given = self.lora_modules
        if isinstance(given, Mapping):
            return {name: str(path) for name, path in given.items()}
        adapters: dict[str, str] = {}
        for module in [given] if isinstance(given, str) else given:
            try:
                name, path = named_path(module)
            except ValueError as expected:
                raise LoadError(f"--lora-modules must be {expected}, not {module!r}") from None
            if name in adapters:
                raise LoadError(f"--lora-modules has the name {name} twice")
            adapters[name] = path
        return adapters
