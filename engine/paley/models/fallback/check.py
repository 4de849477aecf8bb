"""The check at load: do batches, chunks and a cache give what transformers gives for each whole sequence alone?

Comparing logits would not do. Rounding in the fast mode grows from layer to layer until it is as large as a real
fault. So every linear layer's input is compared, and its output is then replaced with the one recorded. Each comparison
thus sees the rounding of one layer only.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from paley.models.fallback.network import LibraryModel, Network, Unfit
from paley.models.fallback.packed import PackedWeight
from paley.models.inputs import one_step
from paley_kernels.backend import Backend
from paley_kernels.operands import Step

PAGE_SIZE = 16
# How many tokens each of two sequences gains in each step. Each sequence fits one page.
SCHEDULE = ((5, 0), (4, 3), (1, 4), (1, 1))
# Of a difference's length to the recorded input's. The looser one allows for 16-bit activations or keys.
FLOAT32_TOLERANCE = 1e-3
ROUNDED_TOLERANCE = 0.05


class Check:
    def __init__(self, network: Network, ops: Backend) -> None:
        self.network, self.ops = network, ops
        first, second = map(sum, zip(*SCHEDULE, strict=True))
        # All differ, so that a token tells which recorded row it is. Special tokens lie at the vocabulary's ends.
        ordinary = range(network.vocab_size // 8, network.vocab_size * 3 // 4)
        tokens = random.Random(0).sample(ordinary, first + second)
        self.sequences = tokens[:first], tokens[first:]
        self.row_of = {token: row for row, token in enumerate(tokens)}
        self.rows: list[int] = []  # those of the call in progress

        seen: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        with self._watching(lambda name, x, y: seen[name].append((x[0].clone(), y[0].clone()))):
            self.hidden = torch.cat([network.decode(tokens, use_cache=False)[0][0] for tokens in self.sequences])
        self.recorded = {
            name: (torch.cat([calls[0][0], calls[1][0]]), torch.cat([calls[0][1], calls[1][1]]))
            for name, calls in seen.items()
            if len(calls) == len(self.sequences)
        }
        whole = network.model(input_ids=torch.tensor(self.sequences[:1], device=ops.device), use_cache=False).logits[0]
        self._compare("logits", network.logits(self.hidden[:first]), whole, ops.dtype)

    def run(self, model: LibraryModel) -> None:
        """Raises `Unfit` if `model` differs."""
        inputs: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

        def force(name: str, x: Tensor, y: Tensor) -> Tensor | None:
            if name not in self.recorded:
                return None
            expected_x, expected_y = (recorded[self.rows] for recorded in self.recorded[name])
            inputs[f"input of {name}"].append((x[0].clone(), expected_x))
            return expected_y[None]

        caches = [self.ops.allocate_cache(layer, 2, PAGE_SIZE, self.ops.cache_dtype) for layer in model.cache_specs]
        outputs = []
        with self._watching(force):
            for step in self._steps():
                rows = [self.row_of[token] for token in step.tokens.tolist()]
                outputs.append((model.forward(step, caches), self.hidden[rows]))
        for slot in range(len(self.sequences)):
            model.release(slot)
        precision = self.ops.cache_dtype if model.paged else self.ops.dtype
        for what, pairs in {**inputs, "last hidden state": outputs}.items():
            actual, expected = (torch.cat(side) for side in zip(*pairs, strict=True))
            self._compare(what, actual, expected, precision)

    def _compare(self, what: str, actual: Tensor, expected: Tensor, precision: torch.dtype) -> None:
        tolerance = FLOAT32_TOLERANCE if precision == torch.float32 else ROUNDED_TOLERANCE
        if not (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm():
            raise Unfit(f"the {what} differs from that of a whole sequence run alone")

    def _steps(self) -> Iterator[Step]:
        done = [0, 0]
        for counts in SCHEDULE:
            pieces = [(slot, done[slot], self.sequences[slot][done[slot] :][:n]) for slot, n in enumerate(counts) if n]
            yield one_step(pieces, 1, self.ops.device)
            done = [before + count for before, count in zip(done, counts, strict=True)]

    @contextmanager
    def _watching(self, see: Callable[[str, Tensor, Tensor], Tensor | None]) -> Iterator[None]:
        """Shows `see` each call of a packed linear layer that has one row for each token."""

        def note_rows(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            self.rows = [self.row_of[token] for token in kwargs["input_ids"][0].tolist()]

        def show(module: nn.Module, args: Any, output: Any) -> Tensor | None:
            by_token = all(isinstance(t, Tensor) and t.shape[:-1] == (1, len(self.rows)) for t in (*args, output))
            return see(names[module], args[0], output) if args and by_token else None

        model = self.network.model
        names = {
            module: name
            for name, module in model.named_modules()
            if isinstance(getattr(module, "weight", None), PackedWeight) and not isinstance(module, nn.Embedding)
        }
        hooks = [module.register_forward_hook(show) for module in names]
        hooks.append(model.register_forward_pre_hook(note_rows, with_kwargs=True))
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
