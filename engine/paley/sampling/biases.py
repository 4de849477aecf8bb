"""What a request adds to its logits: `logit_bias`, and the tokens and sequences of tokens that it rules out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar
from weakref import WeakValueDictionary

import numpy as np
from torch import Tensor

from paley.hardware.transfer import upload
from paley.params import SamplingParams

# Finite, so that a row always has a token to draw, and lower than what holds an end token back before `min_tokens`.
FORBIDDEN = -4e30


@dataclass(slots=True)
class _Node:
    """A tree of sequences, read backwards from the newest token."""

    earlier: dict[int, "_Node"] = field(default_factory=dict)
    biases: dict[int, float] = field(default_factory=dict)  # of the tokens that would complete a sequence here


def _tree(sequences: Iterable[tuple[Sequence[int], float]]) -> _Node:
    root = _Node()
    for (*start, last), bias in sequences:
        node = root
        for token in reversed(start):
            node = node.earlier.get(token) or node.earlier.setdefault(token, _Node())
        node.biases[last] = min(max(bias, FORBIDDEN), -FORBIDDEN)
    return root


class Biases:
    """The choices of a request share one, so its cost does not grow with `n`."""

    _shared: ClassVar[WeakValueDictionary[int, "Biases"]] = WeakValueDictionary()

    def __init__(self, params: SamplingParams, logits: Tensor) -> None:
        self._params = params  # which also keeps its `id` from being reused
        rules = params.rules
        self._in_answer = _tree((ids, FORBIDDEN) for ids in rules.bad_words)
        self._anywhere = _tree(rules.sequence_bias)

        fixed = np.zeros(len(logits), np.float32)
        if params.allowed_token_ids is not None:
            fixed[:] = FORBIDDEN
            fixed[list(params.allowed_token_ids)] = 0
        for biases in (params.logit_bias, self._in_answer.biases, self._anywhere.biases):
            fixed[list(biases)] += np.fromiter(biases.values(), np.float32, len(biases))
        fixed[list(rules.suppressed)] += FORBIDDEN
        self._fixed = fixed
        self.fixed = upload(fixed, np.float32, logits.device)  # [vocabulary]

    @classmethod
    def of(cls, params: SamplingParams, logits: Tensor) -> "Biases":
        biases = cls._shared.get(id(params))
        if biases is None or (biases.fixed.shape, biases.fixed.device) != (logits.shape, logits.device):
            biases = cls._shared[id(params)] = cls(params, logits)
        return biases

    def following(self, prompt: Sequence[int], answer: Sequence[int]) -> list[dict[int, float]]:
        """The biases of the tokens that would complete a sequence, beyond those in `fixed`."""
        found = []
        for node, texts in ((self._in_answer, [answer]), (self._anywhere, [answer, prompt])):
            for token in (token for text in texts for token in reversed(text)):
                if token not in node.earlier:
                    break
                node = node.earlier[token]
                found.append(node.biases)
        return [biases for biases in found if biases]

    def forbids(self, token: int, following: list[dict[int, float]]) -> bool:
        return bool(self._fixed[token] + sum(biases.get(token, 0) for biases in following) < FORBIDDEN / 2)
