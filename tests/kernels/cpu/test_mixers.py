"""Recurrent mixers, kinds of attention and experts: against the reference, and the same bits however rows are cut."""

import random
from dataclasses import replace

import psutil
import pytest
import torch

from benchmarks import cases, mixer_cases
from paley_kernels.cpu import CpuBackend
from paley_kernels.cpu.runtime.tape import Tape
from paley_kernels.operands import Attention, Routing, State
from tests.kernels.cpu.cases import step

CASES = mixer_cases.CASES | {name: case for name, case in cases.CASES.items() if name.startswith("experts")}
LENGTHS = (83, 9, 1)
MIXERS = {
    **mixer_cases.RECURRENT,
    "gated with sinks": mixer_cases.gated_with_sinks,
    "latent": mixer_cases.latent,
}


@pytest.mark.parametrize("name", CASES)
def test_matches_reference(exact, name):
    assert cases.excess(CASES[name], exact) <= 1


def run_in_chunks(ops, layer, sequences, sizes):
    """Each step takes a few rows of some sequences, in any order. A state moves to another place, or stays."""
    attends = isinstance(layer, Attention)
    memory = ops.allocate_cache(layer, 18, 16, torch.float32) if attends else ops.allocate_states(layer.state, 6)
    table = torch.randperm(18).view(3, 6).int()
    rng = random.Random(0)
    outputs = [[] for _ in sequences]
    places = [-1] * len(sequences)
    while waiting := [slot for slot, length in enumerate(LENGTHS) if len(outputs[slot]) < length]:
        spans, reads, writes = [], [], []
        for slot in rng.sample(waiting, rng.randint(1, len(waiting))):
            first = len(outputs[slot])
            end = min(first + rng.choice(sizes), LENGTHS[slot])
            spans.append((slot, first, end))
            reads += [places[slot]] * (end - first)
            places[slot] = 2 * slot + rng.randrange(2)
            writes += [-1] * (end - first - 1) + [places[slot]]
        now = replace(
            step(table, spans), state_reads=torch.tensor(reads).int(), state_writes=torch.tensor(writes).int()
        )
        x = torch.cat([sequences[slot][first:end] for slot, first, end in spans])
        result = ops.attention(x, layer, memory, now) if attends else mixer_cases.recur(ops, x, layer, memory, now)
        for slot, row in zip(now.slots.tolist(), result, strict=True):
            outputs[slot].append(row)
    return torch.stack([row for rows in outputs for row in rows])


@pytest.mark.parametrize("name", MIXERS)
def test_a_mixer_gives_the_same_bits_however_rows_are_cut(exact, name):
    layer = MIXERS[name](exact)
    width = sum(layer.input_widths) if isinstance(layer, Attention) else mixer_cases.input_width(layer)
    sequences = [torch.randn(length, width) for length in LENGTHS]
    whole = run_in_chunks(exact, layer, sequences, [100])
    for sizes in ([1], [1, 2, 3, 17]):
        assert torch.equal(run_in_chunks(exact, layer, sequences, sizes), whole)


def test_recorded_experts_give_each_row_the_bits_that_it_has_alone(fast):
    layer = mixer_cases.routed_experts(fast, mixer_cases.ROUTERS["grouped sigmoid"](fast))
    x, logits = torch.randn(70, 32), torch.randn(70, 12)
    alone = torch.cat([fast.experts(x[row, None], logits[row, None], layer) for row in range(70)])
    replay = fast.record(lambda rows: fast.experts(x[:rows], logits[:rows], layer), 70)
    for rows in (70, 1, 23):
        assert torch.equal(replay(rows), alone[:rows])


def test_logits_that_are_not_numbers_spoil_only_their_own_rows(exact):
    layer = mixer_cases.routed_experts(exact, mixer_cases.ROUTERS["grouped sigmoid"](exact))
    x, logits = torch.randn(4, 32), torch.randn(4, 12)
    expected = exact.experts(x, logits, layer)
    logits[1], logits[2] = torch.nan, -torch.inf
    result = exact.experts(x, logits, layer)
    assert result[1].isnan().all()
    assert torch.equal(result[[0, 3]], expected[[0, 3]])


def test_experts_take_as_many_calls_however_many_they_are(monkeypatch):
    ops = CpuBackend(exact=True, threads=1)
    calls = []
    monkeypatch.setattr(Tape, "add", lambda _, kernel, *arguments: calls.append(kernel))
    monkeypatch.setattr(Tape, "run", lambda *_: None)
    for count in (2, 40):
        calls.clear()
        layer = ops.pack_experts([cases.plain_expert(ops) for _ in range(count)], Routing(2, True, cases.SWIGLU))
        ops.experts(torch.randn(3, 48), torch.randn(3, count), layer)
        assert len(calls) == 7
    ops.close()


def test_states_take_memory_only_once_written(exact):
    before = psutil.Process().memory_info().rss
    states = exact.allocate_states(State((1 << 18,)), 1024)
    states[500] = 1
    assert (states.shape, states.dtype) == ((1024, 1 << 18), torch.float32)
    assert psutil.Process().memory_info().rss - before < states.nbytes / 16
