"""Drives a model as the engine does: in mixed batches of prompt chunks and single tokens, on scattered pages."""

import random
from itertools import accumulate

import torch

from paley.device import choose_backend
from paley.models import load_model, read_config
from paley.options import EngineOptions
from paley_kernels.operands import Step

PAGE_SIZE = 16


def load(path, **settings):
    options = EngineOptions(path, **{"kernels": "reference", "dtype": "float32", **settings})
    config = read_config(path)
    ops = choose_backend(options, config)
    return load_model(path, config, ops, options), ops


@torch.inference_mode()
def logprobs(model, ops, sequences, chunks=(1, 1, 1, 7, 19), seed=0):
    """[tokens, vocabulary] for each sequence. In each step, each sequence advances by one of `chunks`."""
    rng = random.Random(seed)
    pages = -(-max(map(len, sequences)) // PAGE_SIZE)
    order = rng.sample(range(pages * len(sequences)), pages * len(sequences))
    table = _integers(order).view(len(sequences), pages)
    caches = [ops.allocate_cache(layer, len(order), PAGE_SIZE, ops.cache_dtype) for layer in model.attention]
    done, results = [0] * len(sequences), [[] for _ in sequences]
    while seats := [seat for seat, tokens in enumerate(sequences) if done[seat] < len(tokens)]:
        rng.shuffle(seats)
        counts = [min(rng.choice(chunks), len(sequences[seat]) - done[seat]) for seat in seats]
        rows = [(seat, done[seat] + i) for seat, count in zip(seats, counts, strict=True) for i in range(count)]
        step = Step(
            tokens=_integers([sequences[seat][position] for seat, position in rows]),
            positions=_integers([position for _, position in rows]),
            seats=_integers([seat for seat, _ in rows]),
            page_table=table,
            starts=_integers([0, *accumulate(counts)]),
            longest=max(counts),
        )
        scores = model.logits(model.forward(step, caches)).log_softmax(dim=-1)
        for seat, part in zip(seats, scores.split(counts), strict=True):
            results[seat].append(part)
            done[seat] += len(part)
    return [torch.cat(parts) for parts in results]


def _integers(values):
    return torch.tensor(values, dtype=torch.int32)
