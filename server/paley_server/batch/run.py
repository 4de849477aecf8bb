"""Running the lines of a batch through the server's routes."""

import asyncio
import json
import logging
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from paley.errors import LoadError, PaleyError
from paley_server.batch.requests import Line, read_lines
from paley_server.batch.results import Results
from paley_server.http.local import local_client
from paley_server.options.flags import setup_from

log = logging.getLogger("paley.batch")

LOGGED_FAILURES = 20
RETRY_SECONDS = 0.25  # after a full queue, which lines with many choices can cause


class Batch:
    def __init__(self, source: Path, target: Path, given: Mapping[str, Any]) -> None:
        """`given` has the flags that are `paley serve`'s."""
        self.failed = 0
        self._given = given
        lines = read_lines(source, given.get("model"))
        self._results = Results(target, lines)
        self._lines = [line for line in lines if not self._results.has(line)]
        self._earlier = len(lines) - len(self._lines)
        self._progress = tqdm(total=len(lines), initial=self._earlier, unit=" requests", disable=None, leave=False)

    async def run(self) -> None:
        by_model: dict[str, list[Line]] = {}
        with self._progress, logging_redirect_tqdm():
            for line in self._lines:
                if line.problem:
                    self._refuse(line, line.problem.code or "invalid_request", str(line.problem))
                else:
                    by_model.setdefault(self._given.get("model") or line.body["model"], []).append(line)
            for model, lines in by_model.items():
                try:
                    await self._run_on(model, lines)
                except LoadError as error:
                    if len(by_model) == 1:
                        raise
                    for line in lines:
                        self._refuse(line, "model_not_found", str(error))
        self._results.put_in_order()
        succeeded = len(self._lines) - self.failed
        log.info("%d succeeded, %d failed, %d were done before", succeeded, self.failed, self._earlier)

    async def _run_on(self, model: str, lines: Sequence[Line]) -> None:
        setup, _ = setup_from({**self._given, "model": model})
        log.info("Loading %s for %d requests", model, len(lines))
        async with local_client(setup) as http:
            # A lone model answers whatever the lines call it, so that a file made for OpenAI runs as it is.
            names = [card["id"] for card in (await http.get("/v1/models")).json()["data"]]
            override = {"model": names[0]} if len(names) == 1 else {}
            remaining = iter(lines)

            async def work() -> None:
                for line in remaining:
                    await self._send(http, line, line.body | override)

            # Twice what a step takes, so that the engine never waits for a prompt to be prepared.
            at_once = min(2 * setup.engine.max_num_seqs, setup.service.max_num_queued_reqs, len(lines))
            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(at_once):
                        workers.create_task(work())
            except* PaleyError as failures:
                raise PaleyError(f"{failures.exceptions[0]} Run the same command again to go on.") from None
            except* OSError as failures:
                raise failures.exceptions[0] from None

    async def _send(self, http: httpx.AsyncClient, line: Line, body: dict[str, Any]) -> None:
        content = json.dumps(body)
        while (reply := await http.post(line.url, content=content)).status_code == 503:
            await asyncio.sleep(RETRY_SECONDS)
        answer = reply.json()
        self._results.add(
            line, {"status_code": reply.status_code, "request_id": uuid.uuid4().hex, "body": answer}, None
        )
        self._count(line, answer["error"]["message"] if reply.is_error else None)

    def _refuse(self, line: Line, code: str, message: str) -> None:
        self._results.add(line, None, {"code": code, "message": f"Line {line.number}: {message}"})
        self._count(line, message)

    def _count(self, line: Line, failure: str | None) -> None:
        self._progress.update()
        if failure is not None:
            self.failed += 1
            if self.failed <= LOGGED_FAILURES:
                log.warning("Line %d: %s", line.number, failure)
