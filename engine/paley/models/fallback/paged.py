"""A transformers model on Paley's paged attention, with all of a step's sequences packed in one row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from paley.compat import use_attention
from paley.models.fallback.network import LibraryModel, Network, Unfit
from paley_kernels.backend import Backend
from paley_kernels.operands import Attention, Step

IMPLEMENTATION = "paley"
# A mask is read at least this far out, so that a pattern such as chunks shows even where the context is short.
MASK_SPAN = 2**17
PAGED_LAYERS = {"full_attention", "sliding_attention"}
HARMLESS_TENSORS = ("position_ids", "cache_position", "position_embeddings")

_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


@dataclass(frozen=True)
class Mask:
    """Takes the place of a mask tensor. The library's `function(batch, head, query, key)` says who sees whom."""

    function: Callable[..., Tensor]

    def window(self, span: int, device: torch.device) -> int | None:
        """Windows are read here because some models mask by one without telling their attention function."""
        keys, zero = torch.arange(span, device=device), torch.zeros((), dtype=torch.long, device=device)
        queries = torch.tensor([[0], [span // 3], [span - 2], [span - 1]], device=device)
        seen = self.function(zero, zero, queries, keys)
        window = int(seen[-1].sum())
        if not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
            raise Unfit("its attention mask is neither causal nor a sliding window")
        return window if window < span else None


AttentionInterface.register(IMPLEMENTATION, lambda *args, **kwargs: (_attend.get()(*args, **kwargs), None))
AttentionMaskInterface.register(IMPLEMENTATION, lambda *, mask_function, **_: Mask(mask_function))


class PagedModel(LibraryModel):
    """Caches go with attention calls in their order, which also suits models that run a layer more than once."""

    def __init__(self, network: Network, max_length: int, ops: Backend) -> None:
        super().__init__(network, max_length)
        self.ops = ops
        self.modules: list[nn.Module] = []  # one for each of `cache_specs`
        kinds = getattr(network.model.config.get_text_config(decoder=True), "layer_types", None) or ()
        if others := set(kinds) - PAGED_LAYERS:
            raise Unfit(f"it has {min(others)} layers")
        try:
            with self._attending(self._note_layer):
                network.decode([0, 0], use_cache=False)
        except (AttributeError, TypeError) as error:  # it took our Mask for a tensor
            raise Unfit("it does its own attention or masking") from error
        if not self.cache_specs:
            raise Unfit("it does not use transformers' attention interface")

    def forward(self, step: Step, caches: Sequence[Any]) -> Tensor:
        layers = zip(self.cache_specs, caches, strict=True)

        def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            # Each is [1, heads, rows, head size]. Latent attention has narrower values, which zeros fill out.
            layer, cache = next(layers)
            value_size = value.shape[-1]
            heads = [query, key, F.pad(value, (0, layer.head_size - value_size))]
            qkv = torch.cat([part[0].transpose(0, 1).to(self.ops.dtype) for part in heads], dim=1).flatten(1)
            attended = self.ops.attention(qkv.contiguous(), layer, cache, step)
            return attended.unflatten(1, (layer.heads, -1))[None, :, :, :value_size].to(query.dtype).contiguous()

        with self._attending(attend):
            return self.network.decode(step.tokens, position_ids=step.positions.long()[None], use_cache=False)[0][0]

    def _note_layer(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **settings: Any
    ) -> Tensor:
        batch, heads, rows, head_size = query.shape
        for name, setting in settings.items():
            if isinstance(setting, Tensor) and name not in HARMLESS_TENSORS:
                raise Unfit(f"its attention takes a tensor {name}")
        if not isinstance(attention_mask, Mask):
            raise Unfit("it makes an attention mask of its own")
        if batch != 1 or key.shape[2:] != (rows, head_size) or value.shape[-1] > head_size:
            raise Unfit("its keys and values do not pair with its queries")
        window = attention_mask.window(max(self.max_length, MASK_SPAN), query.device)
        scale = head_size**-0.5 if settings.get("scaling") is None else float(settings["scaling"])
        layer = Attention(heads, key.shape[1], head_size, scale, window=window, soft_cap=settings.get("softcap"))
        self.cache_specs = [*self.cache_specs, layer]
        self.modules.append(module)
        return query.new_zeros(batch, rows, heads, value.shape[-1])

    @contextmanager
    def _attending(self, attend: Callable[..., Tensor]) -> Iterator[None]:
        config = self.network.model.config
        token = _attend.set(attend)
        use_attention(config, IMPLEMENTATION)
        try:
            yield
        finally:
            use_attention(config, "eager")
            _attend.reset(token)
