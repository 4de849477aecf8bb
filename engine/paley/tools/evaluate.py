"""`paley eval`: models' perplexity on a text, and how far their predictions lie from a base model's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from paley.checkpoint import Checkpoint
from paley.errors import PaleyError
from paley.execution.layout import Pools, allocate_caches
from paley.execution.memory import cache_dtype_of
from paley.formats.loader import HQQ_BITS
from paley.hardware.device import choose_backend
from paley.models import load_model
from paley.models.inputs import one_step
from paley.options import EngineOptions
from paley.text.tokenizer import Tokenizer
from paley.tools.progress import Track, silently
from paley.tools.samples import own_samples, read_text, start_of
from paley_kernels.arithmetic import ceil_div

USUAL_WINDOW = 512
ROWS = 64  # of logits at a time
SAMPLES = 16  # where there is no text
SEED = 1  # not the one whose samples `paley quantize` calibrates on


class Score(NamedTuple):
    model: str
    nbytes: int  # of its stored tensors, or of its weights in memory where those are made while loading
    figures: dict[str, float]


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
    file: Path | None,
    *,
    others: Sequence[str] = (),
    against: str | None = None,
    window: int | None = None,
    windows: int | None = None,
    track: Track = silently,
) -> list[Score]:
    """The text is tokenized whole and cut into windows, each scored with no knowledge of the others.

    With no file, the text is the base model's own samples.
    """
    if file is None and against is None:
        raise PaleyError("give --text, or --against a model that can write the text itself")
    text = read_text(file) if file else ""
    if options.threads:
        torch.set_num_threads(options.threads)
    models = [Checkpoint.open(options), *(Checkpoint.open(replace(options, model=m, revision=None)) for m in others)]
    plain = replace(options, model=against or "", revision=None, quantization=None, kv_cache_dtype="auto")
    bases = [Checkpoint.open(plain)] if against else []
    tokenizer = Tokenizer.of((bases or models)[0])
    start = start_of(tokenizer)
    if file is None:
        samples = own_samples(bases[0], SAMPLES, SEED, track)
        text = tokenizer.decode(samples[0], skip_special_tokens=True)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    for model in models[not bases :]:
        if Tokenizer.of(model).encode(text, add_special_tokens=False) != tokens:
            pair = f"{model.options.model} and {against or options.model}"
            raise PaleyError(f"{pair} tokenize the text differently, so they cannot be compared")
    if file and len(start) + len(tokens) < 2:
        raise PaleyError(f"{file} is too short: it has no token to predict")

    base = [Scorer(each) for each in bases]
    scores = []
    for model in models:  # one in memory at a time
        scorers = [Scorer(model), *base]
        window = _window(scorers, window, max(tokens, default=0))
        stride = window - len(start)
        if file:
            pieces = [start + tokens[first : first + stride] for first in range(0, len(tokens), stride)]
        else:
            pieces = [sample[:window] for sample in samples]
        pieces = [piece for piece in pieces if len(piece) > 1][:windows]
        figures = _figures(scorers, pieces, window if file else len(pieces[0]), track)
        as_stored = options.quantization not in HQQ_BITS and options.load_format != "dummy"
        nbytes = sum(model.tensors().unread.values()) if as_stored else scorers[0].model.weight_bytes
        scores.append(Score(model.options.model, nbytes, figures))
        scorers.pop(0).ops.close()
    return scores


def _window(scorers: Sequence[Scorer], asked: int | None, highest_token: int) -> int:
    if len({scorer.model.vocab_size for scorer in scorers}) > 1:
        raise PaleyError(f"{' and '.join(each.options.model for each in scorers)} have vocabularies of different sizes")
    if highest_token >= scorers[0].model.vocab_size:
        raise PaleyError(f"the tokenizer gives the id {highest_token}, which is outside the model's vocabulary")
    longest = min(scorer.model.max_length for scorer in scorers)
    window = asked or min(USUAL_WINDOW, longest)
    if window > longest:
        raise PaleyError(f"--window {window} is more than the model's {longest} positions")
    for scorer in scorers:
        scorer.model.set_context(window)
    return window


def _figures(scorers: Sequence[Scorer], pieces: Sequence[list[int]], window: int, track: Track) -> dict[str, float]:
    totals = sum((_score(scorers, piece) for piece in track("Scoring", pieces)), torch.zeros(4, dtype=torch.float64))
    if not totals.isfinite().all():
        raise PaleyError("the logits are not finite: a checkpoint is damaged, or it overflows this --dtype")
    count = sum(len(piece) - 1 for piece in pieces)
    loss, base_loss, divergence, agreement = (totals / count).tolist()
    result = {"tokens": count, "windows": len(pieces), "window": window, "perplexity": math.exp(loss)}
    if len(scorers) > 1:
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
