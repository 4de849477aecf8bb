"""A transformers model on its own attention and cache, one sequence at a time."""

import inspect
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from paley.models.fallback.network import LibraryModel, Network, Unfit
from paley_kernels.operands import Step

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class PlainModel(LibraryModel):
    """With `stepwise`, a cache that has begun grows by single tokens, which is all that some recurrent layers allow."""

    paged = False

    def __init__(self, network: Network, max_length: int, *, stepwise: bool = False) -> None:
        super().__init__(network, max_length)
        self.stepwise = stepwise
        self.states: dict[int, Any] = {}  # by slot
        parameters = inspect.signature(network.model.forward).parameters
        self.cache_argument = next((name for name in CACHE_NAMES if name in parameters), CACHE_NAMES[0])

    def forward(self, step: Step, caches: Sequence[Any]) -> Tensor:
        tokens, positions, slots = step.tokens.tolist(), step.positions.tolist(), step.slots.tolist()
        hidden = []
        for first, end in pairwise(step.starts.tolist()):
            if positions[first] == 0:
                self.release(slots[first])
            if self.stepwise and positions[first]:
                hidden += [self.extend(slots[first], [token]) for token in tokens[first:end]]
            else:
                hidden.append(self.extend(slots[first], tokens[first:end]))
        return torch.cat(hidden)

    def extend(self, slot: int, tokens: list[int]) -> Tensor:
        earlier = {self.cache_argument: self.states[slot]} if slot in self.states else {}
        output = self.network.decode(tokens, use_cache=True, **earlier)
        caches = [output[name] for name in CACHE_NAMES if name in output]
        if not caches:
            raise Unfit("it returns no cache")
        self.states[slot] = caches[0]
        return output[0][0]

    def release(self, slot: int) -> None:
        self.states.pop(slot, None)


class UncachedModel(PlainModel):
    """The last resort: a slot's state is its tokens, which all run again at each step."""

    def extend(self, slot: int, tokens: list[int]) -> Tensor:
        self.states[slot] = self.states.get(slot, []) + tokens
        return self.network.decode(self.states[slot], use_cache=False)[0][0, -len(tokens) :]
