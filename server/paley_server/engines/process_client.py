"""An engine in a child process."""

import asyncio
from contextlib import suppress

from paley.errors import LoadError
from paley.hardware.neighbours import Need
from paley.hardware.processes import Child
from paley.messages import EngineInfo, Output, Request, Stats
from paley_server.engines import wire
from paley_server.engines.client import EngineClient
from paley_server.engines.meeting import Meeting
from paley_server.options.config import Setup

EXIT_SECONDS = 2


class ProcessClient(EngineClient):
    """The engine begins to load as soon as this is made."""

    def __init__(self, setup: Setup, meeting: Meeting | None = None) -> None:
        super().__init__(setup.api.served_model_name[0], setup.service.max_num_queued_reqs, setup.label)
        self._child = Child("paley_server.engines.engine_process", (setup.engine, setup.logs, setup.label))
        self._meeting = meeting or Meeting(1)
        self._loaded = asyncio.Event()
        self._writer: asyncio.StreamWriter | None = None

    async def start(self) -> None:
        reader, self._writer = await asyncio.open_connection(sock=self._child.link)
        self._listening = asyncio.create_task(self._listen(reader))
        await self._loaded.wait()
        if self.failure:
            raise LoadError(self.failure)

    async def close(self) -> None:
        if self._writer:
            self._listening.cancel()
            self._writer.close()
        await asyncio.to_thread(self._child.end, 0 if self.state in ("loading", "stalled") else EXIT_SECONDS)

    def _send(self, requests: list[Request]) -> None:
        self._write(("submit", requests))

    def _abort(self, id: int) -> None:
        self._write(("abort", id))

    def _write(self, message: object) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(wire.encode(message))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        decoder = wire.Decoder()
        with suppress(ConnectionError):
            while data := await reader.read(1 << 18):
                for message in decoder.feed(data):
                    self._receive(message)
        self.fail("dead", f"The engine process {await asyncio.to_thread(self._child.end, EXIT_SECONDS)}.")
        self._loaded.set()

    def _receive(self, message: object) -> None:
        match message:
            case "step", list(rows), Stats() as stats:
                self.stats = stats
                if stats.step_tokens:
                    self._count_step(stats.step_tokens)
                self._deliver(Output(*row) for row in rows)
            case "planned", Stats() as stats:
                self.stats = stats
            case "meet", Need() | None as need:
                self._meeting.arrive(need, self._write)
            case "ready", EngineInfo() as info:
                self._meeting.leave()
                self.info, self.state = info, "ready"
                self._loaded.set()
            case "failed", str(reason):
                self.fail("dead", reason)
                self._loaded.set()


def start_engines(setup: Setup) -> list[ProcessClient]:
    meeting = Meeting(len(setup.models))
    return [ProcessClient(model, meeting) for model in setup.models]
