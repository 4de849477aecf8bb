"""Rank 0's hold on the processes of the other ranks."""

import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from paley.errors import LoadError, PaleyError


class Ranks:
    """After its load a rank sends nothing until it ends, so a link that can be read means that a rank is lost."""

    def __init__(self, size: int) -> None:
        self.links: list[Connection] = []
        self.processes: list[subprocess.Popen] = []
        self._loss: str | None = None
        for _ in range(1, size):
            ours, theirs = Pipe()
            with theirs:
                command = [sys.executable, "-P", "-m", "paley.parallel.follower", str(theirs.fileno())]
                self.processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()]))
            self.links.append(ours)

    def send(self, message: Any) -> None:
        for link in self.links:
            link.send(message)

    def loaded(self) -> list[int]:
        """Waits for each rank's load, and gives the bytes of its weights."""
        replies = [self._receive(index) for index in range(len(self.links))]
        for rank, reply in enumerate(replies, start=1):
            if isinstance(reply, str):
                raise LoadError(f"tensor-parallel rank {rank} could not load its shard: {reply}")
        return replies

    def on_loss(self, action: Callable[[], None]) -> None:
        def watch() -> None:
            with suppress(OSError):  # closed before the wait began
                wait(self.links)
                action()

        threading.Thread(target=watch, name="paley-ranks", daemon=True).start()

    def check(self, patience: float = 0) -> None:
        """Raises if a rank has ended, or ends within `patience` seconds."""
        if self._loss is None and (ready := wait(self.links, patience)):
            # The others fail in turn, so a rank that left no word is the likeliest to have been the first.
            words = {index: self._receive(index) for index, link in enumerate(self.links) if link in ready}
            first = min(words, key=lambda index: not words[index].startswith("its process"))
            self._loss = f"tensor-parallel rank {first + 1} is lost: {words[first]}"
        if self._loss:
            raise PaleyError(self._loss)

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.communicate()
        for link in self.links:
            link.close()

    def _receive(self, index: int) -> Any:
        try:
            return self.links[index].recv()
        except (EOFError, OSError):
            status = self.processes[index].wait()
            how = f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            return f"its process {how}"
