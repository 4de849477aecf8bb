"""The engine's GPU machinery on the CPU: graph replay, overlapped steps, and the comparison at warm-up."""

import gc
import json
import subprocess
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

import triton
from triton.runtime.errors import OutOfResources
from triton.runtime.interpreter import InterpretedFunction

from benchmarks import configs, workloads
from paley.checkpoint import Checkpoint
from paley.core.engine import Engine
from paley.errors import LoadError, PaleyError
from paley.execution import warmup
from paley.execution.graphs import Graphs, Shape
from paley.execution.memory import Capacity
from paley.execution.runner import Runner
from paley.hardware.device import choose_backend
from paley.messages import Request
from paley.models import load_model
from paley.options import EngineOptions
from paley.params import SamplingParams
from paley.scheduling.sequence import Chunk, Sequence
from paley_kernels.reference import ReferenceBackend
from paley_kernels.triton import attention, elementwise, experts, linear, rows, sampling, tiles, unpack
from paley_kernels.triton.checked import CheckedBackend

pytestmark = [pytest.mark.triton, pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")]


def folder_of(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(configs.config(name, **configs.TINY)))
    return tmp_path


@pytest.fixture
def replays(monkeypatch):
    """Like a CUDA graph, `capture` runs nothing, and a replay repeats each launch with its grid and addresses."""
    counted = []

    def capture(program):
        assert not gc.isenabled()
        launches = []
        with monkeypatch.context() as patch:
            patch.setattr(InterpretedFunction, "run", lambda *args, **options: launches.append((args, options)))
            result = program()

        def replay():
            counted.append(len(result))
            for args, options in launches:
                InterpretedFunction.run(*args, **options)
            return result

        return replay

    monkeypatch.setattr("paley_kernels.triton.graphs.cuda_recorder", lambda: capture)
    return counted


@pytest.mark.parametrize("name", ["w4a16", "experts"])
def test_graphs_and_overlap_keep_the_answers(name, tmp_path, replays):
    options = {"load_format": "dummy", "dtype": "float32", "max_num_seqs": 6, "max_num_batched_tokens": 48}
    expected = workloads.generate(Engine(EngineOptions(folder_of(tmp_path, name), kernels="reference", **options)))
    engine = Engine(EngineOptions(tmp_path, kernels="triton", num_gpu_blocks_override=14, **options), overlap=True)
    with torch.inference_mode():
        engine.runner.record_graphs()
    engine.runner._forward = None  # every step must be a replay
    answers = workloads.generate(engine)
    assert {1, 4, 6, 48} <= set(replays)
    for (tokens, logprobs), (their_tokens, their_logprobs) in zip(answers, expected, strict=True):
        assert tokens == their_tokens
        assert logprobs == pytest.approx(their_logprobs, abs=1e-4)


def test_a_closed_engine_lets_go_of_its_graphs_and_caches(tmp_path, replays):
    draft = {"model": str(folder_of(tmp_path, "bf16"))}
    options = {"load_format": "dummy", "max_num_seqs": 1, "max_num_batched_tokens": 1, "speculative_config": draft}
    engine = Engine(EngineOptions(tmp_path, kernels="triton", num_gpu_blocks_override=2, **options))
    runners = engine.runner, engine._speculator.drafter.runner
    with torch.inference_mode():
        engine.runner.record_graphs()
    assert gc.isenabled()
    held = [weakref.ref(each) for each in (engine.runner.graphs, *(runner.caches[0].keys for runner in runners))]
    engine.info = replace(engine.info, device="cuda")
    engine.close()
    assert [reference() for reference in held] == [None] * 3
    with pytest.raises(PaleyError, match="closed"):
        engine.step()


@pytest.mark.parametrize("penalty", [0, 1])
def test_guesses_and_penalties_replay(tmp_path, replays, penalty):
    options = {"load_format": "dummy", "dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 8}
    looping = SamplingParams(max_tokens=8, logit_bias={5: 100}, frequency_penalty=penalty, logprobs=0, temperature=0)
    penalized = SamplingParams(max_tokens=3, logit_bias={7: 50, 8: 49}, presence_penalty=2, logprobs=0, temperature=0)

    def answers(engine):
        requests = [Request(0, [5] * 5, looping), Request(1, [1], penalized)]
        return [[lp.value for out in outputs for lp in out.logprobs] for outputs in workloads.finish(engine, requests)]

    expected = answers(Engine(EngineOptions(folder_of(tmp_path, "bf16"), kernels="reference", **options)))
    engine = Engine(EngineOptions(tmp_path, kernels="triton", speculative_config="ngram", **options), overlap=True)
    with torch.inference_mode():
        engine.runner.record_graphs()
    engine.runner._forward = None
    assert answers(engine) == [pytest.approx(values, abs=1e-4) for values in expected]
    assert engine.stats().total_accepted_tokens > 2


def test_a_step_is_padded_to_the_smallest_graph():
    graphs = Graphs(Capacity(8192, 8192, 256, 256, 1000, 16, torch.bfloat16), 8192)

    def shape_of(counts, draft=()):
        chunks = [Chunk(Sequence(0, [], 99, (0, 0)), 0, count, samples=True, draft=list(draft)) for count in counts]
        if fitted := graphs.fit(chunks):
            shape, padded = fitted
            assert padded[: len(chunks)] == chunks
            assert sum(chunk.count + len(chunk.draft) for chunk in padded) == shape.rows
            return shape
        return None

    assert shape_of([1]) == Shape(1, 1, decode=True)
    assert shape_of([1] * 17) == Shape(32, 32, decode=True)
    assert shape_of([1], draft=[3]) == Shape(4, 4, decode=False)
    assert shape_of([1] * 7 + [57]) == Shape(64, 8, decode=False)
    assert shape_of([1] * 7 + [56]) == Shape(64, 32, decode=False)
    assert shape_of([1] * 255 + [3000]) == Shape(3584, 257, decode=False)
    assert shape_of([4097]) is None
    assert len(graphs.shapes) < 80


@torch.inference_mode()
def check_kernels(name):
    ops = CheckedBackend(torch.device("cpu"), torch.bfloat16, exact=False)
    model = load_model(
        Checkpoint(Path("dummy"), configs.config(name, **configs.TINY)), ops, EngineOptions("", load_format="dummy")
    )
    warmup.compile_and_check([Runner(model, ops, Capacity(64, 2, 2, 2, 1, 16, torch.bfloat16))])


@pytest.mark.parametrize("name", ["fp8", "ngpt", "experts"])
def test_right_kernels_pass_the_warm_up(name, monkeypatch):
    compared = []
    plain = CheckedBackend._like
    monkeypatch.setattr(CheckedBackend, "_like", lambda *args: compared.append(1) or plain(*args))
    check_kernels(name)
    assert len(compared) >= 12


@pytest.mark.parametrize(
    ("name", "module", "function", "named"),
    [
        ("w4a16", unpack, "embed", "embedding"),
        ("w4a16", linear, "matmul", "matmul"),
        ("w4a16", attention, "attend", "attention"),
        ("w4a16", sampling, "sample", "sampling"),
        ("ngpt", elementwise, "interpolate", "interpolation"),
        ("experts", rows, "transform_rows", "norm"),
        ("experts", experts, "project", "mixture of experts"),
    ],
)
def test_a_wrong_kernel_stops_the_warm_up(name, module, function, named, monkeypatch):
    plain = getattr(module, function)

    def wrong_last_row(*args, **options):
        result = plain(*args, **options)
        result[-1] = 0
        return result

    monkeypatch.setattr(module, function, wrong_last_row)
    with pytest.raises(LoadError, match=f"{named}.*--kernels reference"):
        check_kernels(name)


def test_a_kernel_that_does_not_fit_stops_the_warm_up(monkeypatch):
    def refuse(*_, **__):
        raise OutOfResources(120_000, 101_376, "shared memory")

    monkeypatch.setattr(linear, "matmul", refuse)
    with pytest.raises(LoadError, match=r"shared memory.*--kernels reference"):
        check_kernels("w4a16")


@pytest.mark.parametrize("error", [RuntimeError("no C compiler"), subprocess.CalledProcessError(1, "gcc")], ids=repr)
def test_a_driver_that_cannot_be_built_is_explained(error, monkeypatch):
    def build(_):
        raise error

    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(build))
    with pytest.raises(NotImplementedError, match="needs a C compiler"):
        tiles.current_target()


def test_the_interpreter_never_gets_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_backend(EngineOptions("", kernels="triton"), {}).device.type == "cpu"
    with pytest.raises(LoadError, match="TRITON_INTERPRET"):
        choose_backend(EngineOptions("", device="cuda"), {})


@torch.inference_mode()
def test_a_short_draft_is_warmed_within_its_positions(monkeypatch):
    ops = ReferenceBackend(torch.device("cpu"), torch.float32, exact=True)
    config = configs.config("bf16", **configs.TINY | {"max_position_embeddings": 20})
    draft = load_model(Checkpoint(Path("dummy"), config), ops, EngineOptions("", load_format="dummy"))
    launch, longest = warmup._launch, []

    def record(runner, lengths):
        longest.append(max(lengths))
        return launch(runner, lengths)

    monkeypatch.setattr(warmup, "_launch", record)
    warmup.run_every_size(Runner(draft, ops, Capacity(512, 64, 8, 2, 1, 16, torch.float32)))
    assert max(longest) == 20
