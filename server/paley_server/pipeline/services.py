"""The models that one server answers for."""

from collections.abc import Iterator, Sequence

from paley_server.pipeline.service import Service
from paley_server.protocol.errors import UnknownModel


class Services:
    """In the order in which they were given."""

    def __init__(self, services: Sequence[Service]) -> None:
        self._services = services
        self._by_name = {name: service for service in services for name in service.names}

    def __iter__(self) -> Iterator[Service]:
        return iter(self._services)

    def named(self, name: str | None) -> Service:
        """The first, for a request that names none."""
        if not name:
            return self._services[0]
        if name not in self._by_name:
            raise UnknownModel(f"The model {name!r:.200} does not exist. This server has {', '.join(self._by_name)}.")
        return self._by_name[name]
