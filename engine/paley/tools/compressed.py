"""The parts of a compressed-tensors `quantization_config`, as that library writes them."""

from collections.abc import Mapping, Sequence
from typing import Any

LAYOUT_VERSION = "0.20.1"  # the release of compressed-tensors whose layout is written


def weight_settings(targets: list[str], format: str, numbers: Mapping[str, Any], group: int | None) -> dict[str, Any]:
    cells = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    weights = {"symmetric": True, **cells, **numbers, "dynamic": False}
    return {
        "targets": targets,
        "format": format,
        "weights": weights,
        "input_activations": None,
        "output_activations": None,
    }


def hadamard_transform(size: int, places: Sequence[tuple[list[str], str]], ignore: list[str]) -> dict[str, Any]:
    """A place is some targets and "input" or "output". The inverse is in their weights."""
    apply = []
    for targets, at in places:
        first, second = (at, f"weight_{at}") if at == "input" else (f"weight_{at}", at)
        apply += [
            {"targets": targets, "ignore": ignore, "location": s, "inverse": s == second} for s in (first, second)
        ]
    return {"type": "hadamard", "head_dim": size, "precision": "torch.float32", "apply": apply}


def compressed_config(
    groups: Sequence[Mapping[str, Any]], ignore: list[str], transforms: Mapping[str, Any]
) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "version": LAYOUT_VERSION,
        "format": groups[0]["format"],
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignore,
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {"config_groups": transforms} if transforms else {},
    }
