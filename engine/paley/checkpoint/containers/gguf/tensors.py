"""Undoes what llama.cpp's converter does to a model's tensors. A `Block` is one layer's, under GGUF's names."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from paley.checkpoint.containers.gguf.architectures import Architecture, architecture_of
from paley.checkpoint.containers.gguf.config import config_of
from paley.checkpoint.containers.gguf.configs import Config
from paley.checkpoint.containers.gguf.entries import GgufEntry, entry_of, expert_of, join
from paley.checkpoint.containers.gguf.header import TensorInfo, read_gguf
from paley.checkpoint.containers.gguf.settings import BLOCK, Settings
from paley.checkpoint.store import Entry
from paley.errors import LoadError

Block = dict[str, GgufEntry]
IN_THE_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
TOWERS = ("v.", "a.", "mm.")  # Ollama keeps them in the model's file


def read_tensors(files: Sequence[Path]) -> dict[str, Entry]:
    file = read_gguf(files)
    architecture, config, settings = architecture_of(file), config_of(file), Settings(file)
    draft_heads = range(len(settings.layers), settings.size("block_count"))
    entries: dict[str, GgufEntry] = {}
    blocks: dict[str, Block] = defaultdict(dict)  # by prefix, which is empty outside the layers
    for name, tensor in file.tensors.items():
        match = BLOCK.fullmatch(name)
        local = match[2] if match else name
        if local in IN_THE_CONFIG or name.startswith(TOWERS) or (match and int(match[1]) in draft_heads):
            continue
        if local.endswith(("_exps.weight", "_exps.bias")):
            entries |= _experts(tensor, architecture, settings.size("expert_count"))
        else:
            blocks[name.removesuffix(local)][local] = entry_of(tensor)
    for prefix, block in blocks.items():
        _restore(block, architecture, config)
        for local, entry in sorted(block.items()):  # a gate comes before its way up
            name = architecture.rename(prefix + local)
            entries[name] = join(entries[name], entry) if name in entries else entry
    return dict(entries)


def _experts(stack: TensorInfo, architecture: Architecture, count: int) -> dict[str, GgufEntry]:
    if len(stack.shape) < 2 or stack.shape[0] != count:
        raise LoadError(f"the tensor {stack.name} has shape {list(stack.shape)}, but expert_count is {count}")
    names = (
        [stack.name.replace("gate_up", part) for part in ("gate", "up")] if "gate_up" in stack.name else [stack.name]
    )
    patterns = [architecture.rename(name) for name in names]
    entries: dict[str, GgufEntry] = {}
    for index in range(count):
        expert = expert_of(stack, index)
        parts = _halves(expert) if len(names) > 1 else [expert]
        entries |= {pattern.replace("{}", str(index)): part for pattern, part in zip(patterns, parts, strict=True)}
    return entries


def _restore(block: Block, architecture: Architecture, config: Config) -> None:
    delta_rule = "linear_num_key_heads" in config
    if delta_rule and "ssm_a" in block:
        _split_delta_rule(block, config)
        if architecture.tiled_values:
            _group_value_heads(block, config)
    elif delta_rule or "attn_qkv" not in architecture.names:
        _split_qkv(block, gated=delta_rule)
    if architecture.paired_rope:
        _unpair_rope(block, config)
    if "attn_k_b.weight" in block and "attn_v_b.weight" in block:
        block.setdefault("attn_kv_b.weight", _join_latent(block.pop("attn_k_b.weight"), block.pop("attn_v_b.weight")))
    for name, entry in block.items():
        count = math.prod(entry.weights_shape)
        if name == "ssm_a":
            block[name] = entry.reshaped(count).changed(lambda rate: rate.neg().log())
        elif name in ("ssm_d", "ssm_norm.weight"):
            block[name] = entry.reshaped(count)
        elif name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
            block[name] = entry.reshaped(entry.shape[0], 1, count // entry.shape[0])
        elif name == "ffn_gate_inp_shexp.weight":
            block[name] = entry.reshaped(1, count)
        elif name.endswith("norm.weight") and architecture.norms_plus_one:
            block[name] = entry.floats().changed(lambda weight: weight - 1)


def _halves(entry: GgufEntry) -> list[GgufEntry]:
    return entry.split(entry.shape[0] // 2, entry.shape[0] // 2)


def _split_qkv(block: Block, gated: bool) -> None:
    """The converter joins them on request."""
    for suffix in ("weight", "bias"):
        if f"attn_qkv.{suffix}" in block and "attn_output.weight" in block:
            joined = block.pop(f"attn_qkv.{suffix}")
            queries = block["attn_output.weight"].weights_shape[-1] * (2 if gated else 1)
            keys = max(1, (joined.shape[0] - queries) // 2)
            block.update(
                zip((f"attn_{part}.{suffix}" for part in "qkv"), joined.split(queries, keys, keys), strict=True)
            )


def _unpair_rope(block: Block, config: Config) -> None:
    """Row `2 j + h` of a stored head is row `j` of half `h`."""
    for part, heads in (("q", config["num_attention_heads"]), ("k", config["num_key_value_heads"])):
        for name in block.keys() & {f"attn_{part}.weight", f"attn_{part}.bias"}:
            rows = heads * (config["head_dim"] // 2 * 2)
            block[name].require(0, rows)
            block[name] = block[name].rows(torch.arange(rows).view(heads, -1, 2).transpose(1, 2).flatten(), rows)


def _delta_rule_sizes(block: Block, config: Config) -> tuple[int, int, int, int]:
    """The numbers of key heads and value heads, and the widths of all keys and all values."""
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    keys, values = key_heads * config["linear_key_head_dim"], value_heads * config["linear_value_head_dim"]
    if "ssm_conv1d.weight" not in block or value_heads % key_heads:
        raise LoadError(f"the tensor {block['ssm_a'].source} has no convolution, or its heads do not form groups")
    block["ssm_conv1d.weight"].require(0, 2 * keys + values)
    return key_heads, value_heads, keys, values


def _split_delta_rule(block: Block, config: Config) -> None:
    """Into Qwen3.5's four projections. Qwen3-Next's two have the rows of each key head together."""
    key_heads, value_heads, keys, values = _delta_rule_sizes(block, config)

    def by_key_head(*sizes: int) -> list[Tensor]:
        rows = torch.arange(sum(sizes)).view(key_heads, -1)
        return [part.flatten() for part in rows.split([size // key_heads for size in sizes], dim=1)]

    if joined := block.pop("attn_qkv_gate.weight", None):
        block["attn_qkv.weight"], block["attn_gate.weight"] = joined.split(2 * keys + values, values)
    if joined := block.pop("ssm_beta_alpha.weight", None):
        block["ssm_beta.weight"], block["ssm_alpha.weight"] = _halves(joined)
    if joined := block.pop("ssm_in.weight", None):
        *qkv, gates = by_key_head(keys, keys, values, values)
        block["attn_qkv.weight"] = joined.rows(torch.cat(qkv), 2 * (keys + values))
        block["attn_gate.weight"] = joined.rows(gates, 2 * (keys + values))
    if joined := block.pop("ssm_ba.weight", None):
        parts = (joined.rows(rows, 2 * value_heads) for rows in by_key_head(value_heads, value_heads))
        block["ssm_beta.weight"], block["ssm_alpha.weight"] = parts


def _group_value_heads(block: Block, config: Config) -> None:
    key_heads, value_heads, keys, values = _delta_rule_sizes(block, config)
    if key_heads == value_heads:
        return
    heads = torch.arange(value_heads).view(-1, key_heads).T.flatten()
    channels = torch.arange(values).view(value_heads, -1)[heads].flatten()
    after_keys = torch.cat([torch.arange(2 * keys), 2 * keys + channels])
    orders = {
        **dict.fromkeys(("ssm_a", "ssm_dt.bias", "ssm_beta.weight", "ssm_alpha.weight"), heads),
        **dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), after_keys),
        "attn_gate.weight": channels,
    }
    for name in block.keys() & orders.keys():
        block[name] = block[name].rows(orders[name], len(orders[name]))
    if "ssm_out.weight" in block:
        block["ssm_out.weight"] = block["ssm_out.weight"].columns(channels)


def _join_latent(keys: GgufEntry, values: GgufEntry) -> GgufEntry:
    """`keys` is [heads, rank, key size] and `values` [heads, value size, rank]."""
    keys, values = keys.floats(), values.floats()
    if len(keys.shape) != 3 or len(values.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise LoadError(f"the tensors {keys.source} and {values.source} do not have matching shapes")
    heads, rank, key_size = keys.shape
    shape = (heads * (key_size + values.shape[1]), rank)
    joined = keys.changed(
        lambda tensor: torch.cat([tensor.mT.float(), values.read().float()], dim=1).view(shape), shape
    )
    return GgufEntry(shape, torch.float32, joined.read, GGMLQuantizationType.F32, keys.source)
