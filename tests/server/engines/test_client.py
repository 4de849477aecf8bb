import asyncio
import random

import pytest

from paley.messages import Logprob, Output, Request
from paley.params import SamplingParams
from paley_server.engines import wire
from paley_server.engines.client import EngineClient, NotReady, Overloaded


class Recorder(EngineClient):
    def __init__(self, limit):
        super().__init__("model", limit)
        self.state, self.sent, self.aborted = "ready", [], []
        self.groups = []

    async def start(self): ...

    async def close(self): ...

    def _send(self, requests):
        self.sent += [request.id for request in requests]
        self.groups += [request.group for request in requests]

    def _abort(self, id):
        self.aborted.append(id)


def requests(count):
    return [Request(id, [1], SamplingParams()) for id in range(count)]


def read(stream):
    async def collect():
        return [output async for output in stream]

    return asyncio.run(collect())


def test_a_list_is_admitted_whole_or_not_at_all():
    client = Recorder(4)
    client.submit(requests(3))
    with pytest.raises(Overloaded):
        client.submit(requests(2))
    client.submit(requests(1))
    assert client.sent == [0, 1, 2, 3]


def test_the_requests_of_a_call_share_a_group_which_a_replica_keeps():
    client = Recorder(9)
    client.submit(requests(2))
    client.submit(requests(1))
    client.submit([Request(0, [1], SamplingParams(), group=1)])
    assert client.groups == [1, 1, 2, 1]


def test_unread_outputs_are_merged_under_the_callers_id():
    client = Recorder(4)
    client.submit(requests(1))
    stream, scores = client.submit(requests(1)), [Logprob(-value, []) for value in range(3)]
    client._deliver([Output(1, [7], scores[1:2], prompt_logprobs=scores[:1], cached_tokens=16), Output(0, [9])])
    client._deliver([Output(1, [8], scores[2:], finish_reason="length")])
    assert read(stream) == [Output(0, [7, 8], scores[1:], scores[:1], cached_tokens=16, finish_reason="length")]


def test_an_aborted_request_yields_no_more_and_keeps_its_place_until_the_engine_ends_it():
    client = Recorder(2)
    stream = client.submit(requests(2))
    client._deliver([Output(0, [5]), Output(1, [6], finish_reason="stop")])
    stream.abort(0)
    stream.abort(0)
    client._deliver([Output(0, [5])])
    assert ([output.id for output in read(stream)], client.aborted, client.pending) == ([1], [0], 1)
    client._deliver([Output(0, finish_reason="abort")])
    client.check_stall(0)
    assert (client.pending, client.state) == (0, "ready")


def test_a_failure_ends_each_request_once_and_closes_the_door():
    client = Recorder(2)
    stream = client.submit(requests(2))
    client.fail("dead", "gone")
    client._deliver([Output(0, [5], finish_reason="stop")])
    assert read(stream) == [Output(id, finish_reason="error", error="gone") for id in range(2)]
    with pytest.raises(NotReady, match="dead"):
        client.submit(requests(1))


def test_messages_survive_any_split():
    rng = random.Random(0)
    messages = [list(range(rng.randrange(300))) for _ in range(50)]
    data, decoder, received = b"".join(map(wire.encode, messages)), wire.Decoder(), []
    while data:
        cut = rng.choice([1, 7, 8, 9, 500, 3000])
        received += decoder.feed(data[:cut])
        data = data[cut:]
    assert received == messages


def test_lingering_merges_outputs_and_never_holds_back_the_last():
    async def scenario():
        client = Recorder(1)
        stream = client.submit(requests(1))
        await stream.linger(0)
        lingering = asyncio.create_task(stream.linger(3600))
        client._deliver([Output(0, [5])])
        await asyncio.sleep(0.01)
        assert not lingering.done()
        client._deliver([Output(0, [6], finish_reason="length")])
        await asyncio.wait_for(lingering, 30)
        return [(output.tokens, output.finish_reason) async for output in stream]

    assert asyncio.run(scenario()) == [([5, 6], "length")]
