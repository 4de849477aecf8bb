"""benchmarks/overhead.py reaches into the runner, so a change there can break it unseen."""

from benchmarks.overhead import EngineClock
from tests.server.support import TINY


def test_the_clock_sees_the_model():
    clock = EngineClock(TINY)
    clock.seconds(requests=2, tokens=3)
    assert clock.in_model > 0
