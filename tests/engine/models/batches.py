"""Drives a model as the engine does: in mixed batches of prompt chunks and single tokens, on scattered pages."""

import json
import random
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from paley.checkpoint import Checkpoint
from paley.hardware.device import choose_backend
from paley.models import load_model
from paley.options import EngineOptions
from paley_kernels.arithmetic import ceil_div
from paley_kernels.operands import State, Step
from tests import tiny

PAGE_SIZE = 16
FIXTURES = Path(__file__).parents[2] / "fixtures"
FAMILY_FIXTURES = sorted(folder.name for folder in FIXTURES.glob("families/*"))  # by write_compressed.py
CPU = pytest.param("cpu", marks=pytest.mark.slow)  # each new shape compiles kernels


def load(path, predictor=False, **settings):
    options = EngineOptions(path, **{"kernels": "reference", "dtype": "float32", "threads": 1, **settings})
    checkpoint = Checkpoint.open(options)
    ops = choose_backend(options, checkpoint.config)
    return load_model(checkpoint, ops, options, predictor=predictor), ops


def allocate(model, ops, pages, states):
    return [
        ops.allocate_states(spec, states)
        if isinstance(spec, State)
        else ops.allocate_cache(spec, pages, PAGE_SIZE, ops.cache_dtype)
        for spec in model.cache_specs
    ]


@torch.inference_mode()
def logprobs(model, ops, sequences, chunks=(1, 1, 1, 7, 19), seed=0):
    """[tokens, vocabulary] for each sequence. In each step, each sequence advances by one of `chunks`."""
    rng = random.Random(seed)
    pages = ceil_div(max(map(len, sequences)), PAGE_SIZE)
    order = rng.sample(range(pages * len(sequences)), pages * len(sequences))
    table = _integers(order).view(len(sequences), pages)
    caches = allocate(model, ops, len(order), len(sequences))
    done, results = [0] * len(sequences), [[] for _ in sequences]
    while slots := [slot for slot, tokens in enumerate(sequences) if done[slot] < len(tokens)]:
        rng.shuffle(slots)
        counts = [min(rng.choice(chunks), len(sequences[slot]) - done[slot]) for slot in slots]
        rows = [(slot, done[slot] + i) for slot, count in zip(slots, counts, strict=True) for i in range(count)]
        ends = dict(rows)
        step = Step(
            tokens=_integers([sequences[slot][position] for slot, position in rows]),
            positions=_integers([position for _, position in rows]),
            slots=_integers([slot for slot, _ in rows]),
            page_table=table,
            starts=_integers([0, *accumulate(counts)]),
            longest=max(counts),
            state_reads=_integers([slot if done[slot] else -1 for slot, _ in rows]),
            state_writes=_integers([slot if position == ends[slot] else -1 for slot, position in rows]),
        )
        scores = model.logits(model.forward(step, caches)).log_softmax(dim=-1)
        for slot, part in zip(slots, scores.split(counts), strict=True):
            results[slot].append(part)
            done[slot] += len(part)
    return [torch.cat(parts) for parts in results]


def error(path, oracle=None, lengths=(70, 45, 9), **settings):
    """The mean distance of all log-probabilities from those that transformers gives each sequence alone."""
    oracle, sequences = oracle or tiny.oracle(path), [tiny.prompt(length, seed=length) for length in lengths]
    expected = torch.cat([tiny.logprobs(oracle, tokens) for tokens in sequences])
    return float((torch.cat(logprobs(*load(path, **settings), sequences)) - expected).abs().mean())


def fixture_error(folder, model, ops):
    """The mean distance from a fixture's expected.json, on the start of two of its cases."""
    cases = json.loads((folder / "expected.json").read_text())["cases"][:2]
    distances = []
    for case, scores in zip(cases, logprobs(model, ops, [c["tokens"][:120] for c in cases], (1, 50)), strict=True):
        ours = scores[range(len(scores) - 1), case["tokens"][1 : len(scores)]]
        distances.append((ours - torch.tensor(case["logprobs"][1 : len(scores)])).abs())
    return float(torch.cat(distances).mean())


@contextmanager
def edited_config(folder):
    config = json.loads((folder / "config.json").read_text())
    yield config
    (folder / "config.json").write_text(json.dumps(config))


def tensors_of(folder):
    """Copies, so that the file can be written again."""
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def _integers(values):
    return torch.tensor(values, dtype=torch.int32)
