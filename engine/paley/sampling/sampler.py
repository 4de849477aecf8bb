"""From logits to tokens and log-probabilities: each request's edits, its random stream, and the draw."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paley.errors import InvalidRequest, PaleyError
from paley.hardware.transfer import Buffer, Download, upload
from paley.messages import Logprob, Request
from paley.params import GREEDY_BELOW, SamplingParams
from paley.sampling.biases import FORBIDDEN, Biases

if TYPE_CHECKING:
    from paley.sampling.grammar import Constraint

LOWEST_LOGPROB = -9999.0
# Finite, so that where a grammar allows nothing but an end token, it wins over `min_tokens`.
BANNED = -1e30
NO_TOKEN = -1  # what `Backend.sample` gives for logits that are not numbers
NOTHING_LEFT = "No token is left to write: allowed_token_ids, bad_words, suppress_tokens and the format rule out all."
_KEPT_FOR_GUESSES = ("temperature", "top_k", "top_p", "min_p", "logit_bias", "allowed_token_ids")
_MASK_64 = 2**64 - 1
# [a byte of a grammar's mask, its 8 tokens]. Adding from this table is four times as fast as a masked fill.
_MASK_OFFSETS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


def _mix(value: int) -> int:
    """SplitMix64's output function."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK_64
    return value ^ value >> 31


def _number(stream: int, index: int) -> int:
    return _mix(stream + (index + 1) * 0x9E3779B97F4A7C15 & _MASK_64)


class Sampling:
    """How one request's tokens are drawn. Its n-th random number depends on its seed, its choice and n alone."""

    def __init__(self, request: Request, seed: int, constraint: "Constraint | None" = None) -> None:
        self.request = request
        self.params = params = request.params
        self.constraint = constraint
        self.error: PaleyError | None = None
        self.end_tokens = frozenset(params.stop_token_ids) | (frozenset() if params.ignore_eos else request.end_tokens)
        self._stream = _number(_mix(seed & _MASK_64), request.choice)
        temperature = 0.0 if params.temperature < GREEDY_BELOW or params.top_p == 0 else params.temperature
        self._settings = (temperature, min(max(params.top_k, 0), 2**24), params.top_p, params.min_p)
        self._penalized = bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)
        self._biased = bool(params.logit_bias or params.allowed_token_ids or any(params.rules))
        self._has_sequences = params.has_sequences
        self.held: dict[int, Tensor] = {}  # by position: logits after a guess, whose edits wait for the token before
        self._position = len(request.prompt)  # of its next token
        self._generated: set[int] = set()
        self._answer: list[int] = []  # kept only for sequences
        self._following: list[dict[int, float]] = []
        # [vocabulary], made when first needed so that a queued request holds none.
        self._biases: Biases | None = None
        self._offsets: Tensor | None = None
        self._seen: Tensor | None = None
        self._mask: NDArray[np.float32] | None = None

    @property
    def needs_history(self) -> bool:
        """Whether each token must be known before the next is drawn."""
        return self._penalized or self._has_sequences or self.constraint is not None

    @cached_property
    def guessing(self) -> "Sampling":
        """For a model that guesses its tokens: the same random numbers, and no edit that needs history."""
        params = SamplingParams(logprobs=0, **{name: getattr(self.params, name) for name in _KEPT_FOR_GUESSES})
        guessing = Sampling(replace(self.request, params=params), seed=0)
        guessing._stream = self._stream
        return guessing

    def waits(self, position: int) -> bool:
        return self.needs_history and position > self._position

    def settings(self, position: int) -> tuple[float, ...]:
        return *self._settings, (_number(self._stream, position - len(self.request.prompt)) >> 40) / 2**24

    def edits(self, position: int) -> bool:
        return self.needs_history or self._biased or self._too_early(position)

    def edit(self, logits: Tensor, position: int) -> None:
        """Change, in place, the logits of the token at `position`."""
        params = self.params
        device = logits.device
        if params.repetition_penalty != 1:
            if self._seen is None:
                self._seen = torch.zeros_like(logits, dtype=torch.bool)
                self._seen.index_fill_(0, upload(self.request.prompt, np.int64, device), True)
            penalty = min(max(params.repetition_penalty, 1e-20), 1e20)  # keeps float32 finite
            logits.copy_(torch.where(self._seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits))
        if self._too_early(position):
            ends = [token for token in self.end_tokens if token < len(logits)]
            logits.index_fill_(0, upload(ends, np.int64, device), BANNED)
        self._add_offsets(logits)
        if position == len(self.request.prompt) and params.rules.suppressed_first:
            logits.index_fill_(0, upload(params.rules.suppressed_first, np.int64, device), FORBIDDEN)
        if (mask := self.mask()) is not None:
            logits += upload(mask[: len(logits)], np.float32, device)

    def _add_offsets(self, logits: Tensor) -> None:
        if self._biases is None and self._biased:
            self._biases = Biases.of(self.params, logits)
        if self._offsets is None and (self.params.presence_penalty or self.params.frequency_penalty):
            self._offsets = self._biases.fixed.clone() if self._biases else torch.zeros_like(logits)
        if self._offsets is not None:
            logits += self._offsets
        elif self._biases:
            logits += self._biases.fixed
        if self._biases and self._has_sequences:
            self._following = self._biases.following(self.request.prompt, self._answer)
            for biases in self._following:
                values = upload(list(biases.values()), np.float32, logits.device)
                logits.index_add_(0, upload(list(biases), np.int64, logits.device), values)

    def mask(self) -> NDArray[np.float32] | None:
        """What the grammar adds to the next token's logits."""
        if self.constraint and self._mask is None:
            try:
                allowed = self.constraint.mask()
            except PaleyError as error:
                self.error = error
                return None
            if allowed is not None:
                self._mask = _MASK_OFFSETS.take(allowed.view(np.uint8), axis=0).ravel()
        return self._mask

    def accept(self, token: int) -> None:
        self._mask = None
        self._position += 1
        if self._biases and self._biases.forbids(token, self._following):
            self.error = InvalidRequest(NOTHING_LEFT)
        if self._has_sequences:
            self._answer.append(token)
        if self._seen is not None:
            self._seen[token : token + 1].fill_(True)
        if self._penalized and self._offsets is not None:
            first_time = token not in self._generated
            self._offsets[token].sub_(self.params.frequency_penalty + first_time * self.params.presence_penalty)
            self._generated.add(token)
        if self.constraint and token not in self.end_tokens:
            try:
                self.constraint.advance(token)
            except PaleyError as error:
                self.error = error

    def _too_early(self, position: int) -> bool:
        return position - len(self.request.prompt) < self.params.min_tokens


