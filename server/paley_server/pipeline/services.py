"""The models that one server answers for."""

from collections.abc import Iterator, Sequence

from paley.messages import Task
from paley_server.pipeline.service import Service
from paley_server.protocol.errors import UnknownModel


class Services:
    """In the order in which they were given."""

    def __init__(self, services: Sequence[Service]) -> None:
        self._services = services
        self._by_name = {name: service for service in services for name in service.names}

    def __iter__(self) -> Iterator[Service]:
        return iter(self._services)

    def named(self, name: str | None, task: Task = "generate") -> Service:
        """A request that names none gets the first that is made for `task`, or else the first that can do it."""
        if not name:
            return max(self._services, key=lambda each: (each.client.info.task == task, each.client.info.can(task)))
        if name not in self._by_name:
            raise UnknownModel(f"The model {name!r:.200} does not exist. This server has {', '.join(self._by_name)}.")
        return self._by_name[name]
