"""How an engine is set up. Each field is a flag of `paley serve` and a keyword of `paley.LLM`."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from paley.errors import LoadError

DTYPE_ALIASES = {"half": "float16", "float": "float32"}
CHOICES = {
    "device": ("auto", "cpu", "cuda"),
    "kernels": ("auto", "cpu", "triton", "reference"),
    "dtype": ("auto", "bfloat16", "float16", "float32", *DTYPE_ALIASES),
    "kv_cache_dtype": ("auto", "fp8", "fp8_e4m3"),
    "model_impl": ("auto", "native", "transformers"),
    "load_format": ("auto", "safetensors", "dummy"),
}
POSITIVE = (
    "threads",
    "tensor_parallel_size",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "block_size",
    "num_gpu_blocks_override",
)


@dataclass(frozen=True)
class EngineOptions:
    model: str
    _: KW_ONLY
    revision: str | None = None
    tokenizer: str | None = None
    download_dir: str | None = None
    device: str = "auto"
    threads: int | None = None
    tensor_parallel_size: int = 1
    kernels: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    model_impl: str = "auto"
    load_format: str = "auto"
    seed: int | None = None  # seeds the requests that bring no seed of their own
    max_model_len: int | None = None  # None is the longest that fits
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None  # None suits the device
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: str = "auto"
    block_size: int = 16
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    speculative_config: Mapping[str, Any] | str | None = field(default=None, hash=False)  # "none" turns it off

    def __post_init__(self) -> None:
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                raise LoadError(f"{_flag(name)} {getattr(self, name)} is not one of {', '.join(allowed)}")
        for name in POSITIVE:
            if (value := getattr(self, name)) is not None and value < 1:
                raise LoadError(f"{_flag(name)} must be at least 1, not {value}")
        if self.block_size % 16:
            raise LoadError(f"--block-size must be a multiple of 16, not {self.block_size}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise LoadError(
                f"--gpu-memory-utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}"
            )
        object.__setattr__(self, "model", str(self.model))
        object.__setattr__(self, "dtype", DTYPE_ALIASES.get(self.dtype, self.dtype))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
