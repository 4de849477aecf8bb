"""The whole server as a Ray Serve application, for `serve run` and KubeRay. See docker/ray-serve.yaml."""

import os
import shlex
from collections.abc import Mapping

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp

from paley.errors import PaleyError
from paley_server.compat import keep_replica_to_loopback
from paley_server.http.gateway import Gateway
from paley_server.http.lifecycle import load_app
from paley_server.options import flags
from paley_server.options.config import Setup
from paley_server.replicas.client import ReplicaClient
from paley_server.replicas.cluster import share
from paley_server.replicas.deployment import UNLIMITED, engines
from paley_server.telemetry import logs


@serve.deployment(
    max_ongoing_requests=UNLIMITED, ray_actor_options={"num_cpus": 0}, logging_config={"enable_access_log": False}
)
@serve.ingress()
class FrontEnd:
    async def __init__(self, setup: Setup, handle: DeploymentHandle) -> None:  # type: ignore[misc]  # Serve awaits it
        keep_replica_to_loopback()
        logs.configure(setup.logs)
        client = ReplicaClient(setup, handle)
        self._gateway = Gateway(client, setup.http, sends_id=False)
        self._gateway.app = await load_app(setup, client)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._gateway


def build(args: Mapping[str, str]) -> serve.Application:
    """`args["serve"]` is what would follow `paley serve`."""
    setup, _ = flags.read(shlex.split(args.get("serve", "")), os.environ)
    if setup.others:
        raise PaleyError("--also cannot be combined with Ray Serve: give each model an application of its own.")
    return FrontEnd.bind(setup, engines(setup, *share(setup)))  # type: ignore[attr-defined]
