import socket
from concurrent.futures import ThreadPoolExecutor

from paley.core.engine import Engine
from paley.messages import Request
from paley.options import EngineOptions
from paley.params import SamplingParams
from paley_server.engines import engine_process, wire
from tests.server.support import TINY


def test_the_load_is_told_before_a_first_step_runs_and_once_for_each_later_one():
    engine = Engine(EngineOptions(TINY, threads=1, speculative_config="none", num_gpu_blocks_override=24))
    ours, theirs = socket.socketpair()
    decoder = wire.Decoder()
    told = []
    with ThreadPoolExecutor(1) as pool, ours:
        ours.settimeout(60)
        pool.submit(engine_process.run, engine, theirs)
        ours.sendall(wire.encode(("submit", [Request(0, [5] * 40, SamplingParams(max_tokens=3))])))
        while len(told) < 4:
            told += [(kind, stats.running, stats.used_pages) for kind, *_, stats in decoder.feed(ours.recv(1 << 16))]
    engine.close()
    theirs.close()
    assert told == [("planned", 1, 3), ("step", 1, 3), ("step", 1, 3), ("step", 0, 0)]
