"""A server's engines as one: they start, drain and fail together."""

import asyncio
from collections.abc import Sequence

from paley_server.engines.client import EngineClient, State
from paley_server.options.config import Setup


class EngineGroup:
    def __init__(self, setup: Setup, clients: Sequence[EngineClient]) -> None:
        self.members = list(zip(setup.models, clients, strict=True))
        self.clients = clients

    async def start(self) -> None:
        await asyncio.gather(*(client.start() for client in self.clients))

    async def close(self) -> None:
        await asyncio.gather(*(client.close() for client in self.clients))

    @property
    def pending(self) -> int:
        return sum(client.pending for client in self.clients)

    def check(self) -> str | None:
        """Why an engine has failed, if one has. Then the others are given up too."""
        for setup, client in self.members:
            client.check_stall(setup.service.stall_timeout)
            if client.failure:
                self.stop_admitting(client.state)
                self.end_all(client.failure)
                return client.failure
        return None

    def stop_admitting(self, state: State) -> None:
        for client in self.clients:
            client.state = state

    def end_all(self, message: str) -> None:
        for client in self.clients:
            client.end_all(message)
