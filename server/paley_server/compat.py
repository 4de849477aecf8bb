"""Every use of another library's private parts. Each fails loudly if the library changes.

Tested with Ray 2.61, uvicorn 0.58 and PyTorch 2.13. Ray is optional, so it is imported where it is used.
"""

import re
from contextlib import AbstractContextManager
from ipaddress import ip_address

# uvicorn documents a protocol class of one's own, but not this one's `transport` and `loop`.
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol as HttpToolsProtocol


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch's CPU allocator raises a plain RuntimeError, and the front end does not import the GPU's error."""
    return isinstance(error, MemoryError) or bool(re.search("can't allocate memory|out of memory", str(error)))


def without_api_server() -> AbstractContextManager:
    """Start Ray's head without the dashboard's process, which Serve does not need.

    Ray runs it even with the dashboard and usage reporting off, and it then asks the metadata addresses of
    three clouds which one it is on.
    """
    from unittest.mock import patch

    return patch("ray._private.node.Node.start_api_server")


def keep_replica_to_loopback() -> None:
    """Call this in a replica's constructor. Serve then opens a port on every interface, even on a loopback Ray."""
    from ray.serve._private import replica
    from ray.util import get_node_ip_address

    listen = replica.add_port_to_grpc_server
    if (node := ip_address(get_node_ip_address())).is_loopback:
        address = f"[{node}]:0" if node.version == 6 else f"{node}:0"
        replica.add_port_to_grpc_server = lambda server, _: listen(server, address)


def replica_load_errors(application: str) -> list[str]:
    """Serve passes a replica's exception on only as the text of its traceback."""
    from ray import serve

    statuses = serve.status().applications[application].deployments.values()
    return re.findall(r"paley\.errors\.LoadError: (.*)", "\n".join(one.message for one in statuses))


def delete_without_waiting(application: str) -> None:
    from ray import serve

    serve.delete(application, _blocking=False)
