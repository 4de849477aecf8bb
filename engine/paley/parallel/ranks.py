"""Rank 0's hold on the processes of the other ranks."""

import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any

from paley.errors import LoadError, PaleyError
from paley.hardware.processes import Child

SEND_SECONDS = 600  # for a message too long for its socket, to a rank that is stuck


def lost(rank: int, why: str) -> str:
    return f"tensor-parallel rank {rank} is lost: {why}"


class Ranks:
    """After its load a rank sends nothing until it ends, so a link that can be read means that a rank is lost."""

    def __init__(self, size: int) -> None:
        self._children = [Child("paley.parallel.follower") for _ in range(1, size)]
        for child in self._children:
            child.link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", SEND_SECONDS, 0))
        self.links = [Connection(child.link.detach()) for child in self._children]
        self._loss: str | None = None
        self._silent: set[int] = set()  # ranks that ended without a word

    def send(self, message: Any) -> None:
        for rank, link in enumerate(self.links, start=1):
            try:
                link.send(message)
            except BlockingIOError:
                self.give_up(lost(rank, "it has stopped reading its steps"))
                self.check()

    def send_file(self, descriptor: int) -> None:
        for link in self.links:
            send_handle(link, descriptor, None)

    def give_up(self, reason: str) -> None:
        """`check` raises from now on."""
        self._loss = self._loss or reason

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
            first = min(words, key=lambda index: index not in self._silent)
            self._loss = lost(first + 1, words[first])
        if self._loss:
            raise PaleyError(self._loss)

    def close(self) -> None:
        for child, link in zip(self._children, self.links, strict=True):
            child.end()
            link.close()

    def _receive(self, index: int) -> Any:
        try:
            return self.links[index].recv()
        except (EOFError, OSError):
            self._silent.add(index)
            return f"its process {self._children[index].end(patience=2)}"
