"""Two things that Ray does beyond the machine and has no option against. Both patches fail loudly if Ray changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address
from unittest.mock import patch

import ray
from ray._private.node import Node
from ray.serve._private import replica


@contextmanager
def without_api_server() -> Iterator[None]:
    """Start a head without the dashboard's process, which Serve does not need.

    Ray runs it even with the dashboard and usage reporting off, and it then asks the metadata addresses of
    three clouds which one it is on.
    """
    with patch.object(Node, "start_api_server"):
        yield


def keep_replica_to_loopback() -> None:
    """Call this in a replica's constructor. Serve then opens a port on every interface, even on a loopback Ray."""
    node, listen = ip_address(ray.util.get_node_ip_address()), replica.add_port_to_grpc_server
    if node.is_loopback:
        address = f"[{node}]:0" if node.version == 6 else f"{node}:0"
        replica.add_port_to_grpc_server = lambda server, _: listen(server, address)
