"""From an image's file to its embeddings. Until the first one comes, neither transformers nor the tower is loaded."""

import inspect
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from paley.checkpoint import Checkpoint
from paley.errors import PaleyError
from paley.formats import open_weights
from paley.messages import Image, ImageFormat
from paley.options import EngineOptions
from paley.text.images import Processor, processor_of
from paley_kernels.backend import Backend

USUAL_DEEPSTACK = (8, 16, 24)


class Tower:
    def __init__(self, checkpoint: Checkpoint, format: ImageFormat, ops: Backend, options: EngineOptions) -> None:
        self.format = format
        # The first depth is a token's embedding. Qwen3-VL adds one more after each of its first layers.
        self.depths = 1
        if format.config["model_type"].startswith("qwen3_vl"):
            self.depths += len(format.config["vision_config"].get("deepstack_visual_indexes", USUAL_DEEPSTACK))
        self._checkpoint = checkpoint
        self._ops = ops
        self._options = replace(options, quantization=None)
        self._network: Any = None

    @cached_property
    def processor(self) -> Processor:
        return processor_of(self.format)

    def load(self) -> None:
        from paley.models.vision.network import load_network

        network = load_network(self.processor.config, open_weights(self._checkpoint, self._ops, self._options))
        self._checkpoint.require_unchanged()
        self._network = network

    @torch.inference_mode()
    def embed(self, image: Image) -> Tensor:
        """[depths, rows, width]. Each image goes through alone, so that its bits do not depend on the load."""
        if self._network is None:
            self.load()
        arrays = self.processor.arrays(image.data)
        method = self._network.get_image_features
        names = arrays.keys() & inspect.signature(method).parameters.keys()
        output = method(**{name: self._tensor(arrays[name]) for name in names}, return_dict=True)
        depths = [output.pooler_output, *(output.deepstack_features if self.depths > 1 else ())]
        embeddings = torch.stack([_rows(depth) for depth in depths])
        if embeddings.shape[1] != len(image.positions):
            raise PaleyError(f"the tower gave {embeddings.shape[1]} embeddings for {len(image.positions)} tokens")
        return embeddings.to(self._ops.dtype)

    def _tensor(self, array: Any) -> Tensor:
        tensor = torch.as_tensor(array, device=self._ops.device)
        return tensor.to(self._ops.dtype) if tensor.is_floating_point() else tensor


def _rows(features: Any) -> Tensor:
    """Some towers split their result by image, and some by tile."""
    return torch.cat([part.flatten(0, -2) for part in ([features] if isinstance(features, Tensor) else features)])
