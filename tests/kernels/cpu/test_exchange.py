"""Collectives through shared memory. The ranks are threads here, each with a mapping and a back end of its own."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from paley_kernels.cpu import CpuBackend, exchange

RANKS, WIDTH, MOST_ROWS = 3, 83, 20


@pytest.fixture
def file(monkeypatch):
    monkeypatch.setattr(exchange, "SLOT_FLOATS", 512)  # six rows
    with tempfile.TemporaryFile() as file:
        file.truncate(exchange.shared_bytes(RANKS))
        yield file.fileno()


def test_replays_sum_in_the_order_of_ranks_and_gather_every_column(file):
    sizes = [20, 1, 6, 7, 1, 13] * 5
    values = torch.randn(len(sizes), RANKS, MOST_ROWS, WIDTH) * torch.tensor([1e4, 1, 1e4])[:, None, None]
    columns = [[range(5), range(60, 61)], [range(5, 50)], [range(50, 60), range(61, WIDTH)]]

    def run(rank):
        ops, x = CpuBackend(exact=True, threads=rank + 1), torch.zeros(MOST_ROWS, WIDTH)
        others = ops.exchange(file, rank, RANKS, 600)

        def program(rows):
            total = others.sum(ops.multiply(x[:rows], 1.0))
            own = ops.join([total[:, share.start : share.stop] for share in columns[rank]])
            return ops.join([total, others.gather(ops.multiply(own, 2.0), columns[rank], WIDTH)])

        replay = ops.record(program, MOST_ROWS)
        return [(x.copy_(step[rank]), replay(rows).clone())[1] for rows, step in zip(sizes, values, strict=True)]

    with ThreadPoolExecutor(RANKS) as pool:
        for results in pool.map(run, range(RANKS)):
            for result, rows, (a, b, c) in zip(results, sizes, values, strict=True):
                assert torch.equal(result, torch.cat([a + b + c, 2 * (a + b + c)], dim=1)[:rows])


@pytest.mark.parametrize(("seconds", "failure"), [(0.01, 2), (600, exchange.ABORTED)])
def test_nobody_waits_for_ever(file, seconds, failure):
    ranks = [CpuBackend(exact=True, threads=1).exchange(file, rank, RANKS, seconds) for rank in (0, 2)]
    with ThreadPoolExecutor(2) as pool:
        waits = [pool.submit(rank.sum, torch.ones(MOST_ROWS, WIDTH)) for rank in ranks[: 1 + (seconds > 1)]]
        if failure == exchange.ABORTED:
            ranks[0].abort()
        for wait in waits:
            wait.result(300)
    assert [rank.failure for rank in ranks] == [failure] * 2
