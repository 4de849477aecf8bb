"""transformers' model of a wrapper, without its decoder."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_MAPPING

from paley import compat
from paley.errors import LoadError
from paley.formats.loader import Weights
from paley_kernels.weights import Codes

logger = logging.getLogger(__name__)

UNUSED_PARTS = ("language_model", "text_model", "audio_tower", "embed_audio")


def load_network(config: Any, weights: Weights) -> Any:
    # In any other type, transformers would change PyTorch's default for a while, and steps may be running.
    network = compat.model_without_weights(MODEL_MAPPING[type(config)], config, torch.float32)
    network.set_attn_implementation("sdpa")
    for name, buffer in list(network.named_buffers()):
        module, _, key = name.rpartition(".")
        setattr(network.get_submodule(module), key, torch.zeros_like(buffer, device="cpu"))
    network.initialize_weights()  # fills the buffers that no file holds, such as rotary frequencies
    for part in UNUSED_PARTS:
        setattr(network, part, None)

    ops = weights.ops
    state = {key: _read(network, key, weights).to(ops.device, ops.dtype, copy=True) for key in network.state_dict()}
    network.load_state_dict(state, assign=True)
    logger.info("Loaded the vision tower: %.1f MiB", sum(tensor.nbytes for tensor in state.values()) / 2**20)
    return network.to(ops.device).requires_grad_(False).eval()


def _read(network: nn.Module, key: str, weights: Weights) -> Tensor:
    name, _, part = key.rpartition(".")
    module = network.get_submodule(name)
    expected = getattr(module, part)
    if not isinstance(expected, nn.Parameter):  # Gemma 4's bounds on activations may be infinite
        return weights.store.take(_stored_name(key, weights), tuple(expected.shape))
    if part != "weight" or not isinstance(module, nn.Linear):
        return weights.tensor(_stored_name(key, weights), tuple(expected.shape))
    linear = weights.projection(_stored_name(name, weights), *expected.shape)
    if linear.input_rotation or linear.input_rounding or linear.output_rounding or linear.output_rotation:
        raise LoadError(f"{name} has transformed or quantized activations, which a vision tower cannot have")
    matrix = (linear.weight.decode() if isinstance(linear.weight, Codes) else linear.weight).cpu()
    return matrix if linear.input_order is None else matrix[:, linear.input_order.cpu().argsort()]


def _stored_name(key: str, weights: Weights) -> str:
    older = key.replace("vision_tower.", "vision_tower.vision_model.")
    return next((name for name in (f"model.{key}", key, f"model.{older}", older) if weights.has(name)), key)
