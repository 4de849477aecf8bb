"""The config.json that a GGUF file stands for."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paley.checkpoint.containers.gguf.architectures import Architecture, architecture_of
from paley.checkpoint.containers.gguf.header import GgufFile, read_gguf
from paley.checkpoint.containers.gguf.settings import Settings
from paley.errors import LoadError

# llama.cpp heeds these in every architecture.
UNSUPPORTED_KEYS = ("prism.hadamard.version", "{}.attention.rope_pattern", "{}.rope.scaling.alpha")


def read_config(files: Sequence[Path]) -> dict[str, Any]:
    return config_of(read_gguf(files))


def config_of(file: GgufFile) -> dict[str, Any]:
    architecture = architecture_of(file)
    settings = Settings(file)
    for key in UNSUPPORTED_KEYS:
        if (name := key.format(settings.architecture)) in file.metadata:
            raise LoadError(f"the file's {name} is set, and Paley does not implement it")
    config = {"model_type": architecture.model_type, **architecture.config(settings)}
    for token in ("bos", "eos"):
        config[f"{token}_token_id"] = file.metadata.get(f"tokenizer.ggml.{token}_token_id")
    if settings.get("attention.causal") is False:
        config["is_causal"] = False
    return config | {"pad_token_id": None, "quantization_config": _quantization(file, architecture)}


def _quantization(file: GgufFile, architecture: Architecture) -> dict[str, Any]:
    """The commonest type of matrix, and the modules of another. Only dummy weights need them."""
    matrices = [tensor for tensor in file.tensors.values() if len(tensor.shape) > 1 and tensor.name.endswith(".weight")]
    sizes: Counter[str] = Counter()
    for tensor in matrices:
        sizes[tensor.type.name] += tensor.nbytes
    usual = max(sizes, key=sizes.__getitem__, default="F32")
    others = {
        architecture.rename(t.name).removesuffix(".weight"): t.type.name for t in matrices if t.type.name != usual
    }
    return {"quant_method": "gguf", "type": usual, "types": others}
