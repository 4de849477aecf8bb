"""The output of a batch, which is also all that is kept of an interrupted run."""

import codecs
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from paley.errors import PaleyError
from paley_server.batch.requests import OUR_IDS, Line

OPENING = b'{"id":'  # of every result


class Span(NamedTuple):
    start: int
    length: int


class Results:
    """Each result is appended as it comes, so that a run may be killed at any moment. Raises `OSError`."""

    def __init__(self, path: Path, lines: Sequence[Line]) -> None:
        """Keeps the successes of an earlier run. Its failures, and a line that it left torn, are dropped."""
        if path.exists() and not path.is_file():
            raise PaleyError(f"{path} must be a regular file, so that a run can resume from it.")
        self._path = path.resolve()
        self._spans: dict[int, Span] = {}  # by the number of the input's line
        self._path.touch()
        self._read({line.custom_id: line for line in lines if not line.problem})
        self.put_in_order()

    def has(self, line: Line) -> bool:
        return line.number in self._spans

    def add(self, line: Line, response: dict[str, Any] | None, error: dict[str, str] | None) -> None:
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        text = json.dumps(result).encode()
        with self._path.open("ab") as file:
            self._spans[line.number] = Span(file.tell(), len(text))
            file.write(text + b"\n")

    def put_in_order(self) -> None:
        """That of the input. The file is replaced at one stroke."""
        draft = self._path.with_name(f".{self._path.name}.tmp")
        with self._path.open("rb") as old, draft.open("wb") as new:
            shutil.copymode(self._path, draft)
            for number, span in sorted(self._spans.items()):
                old.seek(span.start)
                self._spans[number] = Span(new.tell(), span.length)
                new.write(old.read(span.length) + b"\n")
            new.flush()
            os.fsync(new.fileno())
        draft.replace(self._path)

    def _read(self, requests: dict[str | None, Line]) -> None:
        with self._path.open("rb") as file:
            for number, whole in enumerate(file, 1):
                text = whole.removeprefix(codecs.BOM_UTF8).strip()
                match _parsed(text):
                    case {"custom_id": str(custom_id), "response": {"status_code": 200}} as result:
                        line = requests.get(custom_id)
                        id = str(result.get("id"))
                        if not line or (id.startswith(OUR_IDS) and id != line.id):
                            raise self._not_ours(number, "answers a request that the input lacks, or another --model")
                        self._spans[line.number] = Span(file.tell() - len(whole) + whole.find(text), len(text))
                    case {"custom_id": _, "response": _}:
                        pass  # a failure
                    case None if OPENING.startswith(text[: len(OPENING)].rstrip(b"\0")):
                        pass  # blank or torn; a power cut can leave zeros
                    case _:
                        raise self._not_ours(number, "is not a result of a batch")

    def _not_ours(self, number: int, why: str) -> PaleyError:
        return PaleyError(f"Cannot resume {self._path}: its line {number} {why}. Remove the file, or name another.")


def _parsed(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
