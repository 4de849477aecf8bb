"""Recurrent mixers, one sequence and one token at a time."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from paley_kernels.operands import UNIT_LENGTH_EPSILON, Convolution, Scan, Step


def _recur(advance: Callable[[Tensor, int], tuple[Tensor, Tensor]], states: Tensor, step: Step) -> Tensor:
    """`advance` takes a flat state and a row's number, and gives the next state and the row's result."""
    assert step.state_reads is not None and step.state_writes is not None
    reads, writes = step.state_reads.tolist(), step.state_writes.tolist()
    results = []
    for first, end in pairwise(step.starts.tolist()):
        state = states[reads[first]] if reads[first] >= 0 else states.new_zeros(states.shape[1])
        for row in range(first, end):
            state, result = advance(state, row)
            results.append(result)
            if writes[row] >= 0:
                states[writes[row]] = state.flatten()
    return torch.stack(results)


def convolve(x: Tensor, layer: Convolution, states: Tensor, step: Step) -> Tensor:
    if layer.gated:
        input_gate, output_gate, x = x.chunk(3, dim=1)
        x = input_gate * x

    def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([state.view(-1, layer.channels), x[row, None]])
        return inputs[1:], (inputs * layer.weight).sum(dim=0)

    y = _recur(advance, states, step)
    if layer.bias is not None:
        y = y + layer.bias
    if layer.silu:
        y = F.silu(y)
    return y * output_gate if layer.gated else y


def scan(x: Tensor, layer: Scan, states: Tensor, step: Step) -> Tensor:
    parts = layer.columns(x)
    latest_inputs, matrices = layer.split_states(states)
    queries, keys, values = layer.split_convolved(convolve(parts["qkv"], layer.convolution, latest_inputs, step))
    queries, keys = (
        part.unflatten(1, (layer.key_heads, -1)).repeat_interleave(layer.heads // layer.key_heads, dim=1)
        for part in (queries, keys)
    )
    values = values.unflatten(1, (layer.heads, -1))
    if layer.rule == "delta":
        queries, keys = _unit_length(queries) * layer.key_size**-0.5, _unit_length(keys)
    dt = F.softplus(parts["dt"] + layer.dt_bias).clamp(*layer.dt_limits)
    decay = torch.exp(-layer.decay_rate * dt)
    strength = parts["b"].sigmoid() if layer.rule == "delta" else dt

    def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state = state.view(layer.heads, layer.key_size, layer.value_size) * decay[row, :, None, None]
        update = values[row]
        if layer.rule == "delta":
            update = update - (state * keys[row, :, :, None]).sum(dim=1)
        state = state + keys[row, :, :, None] * (strength[row, :, None] * update)[:, None]
        return state, (state * queries[row, :, :, None]).sum(dim=1)

    y = _recur(advance, matrices, step)
    if layer.skip is not None:
        y = y + layer.skip[:, None] * values
    y, gate = y.flatten(1), F.silu(parts["z"])
    return _group_norm(y, layer) * gate if layer.rule == "delta" else _group_norm(y * gate, layer)


def _unit_length(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(dim=-1, keepdim=True) + UNIT_LENGTH_EPSILON)


def _group_norm(y: Tensor, layer: Scan) -> Tensor:
    groups = y.unflatten(1, (-1, layer.norm_group))
    factors = torch.rsqrt(groups.square().mean(dim=-1, keepdim=True) + layer.norm.epsilon)
    return (groups * factors).flatten(1) * layer.norm.weight
