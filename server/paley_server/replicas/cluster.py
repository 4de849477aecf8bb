"""Starting or joining Ray, and deploying the engines there, for `paley serve --replicas`."""

import asyncio
import logging
import os
import socket
from dataclasses import replace
from pathlib import Path

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from paley.errors import LoadError
from paley.hardware.host import usable_cores
from paley_server.compat import delete_without_waiting, replica_load_errors, without_api_server
from paley_server.options.config import Setup
from paley_server.replicas.client import ReplicaClient
from paley_server.replicas.deployment import engines

OBJECT_STORE_BYTES = 256 << 20  # only tokens pass through it, and Ray would reserve a third of the memory


def share(setup: Setup) -> tuple[int | None, int]:
    """The threads and the GPUs of one replica on the cluster that this process has joined."""
    options, nodes = setup.engine, [node["Resources"] for node in ray.nodes() if node["Alive"]]
    may_use_gpu = options.device == "auto" and options.kernels != "cpu"
    if options.device == "cuda" or (may_use_gpu and any(node.get("GPU") for node in nodes)):
        return options.threads, options.tensor_parallel_size
    cores = [int(node.get("CPU", 0)) for node in nodes]
    fitting = (each for each in range(max(cores), 0, -1) if sum(n // each for n in cores) >= setup.service.replicas)
    return options.threads or next(fitting, 1), 0


class ClusterClient(ReplicaClient):
    """Owns its deployment, and the cluster too unless --ray-address names one."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model = os.path.expanduser(setup.engine.model)
        if os.path.exists(model) or os.path.exists(model.rpartition(":")[0]):  # as in folder:Q4_K_M
            setup = replace(setup, engine=replace(setup.engine, model=str(Path(model).absolute())))
        self._setup = setup
        # A front end that restarts after a crash takes over what it left, and no other front end's.
        self._name = f"paley-{socket.gethostname()}-{setup.http.port or os.getpid()}"

    async def start(self) -> None:
        self._handle = await asyncio.to_thread(self._deploy)
        await super().start()

    async def close(self) -> None:
        await super().close()
        if ray.is_initialized():
            await asyncio.to_thread(self._leave)

    def _deploy(self) -> DeploymentHandle:
        for name in ("ray", "ray.serve"):  # Their notes would drown ours, and in a format of their own.
            logging.getLogger(name).handlers.clear()
            logging.getLogger(name).propagate = True
            logging.getLogger(name).setLevel(logging.ERROR)
        self._connect()
        threads, gpus = share(self._setup)
        count, present = self._setup.service.replicas, ray.cluster_resources()
        if not self._setup.service.ray_address and count * gpus > present.get("GPU", 0):
            raise LoadError(f"--replicas {count} needs {count * gpus} GPUs, and Ray sees {present.get('GPU', 0):g}")
        logging.getLogger("paley.replicas").info(
            "Waiting for %d replicas, each with %d cores and %d GPUs", count, threads or 1, gpus
        )
        serve.start(proxy_location="Disabled")
        try:
            return serve.run(engines(self._setup, threads, gpus), name=self._name, route_prefix=None)
        except RuntimeError as error:
            if found := replica_load_errors(self._name):
                raise LoadError(found[-1]) from error
            raise

    def _connect(self) -> None:
        service = self._setup.service
        quiet = {"log_to_driver": self._setup.logs.log_level == "debug", "configure_logging": False}
        if service.ray_address:
            try:
                ray.init(service.ray_address, **quiet)
            except (ConnectionError, ValueError) as error:
                raise LoadError(f"cannot join Ray at --ray-address {service.ray_address}: {error}") from error
        else:
            with without_api_server():
                ray.init(
                    "local",
                    num_cpus=max(usable_cores(), service.replicas * (self._setup.engine.threads or 1)),
                    resources={"TPU": 0},  # Ray would ask a cloud's metadata address about any that it found.
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    **quiet,
                )

    def _leave(self) -> None:
        if self._setup.service.ray_address:
            delete_without_waiting(self._name)
        ray.shutdown()
