import random
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec

import psutil
import pytest

from paley_server.replicas.routing import Routes
from tests.server.replicas.isolated import UNSHARE
from tests.server.support import ROOT

BOTH = ("a", "b")


def prompt(prefix, tail=0):
    rng = random.Random(tail)
    return [1] * 16 + [prefix] * 96 + [rng.randrange(100) for _ in range(20)]  # All open alike, as chats do.


def choose(routes, tokens, replicas=BOTH, salt=None):
    return routes.choose(tokens, salt, replicas, page_size=16, pages=200)


def test_prefixes_are_spread_evenly_and_then_stay():
    routes = Routes()
    homes = [choose(routes, prompt(prefix)) for prefix in range(8)]
    assert Counter(homes) == {"a": 4, "b": 4}
    for tail in range(1, 100):  # far more tails than are remembered
        assert [choose(routes, prompt(prefix, tail)) for prefix in range(8)] == homes
    assert len(routes._owners) == 200


def test_a_busy_owner_spills_and_gets_its_prefix_back_afterwards():
    routes = Routes()
    for tail in range(100):
        routes.load[choose(routes, prompt(2, tail))] += 1
    assert 50 < routes.load["a"] < 60
    routes.load.update({"a": -routes.load["a"] + 3, "b": -routes.load["b"]})
    assert choose(routes, prompt(2, 1000)) == "a"


def test_a_lost_replicas_prefix_moves_for_good():
    routes = Routes()
    assert choose(routes, prompt(2)) == "a"
    assert choose(routes, prompt(2), replicas=["b"]) == "b"
    assert choose(routes, prompt(2), replicas=["c", "b"]) == "b"


def test_another_salt_is_another_prefix():
    routes = Routes()
    assert [choose(routes, prompt(2), salt=salt) for salt in ("x", "y", "x", "y")] == ["a", "b", "a", "b"]


def test_a_plain_server_imports_no_ray(tight):
    for process in (psutil.Process(tight.process.pid), tight.engine()):
        assert not [mapped.path for mapped in process.memory_maps() if "_raylet" in mapped.path]


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["local", "unloadable", "existing", "application"])
def test_on_a_real_ray_that_reaches_for_nothing_beyond_loopback(scenario):
    if not find_spec("ray"):
        pytest.skip("needs the ray extra")
    if sys.platform != "linux" or subprocess.run([*UNSHARE, "ip", "link"], capture_output=True).returncode:
        pytest.skip("needs a network namespace of its own")
    inner = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "tests/server/replicas/ray_scenarios.py",
        "-k",
        scenario,
    ]
    subprocess.run([sys.executable, "-m", "tests.server.replicas.isolated", *inner], cwd=ROOT, check=True)
