"""`paley eval`: a model's perplexity on a text, and how far its predictions lie from a base model's."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paley.checkpoint import Checkpoint
from paley.errors import PaleyError
from paley.execution.layout import Pools, allocate_caches
from paley.execution.memory import cache_dtype_of
from paley.hardware.device import choose_backend
from paley.models import load_model
from paley.models.inputs import one_step
from paley.options import EngineOptions
from paley.text.tokenizer import Tokenizer
from paley_kernels.arithmetic import ceil_div

USUAL_WINDOW = 512
ROWS = 64  # of logits at a time


class Scorer:
    """Runs one window at a time, on the kernels and cache type that serving would use."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.options = options = checkpoint.options
        self.ops = choose_backend(options, checkpoint.config)
        self.model = load_model(checkpoint, self.ops, options)
        self.cache_dtype = cache_dtype_of(self.model, self.ops, options)

    def logprobs(self, tokens: Sequence[int]) -> Iterator[Tensor]:
        """The distribution of the token after each of `tokens`, `ROWS` at a time."""
        page_size = self.options.block_size
        pages = ceil_div(len(tokens), page_size)
        caches = allocate_caches(self.model, self.ops, Pools(pages), page_size, self.cache_dtype)
        step = one_step([(0, 0, list(tokens))], pages, self.ops.device)
        for hidden in self.model.forward(step, caches).split(ROWS):
            yield self.model.logits(hidden).log_softmax(dim=-1)


@torch.inference_mode()
def evaluate(
    options: EngineOptions,
    file: Path,
    *,
    against: str | None = None,
    window: int | None = None,
    windows: int | None = None,
    track: Callable[[Sequence[Any]], Iterable[Any]] = iter,
) -> dict[str, float]:
    """The text is tokenized whole and cut into windows, each scored with no knowledge of the others."""
    text = _read(file)
    if options.threads:
        torch.set_num_threads(options.threads)
    everyone = [options]
    if against:
        everyone.append(replace(options, model=against, revision=None, quantization=None, kv_cache_dtype="auto"))
    checkpoints = [Checkpoint.open(each) for each in everyone]
    tokenizers = [Tokenizer.of(each) for each in checkpoints]
    tokens, *others = (tokenizer.encode(text, add_special_tokens=False) for tokenizer in tokenizers)
    if others not in ([], [tokens]):
        raise PaleyError(f"{options.model} and {against} tokenize the text differently, so they cannot be compared")
    # A model that is trained to see a start token predicts badly without one.
    start = [token for token in tokenizers[0].encode("")[:1] if token == tokenizers[0].reference.bos_token_id]
    if len(start) + len(tokens) < 2:
        raise PaleyError(f"{file} is too short: it has no token to predict")

    scorers = [Scorer(each) for each in checkpoints]
    if len({scorer.model.vocab_size for scorer in scorers}) > 1:
        raise PaleyError(f"{options.model} and {against} have vocabularies of different sizes")
    if max(tokens) >= scorers[0].model.vocab_size:
        raise PaleyError(f"the tokenizer gives the id {max(tokens)}, which is outside the model's vocabulary")
    longest = min(scorer.model.max_length for scorer in scorers)
    window = window or min(USUAL_WINDOW, longest)
    if window > longest:
        raise PaleyError(f"--window {window} is more than the model's {longest} positions")
    stride = window - len(start)
    pieces = [start + tokens[first : first + stride] for first in range(0, len(tokens), stride)]
    pieces = [piece for piece in pieces if len(piece) > 1][:windows]

    totals = sum((_score(scorers, piece) for piece in track(pieces)), torch.zeros(4, dtype=torch.float64))
    if not totals.isfinite().all():
        raise PaleyError("the logits are not finite: a checkpoint is damaged, or it overflows this --dtype")
    count = sum(len(piece) - 1 for piece in pieces)
    loss, base_loss, divergence, agreement = (totals / count).tolist()
    result = {"tokens": count, "windows": len(pieces), "window": window, "perplexity": math.exp(loss)}
    if against:
        result |= {"base_perplexity": math.exp(base_loss), "kl_divergence": divergence, "top1_agreement": agreement}
    return result


def _score(scorers: Sequence[Scorer], tokens: list[int]) -> Tensor:
    """Sums over the predictions: the loss, the base's loss, KL(base || model), and how often their favourites agree."""
    totals = torch.zeros(4, dtype=torch.float64)
    targets = torch.tensor(tokens[1:], device=scorers[0].ops.device)[:, None].split(ROWS)
    for target, ours, *others in zip(targets, *(scorer.logprobs(tokens[:-1]) for scorer in scorers), strict=True):
        totals[0] -= float(ours.gather(1, target).sum())
        for base in others:
            totals[1] -= float(base.gather(1, target).sum())
            totals[2] += float((base.exp() * (base - ours)).sum())
            totals[3] += int((base.argmax(dim=1) == ours.argmax(dim=1)).sum())
    return totals


def _read(file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise PaleyError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise PaleyError(f"{file} is not UTF-8 text: {error}") from None
    if not text:
        raise PaleyError(f"{file} is empty")
    return text
