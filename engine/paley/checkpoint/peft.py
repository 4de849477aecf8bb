"""A LoRA adapter as PEFT saves it: adapter_config.json, and two matrices for each module that it changes."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paley.checkpoint import TRAINING_PREFIXES, TRAINING_WRAPPERS, hub
from paley.checkpoint.containers import pickle, safetensors
from paley.checkpoint.files import Stamps, read_json
from paley.checkpoint.finding import names_in
from paley.checkpoint.store import Store
from paley.errors import LoadError
from paley_kernels.adapters import Update

CONFIG = "adapter_config.json"
READERS = {"adapter_model.safetensors": safetensors.read_tensors, "adapter_model.bin": pickle.read_tensors}
MATRIX = re.compile(r"(.+)\.lora_[AB]\.weight")

READ = ("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "init_lora_weights", "bias")
# These describe the training, or say which tensors exist. The matrices have one shape whatever `fan_in_fan_out` says.
WITHOUT_EFFECT = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "lora_dropout"),
    *("megatron_core", "runtime_config", "qalora_group_size", "ensure_weight_tying", "merge_weights"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
)
# PiSSA, OLoRA and most others change the base model's weights too, and PEFT does that again on loading.
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
MEANINGS = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules that replace the model's",
    "trainable_token_indices": "trained embeddings",
    "lora_bias": "biases",
    "target_parameters": "updates of experts or other bare parameters",
    "alora_invocation_tokens": "activated LoRA",
}
MERGE = "Merge the adapter into its model with PEFT's merge_and_unload()"


@dataclass(frozen=True)
class Adapter:
    base: str  # the model that it was trained on, as its config names it
    updates: dict[str, Update]  # by the module's name in transformers, with the adapter's scale in `up`


def read_adapter(source: str, download_dir: str | None) -> Adapter:
    """`source` is a folder or a Hub id."""
    folder, snapshot = Path(source).expanduser(), None
    if folder.is_file() or (not folder.exists() and (source.startswith((".", "/", "~")) or source.count("/") > 1)):
        raise LoadError(f"{source} is not a folder")
    if not folder.exists():
        snapshot = hub.open_snapshot(source, None, None, download_dir)
        folder = snapshot.folder
    names = snapshot.names if snapshot else names_in(folder)
    file = next((name for name in READERS if name in names), None)
    if CONFIG not in names or file is None:
        raise LoadError(f"{source} is no PEFT adapter, which has {CONFIG} and {' or '.join(READERS)}")
    config = read_json(folder / CONFIG)
    _check(config)
    if snapshot:
        snapshot.fetch_weights([file])
    stamps = Stamps()
    stamps.note([folder / file])
    entries = READERS[file]([folder / file])
    updates = dict(_updates(Store({_bare(name): entry for name, entry in entries.items()}), config))
    if stamps.changed():
        raise LoadError(f"{folder / file} changed while it was loading: start again once it is fully written")
    return Adapter(str(config.get("base_model_name_or_path") or ""), updates)


def _check(config: Mapping[str, Any]) -> None:
    """PEFT gains variants with each release, so a setting that is not known here must be off."""
    if config.get("peft_type") != "LORA":
        raise LoadError(f"peft_type is {config.get('peft_type')}, and only LORA is implemented. {MERGE}")
    for key, value in config.items():
        if value and key not in READ + WITHOUT_EFFECT:
            meaning = f" ({MEANINGS[key]})" if key in MEANINGS else ""
            raise LoadError(f"{key}{meaning} is not implemented. {MERGE}")
    if config.get("bias", "none") != "none":
        raise LoadError(f"bias is {config['bias']}, and trained biases are not implemented. {MERGE}")
    if (start := config.get("init_lora_weights", True)) not in PLAIN_INITIALIZATIONS:
        raise LoadError(
            f"init_lora_weights is {start}, which may have changed the base model's weights. Save the adapter with "
            "PEFT's path_initial_model_for_weight_conversion, or merge it"
        )


def _bare(name: str) -> str:
    name = TRAINING_WRAPPERS.sub("", name)
    for prefix in TRAINING_PREFIXES:
        name = name.removeprefix(prefix)
    return name


def _updates(store: Store, config: Mapping[str, Any]) -> Iterator[tuple[str, Update]]:
    if not store.entries:
        raise LoadError("it has no tensors")
    matches = {name: MATRIX.fullmatch(name) for name in sorted(store.entries)}
    if other := next((name for name, match in matches.items() if not match), None):
        raise LoadError(
            f"the tensor {other} is not a linear module's lora_A or lora_B, and changes to embeddings, the output head "
            f"or anything else are not implemented. {MERGE}"
        )
    for module in dict.fromkeys(match[1] for match in matches.values() if match):
        down, up = (store.take_finite(f"{module}.lora_{side}.weight", None).float() for side in "AB")
        rank = _setting(config, "r", "rank_pattern", module)
        if not (down.dim() == up.dim() == 2 and len(down) == up.shape[1] == rank > 0):
            raise LoadError(
                f"{module} has a lora_A of {list(down.shape)} and a lora_B of {list(up.shape)}, "
                f"but the config calls for matrices of rank {rank}"
            )
        alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
        # PEFT starts `up` at zero, and there it stays in a module that training never ran, such as a vision tower's.
        if up.any():
            yield module, Update(down, up.T * (alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)))


def _setting(config: Mapping[str, Any], key: str, patterns: str, module: str) -> float:
    """That of the first pattern which matches the end of the module's name, or else the config's own."""
    try:
        found = [value for end, value in dict(config.get(patterns) or {}).items() if _ends_with(module, end)]
    except (re.error, TypeError, ValueError):
        raise LoadError(f"{patterns} does not map regular expressions to numbers") from None
    value = found[0] if found else config.get(key, 8)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise LoadError(f"{patterns if found else key} has {value!r} in the place of a number")
    return value


def _ends_with(module: str, pattern: str) -> bool:
    return re.fullmatch(rf"(.*\.)?({pattern})", module) is not None
