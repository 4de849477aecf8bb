"""The `paley serve` command."""

import os
import signal
from collections.abc import Sequence
from importlib.util import find_spec

from paley.errors import PaleyError
from paley.hardware import heap
from paley_server.options.flags import SERVE as SERVE
from paley_server.options.flags import read


def serve(arguments: Sequence[str]) -> int:
    setup, notices = read(arguments, os.environ)
    for number in (signal.SIGINT, signal.SIGTERM):  # until the server's loop takes them over
        signal.signal(number, lambda *_: os._exit(0))
    from paley_server.engines.process_client import start_engines

    # The engines take longest to load, so they start before the web stack is imported.
    local = setup.service.replicas == 1 and not setup.service.ray_address
    engines = start_engines(setup) if local else []
    with heap.lasting():
        from paley_server.http import lifecycle

    if local:
        lifecycle.serve(setup, notices, lambda _: engines)
    if not find_spec("ray"):
        raise PaleyError('--replicas and --ray-address need Ray: pip install "ray[serve]"')
    if not setup.service.ray_address:
        # Despite its name, this keeps a Ray on any system to loopback. Ray reads it when it is imported.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    from paley_server.replicas.cluster import ClusterClient

    lifecycle.serve(setup, notices, lambda setup: [ClusterClient(setup)])