def masking(samplings: Iterable[Sampling]) -> Callable[[], None] | None:
    """The work on these requests' masks, if they have any. It needs no logits, so it can go beside the model."""
    constrained = [sampling for sampling in samplings if sampling.constraint]

    def work() -> None:
        for sampling in constrained:
            sampling.mask()

    return work if constrained else None


class Draws:
    """The tokens of some rows of logits, on their way to the host with the log-probabilities asked for."""

    def __init__(self, tokens: Tensor, logprobs: Tensor | None, tops: Sequence[int | None]) -> None:
        """`logprobs` has a row for each entry of `tops` that is not None."""
        self.tokens = tokens
        self._tops = tops
        self._wanted = wanted = [top for top in tops if top is not None]
        columns = []
        if logprobs is not None:
            rows = upload([row for row, top in enumerate(tops) if top is not None], np.int64, tokens.device)
            columns.append(logprobs.gather(1, tokens[rows, None].long().clamp(min=0))[:, 0].clamp(min=LOWEST_LOGPROB))
            # Once for each number asked for: the order of ties varies with it, and must not vary with the batch.
            for top in dict.fromkeys(wanted):
                alike = [row for row, its_top in enumerate(wanted) if its_top == top]
                mine = logprobs if len(alike) == len(wanted) else logprobs[upload(alike, np.int64, tokens.device)]
                best = mine.topk(min(top, logprobs.shape[1]), dim=1)
                columns += [best.indices, best.values.clamp(min=LOWEST_LOGPROB)]
        self._download = Download(tokens, *columns)

    def collect(self) -> list[tuple[int, Logprob | None]]:
        tokens, *columns = map(iter, self._download.lists())
        best = dict(zip(dict.fromkeys(self._wanted), map(zip, columns[1::2], columns[2::2]), strict=True))
        return [
            (token, None if top is None else Logprob(next(columns[0]), list(zip(*next(best[top]), strict=True))))
            for token, top in zip(tokens, self._tops, strict=True)
        ]


def draw(
    logits: Tensor, picks: Sequence[tuple[Sampling, int]], settings: Buffer, sample: Callable[[int], Tensor]
) -> Draws:
    """A token for each pick of a request and a position. `sample` reads `logits`, which are edited, and `settings`.

    The token of a pick that waits means nothing: its logits are held, to be drawn from again.
    """
    tops = [None if sampling.waits(position) else sampling.params.logprobs for sampling, position in picks]
    rows = [row for row, top in enumerate(tops) if top is not None]
    logprobs = logits[upload(rows, np.int64, logits.device)].log_softmax(dim=1) if rows else None
    for row, (sampling, position) in enumerate(picks):
        if sampling.waits(position):
            sampling.held[position] = logits[row].clone()
        elif sampling.edits(position):
            sampling.edit(logits[row], position)
    settings.fill([number for sampling, position in picks for number in sampling.settings(position)])
    return Draws(sample(len(picks)), logprobs, tops)


def score(logits: Tensor, tokens: list[int], tops: Sequence[int | None]) -> Draws:
    return Draws(upload(tokens, np.int32, logits.device), logits.log_softmax(dim=1), tops)
