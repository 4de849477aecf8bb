"""A transformers model, cut in two where Paley needs it: after the decoder, and before the output head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from paley.errors import LoadError
from paley.models.interface import Model
from paley_kernels.operands import Attention


class Unfit(Exception):
    """The model cannot run in the way that was tried. The message says why."""


class _Decoded(Exception):
    """Leaves the model's `forward` before it makes logits for every row."""


class Network:
    """Both halves go through the model's own `forward`, so whatever it does around the decoder is still done."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        finished: list[tuple[Any, type]] = []
        hooks = [
            module.register_forward_hook(lambda module, _, output: finished.append((module, type(output))))
            for module in model.modules()
            if isinstance(module, PreTrainedModel) and module is not model
        ]
        self.vocab_size = model(input_ids=self._row([0]), use_cache=False).logits.shape[-1]
        for hook in hooks:
            hook.remove()
        if not finished:
            raise LoadError(f"{type(model).__name__} has no decoder apart from its output head")
        self._decoder, self._output_type = finished[-1]

    def decode(self, tokens: Tensor | list[int], **inputs: Any) -> Any:
        """The decoder's output for one row of tokens. Its first field is the hidden states, [1, tokens, width]."""
        forward, outputs = self._decoder.forward, []

        def stop_after(*args: Any, **kwargs: Any) -> None:
            outputs.append(forward(*args, **kwargs))
            raise _Decoded

        with self._decoder_as(stop_after), suppress(_Decoded):
            self.model(input_ids=self._row(tokens), **inputs)
        return outputs.pop()

    def logits(self, hidden: Tensor) -> Tensor:
        with self._decoder_as(lambda *args, **kwargs: self._output_type(last_hidden_state=hidden[None])):
            return self.model(input_ids=self._row([0] * len(hidden)), use_cache=False).logits[0].float().contiguous()

    def _row(self, tokens: Tensor | list[int]) -> Tensor:
        return torch.as_tensor(tokens, dtype=torch.long, device=self.device)[None]

    @contextmanager
    def _decoder_as(self, forward: Callable[..., Any]) -> Iterator[None]:
        self._decoder.forward = forward
        try:
            yield
        finally:
            del self._decoder.forward


class LibraryModel(Model):
    """What the ways of keeping a cache have in common."""

    implementation = "transformers"
    recordable = False
    cache_specs: Sequence[Attention]

    def __init__(self, network: Network, max_length: int) -> None:
        self.network, self.max_length = network, max_length
        self.vocab_size = self.sampled_vocab_size = network.vocab_size
        self.cache_specs = []

    def logits(self, hidden: Tensor) -> Tensor:
        return self.network.logits(hidden)
