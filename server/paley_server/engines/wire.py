"""Messages between the front end and the engine process: a length, then a pickle, on a private socket pair."""

import pickle
import struct
from dataclasses import fields
from operator import attrgetter
from typing import Any

from paley.messages import Output

LENGTH = struct.Struct("!Q")

# `Output(*row)` undoes this. Tuples pickle several times faster than dataclasses, and there is one for each token.
output_row = attrgetter(*(field.name for field in fields(Output)))


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


class Decoder:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= LENGTH.size and len(buffer) >= (end := LENGTH.size + LENGTH.unpack_from(buffer)[0]):
            messages.append(pickle.loads(buffer[LENGTH.size : end]))
            del buffer[:end]
        return messages
